import doctest

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.draw import polygon2mask

from nnunet_sunetpp.imaging.dicom_export import tracing
from tests.dataset_conversion.sources import make_random_scan
from tests.imaging.readers import (
    assert_export_equals,
    compute_signed_area,
    make_edge_case_labels,
    read_contours,
    read_with_plastimatch,
)


def test_trace_contours_doctest_passes():
    assert doctest.testmod(tracing) == (0, 1)


@given(st.integers(0, 2**32), st.integers(1, 30), st.integers(1, 30), st.floats(0.3, 0.95))
def test_trace_contours_with_random_mask_returns_one_exact_polygon_per_component(
    seed, rows, columns, density
):
    mask = np.random.default_rng(seed).random((rows, columns)) < density
    components, count = ndimage.label(mask)
    polygons = tracing.trace_contours(mask)
    assert len(polygons) == count
    for number, polygon in enumerate(polygons, 1):
        np.testing.assert_array_equal(
            polygon2mask(mask.shape, polygon[:, ::-1]), components == number
        )
        assert compute_signed_area(polygon) == np.sum(components == number)
        steps = polygon - np.roll(polygon, 1, axis=0)
        assert (np.count_nonzero(steps, axis=1) == 1).all()


@pytest.mark.parametrize("radius", [3, 7, 20])
def test_export_with_disc_preserves_area(exported, radius):
    y, x = np.ogrid[-24:24, -24:24]
    disc = (np.hypot(x, y) <= radius).astype(np.uint8)[None]
    (contour,) = read_contours(exported("rtstruct", disc))
    area_mm2 = compute_signed_area(np.reshape(contour.ContourData, (-1, 3)))
    assert area_mm2 == pytest.approx(disc.sum() * 0.8 * 1.1, rel=1e-4)


@pytest.mark.parametrize("flags", [(), ("--xor-contours",)])
def test_export_with_holes_and_islands_round_trips_through_plastimatch(exported, flags):
    labels = make_edge_case_labels()
    masks = read_with_plastimatch(exported("rtstruct", labels), make_random_scan(), *flags)
    for value in (1, 2, 3):
        np.testing.assert_array_equal(masks[f"Label {value}"], labels == value)


def test_export_with_contour_over_64_kb_uses_implicit_vr_and_round_trips(exported):
    labels = np.ones((1, 100, 100), np.uint8)
    labels[0, 1:-1:2, 1:-1:2] = 0
    path = exported("rtstruct", labels)
    (contour,) = read_contours(path)
    assert len(contour.get_item("ContourData").value) > 2**16
    assert len(contour.ContourData) == 3 * contour.NumberOfContourPoints
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_implicit_VR
    assert_export_equals(path, labels)
