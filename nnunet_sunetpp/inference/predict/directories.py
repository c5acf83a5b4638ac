"""Classifies the contents of an input directory as scans or masks."""

import os
from functools import cached_property
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.scans.dicom_masks import count_mask_images
from nnunet_sunetpp.imaging.scans.listing import is_dicom_candidate, list_entries
from nnunet_sunetpp.imaging.scans.names import IMAGE_WORDS, MASK_WORDS, split_words
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file
from nnunet_sunetpp.imaging.volumes.label_files import has_mask_values
from nnunet_sunetpp.storage.predictions import MANIFEST_DIRECTORY


class InputDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.problem = path, ""
        try:
            paths = list_entries(path)
        except SunetppError as error:  # An unreadable directory fails only its case.
            paths, self.problem = [], str(error)
        self.files = [entry for entry in paths if not entry.is_dir()]
        volumes = list(filter(is_volume_file, self.files))
        self.masks = [file for file in volumes if is_named_as_mask(get_image_stem(file))]
        self.scans = [file for file in volumes if not is_named_as_mask(get_image_stem(file))]
        self.children = []
        for child in (entry for entry in paths if entry.is_dir()):
            if os.path.exists(child / MANIFEST_DIRECTORY):  # noqa: PTH110
                continue
            subdirectory = InputDirectory(child)
            if is_named_as_mask(child.name) and not subdirectory.has_confirmed_scans():
                self.masks += (
                    subdirectory.scans + subdirectory.masks + [child] * bool(subdirectory.studies)
                )
            else:
                self.children.append(subdirectory)

    def is_one_study(self) -> bool:
        if self.direct_study:
            return True
        if len(self.studies) != 1 or self.has_other_scans:
            return False
        # If a subdirectory is named after the patient ID, name the case as in a larger cohort.
        ((patient, _),) = self.studies
        return not any(child.path.name == patient for child in self.children)

    def has_confirmed_scans(self) -> bool:
        """Whether a file's type and values identify a scan, even in a directory named as masks."""
        images = (file for file in self.scans if get_image_stem(file).casefold() in IMAGE_WORDS)
        if not all(map(is_label_file, images)):
            return True
        if self.direct_study and not count_mask_images(
            list(filter(is_dicom_candidate, self.files))
        ):
            return True
        return any(child.has_confirmed_scans() for child in self.children)

    @cached_property
    def has_other_scans(self) -> bool:
        in_subdirectories = any(child.has_other_scans for child in self.children)
        return not self.direct_study and (bool(self.scans) or in_subdirectories)

    @cached_property
    def studies(self) -> set[tuple[str, str]]:
        direct_studies = {self.direct_study} if self.direct_study else set()
        return direct_studies.union(*(child.studies for child in self.children))

    @cached_property
    def direct_study(self) -> tuple[str, str] | None:
        """The patient ID and study UID of the first DICOM image directly in this directory."""
        for file in (file for file in self.files if not is_volume_file(file)):
            try:
                with wrap_read_errors(file):
                    if not is_dicom_candidate(file):
                        continue
                    header = read_dataset(file)
                    if "Rows" in header and header.get("Modality") not in ("SEG", "RTDOSE"):
                        return str(header.get("PatientID")), str(header.get("StudyInstanceUID"))
            except SunetppError:
                continue
        return None


def is_named_as_mask(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(split_words(name))


def is_label_file(file: Path) -> bool:
    try:
        return not get_image_stem(file).endswith("_0000") and has_mask_values(file)
    except SunetppError:  # The error is reported when the case is read.
        return False
