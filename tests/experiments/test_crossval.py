"""sunetpp crossval, with real processes."""

import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import CATALOGUE, parse_model
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.crossval import crossval, local_jobs, slurm_jobs
from nnunet_sunetpp.experiments.crossval.jobs import Job
from nnunet_sunetpp.experiments.crossval.nnunet_commands import build_function_command
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.experiments.crossval.progress import FoldProgress, estimate_remaining_seconds
from nnunet_sunetpp.experiments.crossval.requests import resolve_requests
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running

TINY = {"epochs": 1, "iterations": 2, "batch_size": 4}
SMALL_MODEL = "mfpnet:width=4"


@pytest.fixture(scope="module")
def planned():
    name = datasets.prepare_dataset(datasets.write_organs("Dataset851_Named"))
    for planner in ("nnUNetPlannerResEncM", "SUNetPPPaperPlanner", "MFPNetPaperPlanner"):
        datasets.prepare_dataset(name, planner, configurations=())
    return name


def resolve_named_requests(dataset, models, sweeps=None, seeds=(), **common):
    preparation = Preparation(Dataset.find(dataset))
    return resolve_requests(
        preparation, list(map(parse_model, models)), common, sweeps or {}, seeds
    )


def test_resolve_requests_gives_each_model_a_unique_directory_and_equal_budget(planned):
    names = [name for name in CATALOGUE if name != "sunetpp-tuned-3d"]  # It needs thin slices.
    resolved = {
        request.model.name: request for request in resolve_named_requests(planned, names, epochs=7)
    }
    assert list(resolved) == names
    assert {(r.settings["epochs"], r.settings["iterations"]) for r in resolved.values()} == {
        (7, 250)
    }
    assert [parse_model(r.model.directory_name).name for r in resolved.values()] == names
    assert resolved["nnunet-2d-5slices"].settings["slices"] == 5
    assert resolved["sunetpp-1slice"].settings["slices"] == 1
    assert resolved["unet-add"].settings.items() >= {"nested": False, "skips": "add"}.items()


def test_crossval_help_recommends_the_tuned_model_first(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    with pytest.raises(SystemExit):
        main(["crossval", "--help"])
    text = capsys.readouterr().out
    assert "(default: sunetpp-tuned nnunet-2d sunetpp mfpnet)" in text
    assert "Start with sunetpp-tuned" in text
    assert all(name in text for name in CATALOGUE)


def test_resolve_requests_with_sweeps_varies_one_supported_setting_at_a_time(planned):
    sweeps = {"se_ratio": ["8", "16"], "slices": [3, 5]}
    names = [
        request.model.name
        for request in resolve_named_requests(planned, ["nnunet-2d", "sunetpp"], sweeps)
    ]
    assert names == ["nnunet-2d", "sunetpp:se_ratio=8", "sunetpp", "sunetpp:slices=3"]


def test_resolve_requests_with_seeds_reuses_the_stored_seeds_directory(planned, results):
    def get_seeds_by_name():
        resolved = resolve_named_requests(planned, ["mfpnet"], seeds=[0, 1, 2])
        return {request.model.name: request.settings["seed"] for request in resolved}

    assert get_seeds_by_name() == {"mfpnet": 0, "mfpnet:seed=1": 1, "mfpnet:seed=2": 2}
    running.train_model(planned, "MFPNetTrainer", seed=2, depth=2)
    assert get_seeds_by_name() == {"mfpnet:seed=0": 0, "mfpnet:seed=1": 1, "mfpnet": 2}


def test_resolve_requests_prefers_the_models_budget_to_the_common_one(planned):
    timed = resolve_named_requests(planned, ["mfpnet", "sunetpp:epochs=3"], minutes=5)
    counted = resolve_named_requests(planned, ["mfpnet", "nnunet-2d:minutes=40"], epochs=7)
    budgets = [r.settings["minutes"] or f"{r.settings['epochs']} epochs" for r in timed + counted]
    assert budgets == [5, "3 epochs", "7 epochs", 40]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": ["sunet"]}, "is not a known model"),
        ({"models": ["Lost__nnUNetPlans__2d"]}, "finds no trainer Lost"),
        ({"models": ["nnunet-2d:width=8"]}, "no use for the setting width"),
        ({"models": ["nnunet-2d"], "sweeps": {"se_ratio": [4]}}, "has a use for se_ratio"),
        ({"sweeps": {"slices": [2]}}, "must be odd"),
        (
            {"models": ["mfpnet", "nnUNetTrainer_5epochs__nnUNetPlans__2d"]},
            "same budget with --epochs",
        ),
        ({"settings": {"epochs": 1, "minutes": 1}}, "either in epochs or in minutes"),
        ({"settings": {"seed": 1}, "seeds": [0, 1]}, "either --seed or --seeds"),
        ({"models": ["nnUNetTrainer__nnUNetPlans__2d"], "seeds": [0]}, "no setting seed"),
        ({"models": []}, "models is empty"),
        ({"folds": []}, "folds is empty"),
        ({"seeds": []}, "seeds is empty"),
        ({"pretrained": ""}, "pretrained is empty"),
        ({"folds": [5]}, "folds 0 to 4"),
        ({"settings": {"epochs": 0}}, "above 0"),
    ],
)
def test_crossval_with_invalid_arguments_raises_before_training(
    planned, results, arguments, message
):
    with pytest.raises(SunetppError, match=message):
        crossval(planned, **arguments, device="cpu", prepare_only=True)
    assert not list(results.glob("*/*"))


def test_crossval_rejects_patient_leakage_and_new_splits_group_patients(
    planned, results, tmp_path, monkeypatch
):
    datasets.use_dataset_copy(planned, tmp_path, monkeypatch)
    dataset = Dataset.find(planned)
    Preparation(dataset).preprocess(CATALOGUE["mfpnet"])
    patients = {f"case_{index}": index // 2 for index in range(10)}
    write_json(
        dataset.raw / "dataset.json", dataset.dataset_json | {"sunetpp": {"patients": patients}}
    )
    with pytest.raises(SunetppError, match="would train on the patient of"):
        crossval(planned, ["mfpnet"], device="cpu")
    (dataset.preprocessed / "splits_final.json").unlink()
    Preparation(dataset).preprocess(CATALOGUE["mfpnet"])
    assert [len({patients[case] for case in split["val"]}) for split in dataset.splits] == [1] * 5


def test_crossval_continues_after_a_failed_fold_and_budgets_any_trainer(planned, results):
    nnunet_model = "nnUNetTrainer__nnUNetPlans__2d"
    (results / planned / nnunet_model / "fold_0").mkdir(parents=True)
    (results / planned / nnunet_model / "fold_0/checkpoint_latest.pth").write_text("cut short")
    outcome = crossval(
        planned, ["mfpnet:width=2", nnunet_model], folds=[0], settings=TINY, device="cpu"
    )
    assert list(outcome.failures) == ["mfpnet:width=2, fold 0"]
    assert "width must be 4 or more" in outcome.failures["mfpnet:width=2, fold 0"]
    comparison = build_comparison(planned)
    fold = comparison.runs[0].folds[0]
    assert (fold.budget, fold.metadata["batch"], fold.metadata["loss"]) == (
        2,
        "4",
        "DC_and_CE_loss",
    )
    assert "did not record" in " ".join(comparison.caveats)
    with pytest.raises(SunetppError, match="epochs: stored value 1, requested value 2"):
        crossval(planned, [nnunet_model], settings={"epochs": 2}, device="cpu")


def test_crossval_on_locked_fold_waits_and_then_trains_it(planned, results, caplog):
    fold = Fold(results / planned / parse_model(SMALL_MODEL).directory_name / "fold_0")
    fold.folder.mkdir(parents=True)
    lock = fold.acquire_lock(timeout_seconds=0)
    options = {"folds": [0], "settings": TINY, "device": "cpu"}
    with caplog.at_level("INFO", "nnunet_sunetpp"), ThreadPoolExecutor(1) as pool:
        future = pool.submit(crossval, planned, [SMALL_MODEL], **options)
        while "Waiting for the lock" not in caplog.text and not future.done():
            time.sleep(0.05)
        checkpoints_while_locked = fold.list_checkpoints()
        lock.release()
    assert not checkpoints_while_locked
    assert not future.result().failures
    assert (fold.folder / "crossval.log").read_text().count("Training done") == 1


@pytest.mark.slow
def test_crossval_killed_and_run_concurrently_gives_uninterrupted_weights(
    planned, results, tmp_path, monkeypatch, capsys
):
    budget = ["--epochs", 6, "--iterations", 10, "--batch-size", 4, "--device", "cpu"]
    arguments = ["crossval", 851, "--models", SMALL_MODEL, "--folds", 0, *budget]
    command = build_function_command("nnunet_sunetpp.cli", "main", arguments)
    fold = results / planned / parse_model(SMALL_MODEL).directory_name / "fold_0"
    rng = random.Random(0)
    for checkpoint_name in ("checkpoint_latest.pth", "checkpoint_best.pth"):
        (fold / checkpoint_name).unlink(missing_ok=True)
        with subprocess.Popen(command) as process:
            while not (fold / checkpoint_name).exists() and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()  # The job's subprocess must exit with its parent.
    assert not (fold / "validation/summary.json").exists()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as concurrent_process:
        # Wait until the subprocess has finished its imports, so that both runs overlap.
        assert "0 of 1 folds are finished" in concurrent_process.stdout.readline()
        assert main(list(map(str, arguments))) == 0
        outputs = (capsys.readouterr().out, concurrent_process.communicate()[0])
    assert all("The best choice is mfpnet:width=4" in output for output in outputs)
    assert (fold / "crossval.log").read_text().count("Training done") == 1
    final = fold / "checkpoint_final.pth"
    resumed_checkpoint, modification_time = (
        torch.load(final, weights_only=False),
        final.stat().st_mtime_ns,
    )
    assert resumed_checkpoint["sunetpp"]["record"]["iterations"] == 60

    settings = {"epochs": 6, "iterations": 10, "batch_size": 4}
    assert not crossval(851, [SMALL_MODEL], folds=[0], settings=settings, device="cpu").failures
    assert final.stat().st_mtime_ns == modification_time
    with pytest.raises(SunetppError, match="epochs: stored value 6, requested value 1000"):
        crossval(851, [SMALL_MODEL], folds=[0], device="cpu")

    monkeypatch.setenv("nnUNet_results", str(tmp_path / "calm"))
    uninterrupted_checkpoint = running.load_checkpoint(
        running.train_model(planned, "MFPNetTrainer", **settings)
    )
    running.assert_same_weights(resumed_checkpoint, uninterrupted_checkpoint)


@pytest.mark.parametrize(
    ("device", "max_parallel_jobs", "expected"),
    [
        ("cuda", None, ["2", "5"]),
        ("cuda", 3, ["2", "5", "2"]),
        ("cuda:1", None, ["5"]),
        ("cpu", 2, [None] * 2),
    ],
)
def test_allocate_worker_slots_assigns_gpus_round_robin(device, max_parallel_jobs, expected):
    slots = local_jobs.allocate_worker_slots(torch.device(device), ["2", "5"], max_parallel_jobs)
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots] == expected


def test_estimate_remaining_seconds_uses_each_models_epoch_time(tmp_path):
    slow, fast = (Job(name, str(tmp_path / name), [0], False, "cpu", True) for name in "ab")
    for job, seconds in ((slow, 50), (fast, 10)):
        job.folder.mkdir(parents=True)
        lines = f"12:00: Epoch 0 \n12:01: Epoch time: {seconds} s \n12:01: Epoch 1 \n"
        (job.folder / "training_log_1.txt").write_text(lines)
    folds = [FoldProgress(job, 3) for job in (slow, fast, fast)]
    assert estimate_remaining_seconds(folds, 1) is None
    for fold in folds[:2]:
        fold.read()
    assert estimate_remaining_seconds(folds, 1) == 2 * 50 + 2 * 10 + 3 * 10
    assert estimate_remaining_seconds(folds, 4) == 2 * 50


def test_submit_inside_an_allocation_hides_its_variables_from_sbatch(tmp_path, monkeypatch):
    recorded = tmp_path / "environment"
    scripts = {
        "sbatch": f'env > "{recorded}"; echo "Submitted batch job 7"',
        "squeue": "",
        "srun": "",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    inherited = {"SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "WORLD_SIZE"}
    configured = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_ACCOUNT"}
    for name in inherited | configured:
        monkeypatch.setenv(name, "1")
    job = Job("mfpnet", str(tmp_path / "model"), [0], False, "cpu", True)
    assert slurm_jobs.submit_jobs([job], {}, tmp_path / "logs") == {"mfpnet, fold 0": "7"}
    names = {line.partition("=")[0] for line in recorded.read_text().splitlines()}
    assert names & (inherited | configured) == configured
    assert inherited | configured <= os.environ.keys()


@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="set SLURM_CONF to a test cluster's")
def test_crossval_with_slurm_submits_each_fold_once(planned, results):
    options = {"cpus_per_task": "1", "mem": "0", "time": "10"}
    outcome = crossval(851, [SMALL_MODEL], folds=[0], settings=TINY, device="cpu", slurm=options)
    (job_id,) = outcome.submitted.values()
    assert (
        crossval(851, [SMALL_MODEL], folds=[0], settings=TINY, device="cpu", slurm=options)
        == outcome
    )
    while subprocess.check_output(["squeue", "--noheader", "--jobs", job_id]):
        time.sleep(1)
    assert build_comparison(851).runs[0].folds[0].budget == 2
