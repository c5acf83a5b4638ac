"""Loads a model's training profile from its directory, its data set, or nnU-Net's statistics."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dummy_spacing import replace_dummy_spacing
from nnunet_sunetpp.inference.models import Model
from nnunet_sunetpp.inference.review.measures import CaseMeasures, measure_case, measure_grid
from nnunet_sunetpp.inference.review.profile import MIN_CASE_COUNT, PROFILE_FORMAT, Profile, Summary
from nnunet_sunetpp.inference.training_cases import read_training_case, sample_cases
from nnunet_sunetpp.storage.annotations import get_annotated_labels
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.dataset_json import read_dataset_json
from nnunet_sunetpp.storage.documents import read_json, read_json_or_empty
from nnunet_sunetpp.storage.label_sets import Region, format_region_key, read_label_set
from nnunet_sunetpp.storage.packed import PackedModel
from nnunet_sunetpp.storage.predictions import compute_json_checksum
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.reporting import log

PROFILE_FILE = "training_profile.json"
_FINGERPRINT_FILE = "dataset_fingerprint.json"
# The number of measured cases is this byte budget over the case size, clipped to the range below.
_BYTES_TO_READ = 2**30
_CASES_TO_READ = (12, 50)
# Reading this many bytes takes about a second, which is acceptable without a writable cache.
_MAX_UNCACHED_BYTES = 2**25
SCALE_INVARIANT_SCHEMES = ("ZScoreNormalization", "RescaleTo01Normalization")


def load_profile(models: Sequence[Model]) -> Profile:
    """The training profile of ``models[0]``, with ``rescaled`` for the configurations that run.

    A stored profile's own ``rescaled`` can describe another configuration of the same plans.
    """
    first = models[0]
    if isinstance(first, PackedModel):
        profile = Profile.from_json(first.profile, first.path)
    else:
        profile = load_training_profile(first.path)
    profile.rescaled = _find_rescaled_channels(m.processing.normalization_schemes for m in models)
    return profile


def _find_rescaled_channels(schemes: Iterable[Sequence[str]]) -> list[bool]:
    """For each channel, whether every list in ``schemes`` normalises it scan by scan."""
    by_channel = zip(*schemes, strict=False)
    return [all(name.endswith(SCALE_INVARIANT_SCHEMES) for name in names) for names in by_channel]


def load_training_profile(model: Path) -> Profile:
    """Load the profile stored in the directory ``model``, or else compute it."""
    if (path := model / PROFILE_FILE).exists():
        return Profile.from_json(read_json(path), path)
    return add_nnunet_statistics(_measure_dataset(model) or Profile(), model)


def save_profile(model: Path) -> None:
    """Write the profile to ``model``. It needs the raw data and nnU-Net's JSON files."""
    if measured := _measure_dataset(model):
        write_json(model / PROFILE_FILE, add_nnunet_statistics(measured, model).to_json())


def measure_files(files: CaseFiles, regions: Sequence[Region]) -> CaseMeasures:
    return measure_case(*read_training_case(files), regions)


def add_nnunet_statistics(profile: Profile, model: Path) -> Profile:
    """Extend ``profile`` in place with nnU-Net's fingerprint and plans statistics."""
    plans = read_json(model / "plans.json")
    fingerprint = read_json_or_empty(model / _FINGERPRINT_FILE)
    spacings = fingerprint.get("spacings") or [plans["original_median_spacing_after_transp"]]
    shapes = fingerprint.get("shapes_after_crop") or [plans["original_median_shape_after_transp"]]
    spacings = list(map(replace_dummy_spacing, spacings, shapes))
    grids = Summary.from_cases(list(map(measure_grid, spacings, shapes)))
    for name, bounds in grids.ranges.items():
        profile.grid.extend_range(name, bounds)
    schemes = (
        configuration.get("normalization_schemes")
        for configuration in plans["configurations"].values()
    )
    profile.rescaled = _find_rescaled_channels(filter(None, schemes))
    profile.channels = profile.channels or [Summary() for _ in profile.rescaled]
    intensities = plans.get("foreground_intensity_properties_per_channel", {})
    for index, channel in enumerate(profile.channels):
        bounds = [intensities.get(str(index), {}).get(f"percentile_{p}") for p in ("00_5", "99_5")]
        if None not in bounds and np.isfinite(bounds).all():
            channel.extend_range("foreground", bounds)
    if not profile.labels:
        profile.labels = _estimate_label_volumes(model, np.prod(spacings, axis=1) / 1000)
    return profile


def _estimate_label_volumes(model: Path, voxels_ml: np.ndarray) -> dict[str, Summary]:
    """Bound the label volumes, since summary.json has voxel counts but no per-case spacing."""
    counts: dict[str, list[int]] = {}
    for path in model.glob("fold_*/validation/summary.json"):
        for case in read_json_or_empty(path).get("metric_per_case", ()):
            for key, scores in case["metrics"].items():
                values = sorted(int(value) for value in key.strip("(,)").split(","))
                counts.setdefault(format_region_key(tuple(values)), []).append(scores["n_ref"])
    labels: dict[str, Summary] = {}
    for key, voxel_counts in counts.items():
        if len(voxel_counts) >= MIN_CASE_COUNT:
            bounds = min(voxel_counts) * voxels_ml.min(), max(voxel_counts) * voxels_ml.max()
            labels.setdefault(key, Summary()).extend_range("volume_ml", bounds)
    return labels


def _measure_dataset(model: Path) -> Profile | None:
    """Measure the raw training cases. The result is cached in the preprocessed directory."""
    dataset = Dataset.from_name(read_json(model / "plans.json")["dataset_name"])
    with suppress(SunetppError, OSError):  # The data set may be missing or incomplete.
        if not _is_training_dataset(model, dataset) or not (cases := _select_cases(dataset)):
            return None
        label_names = read_label_set(model / "dataset.json").names
        regions = [tuple(filter(None, region)) for region in label_names]
        states = [path.stat() for case in cases for path in (*case.images, case.mask)]
        key = compute_json_checksum(
            [PROFILE_FORMAT, regions, [(s.st_size, s.st_mtime_ns) for s in states]]
        )
        cache = dataset.preprocessed / ".sunetpp" / PROFILE_FILE
        if (cached := read_json_or_empty(cache)).get("made_from") == key:
            return Profile.from_json(cached, cache)
        if sum(state.st_size for state in states) > _MAX_UNCACHED_BYTES:
            if not os.access(dataset.preprocessed, os.W_OK):
                return None
            log.info("Measuring %d training scans for review.csv. This is done once.", len(cases))
        profile = Profile.from_cases([measure_files(case, regions) for case in cases])
        with suppress(SunetppError, OSError):
            cache.parent.mkdir(exist_ok=True)
            write_json(cache, profile.to_json() | {"made_from": key})
        return profile
    return None


def _is_training_dataset(model: Path, dataset: Dataset) -> bool:
    """Compare labels, channels, case count and shapes, since data set names are not unique."""

    def get_signature(dataset_json: Mapping[str, Any], directory: Path) -> list[Any]:
        shapes = read_json_or_empty(directory / _FINGERPRINT_FILE).get("shapes_after_crop")
        return [*map(dataset_json.get, ("labels", "channel_names", "numTraining")), shapes]

    expected = get_signature(read_dataset_json(model / "dataset.json"), model)
    actual = get_signature(dataset.dataset_json, dataset.preprocessed)
    return all(a == b for a, b in zip(expected, actual, strict=True) if None not in (a, b))


def _select_cases(dataset: Dataset) -> list[CaseFiles]:
    partial_cases, files = get_annotated_labels(dataset.dataset_json), dataset.list_training_files()
    cases = [case for name, case in files.items() if case.images and name not in partial_cases]
    if len(cases) < MIN_CASE_COUNT:
        return []
    min_count, max_count = _CASES_TO_READ
    case_bytes = np.mean(
        [sum(p.stat().st_size for p in case.images) for case in sample_cases(cases, max_count)]
    )
    return sample_cases(
        cases, int(np.clip(_BYTES_TO_READ / (case_bytes or 1), min_count, max_count))
    )
