"""Optional post-processing that removes connected components from a label map."""

from collections.abc import Sequence

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.lesions import find_lesions
from nnunet_sunetpp.imaging.dicom_export import Structure
from nnunet_sunetpp.imaging.dummy_spacing import remove_dummy_spacing
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.storage.packed import LargestComponentRule, StoredPostprocessing


class Postprocessing:
    """Applies nnU-Net's rules, then ``keep_largest``, then ``min_volume_ml``."""

    def __init__(
        self, options: Options, structures: Sequence[Structure], stored: StoredPostprocessing
    ) -> None:
        """A value in ``options`` overrides the same step in ``stored``, from a packed model."""
        self.structures, self.stored, self.rules = structures, stored, stored.rules
        min_volume_ml = options.min_volume_ml
        self.min_volume_ml = stored.min_volume_ml if min_volume_ml is None else min_volume_ml
        names = stored.keep_largest if options.keep_largest is None else options.keep_largest
        self.keep_largest_structures = [find_structure(structures, str(name)) for name in names]

    def __call__(self, labels: Volume) -> Volume:
        """Modify ``labels.array`` in place."""
        for rule in self.rules:
            _keep_largest_component(labels, rule)
        voxel_mm3 = remove_dummy_spacing(labels.grid).spacing_mm.prod()
        min_voxel_count = self.min_volume_ml * 1000 / voxel_mm3
        for structure in self.structures:
            if not (min_voxel_count or structure in self.keep_largest_structures):
                continue
            foreground_view = labels.crop_to_nonzero().array
            component_ids, voxel_counts = find_lesions(np.isin(foreground_view, structure.values))
            is_retained = voxel_counts >= min_voxel_count * (1 - 1e-6)
            if structure in self.keep_largest_structures and len(voxel_counts):
                is_retained &= voxel_counts == voxel_counts.max()
            # A component removed from a nested region gets the enclosing region's label.
            is_removed = np.append(False, ~is_retained)[component_ids]
            foreground_view[is_removed] = self._get_enclosing_label(structure)
        return labels

    def _get_enclosing_label(self, inner: Structure) -> int:
        outer = [set(s.values) for s in self.structures if set(s.values) > set(inner.values)]
        return min(min(outer, key=len) - set(inner.values)) if outer else 0


def find_structure(structures: Sequence[Structure], name: str) -> Structure:
    for structure in structures:
        if name.casefold() in (structure.name.casefold(), "+".join(map(str, structure.values))):
            return structure
    names = ", ".join(structure.name for structure in structures)
    raise SunetppError(f"The model has no label {name}. Its labels are: {names}.")


def _keep_largest_component(labels: Volume, rule: LargestComponentRule) -> None:
    """Modify ``labels`` in place. Components are 26-connected, as in nnU-Net."""
    array = labels.array if 0 in rule.values else labels.crop_to_nonzero().array
    component_ids, voxel_counts = find_lesions(np.isin(array, rule.values), connectivity=26)
    is_removed = np.append(False, voxel_counts < voxel_counts.max(initial=0))
    array[is_removed[component_ids]] = rule.background
