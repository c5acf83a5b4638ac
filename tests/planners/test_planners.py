import json
import shutil

import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments
from nnunetv2.inference.export_prediction import (
    convert_predicted_logits_to_segmentation_with_correct_shape,
)
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.planners.preprocessing import (
    ClippedZScoreCTNormalization,
    ClippedZScoreNormalization,
)
from tests import datasets, running
from tests.markers import mark_slow


@pytest.fixture(scope="module")
def large(organs):
    """The fingerprint of a data set the size of LiTS. Planning reads nothing else."""
    name = "Dataset811_Large"
    shutil.copytree(datasets.get_raw_directory(organs), datasets.get_raw_directory(name))
    datasets.get_preprocessed_directory(name).mkdir()
    fingerprint = datasets.read_json(
        datasets.get_preprocessed_directory(organs) / "dataset_fingerprint.json"
    )
    fingerprint |= {"shapes_after_crop": [[400, 512, 512]] * 10, "spacings": [[1, 0.8, 0.8]] * 10}
    (datasets.get_preprocessed_directory(name) / "dataset_fingerprint.json").write_text(
        json.dumps(fingerprint)
    )
    return name


def run_planner(dataset, planner, memory_gb=None):
    name = plan_experiments([datasets.parse_dataset_id(dataset)], planner, memory_gb)
    plans = PlansManager(str(datasets.get_preprocessed_directory(dataset) / f"{name}.json"))
    return plans, plans.get_configuration("2d")


@pytest.mark.parametrize(
    ("planner", "memory_gb"),
    [("SUNetPPPlanner", 8), ("SUNetPPPlanner", 24), ("SUNetPPPlanner", 2.5), ("MFPNetPlanner", 8)],
)
def test_planner_fills_memory_target_without_exceeding_it(large, planner, memory_gb):
    plans, configuration = run_planner(large, planner, memory_gb)
    network = get_network_from_plans(
        configuration.network_arch_class_name, configuration.network_arch_init_kwargs, [], 2, 3
    )
    needed = network.compute_conv_feature_map_size(configuration.patch_size)
    budget = 85e6 * 12 * memory_gb / 8
    assert 0.65 * budget < needed * configuration.batch_size <= budget
    assert plans.plans_name == planner.replace("Planner", "Plans")
    assert plans.available_configurations == ["2d"]


def test_planner_shares_nnunet_data_only_with_equal_preprocessing(large):
    assert run_planner(large, "SUNetPPPlanner")[1].data_identifier == "nnUNetPlans_2d"
    plan_experiments([811], "SUNetPPPlanner", overwrite_target_spacing=(3.0, 2.0, 2.0))
    plans = datasets.read_json(datasets.get_preprocessed_directory(large) / "SUNetPPPlans.json")
    assert plans["configurations"]["2d"]["data_identifier"] == "SUNetPPPlans_2d"


def test_planner_applies_and_stores_only_network_settings(large, monkeypatch):
    full_width = run_planner(large, "SUNetPPPlanner")[1]
    monkeypatch.setenv("SUNETPP_WIDTH", "16")
    monkeypatch.setenv("SUNETPP_EPOCHS", "3")
    half_width = run_planner(large, "SUNetPPPlanner")[1]
    assert half_width.batch_size > 1.5 * full_width.batch_size
    assert half_width.configuration["sunetpp"]["width"] == 16
    assert "epochs" not in half_width.configuration["sunetpp"]


@pytest.mark.slow
def test_paper_planner_uses_paper_sizes_and_reduces_batch_to_fit_memory(large):
    sunetpp, mfpnet = (
        run_planner(large, f"{name}PaperPlanner")[1] for name in ("SUNetPP", "MFPNet")
    )
    assert (sunetpp.patch_size, sunetpp.batch_size) == ([512, 512], 10)
    assert (mfpnet.patch_size, mfpnet.batch_size) == ([256, 384], 32)
    assert 2 <= run_planner(large, "SUNetPPPaperPlanner", 3)[1].batch_size < 10
    with pytest.raises(SunetppError, match="-gpu_memory_target"):
        run_planner(large, "SUNetPPPaperPlanner", 0.5)


@pytest.mark.parametrize(
    ("planner", "shape"),
    [*mark_slow(("SUNetPPPaperPlanner", (90, 512, 512))), ("MFPNetPaperPlanner", (6, 256, 384))],
)
def test_paper_preprocessing_round_trip_restores_the_mask(organs, planner, shape):
    plans, configuration = run_planner(organs, planner)
    dataset_json = datasets.read_json(datasets.get_raw_directory(organs) / "dataset.json")
    mask = datasets.get_raw_directory(organs) / "labelsTr/case_0.nii.gz"
    images = sorted(map(str, datasets.get_raw_directory(organs).glob("imagesTr/case_0_*")))
    data, labels, properties = configuration.preprocessor_class(verbose=False).run_case(
        images, str(mask), plans, configuration, dataset_json
    )
    assert data.shape == (2, *shape)
    logits = torch.from_numpy(np.concatenate([labels == label for label in range(3)])).half()
    restored = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits, plans, configuration, plans.get_label_manager(dataset_json), properties
    )
    assert np.array_equal(restored, datasets.read_array(mask))


def test_paper_normalisation_clips_standardises_and_marks_the_background():
    image = np.concatenate([np.zeros(200), np.linspace(1, 500, 799), [1e6]]).astype(np.float32)
    result = ClippedZScoreNormalization(False, {}).run(image.copy())
    assert (result[:200] == -9).all()
    assert (result[200:].mean(), result[200:].std()) == pytest.approx((0, 1), abs=1e-4)
    assert result[-1] == result[-5] > result[-20]


def test_ct_normalization_does_not_treat_zero_as_background():
    image = np.array([-1024] * 50 + [0] * 25 + [60] * 25, np.float32)
    assert ClippedZScoreCTNormalization(False, {}).run(image)[[0, 50, 99]].tolist() == [-9, -1, 1]


@pytest.mark.parametrize(
    ("network", "recipe"),
    [("SUNetPP", "Paper"), ("MFPNet", ""), *mark_slow(("SUNetPP", ""), ("MFPNet", "Paper"))],
)
def test_training_and_prediction_run_with_each_planner(
    regions, results, monkeypatch, network, recipe
):
    with monkeypatch.context() as planning:
        planning.setenv("SUNETPP_RESIZE", "8,32,32" if network == "SUNetPP" else "32,32")
        planning.setenv("SUNETPP_CROP", "24,32")
        datasets.prepare_dataset(regions, f"{network}{recipe}Planner")
    run = running.train_model(regions, f"{network}{recipe}Trainer", plans=f"{network}{recipe}Plans")
    images = sorted(datasets.get_raw_directory(regions).glob("imagesTr/case_2_*"))
    assert running.predict_mask(running.load_predictor(run), images).shape == (2, 36, 30)


@pytest.mark.parametrize("trainer", ["BaselineTrainer", "MFPNetTrainer"])
def test_trainer_rejects_plans_for_another_network(organs, results, trainer):
    run_planner(organs, "SUNetPPPlanner")
    with pytest.raises(SunetppError, match=r"made for SUNetPP.*-p nnUNetPlans"):
        running.build_trainer(organs, trainer, plans="SUNetPPPlans")


def test_trainer_rejects_arch_kwargs_that_conflict_with_settings(organs, results):
    plans, _ = run_planner(organs, "SUNetPPPlanner")
    plans.plans["configurations"]["2d"]["architecture"]["arch_kwargs"]["slices"] = 3
    (datasets.get_preprocessed_directory(organs) / "EditedPlans.json").write_text(
        json.dumps(plans.plans)
    )
    with pytest.raises(SunetppError, match="slices as 3"):
        running.build_trainer(organs, plans="EditedPlans")


def test_child_configuration_overrides_parent_setting_with_default_value(
    organs, results, monkeypatch
):
    with monkeypatch.context() as planning:
        planning.setenv("SUNETPP_SLICES", "3")
        plans = run_planner(organs, "SUNetPPPlanner")[0].plans
    plans["configurations"]["child"] = {"inherits_from": "2d", "sunetpp": {"slices": 5}}
    (datasets.get_preprocessed_directory(organs) / "ChildPlans.json").write_text(json.dumps(plans))
    assert (
        running.build_trainer(organs, plans="ChildPlans", configuration="child").network.slices == 5
    )


def test_trainer_rejects_shared_data_with_different_spacing(organs, results):
    plans = run_planner(organs, "SUNetPPPlanner")[0].plans
    plans["configurations"]["2d"]["spacing"] = [2.0, 2.0]
    (datasets.get_preprocessed_directory(organs) / "MovedPlans.json").write_text(json.dumps(plans))
    with pytest.raises(SunetppError, match="another spacing"):
        running.build_trainer(organs, plans="MovedPlans")


def test_paper_loader_yields_unpadded_slices_with_ignore_label(lateral, results, monkeypatch):
    with monkeypatch.context() as planning:
        planning.setenv("SUNETPP_RESIZE", "4,32,32")
        datasets.prepare_dataset(lateral, "SUNetPPPaperPlanner")
    run = running.build_trainer(lateral, "SUNetPPPaperTrainer", plans="SUNetPPPaperPlans")
    for loader in run.get_dataloaders():
        # The background is -9, and padding would be 0.
        assert (next(loader)["data"][..., -1, -1] == -9).all()
