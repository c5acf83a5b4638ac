"""Case discovery in input files and directories, and the measurements of findings."""

import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import Structure
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.scans.listing import list_files_recursively
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.predict.cases import find_cases
from nnunet_sunetpp.inference.predict.findings import measure_findings
from nnunet_sunetpp.inference.predict.scans import find_series
from tests.dataset_conversion import sources

ONE, TWO = [Channel("CT")], [Channel("ADC"), Channel("ZADC")]


@pytest.mark.parametrize(
    ("files", "channels", "expected"),
    [
        (["a.nii", "b.v2.NII.GZ", "._a.nii"], ONE, {"a": [0], "b.v2": [1]}),
        (["a_0000.nii.gz"], ONE, {"a": [0]}),
        (["p_0000.nii", "p_0001.nii"], ONE, {"p_0000": [0], "p_0001": [1]}),
        (["a.nii", "masks/a.nii"], ONE, {"a": [0]}),
        (["p_seg/image.nii", "p_seg/mask.nii"], ONE, {"p_seg_image": [0]}),
        (["p1/image.nii", "p2/image.nii"], ONE, {"p1_image": [0], "p2_image": [1]}),
        (["a_0001.nii", "a_0000.nii"], TWO, {"a": [1, 0]}),
        (["a_zadc.nii", "a_ADC.nii", "ADC-b.nii", "ZADC-b.nii"], TWO, {"a": [1, 0], "b": [2, 3]}),
        (["p1/ZADC.nii", "p1/ADC.nii"], TWO, {"p1": [1, 0]}),
        (["a_T1_post.nii", "a_T1.nii"], [Channel("T1"), Channel("Gd", "T1_post")], {"a": [1, 0]}),
        (["atlas.nii", "p1/p1.nii", "p1/p1_seg.nii"], ONE, {"atlas": [0], "p1": [1]}),
        (["p/T1.nii", "p/T2.nii"], [Channel("MRI", "t2")], {"p_T2": [1]}),
        (["p/p_ADC.nii", "p/p_ZADC.nii", "p/p_seg.nii"], TWO, {"p": [0, 1]}),
        (["ADC/a.nii", "ZADC/a.nii"], TWO, {"a": [0, 1]}),
        (["ADC_1_0000.nii", "ADC_1_0001.nii"], TWO, {"ADC_1": [0, 1]}),
        (["s_ADC_0000.nii", "s_ZADC_0001.nii"], TWO, {"s": [0, 1]}),
        (["a_0001.nii", "a_0000.nii"], ONE * 2, {"a": [1, 0]}),
    ],
)
def test_find_cases_groups_volume_files_by_case_and_channel(tmp_path, files, channels, expected):
    for index, name in enumerate(files):
        written = sources.save_itk_image(
            sources.make_random_scan(origin=(index, 5, 5)), tmp_path / "new.nii"
        )
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written.rename(tmp_path / name)
    cases = find_cases([tmp_path], channels).cases
    assert {
        c.name: [files.index(str(p.relative_to(tmp_path))) for p in c.files] for c in cases
    } == expected
    assert not any(case.problem for case in cases)


def test_find_cases_returns_one_case_per_dicom_study(tmp_path):
    for directory, study in (("p1/s/t1", 1), ("p1/s/t2", 1), ("p2/march/t1", 2), ("p2/may/t1", 3)):
        series = sources.make_dicom_slices(
            sources.make_random_scan(), StudyInstanceUID=f"1.2.{study}"
        )
        sources.save_dicom(series, tmp_path / "export" / directory)
    assert [case.name for case in find_cases([tmp_path / "export"], ONE).cases] == [
        "p1",
        "p2_march",
        "p2_may",
    ]
    assert [case.name for case in find_cases([tmp_path / "export/p1"], ONE).cases] == ["p1"]


def test_find_cases_skips_masks_named_after_a_structure(tmp_path):
    scan = sources.make_random_scan()
    mask = sources.make_image_like(sources.make_box_mask().astype(np.int16), scan)
    sources.save_itk_image(scan, tmp_path / "p1/t2.nii.gz")
    cyst = sources.save_itk_image(mask, tmp_path / "p1/cyst.nii.gz")
    for directory, volume, study in (("PATIENT_DICOM", scan, "1.2"), ("MASKS/cyst", mask, "1.3")):
        sources.save_dicom(
            sources.make_dicom_slices(volume, StudyInstanceUID=study), tmp_path / "p2" / directory
        )
    result = find_cases([tmp_path], ONE)
    assert [case.name for case in result.cases] == ["p1_t2", "p2"]
    assert result.skipped_files["that hold labels"] == [cyst]
    (series,) = find_series(result.cases[1], ONE)
    assert series.frames[0].path.parent.name == "PATIENT_DICOM"
    assert len(find_cases(sorted((tmp_path / "p1").iterdir()), ONE).cases) == 2
    sources.save_itk_image(mask, tmp_path / "p2/cyst.nii.gz")
    assert [case.files for case in find_cases([tmp_path / "p2"], ONE).cases] == [[]]


def test_find_cases_finds_all_scans_in_mixed_dicom_and_nifti_cohort(tmp_path):
    series = sources.make_dicom_slices(sources.make_random_scan())
    sources.save_dicom(series, tmp_path / "p1" / "DICOM")
    sources.save_dicom(
        [sources.make_rtstruct(sources.make_random_scan(), series, {})], tmp_path / "p2"
    )
    for patient in ("p2", "p3"):
        sources.write_volume_patient(tmp_path / patient)
    result = find_cases([tmp_path], ONE)
    assert [case.name for case in result.cases] == ["p1", "p2_image", "p3_image"]
    assert [len(files) for files in result.skipped_files.values()] == [2]
    by_glob = find_cases(list(tmp_path.glob("*/image.nii.gz")), ONE)
    assert [case.name for case in by_glob.cases] == ["p2_image", "p3_image"]


def test_find_series_rejects_flair_for_t2_channel_without_pattern(tmp_path):
    for number, name in enumerate(("t1_mprage", "t2_flair_tra")):
        series = sources.make_dicom_slices(
            sources.make_random_scan(), SeriesDescription=name, SeriesNumber=number
        )
        sources.save_dicom(series, tmp_path / str(number))
    (case,) = find_cases([tmp_path], TWO).cases
    with pytest.raises(SunetppError, match="another contrast"):
        find_series(case, [Channel("T1"), Channel("T2")])
    assert find_series(case, [Channel("T1"), Channel("T2", "flair")])[1].key == "1"


def test_find_cases_rejects_duplicate_case_names(tmp_path):
    for name in ("a.nii", "A.nii.gz"):
        sources.save_itk_image(sources.make_random_scan(), tmp_path / name)
    with pytest.raises(SunetppError, match="would share one result"):
        find_cases([tmp_path], ONE)


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PIL"])
def test_measure_findings_matches_analytic_sphere_in_any_orientation(orientation):
    z, y, x = np.indices((9, 60, 80))
    ball = ((z - 4) * 3.0) ** 2 + ((y - 20) * 1.0) ** 2 + ((x - 30) * 0.5) ** 2 <= 10**2
    ball[7, 50, 70] = True
    grid = Grid((80, 60, 9), np.array([-5.0, 10, 100]), np.diag([0.5, 1, 3]))
    labels = Volume(ball.astype(np.uint8), grid).reorient(orientation)
    confidence = Volume(np.where(y < 40, 0.9, 0.6), grid).reorient(orientation).array
    large, small = measure_findings(labels, confidence, [Structure("cyst", (1,), (0, 0, 0))], None)
    assert large.volume_ml == pytest.approx(4.19, rel=0.03)
    assert large.longest_axial_diameter_mm == pytest.approx(20, abs=1)
    assert (large.left_mm, large.posterior_mm, large.superior_mm) == (10, 30, 112)
    assert (large.slice, large.confidence) == (4, 0.9)
    assert (small.volume_ml, small.longest_axial_diameter_mm, small.confidence) == (0.0015, 1, 0.6)
    assert small.slice == (7 if "S" in orientation else 1)


def test_find_cases_terminates_on_symlink_cycles(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"scan_{name}.nii").touch()
        (tmp_path / name / "next").symlink_to(tmp_path / other)
        (tmp_path / name / "up").symlink_to(tmp_path)
    expected = [tmp_path / "a/next/scan_b.nii", tmp_path / "a/scan_a.nii"]
    assert [case.files[0] for case in find_cases([tmp_path / "a"], ONE).cases] == expected
    assert list_files_recursively(tmp_path / "a") == expected
