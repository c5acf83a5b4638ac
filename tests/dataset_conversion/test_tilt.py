"""Gantry tilt and uneven slice spacing, into a data set and back to the source's slices."""

import csv

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.experiments.evaluate import evaluate
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.volumes.nifti import write_nifti
from nnunet_sunetpp.inference.export import export
from nnunet_sunetpp.inference.series_choice import choose_series
from tests.dataset_conversion import sources
from tests.dataset_conversion.stacks import Stack

EVEN, UNEVEN = np.arange(10) * 3.0, np.cumsum([0, 6, 6, 6, 4.5, 3, 3, 3, 3, 3])
STACKS = {
    "tilted": Stack.from_tilt(20, EVEN),
    "uneven": Stack.from_tilt(0, UNEVEN),
    "both": Stack.from_tilt(-25, UNEVEN),
}
BOX = np.s_[2:7, 5:12, 6:15]
MASK = np.zeros((10, 20, 24), np.uint8)
MASK[BOX] = 1
IMAGE = np.random.default_rng(0).integers(-40, 40, MASK.shape, np.int16) + MASK * np.int16(1000)
parametrize_stacks = pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)


def compute_voxel_positions_mm(volume):
    geometry = (volume.GetSize(), volume.GetOrigin(), volume.GetSpacing(), volume.GetDirection())
    return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *geometry))


def assert_label_on_blob(result, stack):
    labels = sitk.ReadImage(result.labels)
    foreground, image = sitk.GetArrayFromImage(labels) > 0, sitk.ReadImage(result.image)
    assert sitk.GetArrayFromImage(image)[foreground].min() >= 200
    assert sitk.GetArrayFromImage(image)[~foreground].max() <= 800
    assert foreground.sum() * np.prod(labels.GetSpacing()) == pytest.approx(
        stack.compute_volume_mm3(MASK), rel=0.1
    )
    assert compute_voxel_positions_mm(labels)[foreground].mean(0) == pytest.approx(
        stack.compute_centre_mm(MASK), abs=1.6
    )


@parametrize_stacks
def test_series_read_with_irregular_stack_preserves_value_positions(tmp_path, stack):
    slope = np.array([3, 5, 2])
    sources.save_dicom(
        stack.make_slices(np.rint(stack.compute_positions_mm(MASK.shape) @ slope)), tmp_path
    )
    image = choose_series(tmp_path, [])[0].read([])
    interior = np.s_[1:-1, image.array.shape[1] // 2, :]
    expected = compute_voxel_positions_mm(image.to_itk()) @ slope
    np.testing.assert_allclose(image.array[interior], expected[interior], atol=1.01)
    np.testing.assert_allclose(image.grid.direction.T @ image.grid.direction, np.eye(3), atol=1e-9)


@parametrize_stacks
@pytest.mark.parametrize("annotation", ["rtstruct", "seg", "itk", "itk in RAS"])
def test_convert_with_irregular_stack_aligns_annotation_with_image(
    patient, converted, stack, annotation
):
    series = stack.make_slices(IMAGE)
    paths = sources.save_dicom(series, patient / "ct")
    if annotation == "rtstruct":
        sources.save_dicom([stack.make_structure_set(series, BOX)], patient, "RS")
    elif annotation == "seg":
        sources.save_dicom([stack.make_seg(series, MASK)], patient, "SEG")
    else:  # As ITK-SNAP saves it: the source slices, with the header of a regular grid
        mask = sources.make_image_like(MASK, sitk.ReadImage(paths))
        mask = sitk.DICOMOrient(mask, "RAS") if "RAS" in annotation else mask
        sources.save_itk_image(mask, patient / "cyst.nii.gz")
    result = converted()
    assert_label_on_blob(result, stack)
    assert "resampled to a regular grid" in result.warnings


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)])
@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_convert_with_sheared_volume_files_aligns_mask_with_image(
    patient, converted, ending, order
):
    stack = STACKS["tilted"]
    axes_mm = np.vstack([stack.steps_mm, stack.origins_mm[1] - stack.origins_mm[0]]).T[:, order]
    patient.mkdir(parents=True)
    for name, array in (("image", IMAGE), ("cyst", MASK)):
        array, spacing = array.T.transpose(order), np.linalg.norm(axes_mm, axis=0)
        if ending == ".nrrd":
            volume = sources.make_itk_image(
                array.T, spacing, stack.origins_mm[0], axes_mm / spacing
            )
            sources.save_itk_image(volume, patient / f"{name}.nrrd")
        else:
            affine = np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(
                axes_mm, stack.origins_mm[0]
            )
            volume = nibabel.Nifti1Image(array, affine)
            volume.set_qform(affine, 1)
            volume.set_sform(affine, 1)
            nibabel.save(volume, patient / f"{name}.nii.gz")
    assert_label_on_blob(converted(), stack)


@parametrize_stacks
def test_export_with_converted_mask_restores_source_slices(patient, converted, tmp_path, stack):
    series = stack.make_slices(IMAGE)
    sources.save_dicom([*series, stack.make_structure_set(series, BOX)], patient)
    labels = converted().labels
    for kind in ("rtstruct", "seg"):
        export(labels, patient, kind, tmp_path / kind)
        assert np.array_equal(
            stack.decode_exported_mask(pydicom.dcmread(tmp_path / kind), series), MASK
        )


@parametrize_stacks
def test_write_dicom_with_resampled_labels_writes_source_slices(tmp_path, stack):
    series = stack.make_slices(IMAGE)
    sources.save_dicom(series, tmp_path / "ct")
    (loaded_series,) = choose_series(tmp_path / "ct", [])
    image = loaded_series.read([])
    labels = Volume((image.array > 500).astype("u1"), image.grid)
    write_dicom(
        "seg", labels, [Structure("cyst", (1,), (9, 9, 9))], loaded_series, tmp_path / "seg"
    )
    exported_mask = stack.decode_exported_mask(pydicom.dcmread(tmp_path / "seg"), series)
    assert (exported_mask & MASK).sum() / (exported_mask | MASK).sum() > 0.95


def test_evaluate_with_tilted_prediction_matches_itk_mask(tmp_path):
    stack = STACKS["tilted"]
    paths = sources.save_dicom(stack.make_slices(IMAGE), tmp_path / "ct")
    sources.save_itk_image(
        sources.make_image_like(MASK, sitk.ReadImage(paths)), tmp_path / "reference/a.nii.gz"
    )
    (tmp_path / "prediction").mkdir()
    grid = choose_series(tmp_path / "ct", [])[0].compute_grid([])
    write_nifti(Volume(MASK, grid), tmp_path / "prediction/a.nii.gz")
    evaluate(tmp_path / "reference", tmp_path / "prediction", tmp_path / "scores")
    with (tmp_path / "scores/lesions.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    assert float(row["best_iou"]) == 1
    assert float(row["volume_ml"]) == pytest.approx(stack.compute_volume_mm3(MASK) / 1000, rel=1e-3)


@pytest.mark.parametrize("lost", range(1, 9))
@pytest.mark.parametrize("name", ["tilted", "uneven"])
def test_convert_with_slice_missing_from_irregular_stack_raises(patient, refusal, name, lost):
    heights_mm = np.cumsum([0, 3, 3, 3, 3, 3, 6, 6, 6, 6])
    stack = STACKS[name] if name == "tilted" else Stack.from_tilt(0, heights_mm)
    series = stack.make_slices(IMAGE)
    sources.save_dicom([*series, stack.make_structure_set(series, BOX)], patient)[lost].unlink()
    assert f"between IM{lost - 1:03}" in refusal()


@pytest.mark.parametrize("z", range(3, 7))
def test_convert_with_close_slices_preserves_single_slice_lesion(patient, converted, z):
    stack = Stack.from_tilt(0, np.cumsum([0, 3, 3, 3, 1, 3, 3, 3, 3, 3]))
    series = stack.make_slices(IMAGE)
    sources.save_dicom(
        [*series, stack.make_structure_set(series, np.s_[z : z + 1, 2:5, 2:6])], patient
    )
    assert np.count_nonzero(sources.read_lps_voxels(converted().labels)) == 12


def test_convert_with_one_shifted_slice_raises(patient, refusal):
    series = STACKS["tilted"].make_slices(IMAGE)
    series[4].ImagePositionPatient[0] += 5
    sources.save_dicom([*series, STACKS["tilted"].make_structure_set(series, BOX)], patient)
    assert "IM004 is 6.2 pixels to one side" in refusal()
