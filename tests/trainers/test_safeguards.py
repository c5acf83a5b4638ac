"""Runs that are killed, diverge, or are inconsistent with their model's other folds."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.crossval.nnunet_commands import build_command_line
from nnunet_sunetpp.storage import fold, fold_consistency
from nnunet_sunetpp.storage.checkpoint import LATEST_CHECKPOINT
from tests import datasets, running
from tests.markers import mark_slow


class Interrupted(Exception):
    pass


def add_step_hook(run, action):
    """Call ``action(step, batch)`` before each training step."""
    step, count = run.train_step, iter(range(10**6))

    def run_hooked_step(batch):
        action(next(count), batch)
        return step(batch)

    run.train_step = run_hooked_step


def interrupt_at(run, last_step):
    def interrupt(step, _):
        if step == last_step:
            raise Interrupted

    add_step_hook(run, interrupt)
    with pytest.raises(Interrupted):
        run.run_training()


@pytest.mark.parametrize(
    "trainer", ["SUNetPPTrainer", *mark_slow("BaselineTrainer", "SUNetPPPaperTrainer")]
)
def test_resume_within_epoch_gives_uninterrupted_result(organs, results, trainer):
    budget = {"epochs": 3, "iterations": 3, "checkpoint_minutes": 0}
    expected = running.load_checkpoint(running.train_model(organs, trainer, **budget))
    interrupt_at(running.build_trainer(organs, trainer, **budget), 5)
    unset = dict.fromkeys(["epochs", "iterations", "batch_size", "width"])
    resumed = running.build_trainer(organs, trainer, resume=True, **unset)
    assert (resumed.current_epoch, len(resumed.progress.losses)) == (1, 2)
    resumed.run_training()
    running.assert_same_weights(running.load_checkpoint(resumed), expected)
    assert (
        running.load_checkpoint(resumed)["logging"]["train_losses"]
        == expected["logging"]["train_losses"]
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_resume_after_kill_during_save_succeeds(organs, results):
    budget = {"epochs": 1, "iterations": 30, "checkpoint_minutes": 0, "precision": "float32"}
    line = build_command_line(
        "nnUNetv2_train", [organs, "2d", 0, "-tr", "SUNetPPTrainer", "-device", "cpu"]
    )
    environment = os.environ | running.make_tiny_environment(**budget) | {"nnUNet_n_proc_DA": "1"}
    fold = results / organs / "SUNetPPTrainer__nnUNetPlans__2d" / "fold_0"
    with subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL) as process:
        while True:
            assert process.poll() is None, "the run ended before it was caught saving"
            if (fold / LATEST_CHECKPOINT).exists() and any(fold.glob(".partial-*")):
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                if any(fold.glob(".partial-*")):
                    break
                process.send_signal(signal.SIGCONT)
            time.sleep(0.001)
        process.kill()
    resumed = running.train_model(organs, resume=True, **budget)
    assert resumed.checkpoints.is_resumed
    assert running.load_checkpoint(resumed)["current_epoch"] == 1
    assert not any(fold.glob(".partial-*"))


def test_resume_before_first_step_keeps_pretrained_weights(organs, results):
    source = running.train_model(organs, fold=1)
    weights = f"{source.output_folder}/checkpoint_final.pth"
    interrupt_at(running.build_trainer(organs, pretrained=weights), 0)
    resumed = running.build_trainer(organs, resume=True)
    torch.testing.assert_close(
        resumed.network.encoder.state_dict(), source.network.encoder.state_dict()
    )


def test_training_without_resume_archives_previous_checkpoints(organs, results):
    old = running.train_model(organs, seed=1)
    finished = running.load_checkpoint(old)
    interrupt_at(running.build_trainer(organs, seed=2), 1)
    assert running.build_trainer(organs, resume=True).settings.seed == 2
    (archived,) = Path(old.output_folder).glob("replaced_*/checkpoint_final.*")
    running.assert_same_weights(running.read_checkpoint(archived), finished)


def test_resume_with_more_epochs_extends_finished_fold(organs, results):
    running.train_model(organs, fold=1, epochs=1)
    finished = running.load_checkpoint(running.train_model(organs, epochs=1))
    interrupt_at(running.build_trainer(organs, resume=True, epochs=3), 3)
    resumed = running.build_trainer(organs, resume=True, epochs=None)
    assert (resumed.current_epoch, resumed.num_epochs) == (2, 3)
    assert resumed._best_ema == running.load_checkpoint(resumed, "best")["_best_ema"]
    (archived,) = Path(resumed.output_folder).glob("replaced_*/checkpoint_final.*")
    running.assert_same_weights(running.read_checkpoint(archived), finished)
    with pytest.raises(SunetppError, match="has had 2 epochs"):
        running.build_trainer(organs, resume=True, epochs=1)


def test_resume_with_different_setting_raises(organs, results):
    running.train_model(organs, slices=3)
    with pytest.raises(SunetppError, match="slices: stored value 3, requested value 5"):
        running.build_trainer(organs, resume=True, slices=5)


@pytest.mark.parametrize("trainer", ["BaselineTrainer", "SUNetPPTrainer"])
def test_training_inconsistent_fold_raises_and_keeps_plans(organs, results, trainer):
    plans = Path(running.train_model(organs, trainer).output_folder_base, "plans.json")
    before = plans.read_bytes()
    expected = r"contradicts fold_0.*epochs: stored value 1, requested value 2"
    with pytest.raises(SunetppError, match=expected):
        running.train_model(organs, trainer, fold=1, epochs=2)
    assert plans.read_bytes() == before
    running.train_model(
        organs, trainer, fold=2, checkpoint_minutes=1, activation_checkpointing=True
    )


def test_training_fold_inconsistent_with_just_started_fold_raises(organs, results):
    interrupt_at(running.build_trainer(organs, slices=3), 0)
    with pytest.raises(SunetppError, match="slices: stored value 3, requested value 5"):
        running.train_model(organs, fold=1)


def test_describe_signature_differences_reports_changed_spacing(organs, results):
    run = running.train_model(organs)
    plans = datasets.read_json(Path(run.output_folder_base, "plans.json"))
    stored = fold_consistency.get_model_signature(plans, "2d", run.dataset_json)
    plans["configurations"]["2d"]["spacing"] = [2.0, 2.0]
    changed = fold_consistency.get_model_signature(plans, "2d", run.dataset_json)
    assert fold_consistency.describe_signature_differences(stored, changed).startswith(
        "spacing: stored value [1.0, 1.0],"
    )


def test_run_training_on_locked_fold_raises(organs, results, monkeypatch):
    monkeypatch.setattr(fold, "_LOCK_TIMEOUT_SECONDS", 0.01)
    run = running.build_trainer(organs)
    with (
        FileLock(Path(run.output_folder, ".training.lock")),
        pytest.raises(SunetppError, match="Another process is training"),
    ):
        run.run_training()


@pytest.mark.parametrize("trainer", ["BaselineTrainer", "SUNetPPTrainer"])
def test_run_training_with_nan_input_raises_with_case_name(organs, results, trainer):
    run, corrupted_cases = running.build_trainer(organs, trainer, epochs=3), []

    def inject_nan(step, batch):
        if step == 3:
            batch["data"][1, 0, 5, 5] = torch.nan
            corrupted_cases.append(batch["keys"][1])

    add_step_hook(run, inject_nan)
    with pytest.raises(SunetppError, match="hold NaN") as error:
        run.run_training()
    assert corrupted_cases[0] in str(error.value)
    latest = running.load_checkpoint(run, "latest")
    assert latest["current_epoch"] == 1
    assert all(weight.isfinite().all() for weight in latest["network_weights"].values())


@pytest.mark.parametrize("iterations", [2, *mark_slow(60)])
def test_run_training_on_divergence_raises_and_keeps_valid_checkpoint(organs, results, iterations):
    run = running.build_trainer(organs, epochs=5, iterations=iterations, learning_rate=1e30)
    with pytest.raises(SunetppError, match="SUNETPP_LEARNING_RATE"):
        run.run_training()
    assert not running.get_checkpoint_path(run).exists()
    run.network.load_state_dict(running.load_checkpoint(run, "latest")["network_weights"])
    assert run.network.eval()(torch.randn(1, 10, 16, 16))[0].isfinite().all()


def test_train_step_with_overflow_leaves_network_unchanged(organs, results):
    run = running.build_trainer(organs)
    batch = next(run.get_dataloaders()[0])
    before = {name: value.clone() for name, value in run.network.state_dict().items()}
    run.train_step(batch | {"data": batch["data"].sign() * 3e38})
    assert run.guard.skipped_step_count == 1
    for name, value in run.network.state_dict().items():
        assert "num_batches" in name or torch.equal(value, before[name]), name
