"""Training, comparing and choosing a model's versions, after cases were added or corrected."""

import os
import pickle
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import SimpleITK as sitk
from nnunetv2.training.logging.nnunet_logger import MetaLogger

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from nnunet_sunetpp.experiments.crossval import crossval, local_jobs, preparation
from nnunet_sunetpp.experiments.crossval.job_steps import run_job
from nnunet_sunetpp.experiments.crossval.jobs import Job
from nnunet_sunetpp.storage.annotations import record_annotations
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.documents import compute_file_digest
from nnunet_sunetpp.storage.fold_consistency import get_model_signature
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.model_versions import select_model_version
from nnunet_sunetpp.storage.versions import add_version
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running

NAME, BASE_NAME = "Dataset871_Growing", "MFPNetTrainer__nnUNetPlans__2d"
TINY = {"epochs": 1, "iterations": 2, "batch_size": 4, "width": 4}
DIRECTORY_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def run_jobs(jobs, *_):
    for job in jobs:
        run_job(Job.from_json(job.to_json()))
    return []


def run_crossval(models=("mfpnet",), folds=(0,), settings=TINY, **options):
    with (
        patch.object(local_jobs, "run_jobs_locally", run_jobs),
        patch.object(preparation, "run_command", datasets.run_in_process),
        patch.object(MetaLogger, "plot_progress_png", lambda *_: None),
    ):
        return crossval(NAME, models, folds=folds, settings=settings, device="cpu", **options)


def edit_volume(path, edit):
    sitk.WriteImage(edit(sitk.ReadImage(path)), path)


def grow(data):
    """Add a validation case of fold 0 and a test case, and correct two masks of fold 0."""
    splits, added = data.splits, {}
    for case, suffix, start in (("added", "Tr", 1), ("tested", "Ts", 2)):
        for path in sorted(data.raw.glob("*Tr/case_3[._]*")):
            directory = data.raw / path.parent.name.replace("Tr", suffix)
            directory.mkdir(exist_ok=True)
            copy = Path(shutil.copy(path, directory / path.name.replace("case_3", case)))
            edit_volume(copy, lambda volume, start=start: volume[:, :, start:])
            added.setdefault(case, []).append(copy)
    corrected = {c[0]: [data.raw / "labelsTr" / f"{c[0]}.nii.gz"] for c in splits[0].values()}
    for (path,) in corrected.values():
        edit_volume(path, lambda mask: mask == 1)
    for index, split in enumerate(splits):
        split["train" if index else "val"].append("added")
    dataset_json = add_version(data.dataset_json, added, corrected) | {"numTraining": 11}
    write_json(data.raw / "dataset.json", dataset_json)
    write_json(data.raw / "splits_final.json", splits)


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """v1 has finished fold 0 and started fold 1. Fold 0 of v2 is fine-tuned from it."""
    root = tmp_path_factory.mktemp("growing")
    with patch.dict(os.environ, {name: str(root / name) for name in DIRECTORY_VARIABLES}):
        datasets.prepare_dataset(datasets.write_organs(NAME))
        run_crossval()
        interrupted = running.build_trainer(NAME, "MFPNetTrainer", fold=1)
        interrupted.on_train_start()
        grow(Dataset.find(NAME))
        run_crossval(None, settings=TINY | {"epochs": 2}, pretrained=True)
    return root


@pytest.fixture
def data(grown, tmp_path, monkeypatch):
    for name in DIRECTORY_VARIABLES:
        monkeypatch.setenv(name, str(shutil.copytree(grown / name, tmp_path / name)))
    return Dataset.find(NAME)


def hash_checkpoints(directory):
    return {path: compute_file_digest(path) for path in directory.glob("fold_*/checkpoint_*")}


def test_crossval_after_add_trains_a_new_version_and_keeps_the_old_one(data):
    old_checkpoints = hash_checkpoints(data.results / BASE_NAME)
    assert run_crossval().models == ["mfpnet@v2"]
    assert hash_checkpoints(data.results / BASE_NAME) == old_checkpoints
    model = StoredModel.find_newest(data.results / BASE_NAME)
    assert (model.folder.name, model.version_name) == (f"{BASE_NAME}@v2", "v2")
    assert (model.folder / "fold_0/validation/added.nii.gz").exists()
    assert StoredModel.find_newest(data.results / f"{BASE_NAME}@v1").folder.name == BASE_NAME


@pytest.mark.parametrize("pretrained", [True, "mfpnet", "mfpnet@v1"])
def test_crossval_with_pretrained_starts_from_the_previous_versions_fold(data, pretrained):
    model = StoredModel.find_newest(data.results / BASE_NAME)
    (origin,) = model.first_checkpoint.record.origins
    assert model.version == 2
    assert sorted(origin.cases) == sorted(data.splits[0]["train"])
    checkpoints = hash_checkpoints(model.folder)
    outcome = run_crossval(settings=TINY | {"epochs": 2}, pretrained=pretrained)
    assert outcome.models == [
        f"mfpnet:pretrained={model.first_checkpoint.settings['pretrained']}@v2"
    ]
    assert hash_checkpoints(model.folder) == checkpoints


def test_crossval_with_pretrained_rejects_a_fold_that_the_previous_version_lacks(data):
    with pytest.raises(SunetppError, match="Fold 1 cannot be fine-tuned"):
        run_crossval(folds=[1], pretrained=True)


@pytest.mark.parametrize("pretrained", [True, "mfpnet"])
@pytest.mark.parametrize("is_trained_anew", [False, True])
def test_crossval_with_pretrained_skips_a_run_that_lacks_the_requested_folds(
    data, pretrained, is_trained_anew
):
    (fine_tuned,) = data.results.glob("*pretrained*")
    expected = fine_tuned if is_trained_anew else data.results / BASE_NAME
    tag = f"871-{StoredModel.find(expected).compute_fingerprint()}"
    incomplete = data.results / f"{BASE_NAME}@v2" if is_trained_anew else fine_tuned
    if is_trained_anew:
        shutil.copytree(data.results / BASE_NAME, incomplete, ignore=lambda *_: ["fold_1"])
    (incomplete / "fold_0").rename(incomplete / "fold_3")
    edit_volume(path := data.raw / "labelsTr/added.nii.gz", lambda mask: mask == 1)
    write_json(data.raw / "dataset.json", add_version(data.dataset_json, {}, {"added": [path]}))
    outcome = run_crossval(pretrained=pretrained, prepare_only=True)
    assert outcome.models == [f"mfpnet:pretrained={tag}@v3"]


def test_crossval_with_pretrained_of_another_width_names_the_setting(data):
    with pytest.raises(SunetppError, match="was trained with SUNETPP_WIDTH=4"):
        run_crossval(settings=TINY | {"width": 8}, pretrained=True)


@pytest.mark.parametrize("models", [None, ["mfpnet"], ["mfpnet@v1", "mfpnet@v2"]])
def test_compare_across_versions_scores_added_cases_and_is_fair(data, models):
    comparison = build_comparison(NAME, models, baseline="mfpnet@v1")
    assert comparison.problems == []
    old, new = comparison.validation.entries
    assert (old.name, new.members[0].version) == ("mfpnet@v1", 2)
    assert sorted(old.repeats[0].table) == sorted(data.splits[0]["val"])
    assert "added" in old.repeats[0].table
    assert [list(entry.repeats[0].table) for entry in comparison.test.entries] == [["tested"]] * 2
    corrected = old.repeats[0].table[data.splits[0]["val"][0]]
    assert len(corrected[(2,)].reference.voxels) == 0
    verdict = summarize_comparison(comparison)
    assert "mfpnet@v1" in verdict.headline
    assert (
        select_model_version(verdict.model_directories[0]) == comparison.best.runs[0].model.folder
    )


def test_compare_with_several_models_tests_each_against_its_previous_version(data):
    run_crossval()
    evidence = summarize_comparison(build_comparison(NAME, allow_unequal=True)).evidence
    pairs = [frozenset(re.findall(r"mfpnet\S*@v\d", line)) for line in evidence]
    assert len(pairs) == len({*pairs})
    assert sum("mfpnet@v1" in pair for pair in pairs) == 2


def test_compare_tests_a_version_trained_anew_against_the_fine_tuned_one_before(data):
    edit_volume(path := data.raw / "labelsTr/added.nii.gz", lambda mask: mask == 1)
    write_json(data.raw / "dataset.json", add_version(data.dataset_json, {}, {"added": [path]}))
    run_crossval()
    evidence = summarize_comparison(build_comparison(NAME, baseline="mfpnet@v1")).evidence
    assert re.match(
        r"New against old: mfpnet@v3 \S+ against mfpnet:pretrained=\S+@v2", evidence[-1]
    )


def test_compare_after_a_partial_correction_leaves_out_the_unannotated_label(data):
    case = data.splits[0]["val"][1]
    edit_volume(path := data.raw / "labelsTr" / f"{case}.nii.gz", lambda mask: 3 - 2 * (mask == 1))
    dataset_json = record_annotations(data.dataset_json, {case: ["liver"]})
    write_json(data.raw / "dataset.json", add_version(dataset_json, {}, {case: [path]}))
    for _ in ("scored", "cached"):
        comparison = build_comparison(NAME)
        assert comparison.problems == []
        for entry in comparison.validation.entries:
            scores = entry.repeats[0].table[case]
            assert [scores[region].is_annotated for region in ((1,), (2,))] == [True, False]
            assert entry.values()[[*entry.repeats[0].table].index(case)] == scores[(1,)].dice


def test_predict_with_two_versions_accepts_an_ignore_label_in_only_one(data, tmp_path):
    (new_directory,) = data.results.glob("*pretrained*")
    dataset_json = record_annotations(data.dataset_json, {"added": ["liver"]})
    write_json(new_directory / "dataset.json", dataset_json)
    models = ["-m", f"{data.results / BASE_NAME}@v1", str(new_directory)]
    paths = ["-i", str(data.raw / "imagesTs"), "-o", str(tmp_path / "predicted")]
    assert main(["predict", *models, *paths, "--device", "cpu"]) == 0
    assert (tmp_path / "predicted/tested.nii.gz").exists()


def test_commands_after_add_reject_a_change_that_no_version_records(data):
    case = data.splits[0]["train"][1]
    edit_volume(data.raw / "labelsTr" / f"{case}.nii.gz", lambda mask: mask == 1)
    for command in (run_crossval, lambda: build_comparison(NAME, ["mfpnet@v1"])):
        with pytest.raises(SunetppError, match=f"the mask of {case} changed"):
            command()


@pytest.mark.parametrize("resumes_with_crossval", [True, False])
def test_resume_of_the_old_version_uses_no_added_or_corrected_case(data, resumes_with_crossval):
    if resumes_with_crossval:
        assert run_crossval(["mfpnet@v1"], folds=[1]).models == ["mfpnet@v1"]
    else:
        trainer = running.train_model(NAME, "MFPNetTrainer", fold=1, resume=True)
        assert not {"added", data.splits[0]["val"][0]} & {*trainer.do_split()[0]}
    model = StoredModel.find(data.results / BASE_NAME)
    assert (model.folds, model.version) == (["0", "1"], 1)
    assert "added" not in model.load_checkpoint("1").record.label_digests


@pytest.mark.parametrize(("trainer", "fold"), [("MFPNetTrainer", 0), ("nnUNetTrainer", 2)])
def test_nnunet_train_after_add_refuses_the_old_versions_directory(data, trainer, fold):
    directory = data.results / f"{trainer}__nnUNetPlans__2d"
    (data.results / BASE_NAME).rename(directory)
    checkpoints = hash_checkpoints(directory)
    with pytest.raises(SunetppError, match=r"is for version v1 .*\n.*\n.*configuration 2d@v2"):
        running.train_model(NAME, trainer, fold=fold)
    assert hash_checkpoints(directory) == checkpoints


def test_crossval_after_add_continues_the_directory_that_nnunet_train_started(data):
    trainer = running.train_model(NAME, "SUNetPPTrainer")
    assert run_crossval(["sunetpp"]).models == ["sunetpp@v2"]
    assert list(data.results.glob("SUNetPP*")) == [Path(trainer.output_folder_base)]
    assert StoredModel.find(trainer.output_folder_base).version == 2


@pytest.mark.slow
def test_compare_across_versions_of_nnunets_own_trainer_scores_added_cases(tmp_path, monkeypatch):
    for name in DIRECTORY_VARIABLES:
        monkeypatch.setenv(name, str(tmp_path / name))
    datasets.prepare_dataset(datasets.write_organs(NAME))
    with datasets.use_fast_preprocessing():
        running.train_model(NAME, "nnUNetTrainer").perform_actual_validation(False)
        grow(Dataset.find(NAME))
        run_crossval(["nnUNetTrainer"], settings={"epochs": 1, "iterations": 2})
    comparison = build_comparison(NAME)
    assert comparison.problems == []
    assert [run.version for run in comparison.runs] == [1, 2]
    assert all("added" in entry.repeats[0].table for entry in comparison.validation.entries)
    assert [run.recipe["version"] for run in comparison.runs] == [1, 2]


def test_get_model_signature_resolves_a_versions_inherited_configuration(data):
    plans = datasets.read_json(data.get_plans_path("nnUNetPlans"))
    plans["configurations"]["2d@v9"] = {"inherits_from": "2d"}
    signature = get_model_signature(plans, "2d@v9", data.dataset_json)
    assert signature["patch_size"] == plans["configurations"]["2d"]["patch_size"]


def test_select_model_version_skips_a_newer_version_with_unfinished_folds(tmp_path, caplog):
    for name, folds in (("T__P__2d", "01"), ("T__P__2d@v2", "01"), ("T__P__2d@v10", "0")):
        for fold in folds:
            (tmp_path / name / f"fold_{fold}").mkdir(parents=True)
            (tmp_path / name / f"fold_{fold}/checkpoint_final.pth").touch()
    write_json(tmp_path / "T__P__2d/dataset.json", {"labels": {}})
    assert select_model_version(tmp_path / "T__P__2d").name == "T__P__2d@v2"
    assert "T__P__2d@v10 is newer" in caplog.text
    assert select_model_version(tmp_path / "T__P__2d", ["0"]).name == "T__P__2d@v10"
    with pytest.raises(SunetppError, match="has the versions v1, v2, v10"):
        select_model_version(tmp_path / "T__P__2d@v3")


def test_run_job_rejects_plans_that_changed_while_it_was_queued(data, monkeypatch):
    jobs = []
    monkeypatch.setattr(local_jobs, "run_jobs_locally", lambda new, *_: jobs.extend(new) or [])
    crossval(NAME, ["mfpnet"], folds=[0], settings=TINY, device="cpu")
    plans = datasets.read_json(path := data.get_plans_path("nnUNetPlans"))
    plans["configurations"]["2d"]["spacing"] = [2.0, 2.0]
    write_json(path, plans)
    with pytest.raises(SunetppError, match="changed while this job waited"):
        run_job(pickle.loads(pickle.dumps(jobs[0])))  # As Slurm passes it


@pytest.mark.parametrize(
    ("model", "slot_count"),
    [("mfpnet", 2), pytest.param("nnUNetTrainer", 1, marks=pytest.mark.slow)],
)
def test_crossval_with_dry_run_estimates_each_job_and_writes_no_results(data, model, slot_count):
    paths = sorted(data.results.rglob("*"))
    options = {"folds": [0, 1, 2], "dry_run": True, "at_once": slot_count}
    estimate = run_crossval([model], **options).estimate
    assert sorted(data.results.rglob("*")) == paths
    (timing,) = estimate.timings.values()
    *fold_seconds, test_seconds = estimate.job_seconds.values()
    assert len(fold_seconds) == 3
    assert min(fold_seconds) > timing.training_seconds > 2 * timing.step_seconds > 0
    assert test_seconds > 0
    is_sum = estimate.total_seconds == pytest.approx(sum(estimate.job_seconds.values()))
    assert is_sum == (slot_count == 1)
