"""Reads one case into channels and a label map on one grid."""

from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_sunetpp.dataset_conversion.case_annotations import CaseAnnotations
from nnunet_sunetpp.dataset_conversion.inventory import Inventory, build_inventory
from nnunet_sunetpp.dataset_conversion.labelling import Labeller
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Request
from nnunet_sunetpp.dataset_conversion.selection import Selection, select_inputs
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import (
    align_labels,
    count_voxels_outside,
    has_placeholder_for,
    has_same_voxels,
)
from nnunet_sunetpp.imaging.dicom.annotations import Annotation
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.modality import PetUnit, has_hounsfield_units, is_ct, parse_modalities
from nnunet_sunetpp.imaging.regularization import (
    GridRegularization,
    resample_labels_to_regular_grid,
    resample_to_regular_grid,
)
from nnunet_sunetpp.imaging.scans.channels import ScanSource, align_channel, read_channel
from nnunet_sunetpp.imaging.scans.choice import describe_choice
from nnunet_sunetpp.imaging.scans.names import split_words
from nnunet_sunetpp.storage.documents import compute_file_digest
from nnunet_sunetpp.storage.structures import StructureEvidence

_MODALITY_NAMES = {"CT": "CT", "MR": "MRI", "PT": "PET", "NM": "NM", "US": "US"}


@dataclass
class LoadedCase:
    """Volumes in RAS order. ``labels`` is ``None`` for an unlabelled test case.

    ``modality`` is that of the annotated channel. ``pet_units`` has an empty string for each
    channel that is not a PET series. ``annotation_usage`` maps the checksum of each RTSTRUCT and
    SEG to whether it was used.
    """

    channels: list[Volume]
    labels: Volume | None
    modality: str
    channel_modalities: list[str]
    pet_units: list[str]
    patient_id: str
    spacing_is_known: bool
    unannotated: list[str]
    evidence: StructureEvidence
    annotation_usage: dict[str, bool]


@dataclass
class CaseLoader:
    """Appends to ``choices`` and ``warnings``, which remain available if ``load`` raises."""

    source: CaseSource
    request: Request
    choices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def load(self) -> LoadedCase:
        if self.source.error_message:
            raise SunetppError(self.source.error_message)
        request, options = self.request, self.request.options
        labeller = Labeller(request.preset, request.labels, options, self.choices, self.warnings)
        inventory = build_inventory(self.source, labeller.is_label_name, options.ignore_rois)
        selection = select_inputs(self.source, inventory, request, self.warnings)
        inventory.check_formats_supported(selection.mask_files)
        channel_names = list(options.channels) or ["image"]
        for name, scan in zip(channel_names, selection.channels, strict=True):
            self.choices.append(f"{name}: {describe_choice(scan, self.source.root)}")
        all_inputs: list[ScanSource | Annotation] = [
            *inventory.scans,
            *inventory.annotations,
            *inventory.mask_files,
        ]
        used_inputs = [*selection.channels, *selection.annotations, *selection.mask_files]
        if unused := [
            describe_choice(entry, self.source.root)
            for entry in all_inputs
            if entry not in used_inputs
        ]:
            self.choices.append(f"skipped: {'; '.join(unused)}")
        pet_unit: PetUnit = "stored" if options.keep_pet_units else "SUV"
        scans = [read_channel(scan, self.warnings, pet_unit) for scan in selection.channels]
        if len(scans) > 1 and selection.mask_files and not selection.annotations:
            selection = replace(
                selection, annotated_scan=self._find_annotated_channel(inventory, selection, scans)
            )
        # The other channels are resampled to the grid of the annotated scan.
        is_channel = selection.annotated_scan in selection.channels
        reference_index = selection.channels.index(selection.annotated_scan) if is_channel else 0
        grid, labels = scans[reference_index].grid, None
        if not self.source.is_unlabelled_test:
            annotated_grid = (
                grid if is_channel else read_channel(selection.annotated_scan, self.warnings).grid
            )
            label_map = CaseAnnotations(
                self.source, inventory, selection, labeller
            ).build_label_map(annotated_grid)
            if is_channel:
                grid, labels = label_map.grid, resample_labels_to_regular_grid(label_map).array
            else:
                regular_grid = GridRegularization(grid).grid
                labels = align_labels(label_map, regular_grid, "the annotation", self.warnings)
        image = resample_to_regular_grid(Volume(scans[reference_index].array, grid), self.warnings)
        grid = image.grid
        arrays = [
            image.array
            if index == reference_index
            else self._align_channel(name, scan, grid, labels)
            for index, (name, scan) in enumerate(zip(channel_names, scans, strict=True))
        ]
        grid, spacing_is_known = self._apply_spacing_override(grid)
        modalities = list(map(self._detect_modality, channel_names, selection.channels, arrays))
        return LoadedCase(
            channels=[Volume(array, grid).to_ras() for array in arrays],
            labels=None if labels is None else Volume(labels, grid).to_ras(),
            modality=modalities[reference_index],
            channel_modalities=modalities,
            pet_units=[
                pet_unit if isinstance(scan, Series) and scan.modality == "PT" else ""
                for scan in selection.channels
            ],
            patient_id=inventory.patient_id,
            spacing_is_known=spacing_is_known,
            unannotated=labeller.unannotated,
            evidence=labeller.evidence,
            annotation_usage={
                compute_file_digest(annotation.path): annotation in selection.annotations
                for annotation in (*inventory.annotations, *selection.annotations)
            },
        )

    def _find_annotated_channel(
        self, inventory: Inventory, selection: Selection, scans: list[Volume]
    ) -> ScanSource:
        """Return the channel on the mask's grid, or else the one with the smallest voxels."""
        path = selection.mask_files[0]
        mask_grid = inventory.read_mask(path, selection.channels, warnings=[]).grid
        grids = dict(zip(selection.channels, (scan.grid for scan in scans), strict=True))
        if matching_scans := [
            scan for scan, grid in grids.items() if has_same_voxels(mask_grid, grid)
        ]:
            return matching_scans[0]
        matching_scans = [
            s
            for s, g in grids.items()
            if g.size == mask_grid.size and has_placeholder_for(mask_grid, g)
        ]
        if not all(grids[scan].matches(grids[matching_scans[0]]) for scan in matching_scans):
            raise SunetppError(
                f"{path} has a placeholder header, and fits several channels that have different "
                "positions. Save it again with the geometry of the scan that it was drawn on."
            )
        return min(matching_scans or grids, key=lambda scan: grids[scan].spacing_mm.prod())

    def _align_channel(
        self, name: str, scan: Volume, grid: Grid, labels: np.ndarray | None
    ) -> np.ndarray:
        array = align_channel(name, scan, grid, self.warnings)
        if labels is not None:
            cropped_labels = Volume(labels, grid).crop_to_nonzero()
            if cropped_labels.array.any():
                outside_fraction = count_voxels_outside(
                    cropped_labels, scan.grid
                ) / np.count_nonzero(cropped_labels.array)
                if outside_fraction > 0.5:
                    raise SunetppError(
                        f"Channel {name} misses {outside_fraction:.0%} of the labelled voxels. "
                        "Check that --channel picks the right scan, and that the scans are "
                        "registered."
                    )
                if outside_fraction:
                    self.warnings.append(
                        f"Channel {name} misses {outside_fraction:.1%} of the labelled voxels."
                    )
        return array

    def _apply_spacing_override(self, grid: Grid) -> tuple[Grid, bool]:
        if (override_mm := self.request.options.spacings_mm.get(self.source.name)) is not None:
            self.warnings.append(f"The spacing was set to {' × '.join(map(str, override_mm))} mm.")
            return Grid(grid.size, grid.origin_mm, grid.direction * override_mm), True
        if self.request.preset.has_false_spacing(grid):
            self.warnings.append(
                "Its 1 × 1 × 1 mm spacing is false, so its sizes in mm are unknown."
            )
            self.choices.append(f"give the true spacing with --spacing {self.source.name}=X,Y,Z")
            return grid, False
        return grid, True

    def _detect_modality(self, channel_name: str, scan: ScanSource, voxels: np.ndarray) -> str:
        """Use the DICOM tag, or else ``voxels``, ``channel_name``, the file name or the preset."""
        if isinstance(scan, Series) and scan.modality in _MODALITY_NAMES:
            return _MODALITY_NAMES[scan.modality]
        # In a file name, "pt" more often abbreviates "patient".
        file_words = set() if isinstance(scan, Series) else set(split_words(scan.name))
        is_pet_file = file_words & {"pet", "suv"} and not file_words & {"ct", "mr", "mri"}
        if has_hounsfield_units(voxels):
            return "CT"
        if is_pet_file or parse_modalities(channel_name) == {"PT"}:
            return "PET"
        return "CT" if is_ct(voxels, self.request.preset.modality or "") else "MRI"
