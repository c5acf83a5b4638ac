"""Classifies each annotation file of a case as a label map or as named structures."""

import re
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import numpy as np

from nnunet_sunetpp.dataset_conversion.inventory import Inventory
from nnunet_sunetpp.dataset_conversion.labelling import Labeller
from nnunet_sunetpp.dataset_conversion.mask_files import (
    MaskFile,
    extract_structure_name,
    make_mask_roi,
    read_segment_rois,
)
from nnunet_sunetpp.dataset_conversion.request import CaseSource
from nnunet_sunetpp.dataset_conversion.selection import Selection
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import (
    has_same_voxels,
    is_placeholder,
)
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.scans.channels import ScanSource
from nnunet_sunetpp.imaging.scans.choice import describe_choice
from nnunet_sunetpp.imaging.scans.names import normalize_name
from nnunet_sunetpp.imaging.volumes.files import get_image_stem
from nnunet_sunetpp.imaging.volumes.label_files import count_labels, read_segment_headers

_GENERIC_NAME = re.compile(r"(all)?(lesions|tumou?rs|organs|oars)?\d*")
_FORMAT_WORDS = {"dicom", "dcm", "png", "slices", "labelled", "labeled", "ground", "truth"}


@dataclass
class CaseAnnotations:
    source: CaseSource
    inventory: Inventory
    selection: Selection
    labeller: Labeller

    def build_label_map(self, grid: Grid) -> Volume:
        """Return the labels on ``grid``, or on the mask's grid if only its header is valid."""
        selection, labeller = self.selection, self.labeller
        files = [*(annotation.path for annotation in selection.annotations), *selection.mask_files]
        labeller.choices.append(
            f"from: {', '.join(describe_choice(file, self.source.root) for file in files)}"
        )
        structures = [
            structure for annotation in selection.annotations for structure in annotation.structures
        ]
        for path in selection.mask_files:
            name = self._infer_structure_name(path)
            if read_segment_headers(path):
                structures += read_segment_rois(path, labeller.warnings)
            elif len(files) == 1 and (mask := self._try_read_label_map(path, name)):
                names = path.relative_to(self.source.root).parent.parts
                labeller.check_name_matches_values(
                    mask, [get_image_stem(path), *names, self.source.name]
                )
                if self._should_use_mask_geometry(selection.annotated_scan, grid, mask.volume.grid):
                    grid = mask.volume.grid
                    labeller.warnings.append(
                        "The image had a placeholder header, so the mask's geometry was used for "
                        "it."
                    )
                return Volume(labeller.from_label_map(mask, grid), grid)
            elif name:
                structures.append(make_mask_roi(path, name, self._read_mask_file))
            else:
                raise SunetppError(
                    f"{path} looks like a whole label map, but it is one of {len(files)} "
                    f"annotations. Pick one, as in --annotation "
                    f"{quote(f'{self.source.name}={path.name}')}."
                )
        return Volume(labeller.from_structures(structures, grid), grid)

    def _read_mask_file(self, path: Path) -> MaskFile:
        volume = self.inventory.read_mask(path, self.selection.channels, self.labeller.warnings)
        return MaskFile(path, volume, count_labels(volume.array, path))

    def _infer_stack_name(self, path: Path) -> str:
        """Name a mask with one file per slice after those files or after a parent directory."""
        directory_names = reversed(path.relative_to(self.source.root).parent.parts)
        names = [*self.inventory.stacks[path].names, *directory_names]
        word_lists = (extract_structure_name(name, [self.source.name]).split() for name in names)
        cleaned_names = [
            " ".join(word for word in name_words if word not in _FORMAT_WORDS)
            for name_words in word_lists
        ]
        specific_names = [
            name for name in cleaned_names if not _GENERIC_NAME.fullmatch(normalize_name(name))
        ]
        known_names = (
            n
            for n in (*specific_names, *names)
            if not n.isdecimal() and self.labeller.is_known_name(n)
        )
        return next(known_names, specific_names[0] if specific_names else "")

    def _infer_structure_name(self, path: Path) -> str:
        if path in self.source.label_maps:
            return ""
        if path in self.inventory.stacks:
            return self._infer_stack_name(path)
        scan_names = [
            get_image_stem(scan) for scan in self.selection.channels if isinstance(scan, Path)
        ]
        name = extract_structure_name(get_image_stem(path), [self.source.name, *scan_names])
        if _GENERIC_NAME.fullmatch(normalize_name(name)):
            directory_names = reversed(path.relative_to(self.source.root).parent.parts)
            # A numeric directory name can be a case or visit number instead of a label value.
            non_numeric_names = (
                directory_name
                for directory_name in directory_names
                if not directory_name.isdecimal()
            )
            return next(filter(self.labeller.is_label_name, non_numeric_names), name)
        return get_image_stem(path) if self.labeller.is_label_name(get_image_stem(path)) else name

    def _try_read_label_map(self, path: Path, name: str) -> MaskFile | None:
        """Read a case's only mask as a label map. Return ``None`` if it is one structure."""
        if _GENERIC_NAME.fullmatch(normalize_name(name)):
            return self._read_mask_file(path)
        if self.labeller.is_label_name(name) or path in self.source.masks:
            return None
        mask = self._read_mask_file(path)
        declares_255 = any(255 in label.values for label in self.labeller.labels)
        is_binary = list(mask.counts) == [1] or (list(mask.counts) == [255] and not declares_255)
        return None if is_binary else mask

    def _should_use_mask_geometry(
        self, scan: ScanSource, image_grid: Grid, mask_grid: Grid
    ) -> bool:
        if (
            isinstance(scan, Series)
            or image_grid.size != mask_grid.size
            or has_same_voxels(image_grid, mask_grid)
        ):
            return False
        if self.labeller.preset.has_false_spacing(image_grid):
            return not np.allclose(mask_grid.spacing_mm, 1)
        return is_placeholder(image_grid, mask_grid.spacing_mm) and not is_placeholder(
            mask_grid, image_grid.spacing_mm
        )
