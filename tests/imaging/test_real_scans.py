"""Exports on public scans from The Cancer Imaging Archive."""

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.volumes.files import read_volume
from nnunet_sunetpp.inference.export import export
from nnunet_sunetpp.inference.series_choice import choose_series
from tests.dataset_conversion.sources import make_image_like, read_lps_voxels, save_itk_image
from tests.dataset_conversion.test_real_scans import read_with_itk
from tests.imaging.readers import (
    assert_export_equals,
    get_validation_errors,
    make_edge_case_labels,
    read_exported_masks,
    read_with_plastimatch,
)

pytestmark = [pytest.mark.real_data, pytest.mark.filterwarnings("ignore:The value length")]

SERIES = [
    *(f"sarcoma/{case}/dicom/image" for case in ("STS_001/MR_T1", "STS_002/CT", "STS_002/MR_T1")),
    *("sarcoma-oblique/image", "liver-mri/adc_image", "liver-mri/t2_image"),
    "breast-seg/image_dce_pe1",
]


@pytest.mark.parametrize("name", SERIES)
def test_write_dicom_with_real_series_round_trips_and_is_valid(real_data, tmp_path, name):
    directory = real_data / "dicom" / name
    image = read_with_itk(directory)
    array = sitk.GetArrayFromImage(image)
    labels, (z, y, x) = np.zeros(array.shape, np.uint8), np.array(array.shape) // 2
    labels[:8, :20, :24] = labels[-8:, -20:, -24:] = make_edge_case_labels()
    # Thresholded anatomy is ragged, and full of holes.
    middle = np.s_[z, y - 32 : y + 32, x - 32 : x + 32]
    labels[middle] = 4 * (array[middle] > np.median(array[middle]))
    save_itk_image(sitk.DICOMOrient(make_image_like(labels, image), "RAS"), tmp_path / "mask.nii")
    mask, (series,) = read_volume(tmp_path / "mask.nii", []), choose_series(directory, [])
    structures = [Structure(f"Label {value}", (value,), (255, 0, 0)) for value in (1, 2, 3, 4)]
    for kind in ("seg", "rtstruct"):
        write_dicom(kind, mask, structures, series, tmp_path / kind)
        assert_export_equals(tmp_path / kind, labels, series)
    masks = read_with_plastimatch(tmp_path / "rtstruct", image)
    for value in (1, 2, 3, 4):
        assert np.array_equal(masks[f"Label {value}"], labels == value)
    source_errors = get_validation_errors(min(directory.iterdir()))
    for kind in ("seg", "rtstruct"):
        assert get_validation_errors(tmp_path / kind) <= source_errors


def test_export_with_third_party_mask_round_trips(real_data, tmp_path):
    case = real_data / "dicom/sarcoma/STS_002/CT"
    mask = case / "nifti/mask/mask.nii.gz"
    series = export(mask, case, "rtstruct", tmp_path / "out.dcm").series
    np.testing.assert_array_equal(
        read_exported_masks(tmp_path / "out.dcm", series)["Label 1"], read_lps_voxels(mask)
    )
