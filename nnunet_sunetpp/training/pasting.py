"""Copies lesions from other training cases into a patch, so that there are more to learn from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from nnunet_sunetpp.slice_stacking import compute_neighbour_indices
from nnunet_sunetpp.storage.annotations import get_annotated_labels
from nnunet_sunetpp.storage.lesion_labels import find_lesion_hosts
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.training.sampling.cases import CaseCache, StackWindow

_MAX_MEASURED_CASES = 64
_WINDOW_SIZE, _RIM_WIDTH = 64, 4
_LOCATIONS_PER_CASE, _CACHE_SIZE = 24, 4096
SCALE_RANGE, CONTRAST_RANGE = (0.5, 1.2), (0.7, 1.1)
MIN_FRACTION_ON_HOST = 0.8
# In standard deviations of the scan. It prevents pasting a lung nodule into muscle.
MAX_TISSUE_DIFFERENCE = 1.0


def find_training_lesion_hosts(
    cases: CaseCache, snapshot: Snapshot, slice_axis: int, spacing: list[float]
) -> dict[int, frozenset[int]]:
    """``find_lesion_hosts`` for the preprocessed masks of a sample of ``cases``.

    ``slice_axis`` is the axis of the raw images that preprocessing moved to the front. It keeps
    its raw spacing if ``spacing`` has two values. Partial cases are left out, since a lesion's
    surroundings may be unannotated in them.
    """
    partial_cases = get_annotated_labels(snapshot.dataset_json)
    identifiers = sorted(set(cases.dataset.identifiers) - partial_cases.keys())
    if len(identifiers) > _MAX_MEASURED_CASES:
        identifiers = (
            np.random.default_rng(0).choice(identifiers, _MAX_MEASURED_CASES, False).tolist()
        )
    paths = (
        [*files.images, files.mask][0] for files in map(snapshot.cases.__getitem__, identifiers)
    )
    return find_lesion_hosts(
        (cases.open(identifier)[1][0] for identifier in identifiers),
        snapshot.dataset_json["labels"],
        ([snapshot.contents[path].spacing_mm[slice_axis], *spacing][-3:] for path in paths),
    )


@dataclass
class Lesion:
    """One slice of a lesion. ``contrast`` is its stack minus ``tissue``, the host's intensities."""

    contrast: np.ndarray
    labels: np.ndarray
    host: int
    tissue: np.ndarray

    def augment(self) -> Self:
        planes = np.concatenate([self.contrast, self.labels[None]])
        planes = np.rot90(planes, np.random.randint(4), (1, 2))
        batch = torch.from_numpy(planes.astype(np.float32))[None]
        resize, scale = torch.nn.functional.interpolate, np.random.uniform(*SCALE_RANGE)
        contrast = resize(batch[:, :-1], scale_factor=scale, mode="bilinear")[0].numpy()
        labels = resize(batch[:, -1:], scale_factor=scale, mode="nearest-exact")[0, 0].numpy()
        return replace(self, contrast=contrast * np.random.uniform(*CONTRAST_RANGE), labels=labels)

    def paste(self, image: np.ndarray, labels: np.ndarray) -> None:
        """Paste at a random host pixel, unless the labels or intensities around it do not match.

        In each slice, only pixels whose label in that slice is ``host`` change.
        """
        slice_count, middle = len(labels), len(labels) // 2
        size, host_indices = (
            np.array(self.labels.shape),
            np.flatnonzero(labels[middle] == self.host),
        )
        if not len(host_indices):
            return
        centre = host_indices[np.random.randint(len(host_indices))]
        start = np.unravel_index(centre, labels.shape[1:]) - size // 2
        if (start < 0).any() or (start + size > labels.shape[1:]).any():
            return
        box = tuple(map(slice, start, start + size))
        pixels, is_host, inside = image[:, *box], labels[:, *box] == self.host, self.labels > 0
        if not inside.any() or is_host[middle][inside].mean() < MIN_FRACTION_ON_HOST:
            return
        tissue = np.median(pixels[:, is_host[middle]], axis=1)
        if np.abs(tissue - self.tissue).mean() > MAX_TISSUE_DIFFERENCE:
            return
        blend = ndimage.gaussian_filter(ndimage.binary_dilation(inside).astype(np.float32), 0.7)
        weights = np.tile(blend * is_host, (len(image) // slice_count, 1, 1))
        pixels += weights * (self.contrast + tissue[:, None, None] - pixels)
        is_pasted = inside & is_host[middle]
        labels[middle][box][is_pasted] = self.labels[is_pasted]


@dataclass
class LesionPaster:
    """``hosts`` maps each lesion label to its host labels.

    Random numbers come from NumPy's global generator, as in nnU-Net's sampling.
    """

    cases: CaseCache
    hosts: Mapping[int, frozenset[int]]
    slices: int
    probability: float

    def __post_init__(self) -> None:
        self._get_lesion = lru_cache(_CACHE_SIZE)(self._extract_lesion)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.cases, self.hosts, self.slices, self.probability)

    def __call__(self, image: np.ndarray, labels: np.ndarray) -> None:
        """Modify ``image`` (modalities × slices, H, W) and ``labels`` (slices, H, W) in place."""
        identifiers = self.cases.dataset.identifiers
        if np.random.random() < self.probability:
            for _ in range(1 + np.random.randint(3)):
                case = identifiers[np.random.randint(len(identifiers))]
                if lesion := self._get_lesion(case, np.random.randint(_LOCATIONS_PER_CASE)):
                    lesion.augment().paste(image, labels)

    def list_lesions(self) -> list[Lesion]:
        """Return the lesions that this paster draws from. Many cases each give fewer of them."""
        identifiers = self.cases.dataset.identifiers[:_CACHE_SIZE]
        stride = -(-len(identifiers) * _LOCATIONS_PER_CASE // _CACHE_SIZE)
        keys = product(identifiers, range(0, _LOCATIONS_PER_CASE, stride))
        return [lesion for key in keys if (lesion := self._extract_lesion(*key))]

    def _extract_lesion(self, case: str, index: int) -> Lesion | None:
        """The lesion at one of nnU-Net's sampled locations, unless it is large or off its host."""
        image, labels, locations = self.cases.open(case)
        values = list(self.hosts)
        voxel_lists = [v for key, v in locations.items() if len(v) and np.isin(key, values).all()]
        if not voxel_lists:
            return None
        voxels = voxel_lists[index % len(voxel_lists)]
        centre, *pixel = map(int, voxels[index * len(voxels) // _LOCATIONS_PER_CASE][-3:])
        window = np.subtract(pixel, _WINDOW_SIZE // 2), np.full(2, _WINDOW_SIZE)
        indices = compute_neighbour_indices(centre, image.shape[1], self.slices).tolist()
        label_stack = StackWindow(labels, indices, *window, -1, np.int16).read_all()
        components, _ = ndimage.label(
            np.isin(label_stack[self.slices // 2], values), np.ones((3, 3))
        )
        inside = components == components[_WINDOW_SIZE // 2, _WINDOW_SIZE // 2]
        pixels = np.argwhere(inside)
        start, stop = pixels.min(0) - _RIM_WIDTH, pixels.max(0) + 1 + _RIM_WIDTH
        if (start < 0).any() or (stop > _WINDOW_SIZE).any():
            return None
        box = tuple(map(slice, start, stop))
        inside, label_stack = inside[box], label_stack[:, *box]
        middle = label_stack[self.slices // 2]
        hosts = frozenset.intersection(*(self.hosts[value] for value in np.unique(middle[inside])))
        rim = ndimage.binary_dilation(inside, iterations=_RIM_WIDTH - 1) & np.isin(middle, [*hosts])
        if not rim.any():
            return None
        host = int(np.bincount(middle[rim]).argmax())
        stack = StackWindow(image, indices, *window, 0, np.float32).read(start, stop)
        tissue = np.median(stack[:, rim & (middle == host)], axis=1)
        # Padding and other structures next to the lesion must not be copied with it.
        is_copied = np.tile(np.isin(label_stack, [host, *values]), (image.shape[0], 1, 1))
        return Lesion((stack - tissue[:, None, None]) * is_copied, middle * inside, host, tissue)
