"""The overwrite policy, tested through evaluate. Other commands test their specific cases."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.outputs import open_evaluation_directory
from nnunet_sunetpp.utils import atomic
from tests.dataset_conversion.sources import make_box_mask, make_itk_image, save_itk_image
from tests.utils.test_atomic import limit_file_size, list_file_names

FILES = ["cases.csv", "lesions.csv", "summary.json"]
RECORD = ".sunetpp-evaluation.json"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def evaluate(tmp_path, out):
    masks = save_itk_image(make_itk_image(make_box_mask()), tmp_path / "masks" / "a.nii.gz").parent
    return lambda *more: main(["evaluate", str(masks), str(masks), "-o", str(out), *more])


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("state", ["own", "edited", "edited in an earlier release's folder"])
def test_evaluate_with_user_file_requires_overwrite(evaluate, out, name, state):
    if state != "own":
        evaluate()
    with (out / name).open("a") as file:
        file.write("my notes")
    if "earlier" in state:
        (out / RECORD).unlink(missing_ok=True)
        os.utime(out / name, (time.time() + 60,) * 2)
    before = read_files(out)
    with pytest.raises(SunetppError, match="--overwrite"):
        evaluate("--tolerance", "3")
    assert read_files(out) == before
    assert evaluate("--overwrite") == evaluate() == 0
    assert list_file_names(out) == [RECORD, *FILES]
    assert b"my notes" not in (out / name).read_bytes()


def test_evaluate_without_record_replaces_legacy_outputs(evaluate, out):
    evaluate()
    (out / RECORD).unlink(missing_ok=True)
    evaluate("--tolerance", "3")
    assert json.loads((out / "summary.json").read_text())["tolerance_mm"] == 3


@pytest.mark.parametrize("name", ["summary.json", RECORD])
def test_evaluate_with_newer_format_raises(evaluate, out, name):
    evaluate()
    (out / name).write_text((out / name).read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(SunetppError, match=f"{name} was written by a newer release"):
        evaluate("--overwrite")


def test_evaluate_with_record_path_outside_directory_keeps_that_file(evaluate, out):
    evaluate()
    record = json.loads((out / RECORD).read_text())
    (outside := out.parent / "copy.csv").write_bytes((out / "cases.csv").read_bytes())
    record["files"] |= dict.fromkeys(["../copy.csv", str(outside)], record["files"]["cases.csv"])
    (out / RECORD).write_text(json.dumps(record))
    evaluate()
    assert outside.exists()


def test_evaluate_on_full_disk_keeps_previous_outputs(evaluate, out, capsys):
    evaluate()
    before = read_files(out)
    with (
        pytest.raises(SunetppError, match=r"out/summary\.json: .*Free some"),
        limit_file_size(1000),
    ):
        evaluate("--labels", "2")
    assert read_files(out) == before


@pytest.mark.parametrize("victim", [RECORD, *FILES])
def test_evaluate_after_interrupted_commit_succeeds(evaluate, out, monkeypatch, victim):
    evaluate()
    replace = atomic.replace

    def replace_or_interrupt(source, destination):
        if destination == out / victim:
            raise KeyboardInterrupt
        replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, "replace", replace_or_interrupt)
        evaluate("--labels", "2")
    assert evaluate() == 0
    assert list_file_names(out) == [RECORD, *FILES]


def test_stage_files_in_two_threads_leaves_one_complete_set_of_files(out, monkeypatch):
    replace, second = atomic.replace, []

    def write_files(text):
        with open_evaluation_directory(out, overwrite=False).stage_files() as staging:
            for name in FILES[:2]:
                (staging / name).write_text(text)

    def replace_after_second_writer(source, destination):
        if destination == out / FILES[1] and not second:
            second.append(pool.submit(write_files, "second"))
            wait(second, timeout=1)
        replace(source, destination)

    monkeypatch.setattr(atomic, "replace", replace_after_second_writer)
    with ThreadPoolExecutor(1) as pool:
        write_files("first")
        second[0].result()
    assert [(out / name).read_text() for name in FILES[:2]] == ["second"] * 2
