"""``sunetpp export``: series selection, structure names and colours, and overwrite protection."""

import json
import subprocess
import sys

import highdicom
import numpy as np
import pydicom
import pytest
from PIL import Image

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.export import read_structures
from nnunet_sunetpp.inference.series_choice import choose_series
from nnunet_sunetpp.report.overlay import get_label_colour
from tests.dataset_conversion.sources import (
    make_box_mask,
    make_dicom_slices,
    make_itk_image,
    make_random_scan,
    save_dicom,
    save_itk_image,
    write_slicer_file,
)
from tests.imaging.readers import read_exported_masks

COMMAND = ["export", "mask.nii.gz", "--series", "series", "--format", "rtstruct", "-o", "out.dcm"]


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_itk_image(make_itk_image(make_box_mask()), tmp_path / "mask.nii.gz")

    def add_series(number, description, volume=None, **attributes):
        attributes |= {"SeriesNumber": number, "SeriesDescription": description}
        return save_dicom(
            make_dicom_slices(volume or make_random_scan(), **attributes),
            tmp_path / f"series/s{number}",
        )

    add_series(1, "t1 vibe", PatientID="P1")
    return add_series


def write_model_directory(directory, **dataset_json):
    directory.mkdir(exist_ok=True)
    dataset_json = {"labels": {"background": 0, "liver": 1, "tumour": 2}} | dataset_json
    (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return directory


def get_error_message(*arguments):
    with pytest.raises(SunetppError) as raised:
        main([*COMMAND, *arguments])
    return str(raised.value)


def test_export_as_rtstruct_imports_neither_torch_nor_highdicom(tmp_path):
    program = (
        "import sys; from nnunet_sunetpp.cli import main; main(sys.argv[1:]);"
        "print({'torch', 'highdicom'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program, *COMMAND], text=True)
    assert stdout.splitlines() == [
        'Wrote out.dcm for series 1 "t1 vibe" (MR, 8 slices): Label 1.',
        "It is marked as SEMIAUTOMATIC and unapproved.",
        "set()",
    ]
    np.testing.assert_array_equal(
        read_exported_masks(tmp_path / "out.dcm")["Label 1"], make_box_mask()
    )


def test_export_with_model_uses_its_label_names_and_colours(tmp_path):
    write_model_directory(tmp_path / "model", colors={"tumour": "#FF0080"})
    main([*COMMAND, "-m", "model"])
    dataset = pydicom.dcmread("out.dcm")
    assert [roi.ROIName for roi in dataset.StructureSetROISequence] == ["liver", "tumour"]
    colours = [tuple(roi.ROIDisplayColor) for roi in dataset.ROIContourSequence]
    assert colours == [get_label_colour(1), (255, 0, 128)]
    main([*COMMAND, "-m", "model", "--format", "seg"])
    tumour = highdicom.seg.segread("out.dcm").get_segment_description(2)
    # DICOM's CIELab has the white point D50, as Pillow's does.
    expected = Image.new("RGB", (1, 1), (255, 0, 128)).convert("LAB").getpixel((0, 0))
    np.testing.assert_allclose(
        np.divide(tumour.RecommendedDisplayCIELabValue, 257), expected, atol=1
    )


def test_read_structures_with_regions_uses_class_order_colours(tmp_path):
    labels = {"background": 0, "kidney": [1, 2, 3], "mass": [2, 3], "tumour": 2, "ignore": 4}
    directory = write_model_directory(
        tmp_path, labels=labels, regions_class_order=[1, 3, 2], colors={"kidney": [1, 2, 3]}
    )
    assert [(s.name, s.values, s.colour) for s in read_structures(directory)] == [
        ("kidney", (1, 2, 3), (1, 2, 3)),
        ("mass", (2, 3), get_label_colour(3)),
        ("tumour", (2,), get_label_colour(2)),
    ]


@pytest.mark.parametrize(
    "colours",
    [{"liver": "#12"}, {"liver": [0, 0, 256]}, {"liver": [0.5, 0, 0]}, {"lver": "red"}, []],
)
def test_export_with_invalid_colours_raises(tmp_path, colours):
    write_model_directory(tmp_path, colors=colours)
    assert "colour" in get_error_message()


def test_export_with_slicer_file_uses_its_segment_names(tmp_path):
    mask = make_itk_image(make_box_mask(value=5))
    mask.SetMetaData("Segment0_Name", "Spleen")
    mask.SetMetaData("Segment0_LabelValue", "5")
    write_model_directory(tmp_path)
    main(["export", str(save_itk_image(mask, tmp_path / "a.seg.nrrd")), *COMMAND[2:]])
    assert list(read_exported_masks(tmp_path / "out.dcm")) == ["Spleen"]


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_export_with_overlapping_slicer_segments_preserves_each_mask(tmp_path, kind):
    masks = {
        "liver": make_box_mask(np.s_[1:7, 2:18, 1:9]),
        "cyst": make_box_mask(),
        "unused": make_box_mask(value=0),
    }
    segments = {"liver": (0, 1), "cyst": (1, 1), "unused": (0, 2)}
    path = write_slicer_file(
        tmp_path / "a.seg.nrrd", make_random_scan(), [masks["liver"], make_box_mask()], segments
    )
    (tmp_path / "names.json").write_text('{"labels": {"cyst": 1, "unused": 2, "liver": 3}}')
    for name, options in (("own.dcm", []), ("named.dcm", ["--dataset-json", "names.json"])):
        main(["export", str(path), *COMMAND[2:], "--format", kind, "-o", name, *options])
        np.testing.assert_equal(read_exported_masks(tmp_path / name), masks)


def test_export_with_invalid_label_map_raises(tmp_path):
    save_itk_image(make_random_scan(), tmp_path / "mask.nii.gz")
    assert "as a scan does" in get_error_message()
    save_itk_image(make_itk_image(make_box_mask(value=7)), tmp_path / "mask.nii.gz")
    assert "the value 7 (105 voxels)" in get_error_message(
        "-m", str(write_model_directory(tmp_path / "model"))
    )
    (tmp_path / "mask.nii.gz").unlink()
    assert "is not a label map" in get_error_message()


def test_export_with_several_series_selects_by_mask_grid(study, capsys):
    study(2, "t2", make_random_scan(spacing=(1, 1, 5)))
    study(3, "with a gap")[4].unlink()
    main(COMMAND)
    assert "series 1" in capsys.readouterr().out
    study(4, "t1 vibe post")
    message = get_error_message()
    assert "2 scans" in message and "series 4" in message and "--pick 1" in message
    main([*COMMAND, "--pick", "post", "-o", "post.dcm"])
    assert "series 4" in capsys.readouterr().out
    assert "has a gap" in get_error_message("--pick", "3")


def test_choose_series_returns_one_series_per_pattern_or_raises(study, tmp_path):
    directory = tmp_path / "series"
    study(9, "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    (directory / "notes.txt").write_text("not DICOM")
    assert [s.key for s in choose_series(directory, [])] == ["1"]
    study(2, "t2 haste")
    assert [s.key for s in choose_series(directory, ["T2", "1"])] == ["2", "1"]
    for patterns, message in (
        ([], r"2 scans .* could be meant.*t1 vibe.*t2 haste.*--series 1"),
        (["adc"], r"No scans .* fit --series adc.*t1 vibe.*t2 haste"),
        (["2", "haste"], "Two --series patterns pick series 2"),
    ):
        with pytest.raises(SunetppError, match=message):
            choose_series(directory, patterns)


def test_export_with_invalid_series_directory_raises(study, tmp_path):
    assert "does not exist" in get_error_message("--series", "elsewhere")
    assert "holds no DICOM scan" in get_error_message(
        "--series", str(write_model_directory(tmp_path / "model"))
    )
    study(2, "t2", PatientID="P2")
    assert "2 different patient IDs" in get_error_message()
    (tmp_path / "series/last.dcm").touch()
    assert "last.dcm is empty or damaged" in get_error_message()


def test_export_with_overwrite_replaces_only_unapproved_sunetpp_exports(tmp_path):
    for name, change in (("approved", "ApprovalStatus"), ("foreign", "Manufacturer")):
        main([*COMMAND, "-o", name])
        dataset = pydicom.dcmread(name)
        setattr(dataset, change, name.upper())
        dataset.save_as(name)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for protected_path in ("approved", "foreign", "mask.nii.gz", "series/s1/IM000"):
        assert "so it is kept" in get_error_message("-o", protected_path, "--overwrite")
    assert "is a folder" in get_error_message("-o", "series")
    assert "Cannot write" in get_error_message("-o", "mask.nii.gz/out.dcm")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for kind in ("rtstruct", "seg"):
        main([*COMMAND, "--format", kind, "-o", "series/new/out.dcm"])
        assert pydicom.dcmread("series/new/out.dcm").Modality == kind.upper()


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
@pytest.mark.parametrize("change", ["patient", "series", "edited", "notes"])
def test_export_over_edited_or_unrelated_file_requires_overwrite(tmp_path, kind, change):
    command, reason = [*COMMAND, "--format", kind], "another patient or series"
    assert main(command) == main(command) == 0
    if change == "patient":
        for path in (tmp_path / "series/s1").iterdir():
            dataset = pydicom.dcmread(path)
            dataset.PatientID = "P2"
            dataset.save_as(path)
    elif change == "series":
        save_dicom(make_dicom_slices(make_random_scan(), PatientID="P1"), tmp_path / "series/s1")
    elif change == "edited":
        dataset, reason = pydicom.dcmread("out.dcm"), "was edited"
        dataset.SeriesDescription = "Corrected by hand"
        dataset.save_as("out.dcm")
    else:
        reason = "not a known result"
        (tmp_path / "out.dcm").write_text("notes")
    before = (tmp_path / "out.dcm").read_bytes()
    assert reason in get_error_message("--format", kind)
    assert (tmp_path / "out.dcm").read_bytes() == before
    assert main([*command, "--overwrite"]) == main(command) == 0


def test_export_with_concurrently_written_destination_raises_and_preserves_it(
    tmp_path, monkeypatch
):
    save_as = pydicom.Dataset.save_as

    def save_concurrently(dataset, *arguments, **options):
        (tmp_path / "out.dcm").write_text("first")
        save_as(dataset, *arguments, **options)

    monkeypatch.setattr(pydicom.Dataset, "save_as", save_concurrently)
    with pytest.raises(SunetppError, match="--overwrite"):
        main(COMMAND)
    assert (tmp_path / "out.dcm").read_text() == "first"
