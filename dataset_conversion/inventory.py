"""Classifies the files of a case as scans or annotations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from shlex import quote

from nnunet_sunetpp.dataset_conversion.annotation_candidates import (
    find_annotation_candidates,
    is_named_as_mask,
)
from nnunet_sunetpp.dataset_conversion.request import CaseSource
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Annotation
from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import ScanSource
from nnunet_sunetpp.imaging.scans.dicom_masks import DicomMask, classify_dicom
from nnunet_sunetpp.imaging.scans.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    is_name_match,
    normalize_name,
    split_words,
)
from nnunet_sunetpp.imaging.scans.slice_image_masks import (
    LOSSY_EXTENSIONS,
    SliceImageMask,
    group_slice_images,
    is_mask_like,
    is_slice_image,
)
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file
from nnunet_sunetpp.imaging.volumes.label_files import (
    has_mask_values,
    read_segment_headers,
    read_segmentation,
)


@dataclass
class Inventory:
    """``mask_files`` includes the keys of ``stacks`` (masks with one file per slice) and
    ``unsupported_files`` (possible annotations in an unsupported format)."""

    scans: list[ScanSource] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    mask_files: list[Path] = field(default_factory=list)
    stacks: dict[Path, SliceImageMask | DicomMask] = field(default_factory=dict)
    unsupported_files: list[Path] = field(default_factory=list)
    patient_id: str = ""

    def read_mask(self, path: Path, channels: Sequence[ScanSource], warnings: list[str]) -> Volume:
        if path in self.stacks:
            return self.stacks[path].read(channels, self.scans, warnings)
        return read_segmentation(path, warnings).volume

    def check_formats_supported(self, selected_paths: Sequence[Path]) -> None:
        if unsupported_paths := sorted(set(self.unsupported_files).intersection(selected_paths)):
            path_list = ", ".join(map(str, unsupported_paths[:20])) + ", and more" * (
                len(unsupported_paths) > 20
            )
            raise SunetppError(
                f"{path_list} could hold annotations, in an unsupported format. Save such masks as "
                "NIfTI or NRRD. To leave a file out, add --ignore-roi "
                f"{quote(unsupported_paths[0].name)}, or pick the annotations to use with "
                "--annotation."
            )


def build_inventory(
    source: CaseSource, is_label_name: Callable[[str], bool], ignore_patterns: Sequence[str]
) -> Inventory:
    """Omit files that match ``ignore_patterns``, except scans and masks in volumes or DICOM."""
    inventory = Inventory()
    inventory.scans += [path for path in source.images if is_volume_file(path)]
    inventory.mask_files += filter(is_volume_file, source.masks)
    for path in filter(is_volume_file, source.unclassified_files):
        (inventory.mask_files if _is_mask(path, source.root) else inventory.scans).append(path)
    files = (*source.images, *source.masks, *source.unclassified_files)
    has_mask_name = partial(is_named_as_mask, root=source.root, is_label_name=is_label_name)
    dicom_files = [path for path in files if not is_volume_file(path)]
    dicom = classify_dicom(dicom_files, source.root, bool(inventory.scans), has_mask_name)
    inventory.scans[:0] = dicom.scans
    inventory.stacks |= {mask.path: mask for mask in dicom.masks}
    for path, header in dicom.annotations:
        reader = read_seg if "SegmentSequence" in header else read_rtstruct
        inventory.annotations.append(reader(path, header, dicom.scans))
    patient_ids = [
        *dicom.patient_ids,
        *(annotation.patient_id for annotation in inventory.annotations),
    ]
    inventory.patient_id = next(filter(None, patient_ids), "")

    def is_included(path: Path) -> bool:
        return not any(is_name_match(path.name, pattern) for pattern in ignore_patterns)

    candidates = find_annotation_candidates(source.other_files, source.root, is_label_name)
    included_candidates = list(filter(is_included, candidates))
    inventory.unsupported_files = [
        candidate
        for candidate in (*dicom.unread, *included_candidates)
        if is_included(candidate) and not is_slice_image(candidate)
    ]
    for pictures in group_slice_images(filter(is_slice_image, included_candidates)):
        file_extension = pictures.path.suffix.lower()
        if len(pictures.files) == 1 and file_extension.startswith(
            ".tif"
        ):  # May be a multi-page TIFF.
            inventory.unsupported_files.append(pictures.path)
        elif has_mask_name(pictures.path) or all(map(is_mask_like, pictures.files)):
            if file_extension in LOSSY_EXTENSIONS:
                inventory.unsupported_files.append(pictures.path)
            else:
                inventory.stacks[pictures.path] = pictures
    inventory.mask_files += [*inventory.stacks, *inventory.unsupported_files]
    return inventory


def _is_mask(path: Path, root: Path) -> bool:
    """Classify ``path`` by its name if that is unambiguous, or else by its voxel values."""
    name_words = {word for word in split_words(get_image_stem(path)) if not word.isdecimal()}
    if name_words & MASK_WORDS or read_segment_headers(path):
        return True
    if (name_words and name_words <= IMAGE_WORDS) or normalize_name(
        path.relative_to(root).parent.name
    ) in IMAGE_WORDS:
        return False
    return has_mask_values(path)
