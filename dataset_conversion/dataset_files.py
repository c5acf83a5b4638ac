"""Reserves a data set ID, and writes the raw data set atomically through a staging directory."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_sunetpp import __version__
from nnunet_sunetpp.dataset_conversion.case_loading import LoadedCase
from nnunet_sunetpp.dataset_conversion.outcome import Conversion
from nnunet_sunetpp.dataset_conversion.request import Request
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.volumes.nifti import write_nifti
from nnunet_sunetpp.storage.dataset_json import DATASET_FORMAT
from nnunet_sunetpp.storage.journal import lock_dataset
from nnunet_sunetpp.utils.atomic import (
    PARTIAL_PREFIX,
    translate_write_errors,
)
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES, RAW_VARIABLE

FILE_EXTENSION = ".nii.gz"


def write_case(dataset_directory: Path, name: str, case: LoadedCase) -> None:
    partition_suffix = "Ts" if case.labels is None else "Tr"
    volumes = {
        f"images{partition_suffix}/{name}_{channel:04}": volume
        for channel, volume in enumerate(case.channels)
    }
    if case.labels is not None:
        volumes[f"labelsTr/{name}"] = case.labels
    for relative_path, volume in volumes.items():
        path = dataset_directory / (relative_path + FILE_EXTENSION)
        with translate_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            write_nifti(volume, path)


def list_case_files(dataset_directory: Path, name: str, channel_count: int) -> list[Path]:
    """Return the existing images of the case ``name``, and then its label file."""
    stems = [f"images{{}}/{name}_{channel:04}" for channel in range(channel_count)]
    paths = (
        dataset_directory / (stem.format(partition_suffix) + FILE_EXTENSION)
        for stem in (*stems, f"labels{{}}/{name}")
        for partition_suffix in ("Tr", "Ts")
    )
    return list(filter(Path.exists, paths))


def move_case(files: Iterable[Path], old_name: str, new_name: str, is_test: bool) -> None:
    for path in files:
        directory = path.parents[1] / (path.parent.name[:-2] + ("Ts" if is_test else "Tr"))
        directory.mkdir(exist_ok=True)
        path.rename(directory / (new_name + path.name.removeprefix(old_name)))


def build_dataset_json(conversion: Conversion, request: Request) -> dict[str, Any]:
    summaries = conversion.summaries
    return {
        "channel_names": dict(enumerate(conversion.channel_names)),
        "labels": request.label_values,
        "numTraining": sum(map(len, conversion.split.folds)),
        "file_ending": FILE_EXTENSION,
        # With this reader, nnU-Net's predictor reorients inputs to RAS and its outputs back.
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
        "sunetpp": {
            "format": DATASET_FORMAT,
            "version": __version__,
            "source": request.preset.key,
            "modality": " and ".join(sorted({summary.modality for summary in summaries.values()})),
            "channel_modalities": _merge_channels(s.channel_modalities for s in summaries.values()),
            "pet_units": _merge_channels(s.pet_units for s in summaries.values()),
            "seed": request.options.seed,
            "patients": conversion.patients,
            "unknown_spacing": [case for case, s in summaries.items() if not s.spacing_is_known],
        },
    }


def _merge_channels(cases: Iterable[list[str]]) -> list[str]:
    """For each channel, the distinct values that ``cases`` have."""
    return [" and ".join(sorted(set(values) - {""})) for values in zip(*cases, strict=True)]


def resolve_dataset_directory(dataset_id: int, name: str, source: Path) -> Path:
    """Return the output directory. ``dataset_id`` must be unused in all nnU-Net directories."""
    if not 1 <= dataset_id <= 999:
        raise SunetppError(
            f"-d {dataset_id} is not a valid data set ID. nnU-Net's IDs run from 1 to 999."
        )
    if not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise SunetppError(
            f"{name!r} is not a valid --name. Use only letters and digits, with a single - or _ "
            "between them."
        )
    raw_root = _resolve_raw_root(source)
    check_dataset_id_unused(dataset_id)
    return raw_root / f"Dataset{dataset_id:03}_{name}"


def find_dataset_directory(dataset_id: int, name: str | None, source: Path) -> Path:
    """Return the directory of the existing data set ``dataset_id``."""
    raw_root = _resolve_raw_root(source)
    directories = sorted(filter(Path.is_dir, raw_root.glob(f"Dataset{dataset_id:03}_*")))
    if len(directories) != 1:
        raise SunetppError(
            f"--add needs one data set with the ID {dataset_id} in {raw_root}, but there are "
            f"{len(directories)}. Check -d, or leave out --add to make a new data set."
        )
    if name not in (None, directories[0].name[11:]):
        raise SunetppError(f"--add cannot rename {directories[0]}. Check -d, or leave out --name.")
    return directories[0]


def _resolve_raw_root(source: Path) -> Path:
    if not os.environ.get(RAW_VARIABLE):
        raise SunetppError('nnUNet_raw is not set. Type: export nnUNet_raw="$HOME/nnUNet_raw"')
    raw_directory = Path(os.environ[RAW_VARIABLE]).resolve()
    if raw_directory.is_relative_to(source):
        raise SunetppError(
            f"nnUNet_raw lies inside the source, {source}, which is never written to. Point "
            f"nnUNet_raw elsewhere, or pass a directory that contains only the scans."
        )
    return raw_directory


def check_dataset_id_unused(dataset_id: int) -> None:
    roots = [Path(root) for name in DIRECTORY_VARIABLES if (root := os.environ.get(name))]
    directories = [
        path for root in roots for path in root.glob("Dataset[0-9][0-9][0-9]*") if path.is_dir()
    ]
    directories_by_id = {int(directory.name[7:10]): directory for directory in directories}
    if dataset_id in directories_by_id:
        unused_id = min(
            set(range(1, 1001)) - set(directories_by_id), key=lambda n: (n < dataset_id, n)
        )
        raise SunetppError(
            f"ID {dataset_id} is taken by {directories_by_id[dataset_id]}. Type -d {unused_id} to "
            "use a free ID, or --add to add cases to that data set."
        )


@contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Lock the ID of ``destination``, and yield a hidden directory that is removed on exit."""
    staging_directory = destination.with_name(PARTIAL_PREFIX + destination.name[:10])
    with lock_dataset(destination):
        shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a killed process
        try:
            staging_directory.mkdir()
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
