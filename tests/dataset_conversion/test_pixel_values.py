"""Decoding of stored pixel values: padding, MONOCHROME1, mosaics and 12-bit JPEG."""

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.series_choice import choose_series
from tests.dataset_conversion.sources import (
    make_dicom_slices,
    make_itk_image,
    make_random_scan,
    read_lps_voxels,
    save_dicom,
)

CORNER = np.s_[:, 15:, 18:]


def read_series_array(directory):
    return choose_series(directory, [])[0].read([]).array


@pytest.mark.parametrize(
    ("dtype", "bits", "stored", "vr", "declared"),
    [
        ("u2", 16, 63536, "US", [63536]),
        ("u2", 16, 63536, "SS", [-2000]),
        ("i2", 16, -2000, "US", [63536]),
        ("i2", 16, -32768, "SS", [-32768]),
        ("u2", 12, 4095, "US", [4095]),
        ("u2", 12, 63536, "US", [63536]),
        ("u2", 16, 4050, "US", [4095, 4000]),
        ("i2", 16, -1700, "SS", [-2000, -1500]),
    ],
)
def test_series_read_with_ct_padding_replaces_it_with_air(
    tmp_path, dtype, bits, stored, vr, declared
):
    array = read_lps_voxels(make_random_scan()).astype(dtype)
    array[CORNER], array[0], array[1, 5, 5] = stored, stored, 63536 % 4096 // (1 + (dtype == "i2"))
    series = make_dicom_slices(
        make_itk_image(array), Modality="CT", RescaleSlope=1, RescaleIntercept=-1000
    )
    for dataset in series:
        dataset.BitsStored, dataset.HighBit = bits, bits - 1
        for tag, value in zip((0x00280120, 0x00280121), declared, strict=False):
            dataset.add_new(tag, vr, value)
    save_dicom(series, tmp_path)
    assert read_series_array(tmp_path).dtype == np.int16
    assert np.array_equal(
        read_series_array(tmp_path), np.where(array == stored, -1024, array - 1000.0)
    )


def test_series_read_with_zero_padding_value_preserves_water(tmp_path):
    array = read_lps_voxels(make_random_scan())
    array[CORNER], array[:, 5:8, 5:8], array[:, 1] = 0, 0, -990
    series = make_dicom_slices(make_itk_image(array), Modality="CT")
    for dataset in series:
        dataset.add_new("PixelPaddingValue", "SS", 0)
    save_dicom(series, tmp_path)
    array[CORNER] = -1024
    assert np.array_equal(read_series_array(tmp_path), array)


@pytest.mark.parametrize(("dtype", "bits"), [("u2", 12), ("u2", 16), ("i2", 16)])
def test_series_read_with_monochrome1_inverts_like_itk(tmp_path, dtype, bits):
    series = make_dicom_slices(make_itk_image(read_lps_voxels(make_random_scan()).astype(dtype)))
    for dataset in series:
        dataset.PhotometricInterpretation = "MONOCHROME1"
        dataset.BitsStored, dataset.HighBit = bits, bits - 1
    paths = save_dicom(series, tmp_path)
    assert np.array_equal(
        read_series_array(tmp_path), sitk.GetArrayFromImage(sitk.ReadImage(paths))
    )
    assert read_series_array(tmp_path).argmin() == read_lps_voxels(make_random_scan()).argmax()


def test_series_read_with_inverted_mr_sets_padding_to_zero(tmp_path):
    array = read_lps_voxels(make_random_scan()).astype("u2")
    array[CORNER] = 0
    series = make_dicom_slices(make_itk_image(array))
    for dataset in series:
        dataset.PhotometricInterpretation = "MONOCHROME1"
        dataset.add_new("PixelPaddingValue", "US", 0)
    save_dicom(series, tmp_path)
    assert np.array_equal(read_series_array(tmp_path), np.where(array, 65535 - array, 0))


def test_series_read_with_mosaic_raises_only_for_that_series(tmp_path):
    kind = ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]
    save_dicom(
        make_dicom_slices(make_random_scan(), ImageType=kind, SeriesNumber=1)[:1], tmp_path / "epi"
    )
    save_dicom(make_dicom_slices(make_random_scan(), SeriesNumber=2), tmp_path / "t1")
    mosaic, other = choose_series(tmp_path, ["1", "2"])
    with pytest.raises(SunetppError, match=r"mosaic.*dcm2niix"):
        mosaic.read([])
    assert np.array_equal(other.read([]).array, read_lps_voxels(make_random_scan()))


@pytest.mark.parametrize("lowest", [0, -2000])
def test_series_read_with_twelve_bit_lossy_jpeg_approximates_values(tmp_path, lowest):
    z, y, x = np.indices((4, 16, 24))
    array = (lowest + 20 + 100 * z + 30 * y + 40 * x).astype("i2" if lowest else "u2")
    series = make_dicom_slices(make_itk_image(array))
    for dataset, plane in zip(series, array, strict=True):
        jpeg = imagecodecs.jpeg8_encode(plane.view("u2") % 4096, level=99, bitspersample=12)
        dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
        dataset.PixelData, dataset.BitsStored, dataset.HighBit = encapsulate([jpeg]), 12, 11
        dataset["PixelData"].VR = "OB"
    save_dicom(series, tmp_path)
    np.testing.assert_allclose(read_series_array(tmp_path), array.astype(int), atol=4)
