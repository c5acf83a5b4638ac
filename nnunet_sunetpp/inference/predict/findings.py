"""Measures each connected component of a prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from nnunet_sunetpp.evaluation.lesions import find_lesions
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom_export import Structure
from nnunet_sunetpp.imaging.dummy_spacing import remove_dummy_spacing
from nnunet_sunetpp.imaging.geometry import BODY_AXES, Grid, Volume
from nnunet_sunetpp.imaging.regularization import round_half_up


@dataclass(frozen=True)
class Finding:
    """One row of the table. The position is the centre, in DICOM's patient coordinates."""

    label: str
    finding: int
    volume_ml: float
    longest_axial_diameter_mm: float
    slice: int
    instance_number: int | None
    left_mm: float
    posterior_mm: float
    superior_mm: float
    confidence: float


def measure_findings(
    labels: Volume,
    confidence: np.ndarray,
    structures: Sequence[Structure],
    series: Series | None,
    source_grid: Grid | None = None,
) -> Iterator[Finding]:
    """Yield each structure's components, the largest first.

    ``Finding.slice`` is the index of the slice with the longest diameter, in ``source_grid`` if the
    scan was resampled from that grid.
    """
    grid, source_grid = labels.grid, source_grid or labels.grid
    axial = [BODY_AXES[axis_code] for axis_code in reversed(grid.orientation)].index("SI")
    pixel_mm = np.delete(remove_dummy_spacing(grid).spacing_mm[::-1], axial)
    frames = series.sort_frames() if series and axial == 0 else []
    voxel_ml = remove_dummy_spacing(grid).spacing_mm.prod() / 1000
    foreground = labels.crop_to_nonzero()
    corner = grid.to_indices(foreground.grid.origin_mm).round().astype(int)[::-1]
    for structure in structures:
        component_ids, voxel_counts = find_lesions(structure.mask(foreground.array))
        boxes = cc3d.statistics(component_ids)["bounding_boxes"][1:]
        for rank, component in enumerate(np.argsort(-voxel_counts, kind="stable"), 1):
            component_mask = component_ids[boxes[component]] == component + 1
            start = corner + [span.start for span in boxes[component]]
            planes = np.moveaxis(component_mask, axial, 0)
            diameters_mm = np.array(
                [measure_longest_diameter_mm(plane, pixel_mm) for plane in planes]
            )
            widest = np.flatnonzero(np.isclose(diameters_mm, diameters_mm.max()))
            centre = start + _compute_centroid(component_mask)
            widest_centre = centre.copy()
            widest_centre[axial] = start[axial] + widest[len(widest) // 2]
            source_position = source_grid.to_indices(grid.to_positions_mm(widest_centre[::-1]))[
                ::-1
            ]
            index = int(round_half_up(source_position[axial]).clip(0, source_grid.shape[axial] - 1))
            left, posterior, superior = grid.to_positions_mm(centre[::-1]).round(1).tolist()
            voxel_confidence = confidence[tuple(map(slice, start, start + component_mask.shape))][
                component_mask
            ]
            yield Finding(
                label=structure.name,
                finding=rank,
                volume_ml=round(float(voxel_counts[component] * voxel_ml), 4),
                longest_axial_diameter_mm=round(float(diameters_mm.max()), 1),
                slice=index,
                instance_number=frames[index].instance if frames else None,
                left_mm=left,
                posterior_mm=posterior,
                superior_mm=superior,
                confidence=round(float(voxel_confidence.mean(dtype=np.float64)), 3),
            )


def _compute_centroid(component_mask: np.ndarray) -> list[float]:
    counts = (component_mask.sum(other_axes) for other_axes in ((1, 2), (0, 2), (0, 1)))
    return [np.average(np.arange(len(axis_counts)), weights=axis_counts) for axis_counts in counts]


def measure_longest_diameter_mm(plane: np.ndarray, pixel_mm: np.ndarray) -> float:
    """Between the two farthest pixels' centres, plus one pixel in that direction.

    >>> measure_longest_diameter_mm(np.ones((1, 10), bool), np.array([1.0, 0.5]))
    5.0
    """
    rows = np.flatnonzero(plane.any(1))
    firsts, lasts = plane[rows].argmax(1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(1)
    endpoints_mm = np.column_stack([np.tile(rows, 2), np.append(firsts, lasts)]) * pixel_mm
    distances = np.sqrt(
        sum(np.subtract.outer(coordinates, coordinates) ** 2 for coordinates in endpoints_mm.T)
    )
    first_index, second_index = np.unravel_index(distances.argmax(), distances.shape)
    if not (longest := distances[first_index, second_index]):
        return float(pixel_mm.max())
    return float(
        longest
        + np.linalg.norm(
            (endpoints_mm[first_index] - endpoints_mm[second_index]) / longest * pixel_mm
        )
    )
