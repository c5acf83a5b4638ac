"""How the contours of one ROI combine, and which slice each goes on."""

import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.polygons import fill_polygons
from tests.dataset_conversion.sources import (
    SHAPE,
    make_box_contours,
    make_box_mask,
    make_dicom_item,
    make_dicom_slices,
    make_random_scan,
    make_rectangle,
    make_rtstruct,
    read_lps_voxels,
    save_dicom,
)

OUTER, HOLE, ISLAND = np.s_[2:18, 2:20], np.s_[5:15, 5:17], np.s_[8:11, 8:11]
OVERLAPPING = np.s_[12:19, 14:23]


def make_polygon(region):
    return np.array(make_rectangle(0, *region))[:, :2]


def make_region_mask(region):
    return make_box_mask(np.s_[0, region[0], region[1]])[0] > 0


def rasterize_polygons(*polygons, xor=False):
    return fill_polygons([np.array(polygon, float) for polygon in polygons], SHAPE[1:], xor)


def test_fill_polygons_with_overlap_returns_union_unless_xor():
    both = make_polygon(OUTER), make_polygon(OVERLAPPING)
    assert np.array_equal(
        rasterize_polygons(*both), make_region_mask(OUTER) | make_region_mask(OVERLAPPING)
    )
    assert np.array_equal(
        rasterize_polygons(*both, xor=True), make_region_mask(OUTER) ^ make_region_mask(OVERLAPPING)
    )


def test_fill_polygons_subtracts_hole_only_from_enclosing_contours():
    ring = make_region_mask(OUTER) & ~make_region_mask(HOLE)
    assert np.array_equal(
        rasterize_polygons(*map(make_polygon, (HOLE, OVERLAPPING, OUTER))),
        ring | make_region_mask(OVERLAPPING),
    )
    second = np.s_[4:19, 4:22]
    expected = (make_region_mask(OUTER) | make_region_mask(second)) & ~make_region_mask(
        HOLE
    ) | make_region_mask(ISLAND)
    assert np.array_equal(
        rasterize_polygons(*map(make_polygon, (ISLAND, second, HOLE, OUTER))), expected
    )


def test_fill_polygons_with_contour_across_concavity_cuts_no_hole():
    u = np.array([(2, 2), (8, 2), (8, 12), (14, 12), (14, 2), (20, 2), (20, 18), (2, 18)]) - 0.5
    bridge = np.s_[4:7, 4:18]
    assert np.array_equal(
        rasterize_polygons(u, make_polygon(bridge)),
        rasterize_polygons(u) | make_region_mask(bridge),
    )


@pytest.mark.parametrize(
    "copy",
    [
        lambda p: np.roll(p, 1, axis=0)[::-1],
        lambda p: np.vstack([p, p[:1]]),
        lambda p: np.insert(p, 1, (p[0] + p[1]) / 2, axis=0),
        lambda p: p.mean(0) + 0.998 * (p - p.mean(0)),
    ],
)
def test_fill_polygons_with_duplicate_contour_cuts_no_hole(copy):
    outer, hole = make_polygon(OUTER), make_polygon(HOLE)
    assert np.array_equal(
        rasterize_polygons(outer, copy(outer), copy(hole), hole),
        make_region_mask(OUTER) & ~make_region_mask(HOLE),
    )


def test_fill_polygons_includes_centres_on_outline_despite_rounding():
    def make_diamond(radius):
        return 9 + radius * np.array([(1, 0), (0, 1), (-1, 0), (0, -1)]) * 0.996

    distances = np.abs(np.indices(SHAPE[1:]) - 9).sum(0)
    assert np.array_equal(
        rasterize_polygons(make_diamond(7), make_diamond(3)), (distances >= 3) & (distances <= 7)
    )
    assert rasterize_polygons([(3, 4)]).sum() == 1
    assert rasterize_polygons([(3, 4), (7, 8)]).sum() == 5


@pytest.fixture
def drawn(patient, converted):
    def convert_contours(contours, referred=(), change=lambda contours: None):
        series = make_dicom_slices(make_random_scan())
        structures = make_rtstruct(make_random_scan(), series, {"HCC": contours})
        items = structures.ROIContourSequence[0].ContourSequence
        for contour, z in zip(items, referred, strict=False):
            contour.ContourImageSequence = [
                make_dicom_item(ReferencedSOPInstanceUID=series[z].SOPInstanceUID)
            ]
        change(items)
        save_dicom([*series, structures], patient)
        return read_lps_voxels(converted().labels)

    return convert_contours


def test_convert_assigns_contour_to_referenced_or_nearest_slice(drawn):
    contour = [make_rectangle(2.7, *HOLE)]
    assert np.array_equal(drawn(contour, referred=[2]), make_box_mask((2, *HOLE)))
    assert np.array_equal(drawn(contour), make_box_mask((3, *HOLE)))
    assert np.array_equal(drawn(contour, referred=[7]), make_box_mask((3, *HOLE)))
    halfway = [make_rectangle(z + 0.5 + 1e-3 * (-1) ** z, *HOLE) for z in range(1, 6)]
    assert np.array_equal(drawn(halfway), make_box_mask((slice(1, 6), *HOLE)))


def test_convert_with_smaller_contour_in_next_plane_cuts_no_hole(drawn):
    assert np.array_equal(
        drawn([make_rectangle(3, *OUTER), make_rectangle(3.3, *HOLE)]), make_box_mask((3, *OUTER))
    )


def test_convert_with_contours_past_image_edge_clips_them(drawn):
    contours = make_box_contours(np.s_[6:10, -5:9, 15:40])
    assert np.array_equal(drawn(contours, referred=[6, 7, 7, 7]), make_box_mask(np.s_[6:, :9, 15:]))


def test_convert_with_contour_point_far_outside_image_raises(drawn):
    with pytest.raises(SunetppError, match="contours outside the image"):
        drawn([[*make_rectangle(3, *HOLE), (60000, 9, 3)]])


@pytest.mark.filterwarnings("ignore:The value length")
def test_convert_uses_interpolated_contours_and_skips_empty_ones(drawn):
    def change(contours):
        contours[1].ContourGeometricType = "INTERPOLATED_PLANAR"
        contours[3].ContourData = []
        del contours[4].ContourData

    assert np.array_equal(
        drawn(make_box_contours(np.s_[2:7, 4:9, 6:13]), change=change), make_box_mask()
    )
