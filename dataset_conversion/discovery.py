"""Discovers cases in one directory per patient, or in flat image and label directories."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from nnunet_sunetpp.dataset_conversion.annotation_candidates import find_annotation_candidates
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Discovery
from nnunet_sunetpp.imaging.scans.listing import (
    is_data_candidate,
    list_entries,
    list_files_recursively,
)
from nnunet_sunetpp.imaging.scans.names import IMAGE_WORDS, MASK_WORDS, split_words
from nnunet_sunetpp.imaging.scans.slice_image_masks import is_slice_image
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file

_CHANNEL_SUFFIX = re.compile(r"_000\d$")


def discover_patients(source: Path) -> Discovery:
    directories = [entry for entry in list_entries(source) if entry.is_dir()]
    image_directories, mask_directories = (
        [
            directory
            for directory in directories
            if _has_name_in(directory, vocabulary) and _has_data_files(directory)
        ]
        for vocabulary in (IMAGE_WORDS, MASK_WORDS)
    )
    # DICOM files directly in an image directory are one patient's slices, not one case each.
    if (
        image_directories
        and mask_directories
        and any(e.is_dir() or is_volume_file(e) for f in image_directories for e in list_entries(f))
    ):
        other_directories = [
            directory
            for directory in directories
            if directory not in image_directories + mask_directories
        ]
        return _discover_flat_layout(source, image_directories, mask_directories, other_directories)
    if image_directories or mask_directories or not directories:
        directories = [source]
    discovery = Discovery()
    for directory in directories:
        is_data = {file: is_data_candidate(file) for file in list_files_recursively(directory)}
        if files := tuple(file for file in is_data if is_data[file]):
            other_files = tuple(file for file in is_data if not is_data[file])
            discovery.cases.append(
                CaseSource(
                    directory.name,
                    len(discovery.cases) + 1,
                    directory,
                    unclassified_files=files,
                    other_files=other_files,
                )
            )
        else:
            discovery.skip_messages.append(f"{directory} holds no DICOM or volume file.")
    top_level_files = [
        e for e in list_entries(source) if not e.is_dir() and _has_candidate_data([e], source)
    ]
    if top_level_files and directories != [source]:
        discovery.skip_messages.append(
            f"{len(top_level_files)} files, such as {top_level_files[0]}, are not inside a "
            "patient's folder."
        )
    return discovery


def _has_name_in(directory: Path, vocabulary: frozenset[str]) -> bool:
    return directory.name.lower().removesuffix("tr") in vocabulary


def _has_data_files(directory: Path) -> bool:
    """2D image files, such as PNG, count as data only if ``directory`` is a mask directory."""
    is_mask_directory = _has_name_in(directory, MASK_WORDS)
    return any(
        (is_mask_directory and is_slice_image(file)) or is_data_candidate(file)
        for file in list_files_recursively(directory)
    )


def _discover_flat_layout(
    source: Path,
    image_directories: list[Path],
    mask_directories: list[Path],
    other_directories: list[Path],
) -> Discovery:
    discovery = Discovery(
        skip_messages=[
            f"{directory} is not a folder of images or of labels."
            for directory in other_directories
        ]
    )
    scans = [entry for directory in image_directories for entry in _list_data_entries(directory)]
    scan_keys = {key for scan in scans for key in _list_candidate_keys(scan)}
    annotations = []
    for entry in (entry for directory in mask_directories for entry in list_entries(directory)):
        # A directory that matches no case is treated as a class directory, with one mask per case.
        is_class_directory = entry.is_dir() and _get_case_key(entry.name) not in scan_keys
        annotations += list_entries(entry) if is_class_directory else [entry]
    full_scan_keys = {_get_case_key(get_image_stem(scan)) for scan in scans}
    masks_by_case = _group_by_case(annotations, full_scan_keys)
    images_by_case = _group_by_case(scans, masks_by_case)
    masks_without_image = [
        paths for key, paths in masks_by_case.items() if key not in images_by_case
    ]
    unpaired = [paths[0] for paths in masks_without_image if _has_candidate_data(paths, source)]
    discovery.skip_messages += [f"{path} has no image." for path in unpaired]
    for key, paths in images_by_case.items():
        case_masks = masks_by_case.get(key, [])
        full_name_masks = [
            mask
            for mask in case_masks
            if mask.parent in mask_directories and _get_case_key(get_image_stem(mask)) == key
        ]
        error_message = ""
        if unpaired and not case_masks:
            error_message = (
                f"No annotation is named like {paths[0]}, and no image like {unpaired[0]}."
            )
        discovery.cases.append(
            CaseSource(
                name=get_image_stem(
                    (full_name_masks if len(paths) > 1 and full_name_masks else paths)[0]
                ),
                number=len(discovery.cases) + 1,
                root=source,
                images=_list_data_files(paths),
                masks=_list_data_files(case_masks),
                other_files=tuple(
                    file
                    for path in case_masks
                    for file in list_files_recursively(path)
                    if not is_data_candidate(file)
                ),
                label_maps=tuple(filter(is_volume_file, full_name_masks)),
                error_message=error_message
                and f"{error_message} Give each image and its annotation the same name.",
            )
        )
    return discovery


def _has_candidate_data(paths: list[Path], source: Path) -> bool:
    files = [file for path in paths for file in list_files_recursively(path)]
    return any(map(is_data_candidate, files)) or any(
        find_annotation_candidates(files, source, lambda _: False)
    )


def _group_by_case(paths: list[Path], counterpart_keys: Collection[str]) -> dict[str, list[Path]]:
    cases: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        keys = _list_candidate_keys(path)
        cases[next((key for key in keys if key in counterpart_keys), keys[0])].append(path)
    return dict(cases)


def _list_candidate_keys(path: Path) -> list[str]:
    """Return the full name, then the name without a channel, sequence or class suffix."""
    parts = _get_case_key(get_image_stem(path)).split()
    prefix_lengths = [
        n for n in range(len(parts) - 1, 0, -1) if parts[n - 1].isdecimal() and parts[n].isalpha()
    ]
    unsuffixed = _get_case_key(_CHANNEL_SUFFIX.sub("", get_image_stem(path)))
    return [" ".join(parts), unsuffixed, *(" ".join(parts[:n]) for n in prefix_lengths)]


def _list_data_entries(directory: Path) -> list[Path]:
    return [
        entry for entry in list_entries(directory) if entry.is_dir() or is_data_candidate(entry)
    ]


def _get_case_key(name: str) -> str:
    return " ".join(word for word in split_words(name) if word not in IMAGE_WORDS | MASK_WORDS)


def _list_data_files(paths: list[Path]) -> tuple[Path, ...]:
    return tuple(
        file for path in paths for file in list_files_recursively(path) if is_data_candidate(file)
    )
