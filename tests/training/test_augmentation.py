import resource

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_sunetpp.imaging.sides import find_lateral_labels
from nnunet_sunetpp.slice_stacking import stack_slices
from nnunet_sunetpp.training.sampling import stream_batches
from nnunet_sunetpp.training.sampling.augmentation import adapt_transforms_to_stacks
from nnunet_sunetpp.training.sampling.cases import CaseCache, StackWindow
from nnunet_sunetpp.training.sampling.fast_transforms import optimize_transform
from nnunet_sunetpp.training.sampling.loaders import SlabLoader
from nnunet_sunetpp.training.sampling.samplers import RandomSampler
from nnunet_sunetpp.training.sampling.spatial import AffineReader
from tests import running


def build_nnunet_pipeline(masked=(False, False), always=True):
    pipeline = nnUNetTrainer.get_training_transforms(
        (24, 24), (-0.5, 0.5), None, (0, 1), False, use_mask_for_norm=list(masked)
    )
    for step in pipeline.transforms:
        if hasattr(step, "apply_probability") and always:
            # Noise differs from voxel to voxel by design.
            step.apply_probability = not isinstance(step.transform, GaussianNoiseTransform)
    return pipeline


def set_seeds(seed):
    np.random.seed(seed)
    torch.manual_seed(seed)


def apply_pipeline(pipeline, seed, image, labels):
    set_seeds(seed)
    return pipeline(image=image.clone(), segmentation=labels.clone())


@pytest.mark.parametrize("seed", range(12))
def test_stack_transforms_share_parameters_only_within_modality(seed):
    image, labels = torch.rand(1, 32, 32).repeat(10, 1, 1), torch.zeros(1, 32, 32).short()
    stacks = apply_pipeline(
        adapt_transforms_to_stacks(build_nnunet_pipeline(), 5), seed, image, labels
    )["image"].view(2, 5, -1)
    torch.testing.assert_close(stacks, stacks[:, :1].expand(-1, 5, -1))
    assert not torch.allclose(stacks[0], stacks[1])


@pytest.mark.parametrize("seed", range(6))
def test_stack_transforms_preserve_intensity_order_of_slices(seed):
    image = torch.rand(1, 64, 64) + torch.arange(5.0)[:, None, None] / 10
    labels = torch.zeros(1, 64, 64).short()
    stack = apply_pipeline(
        adapt_transforms_to_stacks(build_nnunet_pipeline([False]), 5), seed, image, labels
    )["image"]
    assert (stack.diff(dim=0) >= -1e-5).all()


def test_stack_transforms_with_one_slice_match_nnunet():
    image, labels = torch.rand(2, 32, 32), torch.randint(-1, 2, (1, 32, 32)).short()
    for seed in range(10):
        actual = apply_pipeline(
            adapt_transforms_to_stacks(build_nnunet_pipeline((True, False)), 1), seed, image, labels
        )
        expected = apply_pipeline(build_nnunet_pipeline((True, False)), seed, image, labels)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_stack_transforms_mask_each_slice_with_its_labels():
    labels = torch.tensor([-1, 1, 0]).short()[:, None, None].expand(3, 64, 64)
    pipeline = adapt_transforms_to_stacks(build_nnunet_pipeline((False, True)), 3)
    result = apply_pipeline(pipeline, 0, torch.rand(6, 64, 64) + 1, labels)
    assert result["image"].flatten(1).any(1).tolist() == [True, True, True, False, True, True]
    assert result["segmentation"].shape == (1, 24, 24)
    assert (result["segmentation"] == 1).all()


@pytest.mark.parametrize(
    "stock",
    [
        GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5),
        GaussianBlurTransform((0.5, 1.0), synchronize_channels=True, synchronize_axes=True),
        GammaTransform((0.7, 1.5), 0.5, False, p_per_channel=0.7, p_retain_stats=0.5),
        RemoveLabelTransform(-1, 0),
        RemoveLabelTransform(2, 1, segmentation_channels=1),
    ],
    ids=lambda stock: type(stock).__name__,
)
@pytest.mark.parametrize("shape", [(21, 34), (4, 9, 12)])
def test_optimize_transform_preserves_output(stock, shape):
    fast = optimize_transform(stock)
    assert type(fast) is not type(stock)
    set_seeds(0)
    noise = torch.randn(shape)
    # Also half air, far from zero, and constant.
    image = torch.stack([noise, noise.clamp(min=0), noise + 20, torch.full(shape, 2.0)])
    labels = torch.randint(-1, 3, (2, *shape)).short()
    for seed in range(12):
        actual, expected = (
            apply_pipeline(transform, seed, image, labels) for transform in (fast, stock)
        )
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def compute_mismatch_fraction(first, second):
    return ((first.float() - second.float()).abs() > 2e-3).float().mean().item()


@pytest.mark.parametrize("outside", [{"border_mode_seg": "constant", "padding_value_seg": -1}, {}])
@pytest.mark.parametrize(
    "patch, shape, origin",
    [
        ((24, 24), (39, 39), (8, 5)),
        ((25, 18), (38, 41), (-14, 30)),
        ((32, 21), (32, 21), (-4, -3)),
        ((64, 64), (106, 106), (-26, -24)),
    ],
    ids=["inside", "over a corner", "no margin", "past every edge"],
)
def test_affine_reader_matches_spatial_transform(patch, shape, origin, outside):
    transform = SpatialTransform(patch, 0, False, p_rotation=0.6, p_scaling=0.6, **outside)
    rng = np.random.default_rng(0)
    pixels = rng.random((2, 3, 54, 57), np.float32)
    blocks = rng.integers(-1, 5, (1, 3, 18, 19), np.int16).repeat(3, axis=2).repeat(3, axis=3)
    image = StackWindow(pixels, [0, 1, 2], np.array(origin), np.array(shape), 0, np.float32)
    labels = StackWindow(blocks, [2, 1, 2], np.array(origin), np.array(shape), -1, np.int16)
    full_windows = [torch.from_numpy(window.read_all()) for window in (image, labels)]
    differing = []
    for seed in range(30):
        expected = apply_pipeline(transform, seed, *full_windows)
        set_seeds(seed)
        actual = [torch.from_numpy(array) for array in AffineReader(transform)(image, labels)]
        torch.testing.assert_close(actual[0], expected["image"], atol=3e-5, rtol=0)
        differing.append(compute_mismatch_fraction(actual[1], expected["segmentation"]))
    # nnU-Net interpolates labels in float16, so a near tie can resolve differently.
    assert np.mean(differing) < 2e-4


def assert_same_batches(actual_loader, expected_loader):
    for step in range(4):
        batch, expected = (
            RandomSampler(loader, [0]).sample_batch(step)
            for loader in (actual_loader, expected_loader)
        )
        assert batch["keys"] == list(expected["keys"])
        targets = zip(batch["target"], expected["target"], strict=True)
        for first, second in [(batch["data"], expected["data"]), *targets]:
            assert (first.shape, first.dtype) == (second.shape, second.dtype)
            assert compute_mismatch_fraction(first, second) < 5e-4


@pytest.mark.parametrize("dataset", ["organs", "regions"])
def test_baseline_training_loader_matches_nnunet_loader(dataset, request, results):
    run = running.build_trainer(request.getfixturevalue(dataset), "BaselineTrainer", batch_size=12)
    cases = run.get_tr_and_val_datasets()[0]
    configuration = run.configuration_manager
    rotation, _, read_size, axes = run.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    pipeline = run.get_training_transforms(
        configuration.patch_size,
        rotation,
        mirror_axes=axes,
        do_dummy_2d_data_aug=False,
        use_mask_for_norm=configuration.use_mask_for_norm,
        **run.get_target_options(),
    )
    arguments = (cases, 12, read_size, configuration.patch_size, run.label_manager)
    nnunet_loader = nnUNetDataLoader(
        *arguments, run.oversample_foreground_percent, transforms=pipeline
    )
    assert_same_batches(run.build_training_loader(cases), nnunet_loader)


def write_cases(directory, slices=1, count=2, kind=nnUNetDatasetBlosc2):
    """The same random cases every time, with ``slices`` stacked as channels in the file."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(count):
        image = rng.random((2, 7, 36, 30), np.float32)
        labels = rng.integers(-1, 2, (1, 7, 6, 5), np.int16).repeat(6, axis=2).repeat(6, axis=3)
        properties = {"class_locations": {1: np.argwhere(labels == 1)}}
        layout = dict.fromkeys(["chunks", "blocks"], (1, 1, 36, 30))
        kind.save_case(
            *(stack_slices(image, slices), stack_slices(labels, slices), properties),
            str(directory / f"case_{index}"),
            **layout if kind is nnUNetDatasetBlosc2 else {},
        )
    return kind(str(directory))


def build_loader(loader_class, cases, pipeline, **options):
    labels = LabelManager({"background": 0, "spot": 1}, None)
    return loader_class(cases, 12, (39, 39), (24, 24), labels, 0.33, transforms=pipeline, **options)


@pytest.mark.parametrize("elastic", [0, 0.5])
@pytest.mark.parametrize("kind", [nnUNetDatasetBlosc2, nnUNetDatasetNumpy])
def test_slab_loader_matches_nnunet_loader_on_stacked_files(tmp_path, kind, elastic):
    pipeline = build_nnunet_pipeline((True, False), always=False)
    pipeline.transforms[0].p_elastic_deform = elastic
    pipeline = adapt_transforms_to_stacks(pipeline, 5)
    plain, stacked = (write_cases(tmp_path / str(n), n, kind=kind) for n in (1, 5))
    if kind is nnUNetDatasetNumpy:  # Unpacked, as in training, and so read-only.
        for file in (tmp_path / "1").glob("*.npz"):
            np.save(file.with_suffix(".npy"), np.load(file)["data"])
    slab_loader = build_loader(SlabLoader, plain, pipeline, slices=5)
    assert_same_batches(slab_loader, build_loader(nnUNetDataLoader, stacked, pipeline))


def test_stream_batches_with_worker_matches_main_process(tmp_path):
    pipeline = adapt_transforms_to_stacks(build_nnunet_pipeline(always=False), 5)
    batches = RandomSampler(
        build_loader(SlabLoader, write_cases(tmp_path / "c"), pipeline, slices=5), [0]
    )
    worker_batches, main_batches = (
        list(stream_batches(batches, range(3), workers, False)) for workers in (1, 0)
    )
    for first, second in zip(worker_batches, main_batches, strict=True):
        assert torch.equal(first["data"], second["data"])


def test_case_cache_respects_open_file_limit(tmp_path):
    dataset = write_cases(tmp_path / "cases", count=20)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        cases = CaseCache(dataset)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    is_cached = [cases.open(case)[0] is cases.open(case)[0] for case in dataset.identifiers]
    assert is_cached == [True] * 16 + [False] * 4


@pytest.mark.parametrize(
    "name",
    [
        *("Femur_Head_L", "FemoralHead (Left)", "L fem head", "femoral_head_right", "kidneyR"),
        *("LeftLung", "rightkidney", "LT PAROTID", "Parotid-rt", "Niere links", "LFemur"),
    ],
)
def test_lateral_label_detection_accepts_sided_names(name):
    assert find_lateral_labels(["background", "bladder", name]) == [name]


def test_lateral_label_detection_rejects_unsided_names():
    names = ["background", "liver", "lesion", "rectum", "L5", "cleft", "anterior", "posterior"]
    assert find_lateral_labels(names) == []


@pytest.mark.parametrize("trainer", running.TRAINERS)
def test_trainer_with_sided_labels_disables_mirroring(lateral, results, trainer):
    run = running.build_trainer(lateral, trainer)
    assert "Mirror" not in repr(
        run.build_training_loader(run.get_tr_and_val_datasets()[0]).transforms
    )
    run.run_training()
    assert running.load_predictor(run).allowed_mirroring_axes is None


def test_trainer_with_unsided_labels_mirrors_both_axes(organs, results):
    run = running.train_model(organs)
    assert "Mirror" in repr(run.build_training_loader(run.get_tr_and_val_datasets()[0]).transforms)
    assert running.load_predictor(run).allowed_mirroring_axes == (0, 1)
