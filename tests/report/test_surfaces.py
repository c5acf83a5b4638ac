"""3D renderings of shapes with known projections."""

import numpy as np
import pytest

from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.report.surfaces import extract_surfaces, render_scenes


def make_sphere(centre_mm, radius_mm):
    positions_mm = np.moveaxis(np.indices((20, 40, 40)), 0, -1) * (2, 1, 1)
    return np.linalg.norm(positions_mm - centre_mm, axis=-1) <= radius_mm


def make_scene(labels, orientation="LPS"):
    volume = Volume(labels.astype(np.uint8), Grid((40, 40, 20), np.zeros(3), np.diag([1.0, 1, 2])))
    return extract_surfaces(volume.reorient(orientation), [1, 2])


@pytest.mark.parametrize("orientation", ["LPS", "SAR"])
def test_render_scenes_shows_superior_at_top_and_patient_left_on_right(orientation):
    labels = make_sphere((8, 20, 8), 5) + 2 * make_sphere((30, 20, 32), 5)
    (picture,) = render_scenes([make_scene(labels, orientation)])
    redness = picture[..., 0].astype(int) - picture[..., 2]
    orange, blue = np.argwhere(redness > 40), np.argwhere(redness < -40)
    assert blue[:, 0].max() < orange[:, 0].min()
    assert blue[:, 1].min() > orange[:, 1].max()
    height, width = np.ptp(blue, axis=0)
    assert height == pytest.approx(width, rel=0.2)


def test_render_scenes_shows_single_voxel_through_enclosing_organ():
    organ = make_sphere((20, 20, 20), 15).astype(int)
    scenes = [
        make_scene(organ + make_sphere((20, 20, 20), 0)),
        make_scene(organ),
        make_scene(0 * organ),
    ]
    with_lesion, without, empty = (picture.astype(int) for picture in render_scenes(scenes))
    assert np.sum(without[..., 0] - with_lesion[..., 0] > 40) > 100
    assert (empty == 255).all()
