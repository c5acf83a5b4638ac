"""Validates a data set before nnU-Net plans, preprocesses or trains on it."""

import re
import shlex
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.contents import THREAD_COUNT
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.dataset_json import READER_KEY, get_channel_names
from nnunet_sunetpp.storage.label_validation import validate_labels
from nnunet_sunetpp.storage.snapshot import Snapshot


def validate_dataset_json(dataset: Dataset) -> None:
    dataset_json, path = dataset.dataset_json, dataset.dataset_json_file
    validate_labels(dataset_json, path)
    if (reader_name := dataset_json.get(READER_KEY, "None")) != "None":
        try:
            recursive_find_reader_writer_by_name(str(reader_name))
        except RuntimeError as error:
            raise SunetppError(
                f"{READER_KEY} in {path} is {reader_name!r}, which is not a reader of nnU-Net. "
                f"Remove the entry, or name a class such as SimpleITKIOWithReorient."
            ) from error


def validate_file_names(dataset: Dataset) -> None:
    """Reject the files in imagesTr that nnU-Net would assign to a wrong case or channel."""
    dataset_json, extension = dataset.dataset_json, dataset.file_extension
    if "dataset" in dataset_json:
        return
    directory, channel_count = dataset.raw / "imagesTr", len(get_channel_names(dataset_json))
    for path in sorted(directory.glob(f"*{extension}")):
        if path.name.startswith("."):
            command = ["find", str(dataset.raw), "-type", "f", "-name", f".*{extension}", "-delete"]
            raise SunetppError(
                f"Delete the hidden files, such as {path}, because nnU-Net reads them as cases. "
                f"They must be deleted in imagesTr, as this command does:\n  {shlex.join(command)}"
            )
        if not (match := re.fullmatch(r".+_(\d{4})", path.name.removesuffix(extension))):
            raise SunetppError(
                f"{path} has no channel suffix. Save each channel as a separate file, named "
                f"CASE_0000{extension}, CASE_0001{extension} and so on. A 4D image must be split "
                f"along its fourth dimension."
            )
        if int(match[1]) >= channel_count:
            raise SunetppError(
                f"{path} is channel {int(match[1])}, but channel_names in dataset.json ends at "
                f"channel {channel_count - 1}. Add the channel there, or remove its files."
            )


def validate_cases(snapshot: Snapshot) -> None:
    """Run the checks that need only cached contents. They precede every training run."""
    dataset = snapshot.dataset
    declared = validate_labels(snapshot.dataset_json, dataset.dataset_json_file)
    for case, files in snapshot.cases.items():
        if case.endswith("_seg"):
            raise SunetppError(
                f"The case name {case} ends in _seg, so nnU-Net would take its preprocessed image "
                f"for the mask of a case {case.removesuffix('_seg')}. Rename its files."
            )
        _validate_mask_values(files, [*map(int, snapshot.contents[files.mask].labels)], declared)


def validate_voxels(snapshot: Snapshot, reader: Any) -> None:
    """Read each training case with the class ``reader``, as preprocessing will."""
    dataset = snapshot.dataset
    if not snapshot.cases or not all(files.images for files in snapshot.cases.values()):
        raise SunetppError(
            f"{dataset.raw / 'imagesTr'} has no file named CASE_0000{dataset.file_extension}. "
            f"Check the directory, and file_ending in {dataset.dataset_json_file}."
        )
    declared = validate_labels(snapshot.dataset_json, dataset.dataset_json_file)
    channel_count = len(get_channel_names(snapshot.dataset_json))

    def validate_case(files: CaseFiles) -> bool:
        """Return whether the mask has a foreground voxel."""
        try:
            image, image_properties = reader().read_images(list(map(str, files.images)))
        except RuntimeError as error:
            raise SunetppError(
                f"The channels {', '.join(map(str, files.images))} cannot be read together. They "
                f"must have the same shape and spacing. {error}".strip()
            ) from error
        mask, mask_properties = reader().read_seg(str(files.mask))
        spacings = [
            np.array(properties["spacing"]) for properties in (mask_properties, image_properties)
        ]
        if len(image) != channel_count:
            raise SunetppError(
                f"channel_names in dataset.json has the length {channel_count}, but the channel "
                f"count of {', '.join(map(str, files.images))} is {len(image)}. An RGB image has "
                f"3 channels, and an RGBA image 4. A 4D image must be split into one file for "
                f"each channel."
            )
        if not np.isfinite(image).all():
            raise SunetppError(
                f"{' or '.join(map(str, files.images))} contains NaN or infinite values. Replace "
                f"them, for example with the background value."
            )
        if mask.shape != (1, *image.shape[1:]):
            raise SunetppError(
                f"{files.mask} has the shape {mask.shape}, expected {(1, *image.shape[1:])}. Save "
                f"it with one channel, on the grid of its image."
            )
        if not np.allclose(spacings[0], spacings[1]):
            raise SunetppError(
                f"{files.mask} has the spacing {spacings[0]}, but its image has {spacings[1]}. "
                f"Save it with the geometry of its image."
            )
        values = np.unique(mask[mask != 0]).tolist()
        _validate_mask_values(files, values, declared)
        return bool(set(values) - {snapshot.dataset_json["labels"].get("ignore")})

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        has_foreground = list(pool.map(validate_case, snapshot.cases.values()))
    if not any(has_foreground):
        raise SunetppError(f"No mask of {dataset.name} contains a foreground label.")


def _validate_mask_values(files: CaseFiles, values: Collection[float], declared: set[int]) -> None:
    if undeclared := sorted(set(values) - declared):
        raise SunetppError(
            f'{files.mask} contains the value {undeclared[0]:g}, but "labels" in dataset.json '
            f"declares only {', '.join(map(str, sorted(declared)))}. Correct the mask, or declare "
            f"the value."
        )
