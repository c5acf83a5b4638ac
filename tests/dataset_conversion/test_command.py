"""``sunetpp convert`` as a whole: its output, files, errors and handling of patient data."""

import csv
import gzip
import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from tests import datasets, running
from tests.dataset_conversion import sources, test_lits
from tests.dataset_conversion.sources import (
    make_box_mask,
    make_random_scan,
    read_lps_voxels,
    write_dicom_patient,
    write_volume_patient,
)
from tests.markers import mark_slow


def run_convert_command(kind, source, *arguments):
    return main(["convert", kind, str(source), "-d", "7", *map(str, arguments)])


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def one_good_two_bad(source):
    for name in ("good", "gap", "unlabelled"):
        write_dicom_patient(source / name, SeriesNumber=3, SeriesDescription="T2 tra")
    (source / "gap/series/IM003").unlink()
    (source / "unlabelled/RS000").unlink()


def test_convert_with_dry_run_prints_all_cases_and_writes_nothing(
    source, one_good_two_bad, tmp_path, capsys
):
    before = read_directory_contents(tmp_path)
    assert run_convert_command("pelvic", source, "--dry-run") == 1
    stdout = capsys.readouterr().out
    for fragment in (
        'series 3 "T2 tra"',
        'bladder <- "Bladder"',
        "gap of 6 mm",
        "no mask, RTSTRUCT",
    ):
        assert fragment in stdout
    assert read_directory_contents(tmp_path) == before


def test_convert_with_invalid_cases_lists_all_unless_skip_bad(
    source, one_good_two_bad, raw, refusal
):
    before = read_directory_contents(source)
    assert re.search(r"(?s)gap: .*unlabelled: .*2 of 3 cases.*--skip-bad", refusal("pelvic"))
    assert run_convert_command("pelvic", source, "--skip-bad") == 0
    assert [path.name for path in raw.glob("*/labelsTr/*")] == ["pelvic_002.nii.gz"]
    assert read_directory_contents(source) == before


@pytest.mark.parametrize("folder", ["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])
def test_convert_with_existing_dataset_id_raises(source, patient, tmp_path, folder):
    write_volume_patient(patient)
    (tmp_path / folder / "Dataset007_Other").mkdir(parents=True)
    with pytest.raises(SunetppError, match=r"Dataset007_Other. Type -d 8"):
        run_convert_command("sehpi", source)


def test_convert_when_killed_leaves_no_dataset_and_can_be_rerun(source, raw):
    for number in range(20):
        write_dicom_patient(source / str(number))
    program = "import sys; from nnunet_sunetpp.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", program, "convert", "pelvic", source, "-d", "7"]
    with subprocess.Popen(command) as process:
        while not any(raw.glob(".*/imagesTr/*")):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not any(raw.glob("Dataset*"))
    assert run_convert_command("pelvic", source) == 0
    assert len(list(raw.glob("*/labelsTr/*"))) == 20


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_convert_with_label_file_applies_its_labels(source, patient, raw, tmp_path, newline):
    write_dicom_patient(patient)
    lines = ["\ufeff# Our names", "", " Blase = Vessie, Bladder ", '"Enddarm=Rectum,Rektum"', ""]
    (tmp_path / "labels.txt").write_bytes(newline.join(lines).encode())
    run_convert_command(
        "pelvic", source, "--label-file", tmp_path / "labels.txt", "--label", "Anus=Anal Canal"
    )
    dataset_directory = raw / "Dataset007_Pelvic"
    labels = json.loads((dataset_directory / "dataset.json").read_text())["labels"]
    assert labels == {"background": 0, "Blase": 1, "Enddarm": 2, "Anus": 3}
    expected = np.array([0, 3, 1, 2, 0, 0])[sources.make_organ_map()]
    assert np.array_equal(
        read_lps_voxels(dataset_directory / "labelsTr/pelvic_001.nii.gz"), expected
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--label", "bladder"], "NAME=VALUE"),
        (["--label", "a=1", "--label", "a=2"], "gives a again"),
        (["--label", "a=1", "--label", "b=1"], "both a and b"),
        (["--label", "ignore=1"], "reserves"),
        (["--label-file", "absent.txt"], "Cannot read absent.txt"),
        (["--spacing", "P01=0,7,0,7,2,5"], "three sizes"),
        (["--series", "P99=3"], "does not hold"),
        (["--name", "../elsewhere"], "not a valid --name"),
        (["--test-fraction", "20"], "between 0 and 1"),
    ],
)
def test_convert_with_invalid_option_names_the_cause(source, patient, arguments, cause):
    write_volume_patient(patient)
    with pytest.raises(SunetppError, match=cause):
        run_convert_command("sehpi", source, *arguments)


def test_convert_writes_patient_details_only_to_source_table(source, raw):
    secrets = {"PatientName": "SECRETNAME", "PatientID": "SECRETID", "StudyDate": "19870605"}
    rois = {"cyst": sources.make_box_contours(np.s_[2:3, 4:9, 6:9]), "SECRETROI": []}
    write_dicom_patient(source / "=SECRETFOLDER", rois, SeriesDescription="SECRETSERIES", **secrets)
    described = make_random_scan() + 1  # Another scan, or the two would count as one patient.
    described.SetMetaData("descrip", "SECRETHEADER")
    write_volume_patient(source / "SECRETFILES", volume=described)
    write_volume_patient(source / "SECRETREFUSED", make_box_mask(value=9))
    run_convert_command("sehpi", source, "--skip-bad")
    shared = [path for path in (raw / "Dataset007_SEHPI").rglob("*") if path.is_file()]
    assert len(shared) == 7
    for path in shared:
        content = path.read_bytes()
        content += gzip.decompress(content) if path.suffix == ".gz" else b""
        assert not re.search(b"SECRET|19870605", content + path.name.encode()), path
    with (raw / "Dataset007_SEHPI_sources.csv").open(encoding="utf-8-sig") as table:
        names = {row["case"]: row["source"] for row in csv.DictReader(table)}
    assert names == {
        "sehpi_001": "SECRETFILES",
        "sehpi_002": "'=SECRETFOLDER",
        "sehpi_003": "SECRETREFUSED",
    }


def test_convert_writes_self_contained_page_with_correct_statistics(source, raw):
    # 105 voxels of 2.64 mm³ are a ball of 8.1 mm, and 400 are one of 12.6 mm.
    write_volume_patient(source / "1", make_box_mask() + make_box_mask(np.s_[6:8, 10:20, 4:24]))
    write_volume_patient(source / "2", make_box_mask(value=0))
    run_convert_command("sehpi", source, "--label", "<script>x</script>=1")
    page = (raw / "Dataset007_SEHPI/conversion.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(?!data:|#)', page) == []
    assert page.count("data:image/jpeg") == 2
    cells = re.findall(r"<td>([^<]*)</td>", page)
    assert cells[:7] == ["1", "1", f"{505 / 7680:.4%}", "1", "1", "0", "10.4 mm"]


@pytest.mark.parametrize(
    ("kind", "trainer"),
    [
        *mark_slow(("lits", "SUNetPPTrainer"), ("sehpi", "SUNetPPPaperTrainer")),
        ("pelvic", "MFPNetTrainer"),
    ],
)
def test_convert_output_can_be_trained_on_and_predicted(source, raw, capfd, kind, trainer):
    if kind == "lits":
        test_lits.write_lits_source(source, numbers=range(8))
    for n in range(8) if kind != "lits" else ():
        if kind == "sehpi":
            write_volume_patient(
                source / str(n), make_box_mask(value=1 + n % 4), make_random_scan(n)
            )
        else:
            write_dicom_patient(
                source / str(n), volume=make_random_scan(n), PatientID=f"id{min(n, 6)}"
            )
    run_convert_command(kind, source, "--test-fraction", 0.15, "--name", "Converted")
    dataset_directory = raw / "Dataset007_Converted"
    capfd.readouterr()
    with datasets.use_fast_preprocessing():
        verify_dataset_integrity(str(dataset_directory), 1)
    assert not re.search("warning|error(?! messages)", "".join(capfd.readouterr()), re.IGNORECASE)

    run = running.train_model(datasets.prepare_dataset(dataset_directory.name), trainer, fold=4)
    split = datasets.read_json(dataset_directory / "splits_final.json")[4]
    assert run.do_split() == (split["train"], split["val"])
    test_cases = {
        path.name.removesuffix(".nii.gz") for path in dataset_directory.glob("labelsTs/*")
    }
    assert len(test_cases) + len(split["train"]) + len(split["val"]) == 8
    assert test_cases
    assert (run.inference_allowed_mirroring_axes is None) == (trainer != "SUNetPPTrainer")

    # A scan in another orientation gives the same mask, on its own grid.
    predictor = running.load_predictor(run)
    reader = predictor.plans_manager.image_reader_writer_class()
    for orientation in ("LPS", "SAL"):
        path = sources.save_itk_image(
            sitk.DICOMOrient(make_random_scan(), orientation), source / f"{orientation}.nii.gz"
        )
        output = str(source / f"{orientation}_mask")
        predictor.predict_single_npy_array(*reader.read_images([str(path)]), None, output)
        assert (
            sitk.ReadImage(f"{output}.nii.gz").GetDirection() == sitk.ReadImage(path).GetDirection()
        )
    assert np.array_equal(
        read_lps_voxels(source / "LPS_mask.nii.gz"), read_lps_voxels(source / "SAL_mask.nii.gz")
    )


def test_convert_with_edited_source_table_requires_overwrite(source, patient, raw):
    write_volume_patient(patient)
    table = raw / "Dataset007_SEHPI_sources.csv"
    for _ in range(2):
        assert run_convert_command("sehpi", source) == 0
        shutil.rmtree(raw / "Dataset007_SEHPI")
    table.write_text("my notes")
    with pytest.raises(SunetppError, match=r"sources\.csv was edited"):
        run_convert_command("sehpi", source)
    assert (table.read_text(), list(raw.glob("Dataset*/"))) == ("my notes", [])
    assert run_convert_command("sehpi", source, "--overwrite") == 0
    assert "P01" in table.read_text()
