"""The methods paragraph and the table of differences, against what the trainers ran."""

import os
import shutil
from unittest.mock import patch

import pytest
import torch

from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.methods import format_methods_paragraph
from nnunet_sunetpp.experiments.compare.runs import find_runs
from nnunet_sunetpp.experiments.compare.tables import build_comparison_tables
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.trainers.sunetpp import MFPNetTunedTrainer
from tests import running

EARLIER_METADATA_KEYS = (
    "network",
    "patch",
    "batch",
    "loss",
    "optimiser",
    "learning rate",
    "device",
)


def train_tuned(dataset, pasted_labels):
    hosts = dict.fromkeys(pasted_labels, frozenset({0}))
    with patch("nnunet_sunetpp.trainers.base.find_training_lesion_hosts", return_value=hosts):
        running.train_model(dataset, "MFPNetTunedTrainer", depth=2).perform_actual_validation()


def read_run_metadata(dataset):
    (run,) = find_runs(Snapshot(Dataset.find(dataset)), None, None)
    return run.folds[0].metadata


@pytest.fixture(scope="module")
def tuned_results(organs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("methods")
    with patch.dict(os.environ, nnUNet_results=str(directory)):
        train_tuned(organs, [2])
    return directory


@pytest.fixture
def fold_directory(tuned_results, results):
    return next(shutil.copytree(tuned_results, results).glob("*/*/fold_0"))


def test_methods_paragraph_for_tuned_trainer_states_its_recipe(organs, fold_directory):
    methods = format_methods_paragraph(build_comparison(organs))
    assert "DC_and_CE_loss" not in methods
    for expected in (
        "per-patch Dice (patch_dice 0.5, empty_patch_weight 0.25, log_dice 0.3)",
        "AdamW (weight decay 0.01)",
        "linear warm-up",
        "lesion pasting of spleen",
        "ZScoreNormalization",
    ):
        assert expected in methods


def test_traits_of_earlier_checkpoint_come_from_debug_file_and_log(organs, fold_directory):
    expected = read_run_metadata(organs)
    (path,) = fold_directory.glob("checkpoint_final.*")
    checkpoint = Checkpoint.load(path)
    record = checkpoint.record
    record.traits = {name: record.traits[name] for name in EARLIER_METADATA_KEYS}
    checkpoint.save(checkpoint.progress, record)
    names = ("loss", "optimiser", "schedule", "lesion pasting")
    actual = read_run_metadata(organs)
    assert [actual[name] for name in names] == [expected[name] for name in names]
    for path in (fold_directory / "debug.json", *fold_directory.glob("training_log*")):
        path.unlink()
    actual = read_run_metadata(organs)
    assert (actual["loss"], actual["schedule"]) == (expected["loss"], expected["schedule"])
    assert "not recorded" in actual["lesion pasting"]


def test_assess_with_different_nnunet_releases_states_them(organs, fold_directory, monkeypatch):
    model_directory = fold_directory.parent
    shutil.copytree(model_directory, f"{model_directory}_copy")
    assert "releases differ" not in " ".join(build_comparison(organs, ensembles=False).caveats)
    release = property(lambda self: "2.9.2" if "_copy" in str(self.path) else "before 2.9")
    monkeypatch.setattr(Checkpoint, "nnunet_version", release)
    comparison = build_comparison(organs, ensembles=False)
    assert "releases differ: before 2.9 for mfpnet-tuned; 2.9.2 for" in " ".join(comparison.caveats)
    (table,) = (table for table in build_comparison_tables(comparison) if table.key == "traits")
    assert list(table.columns) == ["Model", "nnU-Net release"]


@pytest.mark.filterwarnings("ignore:.*scheduler.step")
def test_traits_with_overridden_hooks_ignore_unused_settings(organs, results):
    class SquaredLogits(torch.nn.Module):
        def forward(self, logits, target):
            return logits.square().mean()

    def configure_optimizers(trainer):
        optimizer = torch.optim.SGD(trainer.network.parameters(), 0.002, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)

    with (
        patch.object(MFPNetTunedTrainer, "build_loss", lambda _: SquaredLogits()),
        patch.object(MFPNetTunedTrainer, "configure_optimizers", configure_optimizers),
    ):
        train_tuned(organs, [])
    run_metadata = read_run_metadata(organs)
    assert (run_metadata["loss"], run_metadata["optimiser"]) == (
        "SquaredLogits",
        "SGD (momentum 0.5)",
    )
    assert (run_metadata["schedule"], run_metadata["lesion pasting"]) == (
        "CosineAnnealingLR",
        "none",
    )
    assert not {"patch_dice", "lesion_pasting"} & set(run_metadata)
    assert "pasting" not in format_methods_paragraph(build_comparison(organs))
