"""Builds one label map from a case's annotations, and reports each unused ROI or mask value."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from shlex import quote

import numpy as np

from nnunet_sunetpp.dataset_conversion.labels import Label
from nnunet_sunetpp.dataset_conversion.mask_files import MaskFile
from nnunet_sunetpp.dataset_conversion.request import Options, Preset
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Roi
from nnunet_sunetpp.imaging.geometry import Grid
from nnunet_sunetpp.imaging.nesting import detect_nesting
from nnunet_sunetpp.imaging.scans.names import is_name_match, list_phrases
from nnunet_sunetpp.imaging.volumes.label_files import format_value_counts
from nnunet_sunetpp.storage.structures import StructureEvidence

_UINT8_MAX = 255


@dataclass
class Labeller:
    """``choices`` contains source names, which can identify patients. ``warnings`` does not.

    Building a label map also sets ``evidence``, and the names of the ``unannotated`` labels.
    """

    preset: Preset
    labels: Sequence[Label]
    options: Options
    choices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unannotated: list[str] = field(default_factory=list)
    evidence: StructureEvidence = field(default_factory=StructureEvidence)

    def is_label_name(self, name: str) -> bool:
        return any(label.match([name]) for label in self.labels) or any(
            is_name_match(name, part)
            for label in self.labels
            for roi in label.rois
            for part in roi.split("+")
        )

    def is_known_name(self, name: str) -> bool:
        """Whether ``name`` matches one of ``labels`` or of ``preset.context``."""
        return self.is_label_name(name) or any(
            label.has_name(name) for label in self.preset.context
        )

    def from_label_map(self, mask: MaskFile, grid: Grid) -> np.ndarray:
        value_mapping = {
            v: n
            for n, label in enumerate(self.labels, 1)
            for v in self.preset.resolve_mask_values(label)
        }
        value_mapping = {
            value: number for value, number in value_mapping.items() if not self._is_ignored(value)
        }
        preset_values = {v for label in self.preset.context for v in label.values}
        if preset_values:
            preset_values |= {v for label in self.preset.labels for v in label.values}
            self._check_labels_have_values()
        has_only_255 = list(mask.counts) == [_UINT8_MAX] and _UINT8_MAX not in value_mapping
        has_only_ones = list(mask.counts) == [1] and not self.preset.resolve_mask_values(
            self.labels[0]
        )
        if len(self.labels) == 1 and (has_only_255 or has_only_ones):
            value_mapping = dict.fromkeys(mask.counts, 1)
            self.warnings.append(f"A binary mask was read as {self.labels[0].name}.")
        dropped = {v: n for v, n in mask.counts.items() if v not in value_mapping}
        undeclared = {
            v: n for v, n in dropped.items() if v not in preset_values and not self._is_ignored(v)
        }
        if undeclared:
            value = next(iter(undeclared))
            raise SunetppError(
                f"{mask.path} holds {format_value_counts(undeclared)}, which no label declares. "
                f"Declare each with --label NAME={value}, or drop it with --ignore-roi {value}."
            )
        missing_labels = []
        for number, label in enumerate(self.labels, 1):
            if label_values := [
                str(value) for value in mask.counts if value_mapping.get(value) == number
            ]:
                self.choices.append(f"{label.name} <- value {' + '.join(label_values)}")
            else:
                missing_labels.append(label)
        self._check_missing_labels(
            missing_labels, format_value_counts(mask.counts) if mask.counts else "nothing"
        )
        if dropped:
            self.choices.append(f"not used: {format_value_counts(dropped)}")
        return mask.map_to_grid(grid, value_mapping, self.warnings)

    def _check_labels_have_values(self) -> None:
        for label in self.labels:
            if not self.preset.resolve_mask_values(label):
                preset_labels = (*self.preset.context, *self.preset.labels)
                choices = " or ".join(
                    f"{preset_label.value} for the {preset_label.name}"
                    for preset_label in preset_labels
                )
                raise SunetppError(f"--label {label.name} names no mask value. Give it {choices}.")

    def check_name_matches_values(self, mask: MaskFile, names: Sequence[str]) -> None:
        """Raise if ``names`` imply a label whose value is absent from ``mask``.

        An example is cyst_02.nii.gz with only the value 1, which is liver cancer in the preset.
        ``names[0]`` is the file's stem.
        """
        if self.options.labels or not self.preset.has_lesions or not mask.counts:
            return
        name_phrases = {phrase for name in names for phrase in list_phrases(name)}
        named_labels = [label for label in self.labels if any(map(label.has_name, name_phrases))]
        # A stem with a digit, such as liver_07, is a case name and not a structure name.
        if not named_labels and not re.search(r"\d", names[0]) and set(mask.counts) <= {1, 2}:
            named_labels = [
                context_label
                for context_label in self.preset.context
                if any(map(context_label.has_name, list_phrases(names[0])))
            ]
        if named_labels and not any(label.value in mask.counts for label in named_labels):
            raise SunetppError(
                f"The name of {mask.path} says {named_labels[0].name}, but it holds "
                f"{format_value_counts(mask.counts)}, and those mean something else. Say what each "
                "value is with --label NAME=VALUE."
            )

    def from_structures(self, structures: Sequence[Roi], grid: Grid) -> np.ndarray:
        if ignored := [structure for structure in structures if self._is_ignored(structure.name)]:
            self.choices.append(f"ignored: {_format_roi_names(ignored)}")
        nonempty_rois = [roi for roi in structures if roi.draw and roi not in ignored]
        if empty := [f'"{roi.name}" ({roi.empty_reason})' for roi in structures if not roi.draw]:
            self.choices.append(f"skipped: {', '.join(empty)}")
            self.warnings.append(f"{len(empty)} empty, point or open ROIs were skipped.")
        available_rois = (
            ", ".join([*(f'"{structure.name}"' for structure in nonempty_rois), *empty])
            or "nothing"
        )
        label_by_roi: dict[Roi, Label] = {}
        voxel_indices: dict[int, np.ndarray] = {}
        for number, label in enumerate(self.labels, 1):
            matching_roi_groups = [
                [nonempty_rois[i] for i in group]
                for group in label.match([roi.name for roi in nonempty_rois])
            ]
            self._check_merge_complete(label, matching_roi_groups, nonempty_rois)
            for structure in (structure for group in matching_roi_groups for structure in group):
                if label_by_roi.setdefault(structure, label) is not label:
                    raise SunetppError(
                        f'"{structure.name}" fits both {label_by_roi[structure].name} and '
                        f"{label.name}. Give each its exact name with --label."
                    )
                self.evidence.terminologies.setdefault(label.name, structure.terminology)
            voxel_indices[number] = self._compute_voxel_indices(label, matching_roi_groups, grid)
        if unreviewed := [roi for roi in label_by_roi if roi.is_unreviewed()]:
            self.choices.append(f"automatic and unedited: {_format_roi_names(unreviewed)}")
        missing_labels = [
            label for n, label in enumerate(self.labels, 1) if not len(voxel_indices[n])
        ]
        self._check_missing_labels(missing_labels, available_rois)
        self._check_unused_rois(
            [roi for roi in nonempty_rois if roi not in label_by_roi],
            has_all_labels=not missing_labels,
        )
        return self._compose_label_map(voxel_indices, grid)

    def _compute_voxel_indices(
        self, label: Label, matching_roi_groups: list[list[Roi]], grid: Grid
    ) -> np.ndarray:
        """Return flat indices, so that memory scales with the structure and not the scan."""
        if len(matching_roi_groups) > 1 and not self.preset.has_lesions:
            raise _make_ambiguous_match_error(label, matching_roi_groups)
        group_indices = [self._rasterize_rois(group, grid) for group in matching_roi_groups]
        merged = _merge_indices(group_indices)
        if not all(map(len, group_indices)):
            self.warnings.append(
                f"A structure of {label.name} is empty, or holds no voxel's centre."
            )
        # Separate lesions of one class are merged. An overlap above 25% is an ambiguous match.
        if len(group_indices) > 1:
            unique_indices, counts = np.unique(np.concatenate(group_indices), return_counts=True)
            overlapping_indices = unique_indices[counts > 1]
            if any(
                np.isin(indices, overlapping_indices).sum() > len(indices) / 4
                for indices in group_indices
            ):
                raise _make_ambiguous_match_error(label, matching_roi_groups)
        if matching_roi_groups:
            merged_rois = [roi for group in matching_roi_groups for roi in group]
            self.choices.append(f"{label.name} <- {_format_roi_names(merged_rois, ' + ')}")
        return merged

    def _rasterize_rois(self, structures: list[Roi], grid: Grid) -> np.ndarray:
        return _merge_indices(
            [np.flatnonzero(roi.draw(grid, self.warnings)) for roi in structures if roi.draw]
        )

    def _check_merge_complete(
        self, label: Label, matching_roi_groups: list[list[Roi]], nonempty_rois: list[Roi]
    ) -> None:
        for roi in () if matching_roi_groups else label.rois:
            if partial_matches := [
                structure
                for structure in nonempty_rois
                for part in roi.split("+")
                if is_name_match(structure.name, part)
            ]:
                raise SunetppError(
                    f'{label.name} should merge several ROIs, including "{roi}", but only '
                    f"{_format_roi_names(partial_matches)} is there. If that is the whole "
                    "structure, add it as an alternative: --label "
                    f"{quote(f'{label.name}={roi},{partial_matches[0].name}')}."
                )

    def _check_missing_labels(self, missing_labels: list[Label], available_rois: str) -> None:
        names, patterns = [label.name for label in missing_labels], self.options.allow_missing
        required_names = [n for n in names if not any(is_name_match(n, p) for p in patterns)]
        self.unannotated = required_names if self.options.partial else []
        if self.preset.has_lesions:
            return
        has_any_label = len(required_names) < len(self.labels)
        if required_names and not (self.options.partial and has_any_label):
            raise SunetppError(
                f"It lacks {', '.join(required_names)}. It has {available_rois}. Name each label's "
                "ROIs with --label. If an organ is truly absent, add --allow-missing "
                f"{quote(required_names[0])}."
                + " If it was not contoured, add --partial."
                * has_any_label
            )
        self.warnings += [
            f"{name} is missing. --allow-missing accepts this, so its area counts as background."
            for name in names
            if name not in required_names
        ]

    def _check_unused_rois(self, unused_rois: list[Roi], has_all_labels: bool) -> None:
        if unused_rois:
            self.choices.append(f"not used: {_format_roi_names(unused_rois)}")
        unknown = [
            structure
            for structure in unused_rois
            if not any(
                context_label.has_name(structure.name) for context_label in self.preset.context
            )
        ]
        # _check_missing_labels detects a misnamed organ, but not a misnamed lesion.
        is_explicit = self.options.labels and not self.preset.refuses_unknown_rois
        if unknown and self.preset.has_lesions and not (is_explicit and has_all_labels):
            name = unknown[0].name
            raise SunetppError(
                f"No label takes {_format_roi_names(unknown)}, which may be a lesion. Assign it to "
                f"a label with --label {quote(f'NAME={name}')}, or leave it out with --ignore-roi "
                f"{quote(name)}."
            )

    def _is_ignored(self, name: object) -> bool:
        return any(is_name_match(str(name), pattern) for pattern in self.options.ignore_rois)

    def _compose_label_map(self, voxel_indices: dict[int, np.ndarray], grid: Grid) -> np.ndarray:
        """Assign overlapping voxels to the smaller label, which preserves nested labels."""
        label_map = np.zeros(math.prod(grid.shape), np.uint8)
        names = dict(enumerate((label.name for label in self.labels), 1))
        overlaps: dict[tuple[int, int], int] = {}
        for number in sorted(voxel_indices, key=lambda number: -len(voxel_indices[number])):
            counts = enumerate(np.bincount(label_map[voxel_indices[number]])[1:], 1)
            overlaps |= {(larger, number): count for larger, count in counts if count}
            label_map[voxel_indices[number]] = number
        nesting = detect_nesting(label_map.reshape(grid.shape), voxel_indices)
        self.evidence.nesting = {(names[a], names[b]): flag for (a, b), flag in nesting.items()}
        self.warnings += [
            f"{names[smaller]} and {names[larger]} overlap in {count:,} voxels. Those voxels were "
            f"given to the smaller structure, {names[smaller]}."
            for (larger, smaller), count in overlaps.items()
            if not nesting.get((larger, smaller))
        ]
        for number, indices in voxel_indices.items():
            if len(indices) and not (label_map[indices] == number).any():
                raise SunetppError(
                    f"Other labels cover all of {names[number]}. Check the ROIs, or leave one of "
                    f"them out of --label."
                )
        return label_map.reshape(grid.shape)


def _merge_indices(index_arrays: list[np.ndarray]) -> np.ndarray:
    return (
        index_arrays[0]
        if len(index_arrays) == 1
        else np.unique(np.concatenate([*index_arrays, np.zeros(0, int)]))
    )


def _format_roi_names(structures: Sequence[Roi], separator: str = ", ") -> str:
    return separator.join(f'"{structure.name}"' for structure in structures)


def _make_ambiguous_match_error(label: Label, matching_roi_groups: list[list[Roi]]) -> SunetppError:
    ambiguous_matches = list(
        dict.fromkeys(structure for group in matching_roi_groups for structure in group)
    )
    first, second = ambiguous_matches[:2]
    locations = (f"{_format_roi_names([roi])} in {roi.path.name}" for roi in ambiguous_matches)
    return SunetppError(
        f"Several ROIs match {label.name}: {', '.join(locations)}. Give the exact name, as "
        f"in --label {quote(f'{label.name}={first.name}')}; merge them, as in --label "
        f"{quote(f'{label.name}={first.name}+{second.name}')}; or pick a file with --annotation."
    )
