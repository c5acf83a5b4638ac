"""A model sees each NIfTI file as nnU-Net's reader shows it, whatever the header says."""

import gzip
import itertools
import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from scipy.spatial.transform import Rotation

from nnunet_sunetpp.dataset_conversion import convert
from nnunet_sunetpp.experiments.evaluate import evaluate
from nnunet_sunetpp.imaging.volumes.files import read_volume
from nnunet_sunetpp.inference.engine.runner import ModelRunner
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from tests.dataset_conversion import sources
from tests.inference.phantom import compute_dice, make_phantom
from tests.markers import mark_slow

READERS = ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]
CODES = [(0, 0), (1, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2)]
SPACING = (1.0, 1.0, 3.0)
QUICK = {"folds": [0], "mirroring": False}


def write_raw_nifti(path, array, sform=None, qform=None, codes=(0, 2), pixdim=SPACING, unit="mm"):
    """Write the header field by field, since nibabel's images normalise it when saved."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(array.shape[::-1])
    header.set_data_dtype(array.dtype)
    header.set_qform(np.eye(4) if qform is None else qform, codes[0])
    header.set_sform(np.eye(4) if sform is None else sform, codes[1])
    header.set_xyzt_units(unit)
    header["pixdim"][1:4], header["descrip"] = pixdim, "Doe^J"
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb") as file:
        header.write_to(file)
        file.write(array.tobytes())
    return path


def make_random_affine(rng, spacing):
    permutation = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    tilt = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix()
    return nibabel.affines.from_matvec(tilt @ permutation * spacing, rng.uniform(-90, 90, 3))


def copy_model_with_reader(model, directory, reader, scale=1.0):
    """A copy whose plans name that reader, and whose voxels are ``scale`` times as large."""
    path = shutil.copytree(model, directory / "model") / "plans.json"
    plans = json.loads(path.read_text()) | {"image_reader_writer": reader}
    configuration = plans["configurations"]["2d"]
    for part, key in ((plans, "original_median_spacing_after_transp"), (configuration, "spacing")):
        part[key] = [size * scale for size in part[key]]
    path.write_text(json.dumps(plans))
    return path.parent


@pytest.fixture
def shown(monkeypatch):
    """Record the array and the spacing of each call to ``ModelRunner.preprocess``."""
    calls, preprocess = [], ModelRunner.preprocess

    def record_preprocess(self, image, properties):
        calls.append((image.copy(), properties["spacing"]))
        return preprocess(self, image, properties)

    monkeypatch.setattr(ModelRunner, "preprocess", record_preprocess)
    return calls


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("unit", "per_mm"), [("mm", 1), ("micron", 1000), *mark_slow(("meter", 0.001))]
)
def test_predict_reads_generated_headers_like_nnunet_reader(
    model, tmp_path, shown, reader, unit, per_mm
):
    rng, files = np.random.default_rng(0), []
    kinds = list(itertools.product(CODES, ("same", "other", "odd")))
    for number, (codes, kind) in enumerate(kinds if unit == "mm" else kinds[::4]):
        spacing, other = rng.uniform(0.8, 1.5, (2, 3)) * per_mm
        pixdim = {"same": spacing, "other": other, "odd": other * (per_mm != 1, 1, -1)}[kind]
        forms = [make_random_affine(rng, spacing) for _ in range(2)]
        array = rng.integers(1, 300, (4, 5, 6), np.int16)
        path = tmp_path / f"in/{number:02}.nii.gz"
        files.append(write_raw_nifti(path, array, *forms, codes, pixdim, unit))
    model = copy_model_with_reader(model, tmp_path, reader, per_mm if "Nibabel" in reader else 1)
    options = Options(orientation=None if "Reorient" in reader else "stored", **QUICK)
    results = predict(model, tmp_path / "in", tmp_path / "out", options)
    assert [r.remarks for r in results if r.status != "predicted"] == []
    reference = recursive_find_reader_writer_by_name(reader)()
    for file, result, (image, spacing) in zip(files, results, shown, strict=True):
        expected, properties = reference.read_images([str(file)])
        np.testing.assert_array_equal(image, expected, file.name)
        np.testing.assert_allclose(spacing, properties["spacing"], 1e-6, err_msg=file.name)
        (mask,) = result.files
        np.testing.assert_equal(reference.read_seg(str(mask))[1], properties)
        assert b"Doe" not in gzip.decompress(mask.read_bytes())


@pytest.mark.parametrize("reader", READERS[::2])
def test_predict_with_inconsistent_headers_aligns_mask_with_organs(model, tmp_path, reader):
    """The model knows left from right, and was trained in ARS order."""
    image, labels = map(sources.read_lps_voxels, make_phantom())
    lps = np.diag([-1.0, -1, 3, 1])
    reoriented = [
        sitk.GetArrayFromImage(sitk.DICOMOrient(volume, "ARS")) for volume in make_phantom()
    ]
    # Put the correct affine in the form that each library prefers.
    ras = nibabel.affines.from_matvec(np.diag(SPACING), [-23, -23, 0])
    forms = (lps, ras)[:: 1 if "Nibabel" in reader else -1]
    cases = {
        "forms": (image, labels, {"sform": forms[0], "qform": forms[1], "codes": (1, 2)}),
        "bare": (*reoriented, {"codes": (0, 0)}),
        "pixdim": (image, labels, {"sform": lps * [2, 2, 2, 1]}),
        "microns": (image, labels, {"sform": lps * [1e3, 1e3, 1e3, 1], "unit": "micron"}),
        "wrong_unit": (image, labels, {"sform": lps * [1e5, 1e5, 1e5, 1]}),
    }
    for name, (array, _, header) in cases.items():
        scale = {"microns": 1e3, "wrong_unit": 1e5}.get(name, 1)
        write_raw_nifti(
            tmp_path / f"in/{name}.nii.gz", array, pixdim=np.multiply(SPACING, scale), **header
        )
    *results, failed = predict(
        copy_model_with_reader(model, tmp_path, reader), tmp_path / "in", tmp_path / "o"
    )
    assert "Check the spacing and the unit" in failed.remarks[0]
    for result in results:
        mask, expected = np.asarray(nibabel.load(result.files[0]).dataobj).T, cases[result.case][1]
        assert min(compute_dice(mask == value, expected == value) for value in (1, 2)) > 0.8, (
            result.case
        )


@pytest.mark.parametrize("shift_mm", [0, 40])
@pytest.mark.parametrize("codes", CODES)
def test_read_volume_matches_itk_geometry_for_all_form_codes(tmp_path, codes, shift_mm):
    sform = nibabel.affines.from_matvec(np.diag([2, 2, 5]), [5 + shift_mm, 6, 7])
    qform = nibabel.affines.from_matvec(np.diag([-1, -1, 3]), [5, 6, 7])
    for pixdim in (SPACING, (2, 2, 5)):
        path = write_raw_nifti(
            tmp_path / "a.nii.gz", np.zeros((4, 5, 6), np.int16), sform, qform, codes, pixdim
        )
        actual, expected = read_volume(path, []).to_itk(), sitk.ReadImage(path)
        for get in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
            np.testing.assert_allclose(get(actual), get(expected), atol=1e-5)


@pytest.mark.parametrize("kind", ["spacing in pixdim alone", "not compressed"])
def test_convert_predict_and_evaluate_accept_nonstandard_nifti(model, tmp_path, monkeypatch, kind):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(tmp_path / name))
    image, labels = (
        sitk.GetArrayFromImage(sitk.DICOMOrient(volume, "RAS")) for volume in make_phantom()
    )
    sform = np.diag([*SPACING, 1]) if kind == "not compressed" else None
    arrays = {"src/P1/image": image, "src/P1/cyst": np.sign(labels), "truth/image": labels}
    for name, array in arrays.items():
        path = write_raw_nifti(tmp_path / f"{name}.nii.gz", array, sform)
        if kind == "not compressed":
            path.write_bytes(gzip.decompress(path.read_bytes()))
    (converted,) = convert("sehpi", tmp_path / "src", 1).folder.glob("labelsTr/*")
    assert sitk.ReadImage(converted).GetSpacing() == SPACING
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(converted)) > 0, labels > 0)

    predict(model, tmp_path / "src/P1/image.nii.gz", tmp_path / "ours")
    assert (
        evaluate(*(tmp_path / n for n in ("truth", "ours", "s")))["labels"]["1"]["dice"]["mean"]
        > 0.8
    )
    # nnU-Net's nibabel writer copies the affine, and loses pixdim.
    affine = nibabel.Nifti1Image(np.roll(labels, 1, 0).T, np.eye(4) if sform is None else sform)
    (tmp_path / "theirs").mkdir()
    nibabel.save(affine, tmp_path / "theirs/image.nii.gz")
    scores = evaluate(*(tmp_path / name for name in ("truth", "theirs", "s")))["labels"]["1"]
    assert (scores["dice"]["mean"], scores["hd95_mm"]["mean"]) == (0.75, 3)
