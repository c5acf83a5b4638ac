"""Normalises quantitative maps, such as ADC, on one scale for all cases, as nnU-Net does for CT.

nnU-Net standardises any other scan by its own mean and deviation. That discards the absolute value,
and reduces a lesion's contrast as its volume grows.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import build_sampling_store
from nnunet_sunetpp.slice_stacking import configure_stacking
from nnunet_sunetpp.storage.contents import THREAD_COUNT
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.snapshot import Snapshot, get_sources_path
from nnunet_sunetpp.utils.atomic import translate_write_errors

# Weighted MRI can have a constant scale at one site only, so the channel name must match too.
_MAP_NAME_PATTERN = re.compile(r"z?adc\d*|pet|pt|suv\w*|fa|md|r?cb[fv]|mtt|tmax|ktrans|pdff|\w*map")
_PER_CASE_SCHEME, _SHARED_SCHEME = "ZScoreNormalization", "CTNormalization"
# Inside the preprocessed directory, so that nnU-Net deletes it when it preprocesses again.
_DIRECTORY_PREFIX = ".sunetpp/shared_scale_"
_MIN_CASE_COUNT, _MAX_CASE_COUNT = 8, 32


def select_shared_scale_channels(
    snapshot: Snapshot, plans: Mapping[str, Any], configuration: Mapping[str, Any]
) -> tuple[bool, ...]:
    """Flag quantitative channels whose foreground varies less across cases without z-scoring."""
    names, schemes = (
        get_channel_names(snapshot.dataset_json),
        configuration["normalization_schemes"],
    )
    is_map = [
        scheme == _PER_CASE_SCHEME
        and any(map(_MAP_NAME_PATTERN.fullmatch, re.split(r"[\W_]+", name.lower())))
        for name, scheme in zip(names, schemes, strict=True)
    ]
    cases = [files for files in snapshot.cases.values() if files.images]
    if not (any(is_map) and cases):  # Without the raw data, only an earlier copy can be used.
        planned_directory = snapshot.dataset.preprocessed / configuration["data_identifier"]
        copies = sorted(planned_directory.glob(f"{_DIRECTORY_PREFIX}*/")) if any(is_map) else []
        flags = copies[-1].name.split("_")[-2] if copies else "0" * len(names)
        return tuple(flag == "1" for flag in flags)
    reader = PlansManager(dict(plans)).image_reader_writer_class
    sample = (
        (reader, (*files.images, files.mask), snapshot.contents[files.images[0]].values)
        for files in cases[:: -(-len(cases) // _MAX_CASE_COUNT)]
    )
    ignore_label = snapshot.dataset_json["labels"].get("ignore", -1)
    measured = [
        row
        for arguments in sample
        if (row := _measure_intensities(*arguments, ignore_label)) is not None
    ]
    if len(measured) < _MIN_CASE_COUNT:
        return (False,) * len(names)
    labelled, mean, deviation = np.stack(measured, axis=1)
    has_lower_variance = labelled.std(0) / np.median(deviation, 0) < (
        (labelled - mean) / deviation
    ).std(0)
    return tuple(map(bool, has_lower_variance & is_map))


@lru_cache(maxsize=_MAX_CASE_COUNT)
def _measure_intensities(
    reader: type, files: tuple[Path, ...], content_digest: str, ignore_label: int
) -> np.ndarray | None:
    """Return each channel's foreground median, and the mean and deviation of nonzero voxels."""
    images, _ = reader().read_images(list(map(str, files[:-1])))
    mask = reader().read_seg(str(files[-1]))[0][0]
    labelled, body = images[:, (mask > 0) & (mask != ignore_label)], images[:, images.any(0)]
    if not (labelled.size and body.size):
        return None
    return np.stack([np.median(labelled, 1), body.mean(1), body.std(1).clip(1e-12)])


def apply_shared_scale(
    plans: Mapping[str, Any], configuration: dict[str, Any], flags: Sequence[bool]
) -> dict[str, Any]:
    schemes, mask_flags = configuration["normalization_schemes"], configuration["use_mask_for_norm"]
    if not any(flags):
        return configuration
    if len(flags) != len(schemes):
        raise SunetppError(
            f"The setting shared_scale needs true or false for each of the {len(schemes)} "
            f"channels, as in SUNETPP_SHARED_SCALE={','.join(['true'] * len(schemes))}."
        )
    statistics = zlib.crc32(repr(plans["foreground_intensity_properties_per_channel"]).encode())
    name = f"{_DIRECTORY_PREFIX}{''.join(str(int(flag)) for flag in flags)}_{statistics:08x}"
    return configuration | {
        "data_identifier": f"{configuration['data_identifier']}/{name}",
        "normalization_schemes": [
            _SHARED_SCHEME if flag else scheme for flag, scheme in zip(flags, schemes, strict=True)
        ],
        "use_mask_for_norm": [
            uses_mask and not flag for flag, uses_mask in zip(flags, mask_flags, strict=True)
        ],
    }


def list_shared_scale_configurations(
    preprocessed_directory: Path, plans: Mapping[str, Any], configuration: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return each result of ``apply_shared_scale`` that has been preprocessed completely."""
    paths = (preprocessed_directory / configuration["data_identifier"]).glob(
        f"{_DIRECTORY_PREFIX}*/"
    )
    entries = (
        apply_shared_scale(plans, configuration, [flag == "1" for flag in flags])
        for flags in {path.name.split("_")[-2] for path in paths}
    )
    return [
        entry
        for entry in entries
        if get_sources_path(preprocessed_directory / entry["data_identifier"]).exists()
    ]


def ensure_preprocessed(snapshot: Snapshot, plans: PlansManager, name: str) -> None:
    """Preprocess the data for a configuration from ``apply_shared_scale``, if not yet done."""
    entry = plans.get_configuration(name).configuration
    directory = snapshot.dataset.preprocessed / entry["data_identifier"]
    if _DIRECTORY_PREFIX not in entry["data_identifier"] or get_sources_path(directory).exists():
        return
    if not all(files.images for files in snapshot.cases.values()):
        raise SunetppError(
            f"The setting shared_scale needs the raw data once, but {snapshot.dataset.raw} does "
            f"not exist. Copy it here, or set SUNETPP_SHARED_SCALE=false."
        )
    configuration = ConfigurationManager(configure_stacking(entry, 1))
    preprocessor = configuration.preprocessor_class(verbose=False)

    def preprocess(case: str) -> None:
        sources = (list(map(str, snapshot.cases[case].images)), str(snapshot.cases[case].mask))
        preprocessor.run_case_save(
            str(directory / case), *sources, plans, configuration, snapshot.dataset_json
        )

    with translate_write_errors(directory):
        get_sources_path(directory).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(get_sources_path(directory).with_suffix(".lock")):
            if not get_sources_path(directory).exists():  # Another fold may have written it.
                for partial_file in filter(Path.is_file, directory.iterdir()):
                    partial_file.unlink()
                with ThreadPoolExecutor(THREAD_COUNT) as pool:
                    list(pool.map(preprocess, snapshot.cases))
                build_sampling_store(directory, plans.get_label_manager(snapshot.dataset_json))
                snapshot.state.save(get_sources_path(directory))
