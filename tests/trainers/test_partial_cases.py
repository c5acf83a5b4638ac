"""Training and scoring on synthetic cases in which only some labels are annotated."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from torch.nn import functional

from nnunet_sunetpp import evaluate
from nnunet_sunetpp.evaluation.candidates import Detections
from nnunet_sunetpp.evaluation.froc import FrocCurve
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.methods import format_methods_paragraph
from nnunet_sunetpp.planners.fingerprint import PartialFingerprintExtractor
from nnunet_sunetpp.training.marginal import marginalize_outputs
from tests import datasets, running

TUNED = "MFPNetTunedTrainer"


def test_marginalize_outputs_gives_the_marginal_cross_entropy():
    logits = torch.randn(2, 4, 1, 3, generator=torch.manual_seed(0))
    target = torch.tensor([4, 1, 0]).expand(2, 1, 1, 3)
    flags = torch.tensor([[False, False, True, True], [False] * 4])
    merged, labels = marginalize_outputs(logits, {"target": target, "unannotated": flags})
    losses = functional.cross_entropy(merged, labels[:, 0], ignore_index=4, reduction="none")
    first, second = logits.softmax(1)[:, :, 0]
    # The second sample is not partial, so its ignore label stays.
    expected = [[1 - first[1, 0], first[1, 1], first[0, 2]], [1, second[1, 1], second[0, 2]]]
    torch.testing.assert_close(losses[:, 0], -torch.tensor(expected).log())


@pytest.mark.parametrize(
    ("dataset", "trainer", "settings"),
    [
        ("partial", TUNED, {}),
        ("partial", TUNED, {"pool_gb": 3e-5}),
        ("partial", "SUNetPPTrainer", {}),
        ("partial", "SUNetPPPaperTrainer", {}),
        ("partial", "MFPNetPaperTrainer", {}),
        ("partial", "BaselineTrainer", {"configuration": "3d_fullres"}),
        ("partial_regions", TUNED, {}),
        ("partial_regions", "SUNetPPTrainer", {}),
    ],
)
def test_loss_penalizes_only_annotated_labels_at_ignored_voxels(
    dataset, trainer, settings, request, results
):
    run = running.build_trainer(request.getfixturevalue(dataset), trainer, batch_size=8, **settings)
    batch = next(run.get_dataloaders()[0])
    targets = batch["target"] if run.enable_deep_supervision else [batch["target"]]
    flags, has_regions = batch["unannotated"], run.label_manager.has_regions
    logits = [torch.zeros(*flags.shape, *t.shape[2:], requires_grad=True) for t in targets]
    outputs = logits if run.enable_deep_supervision else logits[0]
    run.build_training_step().objective.compute_loss(lambda _: outputs, batch).backward()
    for level, target in list(zip(logits, targets, strict=True))[:2]:
        is_ignored = target[:, -1:] == (1 if has_regions else 3)
        for sample, output in np.ndindex(flags.shape) if level.grad is not None else ():
            gradients = level.grad[sample, output][is_ignored[sample, 0]]
            if flags[sample, output]:
                assert (gradients <= 0).all()
                assert has_regions or not (target[sample] == output).any()
            elif output or has_regions:
                assert (gradients > 0).all()
    assert (targets[0][:, -1] == (1 if has_regions else 3)).any()


def test_tuned_trainer_learns_both_labels_from_cases_that_have_one_each(partial, results):
    run = running.train_model(partial, TUNED, epochs=2, iterations=40, width=8, depth=2)
    assert min(run.logger.get_value("dice_per_class_or_region", -1)) > 0.8
    run.perform_actual_validation()
    summary = datasets.read_json(run.fold_files.summary_file)
    assert summary["foreground_mean"]["Dice"] > 0.8
    for case in summary["metric_per_case"]:
        mask = datasets.read_array(case["prediction_file"])
        annotated = 1 + int(Path(case["prediction_file"]).name[5]) % 2
        assert case["metrics"][str(annotated)]["n_pred"] == (mask == annotated).sum()
        assert np.isnan(case["metrics"][str(3 - annotated)]["Dice"])
        assert 0.7 < (mask == 1).sum() / (mask == 2).sum() < 1.4
    comparison = build_comparison(partial)
    assert "annotated in 10 cases" in format_methods_paragraph(comparison)
    (entry,) = comparison.validation.entries
    expected = [
        np.nansum([m["Dice"] for m in c["metrics"].values()]) for c in summary["metric_per_case"]
    ]
    assert entry.values() == pytest.approx(expected)


def test_validation_step_counts_false_positives_of_annotated_labels_only(partial, results):
    run = running.build_trainer(partial, TUNED)
    logits = torch.tensor([0.0, 9.0, 0.0])[:, None, None].expand(2, 3, 4, 4)
    run.network = lambda images: logits
    batch = {"data": logits, "target": torch.full((2, 1, 4, 4), 3), "keys": ["case_0", "case_1"]}
    assert run.validation_step(run.partial_cases.add_flags(batch))["fp_hard"].tolist() == [16, 0]


@pytest.mark.parametrize("device_resident", [False, True])
def test_sampler_draws_slices_without_an_annotated_label(partial, results, device_resident):
    run = running.build_trainer(partial, TUNED, batch_size=96, device_resident=device_resident)
    target = run.build_samplers()[0].sample_batch(0)["target"].flatten(1)
    assert (~((target == 1) | (target == 2)).any(1)).sum() > 4


def test_fingerprint_takes_intensities_from_annotated_labels(partial, tmp_path, monkeypatch):
    datasets.use_dataset_copy(partial, tmp_path, monkeypatch)
    path = datasets.get_preprocessed_directory(partial) / "dataset_fingerprint.json"
    key = "foreground_intensity_properties_per_channel"
    expected_keys = datasets.read_json(path)[key]["0"].keys()
    PartialFingerprintExtractor(partial).run()
    statistics = datasets.read_json(path)[key]["0"]
    assert statistics.keys() == expected_keys
    assert statistics["mean"] == pytest.approx(140, abs=2)


def test_evaluate_skips_unannotated_labels_and_counts_false_positives(partial, tmp_path):
    references = datasets.get_raw_directory(partial) / "labelsTr"
    (predictions := tmp_path / "predictions").mkdir()
    source = sitk.ReadImage(references / "case_0.nii.gz")
    mask = sitk.GetArrayFromImage(source)
    mask[mask == 3], liver_count = 0, (mask == 1).sum()
    mask[0, 8:18, 8:18], mask[0, 20:24, 8:18] = 1, 2
    (prediction := sitk.GetImageFromArray(mask)).CopyInformation(source)
    sitk.WriteImage(prediction, predictions / "case_0.nii.gz")
    labels = evaluate(references, predictions, tmp_path / "scores", predicted_only=True)["labels"]
    assert labels["1"]["dice"]["mean"] == pytest.approx(liver_count / (liver_count + 50))
    assert labels["2"]["cases_without_reference"]["n"] == 0
    assert labels["2"]["lits_dice_per_case"] is None
    with (tmp_path / "scores/cases.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["1"]

    # Complete references of the same cases are scored in full, despite the model's record.
    shutil.copytree(predictions, tmp_path / "complete")
    shutil.copy(references.parent / "dataset.json", predictions)
    summary = evaluate(tmp_path / "complete", predictions, tmp_path / "complete_scores")
    assert summary["labels"]["2"]["dice"]["mean"] == 1


def test_froc_curve_counts_no_unannotated_case_in_its_rate():
    scored = Detections(np.array([5, 30]), np.array([0.6, 0.9]), np.array([0.7]))
    unannotated = Detections(*np.zeros((3, 0)), is_annotated=False)
    assert FrocCurve([scored, unannotated]).compute_recall([0.5, 1]).tolist() == [0.5, 1]
