"""When unequal budgets give a fair comparison."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from nnunet_sunetpp.experiments.compare import compare
from nnunet_sunetpp.experiments.compare.budgets import describe_fair_differences
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from tests import datasets, running
from tests.experiments.test_presentation import make_entry, make_evaluation_split


def make_model(name, shared_voxels, iterations, minutes=None, device="cpu"):
    """Dice is ``shared_voxels`` / 10 in each of 12 cases."""
    fold = SimpleNamespace(budget=iterations, iterations=iterations, minutes=minutes)
    fold.training_seconds, fold.metadata = 60 * (minutes or iterations / 100), {"device": device}
    model, run = make_entry(name, shared_voxels), Mock(folds={0: fold}, recipe={"trainer": name})
    run.version = 1
    run.name, model.repeats[0].members = name, (run,)
    return model


@pytest.mark.parametrize(
    ("first", "second", "baseline", "is_fair"),
    [
        (("a", 8, 100), ("b", 5, 900), None, True),
        (("a", 8, 900), ("b", 5, 100), None, False),
        (("a", 8, 900), ("b", 5, 100), "b", False),
        (("a", 5, 100), ("b", 5, 900), None, False),
        (("a", 5, 100), ("b", 8, 900), "b", True),
        (("SUNetPPTunedTrainer", 5, 100), ("b", 8, 250_000), None, True),
        (("SUNetPPTunedTrainer", 5, 100), ("b", 8, 900), None, False),
        (("BaselineTrainer", 5, 100), ("b", 8, 250_000), None, False),
        (("a", 5, 100), ("nnUNetTrainer", 8, 900), None, True),
        (("a", 8, 2000, 1), ("nnUNetTrainer", 5, 900), None, True),
        (("a", 8, 2000, 1, "H100"), ("nnUNetTrainer", 5, 900), None, False),
        (("a", 8, 200, 1, "H100"), ("nnUNetTrainer", 5, 900), None, True),
        (("a", 8, 200, 60), ("nnUNetTrainer", 5, 900), None, False),
    ],
)
def test_describe_fair_differences_depends_on_which_model_trained_longer(
    first, second, baseline, is_fair
):
    validation = make_evaluation_split(make_model(*first), make_model(*second))
    validation.baseline = baseline
    sentences = describe_fair_differences(validation)
    assert (sentences is not None) == is_fair
    if is_fair:
        assert ("may come from its longer training" in sentences[0]) == (first[1] < second[1])


def test_compare_with_longer_stock_run_reports_dice_against_time(organs, results, tmp_path):
    nnunet_trainer = running.build_trainer(organs, "nnUNetTrainer")
    nnunet_trainer.num_epochs = 2
    nnunet_trainer.run_training()
    with datasets.use_fast_preprocessing():
        nnunet_trainer.perform_actual_validation()
    running.train_model(organs, "MFPNetTrainer", depth=2).perform_actual_validation()
    comparison, report_path = compare(organs, tmp_path / "report", pictures=False)
    assert not comparison.problems
    assert "mfpnet had less training than" in summarize_comparison(comparison).headline
    assert "against 4 iterations in" in summarize_comparison(comparison).headline
    assert (
        "figures/dice_by_time.pdf" in report_path.read_text(encoding="utf-8").partition("<h2>")[0]
    )
