"""RTSTRUCT and SEG, and which of their structures becomes which label."""

import highdicom
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydicom.sr.codedict import codes
from skimage.measure import points_in_poly

from nnunet_sunetpp.dataset_conversion import presets
from nnunet_sunetpp.imaging.dicom.polygons import _OUTLINE_TOLERANCE, fill_polygons
from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import (
    ORGANS,
    make_box_contours,
    make_box_mask,
    make_dicom_slices,
    make_organ_map,
    make_random_scan,
    make_rectangle,
    make_rtstruct,
    read_lps_voxels,
    save_dicom,
    write_dicom_patient,
)

OUTER, HOLE, ISLAND = np.s_[3:4, 2:18, 2:20], np.s_[3:4, 5:15, 5:17], np.s_[3:4, 9:10, 9:10]
ONE_LABEL = {"labels": {"target": ["target"]}}


def make_organ_rois(**overrides):
    rois = {name: make_box_contours(region) for name, region in ORGANS.items()} | overrides
    return {name: contours for name, contours in rois.items() if contours is not None}


def test_convert_with_nested_contours_produces_holes_and_islands(patient, converted):
    write_dicom_patient(
        patient,
        {"target": make_box_contours(OUTER) + make_box_contours(HOLE) + make_box_contours(ISLAND)},
    )
    assert np.array_equal(
        read_lps_voxels(converted(**ONE_LABEL).labels),
        make_box_mask(OUTER) - make_box_mask(HOLE) + make_box_mask(ISLAND),
    )


def test_convert_with_duplicate_keyhole_contour_preserves_hole(patient, converted):
    (outer,), (hole,) = make_box_contours(OUTER), make_box_contours(HOLE)
    keyhole = [*outer, outer[0], hole[0], *hole[::-1]]
    write_dicom_patient(patient, {"target": [keyhole, keyhole]})
    assert np.array_equal(
        read_lps_voxels(converted(**ONE_LABEL).labels), make_box_mask(OUTER) - make_box_mask(HOLE)
    )


@given(st.integers(0, 2**32 - 1))
@example(538)  # One centre is just outside, and counts as on the outline.
def test_fill_polygons_includes_pixels_whose_centre_is_inside(seed):
    polygon = np.random.default_rng(seed).uniform(-3, 18, (7, 2))
    centres = np.indices((12, 15))[::-1].reshape(2, -1).T
    filled, inside = fill_polygons([polygon], (12, 15)).ravel(), points_in_poly(centres, polygon)
    assert filled[inside].all()
    edges, offsets = np.roll(polygon, -1, 0) - polygon, centres[filled & ~inside, None] - polygon
    along = ((offsets * edges).sum(2) / (edges**2).sum(1)).clip(0, 1)
    distances = np.linalg.norm(offsets - along[..., None] * edges, axis=2).min(1)
    assert (distances <= _OUTLINE_TOLERANCE * 2**0.5).all()


def test_convert_with_empty_point_or_open_rois_skips_and_reports_them(patient, converted):
    series = make_dicom_slices(make_random_scan())
    rois = {
        "absent": None,
        "empty": [],
        "iso": [[(3, 3, 3)]],
        "wire": make_box_contours(OUTER),
        **make_organ_rois(),
    }
    kinds = {"iso": "POINT", "wire": "OPEN_PLANAR"}
    save_dicom([*series, make_rtstruct(make_random_scan(), series, rois, kinds)], patient)
    result = converted("pelvic")
    assert np.array_equal(read_lps_voxels(result.labels), make_organ_map())
    assert '"absent" (no contours), "empty" (no contours), "iso" (only POINT)' in result.choices


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *(
            (name, "femoral_head_left")
            for name in ("Femur_Head_L", "FemoralHead (Left)", "L fem head")
        ),
        *(("RT FEMORAL HEAD", "femoral_head_right"), ("Anal Canal", "anal_canal")),
        *(
            ("BLADDER", "bladder"),
            ("Bladder_PRV", None),
            ("Gallbladder", None),
            ("Rectum-PTV", None),
        ),
    ],
)
def test_pelvic_labels_match_only_synonyms_of_their_organ(name, label):
    assert [
        preset_label.name for preset_label in presets.PELVIC.labels if preset_label.match([name])
    ] == [label] * bool(label)


def test_convert_with_two_rois_for_one_organ_requires_exact_name(patient, converted, refusal):
    write_dicom_patient(patient, make_organ_rois(BLADDER=make_box_contours(HOLE)))
    assert '"Bladder" in RS000, "BLADDER" in RS000' in refusal("pelvic")
    assert "Several ROIs match" in refusal("pelvic", labels={"b": ["bladder"]})
    assert np.array_equal(
        read_lps_voxels(converted("pelvic", labels={"b": ["BLADDER"]}).labels), make_box_mask(HOLE)
    )


def test_convert_with_labels_applies_order_alternatives_and_merges(patient, converted, refusal):
    write_dicom_patient(patient)
    labels = {"femurs": ["Femur_Head_L+femur head r"], "bladder": ["Blase", "bladder"]}
    expected = np.array([0, 0, 2, 0, 1, 1])[make_organ_map()]
    assert np.array_equal(read_lps_voxels(converted("pelvic", labels=labels).labels), expected)
    assert 'only "Rectum" is there' in refusal("pelvic", labels={"bowel": ["Rectum+Sigmoid"]})


@pytest.mark.parametrize("rectum", [None, []])
def test_convert_with_missing_organ_raises_unless_allowed(patient, converted, refusal, rectum):
    write_dicom_patient(patient, make_organ_rois(Rectum=rectum, Rectum_PRV=make_box_contours(HOLE)))
    message = refusal("pelvic")
    assert "It lacks rectum" in message
    assert '"Rectum_PRV"' in message
    result = converted("pelvic", allow_missing=["rectum"])
    assert np.array_equal(
        read_lps_voxels(result.labels), make_organ_map() * (make_organ_map() != 3)
    )
    assert "rectum is missing" in result.warnings


@pytest.mark.parametrize("order", [1, -1])
def test_convert_with_nesting_assigns_voxels_to_smaller_label(patient, converted, order):
    write_dicom_patient(
        patient, {"oedema": make_box_contours(OUTER), "mass": make_box_contours(HOLE)}
    )
    names = ["mass", "oedema"][::order]
    result = converted(labels={name: [name] for name in names})
    assert np.array_equal(
        read_lps_voxels(result.labels) == names.index("mass") + 1, make_box_mask(HOLE)
    )
    assert "overlap" not in result.warnings


def test_convert_with_swapped_sides_warns(source, converted):
    left, right = (make_box_contours(ORGANS[f"Femur_Head_{side}"]) for side in "LR")
    write_dicom_patient(source / "1", make_organ_rois(Femur_Head_L=right, Femur_Head_R=left))
    write_dicom_patient(source / "2")
    swapped, correct = converted("pelvic").conversion.outcomes
    assert "Left and right look swapped" in swapped.warnings[0]
    assert correct.warnings == []


def test_convert_merges_numbered_lesions_and_rejects_unknown_rois(patient, converted, refusal):
    first, second = np.s_[1:2, 1:4, 1:4], np.s_[5:7, 8:12, 8:12]
    rois = {
        "Cyst 1": make_box_contours(first),
        "cyst_2": make_box_contours(second),
        "Liver": make_box_contours(OUTER),
    }
    write_dicom_patient(patient, rois | {"Lesion X": make_box_contours(HOLE)})
    assert 'No label takes "Lesion X"' in refusal()
    result = converted(ignore_rois=["lesion*"])
    assert np.array_equal(
        read_lps_voxels(result.labels), make_box_mask(first, 3) + make_box_mask(second, 3)
    )
    write_dicom_patient(patient, rois | {"Cyst 3": make_box_contours(second)})
    assert "Several ROIs match cyst" in refusal()


@pytest.mark.parametrize(
    ("heights", "cause"),
    [([9], "outside the image"), ([7, 8], "outside the image"), ([0, 2.4, 4.8], "do not lie in")],
)
def test_convert_with_contours_off_the_slices_raises(patient, refusal, heights, cause):
    write_dicom_patient(patient, {"target": [make_rectangle(z, *HOLE[1:]) for z in heights]})
    assert cause in refusal(**ONE_LABEL)


@pytest.mark.parametrize("kept", [0.3, 0.6, 0.95])
def test_convert_with_truncated_structure_set_raises(patient, refusal, kept):
    write_dicom_patient(patient, {"cyst": make_box_contours(np.s_[0:8, 2:9, 2:9])})
    path = patient / "RS000"
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert "RS000 is truncated" in refusal()


def test_convert_with_structure_set_of_other_scan_raises(patient, refusal):
    other_series = make_dicom_slices(make_random_scan(), FrameOfReferenceUID="1.2.88")
    save_dicom(
        [
            *make_dicom_slices(make_random_scan()),
            make_rtstruct(make_random_scan(), other_series, make_organ_rois()),
        ],
        patient,
    )
    assert "different frames of reference" in refusal("pelvic")


def test_convert_with_reoriented_volume_file_aligns_structure_set(patient, converted):
    sources.save_itk_image(
        sources.sitk.DICOMOrient(make_random_scan(), "SRA"), patient / "image.nii.gz"
    )
    save_dicom(
        [
            make_rtstruct(
                make_random_scan(), make_dicom_slices(make_random_scan()), make_organ_rois()
            )
        ],
        patient,
    )
    assert np.array_equal(read_lps_voxels(converted("pelvic").labels), make_organ_map())


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_convert_with_seg_omitting_empty_frames_restores_labels(patient, converted, kind):
    # An odd size, so that one-bit frames don't start on whole bytes.
    volume = make_random_scan(shape=(8, 19, 23))
    blank = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate")
    blank += ("StudyTime", "AccessionNumber", "ReferringPhysicianName")
    series = make_dicom_slices(volume, SliceThickness=2.0, **dict.fromkeys(blank, ""))
    labels = (make_box_mask(np.s_[1:8:3, 2:6, 3:9]) + make_box_mask(np.s_[5:6, 10:14, 10:12], 2))[
        :, :19, :23
    ]
    maps = np.stack([labels == 1, labels == 2], axis=-1)
    descriptions = [
        highdicom.seg.SegmentDescription(n, name, codes.SCT.Tissue, codes.SCT.Lesion, "MANUAL")
        for n, name in enumerate(["HCC", "Metastasis"], 1)
    ]
    pixels = (
        np.where(maps, 0.6, 0.4 * maps.any((1, 2), keepdims=True))
        if kind == "FRACTIONAL"
        else labels
    )
    seg = highdicom.seg.Segmentation(
        *(series, pixels, kind, descriptions, highdicom.UID(), 9, highdicom.UID(), 1),
        *("test", "test", "1", "1"),
    )
    assert seg.NumberOfFrames == 4
    save_dicom([*series, seg], patient)
    assert np.array_equal(read_lps_voxels(converted().labels), labels)
