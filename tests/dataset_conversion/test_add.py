"""``convert --add`` on raw data: identity of cases, folds, options and earlier releases."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.dataset_conversion import Options, convert
from nnunet_sunetpp.dataset_conversion.case_loading import CaseLoader
from nnunet_sunetpp.errors import SunetppError
from tests.dataset_conversion.sources import (
    make_box_contours,
    make_box_mask,
    make_image_like,
    make_random_scan,
    make_rtstruct,
    read_lps_voxels,
    save_dicom,
    save_itk_image,
    write_dicom_patient,
    write_volume_patient,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
BLADDER, RECTUM = np.s_[3:7, 2:8, 9:15], np.s_[2:6, 13:18, 10:14]
CORRECTED, SECOND_CORRECTION = np.s_[3:6, 2:8, 9:15], np.s_[3:5, 2:8, 9:15]
LABELS = {"bladder": ["Blase"], "rectum": ["Rektum"]}


def write_patient(directory, seed, bladder=BLADDER, name="Blase", patient_id=None):
    rois = {name: make_box_contours(bladder), "Rektum": make_box_contours(RECTUM)}
    volume = make_random_scan(seed)
    return write_dicom_patient(directory, rois, volume, PatientID=patient_id or f"ID{seed}")


def write_contours(directory, series, prefix, **regions):
    rois = {name: make_box_contours(region) for name, region in regions.items()}
    save_dicom([make_rtstruct(make_random_scan(), series, rois)], directory, prefix)


def add(source, kind="organs", dataset_id=1, **options):
    return convert(kind, source, dataset_id, Options(add=True, **options))


def list_statuses(conversion):
    return [(outcome.source.name, outcome.case, outcome.status) for outcome in conversion.outcomes]


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_json(path):
    return json.loads(path.read_text())


def read_partitions(directory):
    splits = read_json(directory / "splits_final.json")
    partitions = {case: index for index, split in enumerate(splits) for case in split["val"]}
    for split in splits:
        assert sorted(split["train"] + split["val"]) == sorted(partitions)
    return partitions | {path.name[:-7]: "test" for path in directory.glob("labelsTs/*")}


def read_bladder(directory, case):
    (path,) = directory.glob(f"labels*/{case}.nii.gz")
    return read_lps_voxels(path) == 1


@pytest.fixture
def export(tmp_path):
    return tmp_path / "second_export"


@pytest.fixture
def series(source):
    return {number: write_patient(source / f"P{number}", number) for number in range(1, 7)}


@pytest.fixture
def dataset(source, series):
    return convert("organs", source, 1, Options(labels=LABELS, test_fraction=0.2)).folder


@pytest.fixture(params=["record", "source table"])
def any_dataset(request, dataset, raw):
    """Earlier releases wrote only the source table."""
    for path in raw.glob(".*.json") if request.param == "source table" else ():
        path.unlink()
    return dataset


def test_add_with_whole_export_keeps_cases_and_reads_only_new_ones(dataset, source, monkeypatch):
    files, partitions = read_files(dataset), read_partitions(dataset)
    for number in (0, 7, 8, 9):
        write_patient(source / f"P{number}", 10 + number)
    loaded, load = [], CaseLoader.load
    monkeypatch.setattr(CaseLoader, "load", lambda s: loaded.append(s.source.name) or load(s))
    conversion = add(source)
    assert sorted(loaded) == ["P0", "P7", "P8", "P9"] and len(conversion.unchanged) == 6
    assert list_statuses(conversion)[0] == ("P0", "organs_007", "new")
    assert read_partitions(dataset).items() > partitions.items()
    assert list(read_partitions(dataset).values()).count("test") == 2
    changed = {name for name, content in files.items() if read_files(dataset)[name] != content}
    assert changed == {"dataset.json", "splits_final.json"}
    dataset_json = read_json(dataset / "dataset.json")
    assert dataset_json["numTraining"] == len(list(dataset.glob("labelsTr/*"))) == 8
    assert len(dataset_json["sunetpp"]["versions"][0]["added"]) == 4
    assert not any(b"Blase" in text or b"ID10" in text for text in read_files(dataset).values())


def test_add_repeated_with_copied_export_changes_nothing(any_dataset, source, export):
    write_patient(source / "P7", 7)
    add(source)
    files = read_files(any_dataset)
    for directory in (source, shutil.copytree(source, export)):
        conversion = add(directory)
        assert (conversion.outcomes, len(conversion.unchanged), conversion.version) == ([], 7, 2)
    assert read_files(any_dataset) == files


def test_add_with_returning_patients_joins_their_partitions(any_dataset, export):
    partitions = read_partitions(any_dataset)
    for number in range(1, 7):
        write_patient(export / f"visit{7 - number}", 20 + number, patient_id=f"ID{number}")
    conversion = add(export)
    actual = [read_partitions(any_dataset)[outcome.case] for outcome in conversion.outcomes]
    assert actual == [partitions[f"organs_00{number}"] for number in range(6, 0, -1)]


def test_add_with_reused_name_never_replaces_the_old_scan(dataset, source, export):
    shutil.rmtree(source)
    write_patient(export / "P1", 21)
    write_patient(export / "P2", 22, patient_id="ANON")
    conversion = add(export)
    assert list_statuses(conversion) == [("P1", "organs_007", "new"), ("P2", "organs_008", "new")]
    patients = read_json(dataset / "dataset.json")["sunetpp"]["patients"]
    assert (patients["organs_007"], patients["organs_008"]) == ("patient_007", "patient_002")


def test_add_with_corrections_beside_old_files_keeps_partitions(any_dataset, source, series):
    partitions = read_partitions(any_dataset)
    for number in series:
        write_contours(source / f"P{number}", series[number], "A", Blase=CORRECTED, Rektum=RECTUM)
    conversion = add(source)
    assert [outcome.status for outcome in conversion.outcomes] == ["corrected"] * 6
    assert read_partitions(any_dataset) == partitions and "test" in partitions.values()
    for case in partitions:
        assert np.array_equal(read_bladder(any_dataset, case), make_box_mask(CORRECTED))
        archived = read_bladder(any_dataset / "replaced/v1", case)
        assert np.array_equal(archived, make_box_mask(BLADDER))
    write_contours(source / "P1", series[1], "B", Blase=SECOND_CORRECTION, Rektum=RECTUM)
    assert list_statuses(add(source)) == [("P1", "organs_001", "corrected")]


def test_add_with_outdated_export_keeps_the_correction(dataset, source, export, tmp_path):
    write_patient(export / "renamed", 3, bladder=CORRECTED)
    assert list_statuses(add(export)) == [("renamed", "organs_003", "corrected")]
    conversion = add(shutil.copytree(source, tmp_path / "copy"))
    assert not conversion.outcomes and "corrected since" in str(conversion.unchanged[2])
    assert np.array_equal(read_bladder(dataset, "organs_003"), make_box_mask(CORRECTED))
    add(source, annotations=["P3=RS000"])
    assert np.array_equal(read_bladder(dataset, "organs_003"), make_box_mask(BLADDER))


def test_add_with_refused_cases_writes_nothing_unless_skipped(dataset, raw, export):
    write_patient(export / "A", 1, bladder=CORRECTED)
    write_patient(export / "B", 1, bladder=SECOND_CORRECTION)
    write_patient(export / "C", 7)
    write_dicom_patient(export / "D", {"Blase": make_box_contours(CORRECTED)}, make_random_scan(2))
    ct = make_random_scan(8)
    rois = {"Blase": make_box_contours(BLADDER), "Rektum": make_box_contours(RECTUM)}
    write_dicom_patient(export / "E", rois, ct, Modality="CT")
    files = read_files(raw)
    with pytest.raises(SunetppError, match="4 of 5 cases were refused") as error_info:
        add(export, partial=True)
    for reason in ("A and B are each a correction", "lacks rectum, which organs_002", "is CT"):
        assert reason in str(error_info.value)
    assert len(add(export, dry_run=True).refused) == 4 and read_files(raw) == files
    assert list(add(export, skip_bad=True).summaries) == ["organs_007"]
    assert len(list(dataset.glob("labels*/*"))) == 7


def test_add_with_new_spelling_keeps_it_and_matches_exported_names(dataset, export):
    write_patient(export / "A", 7, name="Vessie")
    add(export, labels={"bladder": ["Vessie"]})
    write_patient(export / "B", 8, name="Vessie")
    write_patient(export / "C", 9, name="bladder")
    assert len(add(export).summaries) == 2


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("lesions", {}, "converted as the kind organs"),
        ("organs", {"dataset_id": 2}, "leave out --add"),
        ("organs", {"name": "Other"}, "cannot rename"),
        ("organs", {"labels": {"liver": ["Leber"]}}, "--label liver is none of its labels"),
        ("organs", {"labels": {"bladder": ["Rektum"]}}, "given to both"),
        ("organs", {"channels": {"T2": ["t2"]}}, "no --channel T2"),
        ("organs", {"seed": 3, "keep_pet_units": True}, "keep-pet-units; it has --seed 0"),
    ],
)
def test_add_with_conflicting_options_raises(source, raw, kind, options, expected):
    write_patient(source / "P1", 1)
    convert("organs", source, 1, Options(labels=LABELS))
    files = read_files(raw)
    with pytest.raises(SunetppError, match=expected):
        add(source, kind, **options)
    assert read_files(raw) == files


def test_add_with_edited_source_table_keeps_the_edits(dataset, raw, export):
    table = raw / f"{dataset.name}_sources.csv"
    header, first, *rows = table.read_text("utf-8-sig").splitlines()
    table.write_text("\n".join([f"{header},note", f"{first},checked", *rows]))
    write_patient(export / "P7", 7)
    add(export)
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert (rows[0]["note"], rows[-1]["case"], len(rows)) == ("checked", "organs_007", 7)
    assert {path.stat().st_mode & 0o077 for path in (table, *raw.glob(".*conversion.json"))} == {0}


def test_add_with_lits_keeps_numbers_and_imputes_spacing(source, export):
    def write_case(directory, number, spacing, region=BLADDER):
        volume = make_random_scan(number, spacing=spacing)
        save_itk_image(volume, directory / f"volume-{number}.nii")
        mask = make_image_like(make_box_mask(region, 2), volume)
        save_itk_image(mask, directory / f"segmentation-{number}.nii")

    write_case(source, 1, (0.5, 0.5, 2))
    write_case(source, 2, (1, 1, 1))
    directory = convert("lits", source, 1).folder
    write_case(export, 2, (1, 1, 1), CORRECTED)
    write_case(export, 28, (1, 1, 1))
    with pytest.raises(SunetppError, match="--label tumour=2"):
        add(export, "lits", labels={"tumour": ["1"]})
    expected = [("2", "lits_002", "corrected"), ("28", "lits_028", "new")]
    assert list_statuses(add(export, "lits")) == expected
    assert {sitk.ReadImage(p).GetSpacing() for p in directory.glob("*Tr/*")} == {(0.5, 0.5, 2)}
    unknown = read_json(directory / "dataset.json")["sunetpp"]["unknown_spacing"]
    assert unknown == ["lits_002", "lits_028"]


def test_add_with_first_release_dataset_asks_for_labels_once(tmp_path, raw, export, capsys):
    with tarfile.open(FIXTURE_DIRECTORY / "98a1063.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = raw / "Dataset901_Stored"
    partitions = read_partitions(directory)
    image = sitk.ReadImage(directory / "imagesTr/sehpi_002_0000.nii.gz")
    mask = sitk.GetArrayFromImage(sitk.ReadImage(directory / "labelsTr/sehpi_002.nii.gz"))
    write_volume_patient(export / "A", np.roll(mask, 1, axis=2), image)
    write_volume_patient(export / "B", mask, image + 1000)
    command = ["convert", "sehpi", str(export), "-d", "901", "--add"]
    with pytest.raises(SunetppError, match="--label cyst=ROI --label tumour=ROI"):
        main(command)
    assert main([*command, "--label", "tumour=2", "--label", "cyst=1"]) == 0
    assert "1 new cases and 1 corrections" in capsys.readouterr().out
    assert read_partitions(directory).items() > partitions.items()
    preprocessed = tmp_path / "nnUNet_preprocessed" / directory.name
    assert read_partitions(preprocessed) == read_partitions(directory)
    assert (preprocessed / "nnUNetPlans_2d/sehpi_007.b2nd").exists()
    assert main(command) == 0 and "stays at version v2" in capsys.readouterr().out


def test_add_with_recovered_lesion_names_refuses_an_unknown_roi(source, raw, export):
    write_dicom_patient(source / "A", {"GTV 1": make_box_contours(BLADDER)})
    convert("lesions", source, 1, Options(labels={"tumour": ["GTV*"]}))
    next(raw.glob(".*conversion.json")).unlink()
    rois = {"GTV 1": make_box_contours(BLADDER), "GTV 2": make_box_contours(RECTUM)}
    write_dicom_patient(export / "B", rois, make_random_scan(1))
    with pytest.raises(SunetppError, match='No label takes "GTV 2"'):
        add(export, "lesions")


@pytest.mark.parametrize(
    ("name", "keeps_old_lesion"), [("GTV 1", False), ("tumour", False), ("GTV 2", True)]
)
def test_add_with_second_lesion_file_replaces_only_the_same_structure(
    source, name, keeps_old_lesion
):
    series = write_dicom_patient(source / "A", {"GTV 1": make_box_contours(BLADDER)})
    directory = convert("lesions", source, 1, Options(labels={"tumour": ["GTV*"]})).folder
    write_contours(source / "A", series, "second", **{name: RECTUM})
    add(source, "lesions")
    expected = make_box_mask(RECTUM) + keeps_old_lesion * make_box_mask(BLADDER)
    assert np.array_equal(read_lps_voxels(directory / "labelsTr/lesions_001.nii.gz"), expected)


def test_add_with_both_files_in_renamed_directory_takes_the_new_one(
    any_dataset, source, series, export
):
    renamed = shutil.copytree(source / "P1", export / "renamed")
    write_contours(renamed, series[1], "A", Blase=CORRECTED, Rektum=RECTUM)
    (warning,) = add(export, annotations=["RS000"], dry_run=True).warnings
    assert "organs_001 has a new RTSTRUCT or SEG that was not used" in warning
    assert list_statuses(add(export)) == [("renamed", "organs_001", "corrected")]


def test_add_with_first_record_format_uses_its_options_and_patients(tmp_path, export):
    with tarfile.open(FIXTURE_DIRECTORY / "b0593e7.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    rois = {"Zyste": make_box_contours(BLADDER), "Marker": make_box_contours(RECTUM)}
    write_dicom_patient(export / "follow_up", rois, PatientID="ID2")
    conversion = add(export, "lesions", 902, seed=4)
    assert conversion.patients["lesions_003"] == "patient_002"
    assert 'ignored: "Marker"' in conversion.outcomes[0].choices


@pytest.mark.parametrize(
    "options",
    [{"spacings_mm": {"A": [2, 2, 2]}}, {"series": ["A=0"]}, {"annotations": ["A=RS000"]}],
)
def test_add_with_reused_name_refuses_the_other_scans_option(source, export, options):
    write_patient(source / "A", 1)
    convert("organs", source, 1, Options(labels=LABELS, **options))
    write_patient(export / "A", 2)
    with pytest.raises(SunetppError, match="was given for another scan"):
        add(export)
    assert list_statuses(add(export, **options)) == [("A", "organs_002", "new")]


def test_add_with_renamed_source_keeps_the_overridden_spacing(source, export):
    write_patient(source / "A", 1)
    convert("organs", source, 1, Options(labels=LABELS, spacings_mm={"A": [2, 2, 2]}))
    shutil.copytree(source / "A", export / "B")
    with pytest.raises(SunetppError, match=r"organs_001 has 2 × 2 × 2 mm.*--spacing B=X,Y,Z"):
        add(export)
    assert not add(export, spacings_mm={"B": [2, 2, 2]}).outcomes


def test_add_without_record_asks_for_the_patient_pattern(source, raw, export):
    for seed, name in enumerate(["A_1", "A_2", "B_1"]):
        write_patient(source / name, seed, patient_id="ANON")
    convert("organs", source, 1, Options(labels=LABELS, patient_pattern="^."))
    next(raw.glob(".*conversion.json")).unlink()
    write_patient(export / "B_2", 3, patient_id="ANON")
    with pytest.raises(SunetppError, match=r"organs_001 and organs_002 .* --patient-pattern"):
        add(export)
    patients = add(export, patient_pattern="^.").patients
    assert patients["organs_004"] == patients["organs_003"]


@pytest.fixture
def nested_source(tmp_path):
    """The data set 9 has a tumour inside an organ. Return a correction without the tumour."""
    rois = {"Organ": make_box_contours(BLADDER), "GTV": make_box_contours(np.s_[4:6, 4:6, 11:13])}
    for seed in range(2):
        write_dicom_patient(tmp_path / f"nested/P{seed}", rois, make_random_scan(seed))
    options = Options(labels={"organ": ["Organ"], "tumour": ["GTV"]})
    convert("lesions", tmp_path / "nested", 9, options)
    write_dicom_patient(tmp_path / "correction/P0", {"Organ": rois["Organ"]})
    return tmp_path / "correction"


def test_add_with_a_correction_that_lacks_a_lesion_names_that_label(nested_source):
    (refused,) = add(nested_source, "lesions", 9, partial=True, dry_run=True).outcomes
    assert "but lacks tumour, which" in refused.error_message
    (outcome,) = add(nested_source, "lesions", 9).outcomes
    assert "removed by this correction: tumour" in outcome.choices
