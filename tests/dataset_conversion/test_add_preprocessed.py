"""``convert --add`` on a preprocessed data set: only its cases are preprocessed, despite kills."""

import itertools
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.dataset_conversion import Options, convert
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import parse_model
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.nnunet_compat import list_preprocessed_cases, open_case
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.shared_scale import apply_shared_scale, ensure_preprocessed
from nnunet_sunetpp.storage.snapshot import Snapshot
from tests import datasets, running
from tests.dataset_conversion.sources import make_box_mask, make_random_scan, write_volume_patient
from tests.dataset_conversion.test_add import (
    BLADDER,
    CORRECTED,
    RECTUM,
    add,
    read_files,
    read_json,
)

WRITE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}


def write_patient(directory, seed, bladder=BLADDER, has_rectum=True):
    mask = make_box_mask(bladder) + has_rectum * make_box_mask(RECTUM, 2)
    write_volume_patient(directory, mask, make_random_scan(seed))


def find_changes(dataset):
    with (preparation := Preparation(dataset)).acquire_lock():
        return preparation.find_changes([parse_model("nnunet-2d")])


def read_preprocessed(directory):
    """Return each case's image, mask and foreground locations."""
    cases = list_preprocessed_cases(directory)
    opened = {c: open_case(nnUNetDatasetBlosc2(str(directory), cases), c) for c in cases}
    return {
        case: (image[:], mask[:], {key: np.unique(v, axis=0) for key, v in locations.items()})
        for case, (image, mask, locations, _) in opened.items()
    }


@pytest.fixture
def export(tmp_path):
    write_patient(tmp_path / "export/P2", 2, bladder=CORRECTED)
    write_patient(tmp_path / "export/P6", 6)
    return tmp_path / "export"


@pytest.fixture
def dataset(source):
    for number in range(1, 6):
        write_patient(source / f"P{number}", number)
    name = convert("organs", source, 1, Options(labels={"bladder": [1], "rectum": [2]})).folder.name
    dataset = Dataset.from_name(datasets.prepare_dataset(name))
    assert not find_changes(dataset)
    return dataset


@pytest.mark.parametrize("is_partial", [False, True])
def test_add_preprocesses_only_its_cases_in_every_form(dataset, export, monkeypatch, is_partial):
    datasets.prepare_dataset(dataset.name, configurations=("2d", "3d_fullres"))
    plans = read_json(dataset.get_plans_path("nnUNetPlans"))
    shared = apply_shared_scale(plans, plans["configurations"]["2d"], [True])
    shared_plans = PlansManager(plans | {"configurations": {"2d": shared}})
    ensure_preprocessed(Snapshot(dataset), shared_plans, "2d")
    write_patient(export / "P6", 6, has_rectum=not is_partial)
    planned = {path: path.read_bytes() for path in dataset.preprocessed.glob("*[nt][st].json")}
    cases, run_case = [], DefaultPreprocessor.run_case
    with monkeypatch.context() as patch:
        patch.setattr(
            DefaultPreprocessor, "run_case", lambda *a: cases.append(a[2]) or run_case(*a)
        )
        add(export, partial=is_partial)
    assert sorted(path[-10:-7] for path in cases) == ["002"] * 3 + ["006"] * 3
    for name in ("nnUNetPlans.json", "dataset_fingerprint.json"):
        assert (dataset.preprocessed / name).read_bytes() == planned[dataset.preprocessed / name]
    assert not find_changes(dataset)
    assert len(list_preprocessed_cases(dataset.preprocessed / shared["data_identifier"])) == 6
    actual = read_preprocessed(directory := dataset.preprocessed / "nnUNetPlans_2d")
    running.train_model(dataset.name, "nnUNetTrainer", fold=1)
    shutil.rmtree(directory)
    options = ("-d", 1, "-c", "2d", "-np", 1)
    datasets.run_in_process("nnUNetv2_preprocess", options, {})
    np.testing.assert_equal(actual, read_preprocessed(directory))


def test_add_on_another_machine_is_preprocessed_by_crossval(dataset, export, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("nnUNet_preprocessed")
        add(export)
    for trainer in ("nnUNetTrainer", "SUNetPPTrainer"):
        with pytest.raises(SunetppError, match=r"only those:\n  sunetpp crossval 1 .*prepare-only"):
            running.build_trainer(dataset.name, trainer)
    assert not find_changes(dataset)
    assert dataset.splits == read_json(dataset.raw / "splits_final.json")


def test_add_leaves_other_changes_detectable(dataset, export):
    shutil.copyfile(*(dataset.raw / f"imagesTr/organs_00{n}_0000.nii.gz" for n in (3, 4)))
    add(export)
    assert find_changes(dataset) == ["the image of organs_004 changed"]


def add_until_killed(export, root, write_index):
    """Return whether a forked ``add`` was killed, which happens before write ``write_index``."""
    if not (pid := os.fork()):
        counter = itertools.count()

        def kill_at_write(event, arguments):
            is_write = event in WRITE_EVENTS or (event == "open" and arguments[2] & os.O_ACCMODE)
            path = str(arguments[0]) if is_write else ""
            # shutil.rmtree gives paths that are relative to a directory descriptor.
            is_relevant = is_write and (path.startswith(str(root)) or "/" not in path)
            if is_relevant and next(counter) == write_index:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill_at_write)
            add(export, workers=1)
            os._exit(0)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return bool(exit_code)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_add_killed_at_any_write_loses_nothing(dataset, export, tmp_path, step):
    roots = (dataset.raw.parent, dataset.preprocessed.parent)
    backups = [shutil.copytree(root, tmp_path / "backup" / root.name) for root in roots]

    def read_result():
        files = read_files(dataset.raw.parent) | read_files(dataset.preprocessed)
        is_compared = (".partial-", "contents.json", ".b2nd", ".pkl")
        files = {n: c for n, c in files.items() if not any(part in n for part in is_compared)}
        return files, read_preprocessed(dataset.preprocessed / "nnUNetPlans_2d")

    old_files = read_files(dataset.raw)
    add(export)
    expected, new_files, versions = read_result(), read_files(dataset.raw), set()
    for write_index in itertools.count(0, step):
        for root, backup in zip(roots, backups, strict=True):
            shutil.rmtree(root)
            shutil.copytree(backup, root)
        if not add_until_killed(export, tmp_path, write_index):
            break
        if write_index % 2:  # Either command completes a committed addition.
            assert not find_changes(dataset)
            assert read_files(dataset.raw) in (old_files, new_files)
            versions.add(dataset.version)
        add(export)
        np.testing.assert_equal(read_result(), expected, f"Killed at write {write_index}")
    assert versions == {1, 2}
