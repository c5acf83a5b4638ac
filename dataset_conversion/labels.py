"""The labels of a data set, and the structures and mask values that map to each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.names import is_name_match, normalize_name

MAX_LABELS = 255


@dataclass(frozen=True)
class Label:
    """``rois`` are alternatives. Each is a name or a mask value, or several joined by ``+``.

    A preset's label has instead a ``value`` in label maps, and a ``pattern`` for names without
    case and punctuation. ``exported_names`` match only if nothing else does.
    """

    name: str
    rois: tuple[str, ...] = ()
    value: int | None = None
    pattern: str | None = None
    exported_names: tuple[str, ...] = ()

    @property
    def values(self) -> list[int]:
        parts = (part.strip() for roi in self.rois for part in roi.split("+"))
        return [self.value] if self.value else [int(part) for part in parts if part.isdecimal()]

    def has_name(self, name: str) -> bool:
        return normalize_name(name) == normalize_name(self.name) or bool(
            self.pattern and re.fullmatch(self.pattern, normalize_name(name))
        )

    def match(self, names: Sequence[str]) -> list[list[int]]:
        """Return each group of ``names`` that matches this label, as the indices to merge.

        Exact matches take precedence over matches that ignore case and punctuation.
        """
        # --label liver=1 matches a structure named liver as well as the value 1.
        matches_by_name = self.pattern or all(re.fullmatch(r"[\d+ ]+", roi) for roi in self.rois)
        for compare_names in (str.__eq__, is_name_match):
            groups = [
                group
                for roi in self.rois
                for group in _find_matching_groups(roi, names, compare_names)
            ]
            if compare_names is is_name_match and matches_by_name:
                groups += [[index] for index, name in enumerate(names) if self.has_name(name)]
            if groups:
                return [list(group) for group in dict.fromkeys(map(tuple, groups))]
        exported_keys = {*map(normalize_name, self.exported_names)}
        return [[i] for i, name in enumerate(names) if normalize_name(name) in exported_keys]


def _find_matching_groups(
    roi: str, names: Sequence[str], compare_names: Callable[[str, str], bool]
) -> list[list[int]]:
    def find_indices(pattern: str) -> list[int]:
        indices = range(len(names))
        exact = [index for index in indices if names[index] == pattern]
        return exact or [index for index in indices if compare_names(names[index], pattern)]

    if full_matches := find_indices(roi):
        return [[index] for index in full_matches]
    part_matches = [find_indices(part.strip()) for part in roi.split("+")]
    # Two groups are enough for the caller to detect an ambiguous part.
    return (
        [list(group) for group in islice(product(*part_matches), 2)]
        if len(part_matches) > 1
        else []
    )


def parse_labels(mapping: Mapping[str, Sequence[str]]) -> tuple[Label, ...]:
    labels = tuple(Label(name, tuple(map(str, rois))) for name, rois in mapping.items())
    if len(labels) > MAX_LABELS:
        raise SunetppError(f"{len(labels)} labels were given, and the limit is {MAX_LABELS}.")
    label_by_roi: dict[str, str] = {}
    for label in labels:
        if label.name.lower() in ("background", "ignore") or 0 in label.values:
            raise SunetppError(
                f"--label {label.name} cannot be used: 0 is the background, and nnU-Net reserves "
                f'the names "background" and "ignore". Leave it out, or choose another name.'
            )
        for roi in (*label.rois, *map(str, label.values)):
            if label_by_roi.setdefault(roi, label.name) != label.name:
                raise SunetppError(
                    f'"{roi}" is given to both {label_by_roi[roi]} and {label.name}, but a '
                    f"voxel has one label. Remove it from one --label."
                )
    return labels
