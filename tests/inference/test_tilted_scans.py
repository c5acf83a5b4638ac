"""Predictions of tilted and unevenly spaced scans lie on the scans' own slices."""

import csv

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.inference.explain import explain
from nnunet_sunetpp.inference.export import export
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from tests.dataset_conversion import sources
from tests.dataset_conversion.stacks import Stack
from tests.inference.phantom import compute_dice, make_phantom


@pytest.mark.parametrize(
    ("degrees", "gaps_mm"), [(8, [3] * 9), (0, [6] * 3 + [3] * 6), (-6, [6] * 3 + [3] * 6)]
)
def test_predict_on_tilted_or_uneven_series_writes_results_on_source_grid(
    model, tmp_path, degrees, gaps_mm
):
    image, labels = map(sources.read_lps_voxels, make_phantom(depth=10, first=4))
    stack, out = Stack.from_tilt(degrees, np.cumsum([0, *gaps_mm]), (1, 1)), tmp_path / "out"
    series = stack.make_slices(image)
    paths = sources.save_dicom(series, tmp_path / "a")
    options = Options(formats=("nifti", "rtstruct", "seg"), findings=True, overlay=True)
    (result,) = predict(model, tmp_path / "a", out, options)
    assert result.status == "predicted"
    written = sitk.ReadImage(out / "a.nii.gz")
    mask = sitk.GetArrayFromImage(written)
    assert min(compute_dice(mask == value, labels == value) for value in (1, 2)) > 0.75
    by_itk = sitk.ReadImage(paths)
    assert written.GetOrigin() == pytest.approx(by_itk.GetOrigin(), abs=1e-3)
    assert written.GetDirection() == pytest.approx(by_itk.GetDirection(), abs=1e-4)
    export(out / "a.nii.gz", tmp_path / "a", "seg", tmp_path / "again.dcm")
    for path in (*out.glob("*.dcm"), tmp_path / "again.dcm"):
        assert np.array_equal(stack.decode_exported_mask(pydicom.dcmread(path), series), mask > 0)
    with (out / "a.findings.csv").open(encoding="utf-8-sig") as file:
        left = next(csv.DictReader(file))
    assert 4 <= int(left["slice"]) == int(left["instance_number"]) - 1 <= 7
    assert float(left["volume_ml"]) == pytest.approx(
        stack.compute_volume_mm3(mask == 1) / 1000, rel=0.1
    )


def test_explain_on_uneven_series_reports_source_slice_index(model, tmp_path):
    stack = Stack.from_tilt(0, np.cumsum([0, *[9] * 3, *[3] * 6]), (1, 1))
    sources.save_dicom(
        stack.make_slices(sources.read_lps_voxels(make_phantom(depth=10, first=4)[0])),
        tmp_path / "a",
    )
    assert 4 <= explain(model, tmp_path / "a", tmp_path / "explained")["slice"] <= 7


def test_predict_on_sheared_nifti_preserves_affine(model, tmp_path):
    image, labels = map(sources.read_lps_voxels, make_phantom())
    affine = np.array([[-1, 0, 0, 20], [0, -1, 0.4, 5], [0, 0, 3, 90], [0, 0, 0, 1]])
    volume = nibabel.Nifti1Image(image.T, affine)
    volume.set_qform(affine, 1)
    volume.set_sform(affine, 1)
    nibabel.save(volume, tmp_path / "a.nii.gz")
    predict(model, tmp_path / "a.nii.gz", tmp_path / "out")
    mask = nibabel.load(tmp_path / "out/a.nii.gz")
    np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
    assert compute_dice(mask.get_fdata().T == 1, labels == 1) > 0.75
