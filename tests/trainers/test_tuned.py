"""The tuned recipe: pretrained encoders, the shared scale, and fine-tuning."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import timm
import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from safetensors.torch import save_file

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.run_metadata import describe_training
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.experiments.crossval.fine_tuning import PretrainedModel
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.fast import fast_form
from nnunet_sunetpp.networks.timm_backbone import TimmBackbone
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.shared_scale import select_shared_scale_channels
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.training import initial_weights
from nnunet_sunetpp.training.objectives import PatchDice
from tests import datasets, running

TUNED, RESNET = "SUNetPPTunedTrainer", "resnet18.a1_in1k"


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("There is no route to the hub.")

    def disable_network(keep_downloads=False):
        initial_weights.read_encoder_weights.cache_clear()
        if not keep_downloads:
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_connection_error)

    return disable_network


def test_load_encoder_matches_timm_features_of_grey_middle_slice():
    network = SUNetPP(1, 2, encoder=RESNET, slices=3, width=4, nested=False).eval()
    initial_weights.load_encoder(network, Settings(encoder=RESNET))
    original = timm.create_model(RESNET, pretrained=True, features_only=True).eval()
    stack = torch.randn(1, 3, 45, 38)
    expected = original(stack[:, [1, 1, 1]])[:4]
    torch.testing.assert_close(network.encoder.backbone(stack), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("encoder", ["resnet18", "timm/resnet10t", "convnext_atto"])
def test_timm_encoder_with_odd_sizes_matches_fast_form(encoder):
    options = {"encoder": encoder, "slices": 1, "width": 4, "depth": 4, "upsampling": "nearest"}
    network, stack = SUNetPP(2, 3, **options).double(), torch.randn(2, 2, 21, 34).double()
    network.activation_checkpointing = True
    network(stack).square().mean().backward()
    assert all(weight.grad is not None for name, weight in network.encoder.named_parameters()), (
        "Distributed training rejects unused weights."
    )
    with torch.no_grad():
        plain = network.eval()(stack)
    assert plain.shape == (2, 3, 21, 34)
    torch.testing.assert_close(fast_form(network, torch.float64)(stack), plain)


@pytest.mark.parametrize("encoder", ["resnet19", "hf-hub:someone/model", "test_vit"])
def test_sunetpp_with_unsupported_encoder_raises(encoder):
    with pytest.raises(ValueError, match="encoder"):
        SUNetPP(1, 2, encoder=encoder)


def test_patch_dice_with_log_weight_has_gradient_for_unpredicted_class():
    target = torch.zeros(2, 1, 16, 16).long()
    target[0, 0, :3, :3] = 1

    def compute_gradient(log_weight):
        logits = torch.tensor([0.0, -10.0])[:, None, None].repeat(2, 1, 16, 16).requires_grad_()
        batch_dice = MemoryEfficientSoftDiceLoss(
            lambda x: x.softmax(1), True, False, 1e-5, ddp=False
        )
        PatchDice(batch_dice, 0.5, 0.25, log_weight)(logits, target).backward()
        return -logits.grad[0, 1, :3, :3].sum()

    assert compute_gradient(0) < 1e-3
    assert compute_gradient(0.3) == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize("trainer", [TUNED, "BaselineTunedTrainer", "MFPNetTunedTrainer"])
def test_tuned_trainers_share_optimizer_loss_and_initialization(regions, results, trainer):
    run = running.build_trainer(regions, trainer, slices=3, width=None)
    assert isinstance(run.optimizer, torch.optim.AdamW)
    assert (run.loss.dc.patch_fraction, run.loss.dc.log_weight) == (0.5, 0.3)
    assert {bias for head in run.network.decoder.seg_layers for bias in head.bias.tolist()} == {-4}
    stack = torch.randn(1, run.num_input_channels, 3, *run.configuration_manager.patch_size)
    middle_only = stack * torch.tensor([0, 1, 0])[:, None, None]
    outputs = [run.network.eval()(inputs.flatten(1, 2)) for inputs in (stack, middle_only)]
    assert outputs[0].std() > 0
    torch.testing.assert_close(*outputs)


def test_tuned_trainer_with_sunetpp_plans_raises(organs, results):
    datasets.prepare_dataset(organs, "SUNetPPPlanner", configurations=())
    with pytest.raises(SunetppError, match="Type -p nnUNetPlans"):
        running.build_trainer(organs, TUNED, plans="SUNetPPPlans")


def test_trained_model_resumes_and_predicts_offline(organs, results, tmp_path, offline):
    run = running.train_model(organs, TUNED, depth=3)
    offline()
    with pytest.raises(SunetppError, match=r"could not be downloaded.*SUNETPP_ENCODER_WEIGHTS"):
        running.train_model(organs, TUNED, depth=3, fold=1)
    assert not list(results.glob("*/*/fold_1/*.pth"))
    running.train_model(organs, TUNED, resume=True, epochs=2).perform_actual_validation()
    scan = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    (result,) = predict(run.output_folder_base, scan, tmp_path / "masks", Options(device="cpu"))
    expected = running.predict_mask(running.load_predictor(run, [0]), scan)
    assert np.mean(datasets.read_array(result.files[0]) != expected) < 0.01
    comparison = build_comparison(organs, folds=[0])
    assert not comparison.problems
    assert f"started from pretrained weights: the encoder {RESNET}" in " ".join(comparison.caveats)


def test_read_encoder_weights_offline_uses_cache(offline):
    downloaded = timm.create_model(RESNET, pretrained=True, features_only=True).state_dict()
    offline(keep_downloads=True)
    torch.testing.assert_close(initial_weights.read_encoder_weights(RESNET, None), downloaded)


def test_training_with_encoder_weights_loads_that_file(organs, results, tmp_path, offline):
    offline()
    weights = timm.create_model("resnet18").state_dict()
    save_file(weights, file := tmp_path / "My Weights.safetensors")
    run = running.build_trainer(organs, TUNED, depth=3, encoder_weights=file)
    run.on_train_start()
    name = "layer1.0.conv1.weight"
    torch.testing.assert_close(run.network.encoder.backbone.get_parameter(name), weights[name])
    save_file(timm.create_model("resnet10t").state_dict(), other := tmp_path / "other.safetensors")
    with pytest.raises(SunetppError, match="does not hold weights of resnet18"):
        running.train_model(organs, TUNED, depth=3, encoder_weights=other)


@pytest.fixture(scope="module")
def maps():
    """Synthetic lesions of a fixed value and of many sizes, in three channels."""
    name, generator = "Dataset793_Maps", np.random.default_rng(0)
    for directory in ("imagesTr", "labelsTr"):
        (datasets.get_raw_directory(name) / directory).mkdir(parents=True)
    for case in range(8):
        mask = np.zeros((4, 16, 16), np.uint8)
        mask[:, : 2 + case, : 2 * case + 2] = 1
        image = generator.normal(1200 - 500.0 * mask, 30).astype(np.float32)
        files = {f"labelsTr/case_{case}": mask}
        for channel, scale in enumerate([1, 1, 1000 if case % 2 else 1]):
            files[f"imagesTr/case_{case}_{channel:04}"] = image * scale
        for file, array in files.items():
            sitk.WriteImage(
                sitk.GetImageFromArray(array), datasets.get_raw_directory(name) / f"{file}.nii.gz"
            )
    dataset_json = {"channel_names": dict(enumerate(["ADC", "T2", "ADC_mixed_units"]))}
    dataset_json |= {"labels": {"background": 0, "lesion": 1}}
    dataset_json |= {"numTraining": 8, "file_ending": ".nii.gz"}
    (datasets.get_raw_directory(name) / "dataset.json").write_text(json.dumps(dataset_json))
    return datasets.prepare_dataset(name)


def test_shared_scale_selects_only_maps_with_constant_units(maps, results, tmp_path, monkeypatch):
    crossval(maps, ["mfpnet-tuned"], prepare_only=True, device="cpu")
    assert len(list(datasets.get_preprocessed_directory(maps).glob("*/.sunetpp/*/*.pkl"))) == 8
    run = running.train_model(maps, "MFPNetTunedTrainer", depth=2)
    assert run.settings.shared_scale == (True, False, False)
    trained_on = run.dataset_class(run.preprocessed_dataset_folder).load_case("case_7")[0][:]
    loaded = running.load_predictor(run)
    scan = sorted(map(str, datasets.get_raw_directory(maps).glob("imagesTr/case_7_*")))
    configuration = loaded.configuration_manager
    predicted_on, *_ = configuration.preprocessor_class(verbose=False).run_case(
        scan, None, loaded.plans_manager, configuration, loaded.dataset_json
    )
    np.testing.assert_allclose(trained_on, predicted_on, atol=1e-5)
    assert trained_on[0].mean() > 0.5 > abs(trained_on[1].mean())
    monkeypatch.setenv("nnUNet_raw", str(tmp_path))
    plans = datasets.read_json(datasets.get_preprocessed_directory(maps) / "nnUNetPlans.json")
    without_raw = select_shared_scale_channels(
        Snapshot(Dataset.find(maps)), plans, plans["configurations"]["2d"]
    )
    assert without_raw == (True, False, False)


def test_quantitative_maps_keep_their_values_in_training(maps, organs, results):
    run = running.train_model(maps, TUNED, depth=2)
    assert run.settings.lesion_pasting == 0
    assert run.build_samplers()[0].augmentation.intensity_channels == (False, True, True)
    metadata = describe_training(run.fold_files.load_newest_checkpoint())
    assert metadata["augmentation"].endswith("(without intensity changes in ADC)")
    weighted = running.build_trainer(organs, TUNED).settings
    assert (weighted.lesion_pasting, weighted.intensity_augmentation) == (0.7, None)


def test_further_fold_on_maps_keeps_the_augmentation_of_an_earlier_release(maps, results):
    settings = {"lesion_pasting": 0.7, "intensity_augmentation": "true,true,true"}
    run = running.train_model(maps, TUNED, depth=2, **settings)
    plans = datasets.read_json(path := Path(run.output_folder_base, "plans.json"))
    del plans["configurations"]["2d"]["sunetpp"]["intensity_augmentation"]
    path.write_text(json.dumps(plans))
    further = running.train_model(maps, TUNED, depth=2, fold=1).settings
    assert (further.lesion_pasting, further.intensity_augmentation) == (0.7, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intensity_augmentation": "false"}, "each of the 3 channels"),
        ({"intensity_augmentation": "false,true,true", "device_resident": False}, "does nothing"),
    ],
)
def test_unusable_intensity_augmentation_raises(maps, results, settings, message):
    assert running.build_trainer(maps, TUNED, device_resident=False).settings.shared_scale[0]
    with pytest.raises(SunetppError, match=message):
        running.build_trainer(maps, TUNED, **settings)


def test_crossval_with_pretrained_model_uses_source_fold_without_leakage(
    organs, results, monkeypatch
):
    sources = [
        running.train_model(organs, "MFPNetTrainer", fold=fold, depth=2) for fold in (1, "all")
    ]
    model_directory = Path(sources[0].output_folder_base)
    tiny = {"epochs": 1, "iterations": 2, "batch_size": 4, "width": 4, "depth": 2}
    with pytest.raises(SunetppError, match=r"Fold 0 cannot be fine-tuned.*such as case_"):
        crossval(organs, pretrained=model_directory, folds=[0, 1], settings=tiny)
    with pytest.raises(SunetppError, match="No model can be fine-tuned"):
        crossval(organs, ["sunetpp"], pretrained=model_directory, folds=[1], settings=tiny)
    frozen = tiny | {"learning_rate": 1e-12}
    outcome = crossval(organs, pretrained="mfpnet", folds=[1], settings=frozen, device="cpu")
    tag = PretrainedModel.find(model_directory, Dataset.find(organs)).tag
    assert (outcome.models, outcome.failures) == ([f"mfpnet:pretrained={tag}"], {})
    (run,) = build_comparison(organs, outcome.models).runs
    assert [origin.name for origin in run.folds[1].origins] == [
        f"fold 1 of MFPNetTrainer on {organs}"
    ]
    for name, weight in sources[0].network.named_parameters():
        torch.testing.assert_close(run.model.first_checkpoint.weights[name], weight.detach())
    monkeypatch.setenv("SUNETPP_PRETRAINED", tag)
    with pytest.raises(SunetppError, match="given no weights"):
        running.train_model(organs, "SUNetPPTrainer", depth=2)


def test_start_from_with_other_channels_and_labels_adapts_weights(organs, maps, results, offline):
    source = running.train_model(organs, TUNED, depth=3)
    offline()
    run = running.build_trainer(maps, TUNED, depth=3, slices=1)
    run.start_from(Path(source.output_folder, "checkpoint_final.pth"))
    run.on_train_start()
    before, after = source.network.state_dict(), run.network.state_dict()
    inner, first = "decoder.nodes.0_2.convs.first.conv.weight", "encoder.backbone.conv1.weight"
    torch.testing.assert_close(after[inner], before[inner])
    torch.testing.assert_close(after[first].sum(1), before[first].sum(1))
    assert after["decoder.seg_layers.0.bias"].tolist() == [0, -4]
    assert [origin.name for origin in run.record.all_origins][1:] == [f"the encoder {RESNET}"]


def test_resume_without_stored_wide_branches_keeps_narrow_branches(organs, results):
    new = running.build_trainer(organs, "MFPNetPaperTrainer", width=16)
    assert [b.conv.out_channels for b in new.network.decoder.reuse["3"].branches] == [8, 16, 32, 64]
    run = running.train_model(organs, "MFPNetPaperTrainer", wide_branches=False)
    content = running.load_checkpoint(run)
    stored = content["init_args"]["plans"]["configurations"]["2d"]
    del stored["sunetpp"]["wide_branches"], stored["architecture"]["arch_kwargs"]["wide_branches"]
    torch.save(content, Path(run.output_folder, "checkpoint_final.pth"))
    resumed = running.train_model(organs, "MFPNetPaperTrainer", resume=True, epochs=2)
    assert (resumed.current_epoch, resumed.settings.wide_branches) == (2, False)


def test_training_with_timm_encoder_whose_export_changes_logits_raises(organs, results):
    def add_noise(module, inputs, output):
        is_trial = isinstance(module, TimmBackbone) and not torch.compiler.is_exporting()
        return [level + 100 * torch.randn_like(level) for level in output] if is_trial else None

    options = {"depth": 3, "encoder": "test_efficientnet", "encoder_pretrained": False}
    with (
        torch.nn.modules.module.register_module_forward_hook(add_noise),
        pytest.raises(SunetppError, match=r"test_efficientnet cannot be exported.*other logits"),
    ):
        running.train_model(organs, TUNED, **options)
    assert not list(results.glob("*/*/fold_0/checkpoint_*"))
