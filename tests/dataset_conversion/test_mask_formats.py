"""Masks in less common formats are read or named in an error. Auxiliary files are ignored."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid

from tests.dataset_conversion.sources import (
    assert_same_volume,
    make_box_mask,
    make_dicom_item,
    make_dicom_object,
    make_dicom_slices,
    make_image_like,
    make_random_scan,
    read_lps_voxels,
    save_dicom,
    save_itk_image,
    write_slicer_file,
    write_volume_patient,
)

OTHER = np.s_[6:8, 12:15, 2:5]
LIVER = np.s_[1:8, 2:18, 1:20]


def save_slice_images(directory, mask, pattern="mask_{}.png", mode=None, start=8):
    directory.mkdir(parents=True, exist_ok=True)
    for z, plane in enumerate(mask, start):
        Image.fromarray(plane).convert(mode).save(directory / pattern.format(z))


def make_mask_series(mask, **attributes):
    return make_dicom_slices(
        make_image_like(mask.astype(np.uint16), make_random_scan()), **attributes
    )


@pytest.mark.parametrize("is_old", [False, True])
def test_convert_with_layered_slicer_file_maps_segments_by_name(patient, converted, is_old):
    save_itk_image(make_random_scan(), patient / "hbp.nrrd")
    layers = [make_box_mask(LIVER), make_box_mask(value=2) + make_box_mask(OTHER)]
    segments = {"Cyst": (1, 2), "Liver": (0, 1), "Metastasis": (1, 1), "HCC": (0, 2)}
    if is_old:
        layers, segments = (
            [make_box_mask(), make_box_mask(LIVER), make_box_mask(OTHER)],
            dict.fromkeys(list(segments)[:3]),
        )
    write_slicer_file(patient / "reader 1.nrrd", make_random_scan(), layers, segments)
    assert np.array_equal(
        read_lps_voxels(converted().labels), make_box_mask(value=3) + make_box_mask(OTHER, 2)
    )
    result = converted(labels={"liver": ["1"], "cyst": ["cyst"]})
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask(LIVER) + make_box_mask())


@pytest.mark.parametrize("name", ["{}.hdr", "{}.img.gz", "{}.HDR"])
def test_convert_with_nifti_pairs_reads_scan_and_mask(patient, converted, name):
    oblique = make_random_scan(direction=[[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]])
    oblique[0, 0, 0], oblique[1, 0, 0] = 8, 8  # The bytes with which a DICOM file starts
    for stem, volume in (("hbp", oblique), ("cyst", make_image_like(make_box_mask(), oblique))):
        save_itk_image(volume, patient / name.format(stem).lower())
    for path in list(patient.iterdir()) if name.isupper() else ():
        path.rename(path.with_name(path.name.upper()))
    result = converted()
    assert_same_volume(result.image, oblique)
    assert_same_volume(result.labels, make_image_like(make_box_mask(value=3), oblique))


def test_convert_with_analyze_mask_reads_it_unless_incomplete(patient, converted, refusal, capfd):
    save_itk_image(make_random_scan(), patient / "image.nii.gz")
    save_itk_image(make_image_like(make_box_mask(), make_random_scan()), patient / "cyst.nii.gz")
    analyze = nibabel.AnalyzeImage(
        make_box_mask(OTHER).T, np.diag([*make_random_scan().GetSpacing(), 1])
    )
    nibabel.save(analyze, patient / "metastasis.hdr")
    assert np.array_equal(
        read_lps_voxels(converted().labels), make_box_mask(value=3) + make_box_mask(OTHER, 2)
    )
    assert "deprecated" not in capfd.readouterr().err
    data = patient / "metastasis.img"
    data.write_bytes(data.read_bytes()[:-9])
    assert "metastasis.img is shorter" in refusal()
    data.rename(patient / "renamed.img")
    assert "metastasis.hdr has no .img" in refusal()
    (patient / "metastasis.hdr").unlink()
    assert "renamed.img could hold annotations" in refusal()


@pytest.mark.parametrize(
    ("place", "mode"),
    [
        ("cyst/mask_{}.png", "L"),
        ("Ground/cyst_GT_{:03}.png", "1"),
        ("masks/Cyst/IM{}.bmp", "RGB"),
        ("cyst-{}.tif", "P"),
    ],
)
def test_convert_with_slice_images_orders_them_by_instance_number(patient, converted, place, mode):
    series = make_dicom_slices(make_random_scan())[::-1]
    for number, image in enumerate(series, 1):
        image.InstanceNumber = number
    save_dicom(series, patient / "DICOM_anon")
    directory, _, pattern = place.rpartition("/")
    save_slice_images(patient / directory, make_box_mask(value=255)[::-1], pattern, mode)
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=3))


def test_convert_with_slice_images_named_like_slices_matches_by_name(patient, converted):
    order = [3, 0, 7, 1, 5, 2, 6, 4]
    series = make_dicom_slices(make_random_scan())
    save_dicom([series[z] for z in order], patient / "DICOM_anon")
    save_slice_images(
        patient / "Ground",
        (make_box_mask(value=63) + make_box_mask(OTHER, 252))[order],
        "IM{:03}.png",
        None,
        0,
    )
    result = converted(labels={"liver": ["63"], "spleen": ["252"]})
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask() + make_box_mask(OTHER, 2))


def test_convert_with_unmatchable_slice_images_raises(patient, refusal):
    series = make_dicom_slices(make_random_scan())
    save_dicom(series[::-1], patient / "dicom")
    save_slice_images(patient / "cyst", make_box_mask(value=255))
    assert "order of the pictures" in refusal()
    save_dicom(series, patient / "dicom")
    Image.new("RGB", (24, 20), "red").save(patient / "cyst/mask_9.png")
    assert "mask_9.png is in colour" in refusal()
    (patient / "cyst/mask_9.png").unlink()
    assert "mask_*.png could be a mask of 7 pictures" in refusal()


@pytest.mark.parametrize("keeps_uid", [False, True])
def test_convert_with_dicom_series_per_structure_merges_them(
    patient, converted, refusal, keeps_uid
):
    series = make_dicom_slices(make_random_scan())
    save_dicom(series, patient / "PATIENT_DICOM")
    copied = {"SeriesInstanceUID": series[0].SeriesInstanceUID} if keeps_uid else {}
    copied |= {"RescaleSlope": 1, "RescaleIntercept": -1024}
    for name, mask in {
        "cyst": make_box_mask(value=255),
        "met01": make_box_mask(OTHER),
        "liver": make_box_mask(LIVER),
    }.items():
        save_dicom(make_mask_series(mask, **copied), patient / "MASKS_DICOM" / name)
    expected = make_box_mask(value=3) + make_box_mask(OTHER, 2)
    assert np.array_equal(read_lps_voxels(converted().labels), expected)
    save_dicom(make_mask_series(expected), patient / "LABELLED_DICOM")
    assert "LABELLED_DICOM looks like a whole label map" in refusal()
    for pattern in ("MASKS_DICOM", "LABELLED_DICOM"):
        assert np.array_equal(read_lps_voxels(converted(annotations=[pattern]).labels), expected)


def test_convert_with_dicom_mask_reads_it_unless_positions_are_missing(patient, converted, refusal):
    save_dicom(
        make_dicom_slices(make_random_scan())
        + make_mask_series(make_box_mask(), SeriesDescription="Cyst mask"),
        patient,
    )
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=3))
    save_dicom(
        make_mask_series(make_box_mask(OTHER), ImagePositionPatient=None), patient / "second"
    )
    assert "second could hold annotations" in refusal()


def test_convert_with_presentation_state_raises_only_for_closed_outline(
    patient, converted, refusal
):
    def save_state(points):
        line = make_dicom_item(GraphicType="POLYLINE", GraphicData=points)
        state = make_dicom_object(uid.GrayscaleSoftcopyPresentationStateStorage, "PR")
        state.GraphicAnnotationSequence = [make_dicom_item(GraphicObjectSequence=[line])]
        save_dicom([state], patient, "PR")

    write_volume_patient(patient)
    save_state([1.0, 1.0, 9.0, 1.0])
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask())
    save_state([1.0, 1.0, 9.0, 1.0, 9.0, 9.0, 1.0, 1.0])
    assert "PR000 could hold annotations" in refusal()


def test_convert_with_two_valued_phantom_treats_it_as_scan(patient, converted):
    save_dicom(make_mask_series(make_box_mask(value=200)), patient / "dicom")
    save_itk_image(make_image_like(make_box_mask(), make_random_scan()), patient / "cyst.nii.gz")
    assert np.array_equal(read_lps_voxels(converted().image), make_box_mask(value=200))


def test_convert_flat_layout_reads_slice_images_and_rejects_mat_file(source, converted, refusal):
    save_dicom(make_dicom_slices(make_random_scan()), source / "images/P1")
    save_slice_images(source / "labels/P1", make_box_mask(value=2))
    (source / "labels/README.txt").write_text("Drawn by two readers.")
    result = converted()
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask(value=2))
    assert not result.conversion.skip_messages
    (source / "labels/P1_cyst.mat").write_bytes(b"MATLAB 5.0")
    assert "P1_cyst.mat could hold annotations" in refusal()


def test_convert_with_unsupported_annotation_files_names_each(patient, converted, refusal):
    write_volume_patient(patient)
    names = ["a.mat", "b.NPY", "c.tif", "meshes/d.stl", "e.vtk", "f.roi", "g.xml", "h.json"]
    names += ["RoiSet.zip", "i.mgz", "j.nii.bz2", "k.unheard", "metastasis.csv", "rois/l.txt"]
    names += ["image.json", "viewer/m.npz"]
    for name in names:
        (patient / name).parent.mkdir(exist_ok=True)
        (patient / name).write_text('{"shapes": []}')
    save_slice_images(patient / "abscess", make_box_mask(value=255), "{}.jpg")
    message = refusal()
    assert [name for name in [*names, "abscess/*.jpg"] if name not in message] == []
    assert np.array_equal(read_lps_voxels(converted(annotations=["mask"]).labels), make_box_mask())
    ignored = [name.rpartition("/")[2] for name in names] + ["*.jpg"]
    assert np.array_equal(read_lps_voxels(converted(ignore_rois=ignored).labels), make_box_mask())


@pytest.mark.parametrize("has_a_program_on_top", [False, True])
def test_convert_with_auxiliary_files_ignores_them(patient, converted, has_a_program_on_top):
    write_volume_patient(patient)
    names = ["README", "README.txt", "cyst report.pdf", "AUTORUN.INF", "index.htm", "image.json"]
    names += ["Viewer/run.exe", "Viewer/tools/roi.xml", "Viewer/data.zip", "bin/a.dll", "bin/b.dat"]
    names += ["IHE_PDI/IMAGES/1.jpg", "logo.png", "VERSION", "scene.mrml", "bin.zip", "visits.xlsx"]
    for name in names + ["start.exe", "start.xml", "lang/de.json"] * has_a_program_on_top:
        (patient / name).parent.mkdir(parents=True, exist_ok=True)
        (patient / name).write_text("{}")
    rendered = sitk.GetArrayFromImage(make_random_scan()).astype(np.uint8)
    save_slice_images(patient / "key images", rendered, "{}.png")
    save_slice_images(patient / "web", rendered, "{}.jpg")
    page = {"ImagePositionPatient": None, "SOPClassUID": uid.SecondaryCaptureImageStorage}
    save_dicom(make_mask_series(make_box_mask(), **page)[2:3], patient / "dose")
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask())
