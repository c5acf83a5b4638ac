"""Renders masks as shaded 3D surfaces in software, without a display or a GPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

from nnunet_sunetpp.evaluation.compaction import compact_masks
from nnunet_sunetpp.evaluation.lesions import find_lesions
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.report.overlay import get_label_colour

MAX_COMPONENT_COUNT = 300
_IMAGE_EDGE_PIXELS = 560
_MAX_UNSMOOTHED_VOXELS = 300
# A component is subsampled until it and its bounding box have at most about these voxel counts.
_MAX_COMPONENT_VOXELS, _MAX_BOX_VOXELS = 60_000, 1_500_000
# From LPS to the image's right, down and depth axes: an anterior view, from the upper left
_CAMERA = Rotation.from_euler("zx", (-30, 110), degrees=True).as_matrix()
_LIGHT = np.array([0.35, 0.45, 0.82])
# Opacity over the background, and over another label, whose colour must stay recognisable
_TRANSLUCENT_OPACITIES = (0.5, 0.15)


@dataclass(frozen=True)
class Surface:
    """Triangles in camera coordinates, shaped (triangle, vertex, axis), and their brightness."""

    triangles_mm: np.ndarray
    shades: np.ndarray


def extract_surfaces(mask: Volume, values: Collection[int]) -> dict[int, Surface]:
    """Mesh each connected component separately, so that small lesions retain their detail."""
    cropped, surfaces = mask.crop_to_nonzero(), {}
    for value in values:
        if not (label_mask := cropped.array == value).any():
            continue
        pair = compact_masks(label_mask, label_mask)
        component_map, voxels = find_lesions(pair.reference)
        boxes, meshes = ndimage.find_objects(component_map), []
        for index in np.argsort(-voxels)[:MAX_COMPONENT_COUNT]:
            corner = [
                planes[span.start]
                for planes, span in zip(pair.plane_indices, boxes[index], strict=True)
            ]
            connected_component = component_map[boxes[index]] == index + 1
            meshes.append(_build_mesh(connected_component, corner, cropped))
        surfaces[value] = Surface(*map(np.concatenate, zip(*meshes, strict=True)))
    return surfaces


def _build_mesh(
    connected_component: np.ndarray, corner: Sequence[int], mask: Volume
) -> tuple[np.ndarray, np.ndarray]:
    spacing_mm = mask.grid.spacing_mm[::-1]
    excess = max(
        np.count_nonzero(connected_component) / _MAX_COMPONENT_VOXELS,
        connected_component.size / _MAX_BOX_VOXELS,
    )
    steps = np.ones(3, int)
    while steps.prod() < excess:
        steps[np.where(steps < connected_component.shape, steps * spacing_mm, np.inf).argmin()] += 1
    sampled = connected_component[tuple(slice(None, None, step) for step in steps)]
    if not sampled.any():
        return np.zeros((0, 3, 3)), np.zeros(0)
    solid = np.pad(sampled, 2).astype(np.float32)
    # Clipping retains the voxel set. Small components are not smoothed, as they would shrink.
    smooth = ndimage.gaussian_filter(solid, 1)
    field = np.where(solid, smooth.clip(0.55), smooth.clip(max=0.45))
    vertices, faces, _, _ = marching_cubes(
        field if solid.sum() > _MAX_UNSMOOTHED_VOXELS else solid, 0.5
    )
    gradients = np.column_stack(
        [ndimage.map_coordinates(g, vertices.T, order=1) for g in np.gradient(smooth)]
    )
    normals = (gradients / steps)[:, ::-1] @ np.linalg.inv(mask.grid.axes_mm) @ _CAMERA.T
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)
    camera_vertices_mm = (
        mask.grid.to_positions_mm(((vertices - 2) * steps + corner)[:, ::-1]) @ _CAMERA.T
    )
    faces = faces[normals[faces, 2].max(1) > -0.5]  # The others face away from the camera.
    return camera_vertices_mm[faces], 0.4 + 0.6 * (normals @ _LIGHT).clip(0)[faces].mean(1)


def render_scenes(scenes: Sequence[Mapping[int, Surface]]) -> list[np.ndarray]:
    """Return an RGB image of each of ``scenes``, with a common viewpoint and scale.

    A label that occludes most of another one in the first scene is translucent in all of them.
    """
    points = np.concatenate([s.triangles_mm for surfaces in scenes for s in surfaces.values()])[
        ..., :2
    ]
    low, high = points.min((0, 1)), points.max((0, 1))
    scale = (_IMAGE_EDGE_PIXELS - 20) / (high - low).max()
    size = tuple(((high - low) * scale + 20).astype(int).tolist())
    images, occluding_labels = [], None
    for scene in scenes:
        layers = {v: _rasterize_surface(s, low - 10 / scale, scale, size) for v, s in scene.items()}
        occluding_labels = (
            _find_occluding_labels(layers) if occluding_labels is None else occluding_labels
        )
        images.append(_blend_layers(layers, occluding_labels, size))
    return images


def _rasterize_surface(
    surface: Surface, origin: np.ndarray, scale: float, size: tuple
) -> np.ndarray:
    """Return each pixel's depth and shade. The depth is infinite outside ``surface``."""
    depths = surface.triangles_mm[..., 2].mean(1)
    corners = ((surface.triangles_mm[..., :2] - origin) * scale).reshape(-1, 6).tolist()
    canvas = Image.new("I", size, -1)
    pen = ImageDraw.Draw(canvas)
    for index in np.argsort(-depths).tolist():
        pen.polygon(corners[index], index)
    nearest = np.asarray(canvas)
    sums, covered = (
        ndimage.uniform_filter(plane, 5)
        for plane in (np.append(surface.shades, 0)[nearest], (nearest >= 0).astype(float))
    )
    return np.stack([np.append(depths, np.inf)[nearest], sums / covered.clip(1e-6)])


def _find_occluding_labels(layers: Mapping[int, np.ndarray]) -> set[int]:
    return {
        value
        for value, (depth, _) in layers.items()
        for behind, _ in layers.values()
        if 2 * np.sum((depth < behind) & np.isfinite(behind)) > np.isfinite(behind).sum()
    }


def _blend_layers(
    layers: Mapping[int, np.ndarray], occluding_labels: set[int], size: tuple
) -> np.ndarray:
    image = np.full((*size[::-1], 3), 255.0)
    if layers:
        depths, shades = np.stack(list(layers.values()), axis=1)
        colours = np.array(list(map(get_label_colour, layers)))
        opacities = np.array(
            [_TRANSLUCENT_OPACITIES if value in occluding_labels else (1, 1) for value in layers]
        )
        is_painted = np.zeros(size[::-1], int)
        for layer in np.argsort(-depths, axis=0):  # From the back to the front
            rows, columns = np.nonzero(np.isfinite(np.take_along_axis(depths, layer[None], 0)[0]))
            layer_indices = layer[rows, columns]
            paint = colours[layer_indices] * shades[layer_indices, rows, columns, None]
            opacity = opacities[layer_indices, is_painted[rows, columns], None]
            image[rows, columns] += opacity * (paint - image[rows, columns])
            is_painted[rows, columns] = 1
    return image.clip(0, 255).astype(np.uint8)
