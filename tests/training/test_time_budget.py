"""A budget in minutes, on a clock that moves by one second in every training step."""

import time

import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.fairness import describe_budgets
from tests import running

TIMED = {"epochs": None, "minutes": 0.125, "iterations": 3, "depth": 2, "checkpoint_minutes": 0}


class Killed(Exception):
    pass


@pytest.fixture
def train(organs, results, monkeypatch):
    """A function that trains, and returns the trainer and the learning rate of each step."""
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.time", time.time)

    def train(trainer="MFPNetTrainer", seconds=1.0, killed_at=None, stalled_at=None, **settings):
        run, rates = running.build_trainer(organs, trainer, **TIMED | settings), []
        step = run.train_step

        def run_timed_step(batch):
            if len(rates) == killed_at:
                now[0] += 3600  # The time until it is started again does not count.
                raise Killed(rates)
            rates.append(run.optimizer.param_groups[0]["lr"])
            now[0] += 6.5 if len(rates) == stalled_at else seconds
            return step(batch)

        run.train_step = run_timed_step
        run.run_training()
        return run, rates

    return train


def test_time_budget_decays_learning_rate_across_resume(train):
    with pytest.raises(Killed) as killed:
        train(killed_at=4)
    run, rates = train(resume=True)
    expected = [0.01 * (1 - second / 7.5) ** 0.9 for second in range(8)]
    assert killed.value.args[0] + rates == pytest.approx(expected)
    assert (run.record.iterations, run.current_epoch) == (8, 3)
    assert train(resume=True)[1] == []


def test_assess_with_equal_time_budgets_accepts_different_iteration_counts(train, organs):
    train()[0].perform_actual_validation()
    train("SUNetPPTrainer", seconds=2.5)[0].perform_actual_validation()
    comparison = build_comparison(organs, ensembles=False)
    assert [run.folds[0].iterations for run in comparison.runs] == [3, 8]
    assert "was 0.125 minutes of training time" in describe_budgets(
        comparison.validation.runs_by_model
    )
    train("SUNetPPTrainer", seconds=2.5, minutes=None, epochs=1)[0].perform_actual_validation()
    assert not build_comparison(organs, ensembles=False).problems
    train("SUNetPPTrainer", seconds=5, minutes=0.25)[0].perform_actual_validation()
    with pytest.raises(SunetppError, match=r"0\.25 for sunetpp; 0\.125 for mfpnet"):
        build_comparison(organs)


def test_trainer_with_epochs_and_minutes_raises(organs, results):
    with pytest.raises(SunetppError, match="both in epochs and in minutes"):
        running.build_trainer(organs, minutes=1, epochs=5)


@pytest.mark.parametrize("iterations", [3, 100])
def test_assess_with_stalled_step_raises(train, organs, iterations):
    train(seconds=0.15, stalled_at=4, iterations=iterations)[0].perform_actual_validation()
    with pytest.raises(SunetppError, match=r"Fold 0 of mfpnet stalled for 6\.\d+ of its 7\.\d+ s"):
        build_comparison(organs)


def test_assess_with_one_slow_fold_raises(train, organs):
    for fold, seconds in enumerate([0.3, 2.5]):
        train(seconds=seconds, fold=fold, iterations=30)[0].perform_actual_validation()
    with pytest.raises(SunetppError, match="Fold 1 of mfpnet did 3 iterations"):
        build_comparison(organs)
