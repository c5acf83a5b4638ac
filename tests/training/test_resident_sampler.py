"""The device-resident pool and sampler, on synthetic cases whose pixels encode their position."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.slice_stacking import compute_neighbour_indices
from nnunet_sunetpp.training.resident.augmentation import Augmentation, augment_intensities
from nnunet_sunetpp.training.resident.patches import read_patches
from nnunet_sunetpp.training.resident.pool import Case, PoolSpec, SlicePool
from nnunet_sunetpp.training.resident.sampler import ResidentSampler, TargetSpec

CPU = torch.device("cpu")
SPEC = PoolSpec((16, 12), slice_count=3, batch_size=12, max_bytes=2**30, seed=[0])
GEOMETRIC = Augmentation(0.5, 0.5, 0.5, 0.5, mirroring=True, slice_reversal=0.5)


def make_case(case_index):
    """Channel 0 is the case index + 1, channel 1 the slice index + 1, and channel 2 the label."""
    shape = (4 + 3 * case_index, 20 + case_index, 18)
    labels = np.zeros(shape, np.int16)
    labels[1:3, 6:14, 5:13], labels[2, 8:12, 7:11] = 1, 2
    image = np.stack([np.full(shape, case_index + 1), np.indices(shape)[0] + 1, labels])
    foreground = [np.argwhere(labels == value) for value in (1, 2)]
    return Case(image.astype(np.float32), labels[None], foreground)


def make_sampler(cases=None, spec=SPEC, foreground_count=4, **options):
    cases = cases or {f"case_{index}": make_case(index) for index in range(7)}
    shapes = {identifier: case.image.shape for identifier, case in cases.items()}
    pool = SlicePool(shapes, cases.get, spec, CPU)
    return ResidentSampler(pool, spec.batch_size, foreground_count, [False] * 3, **options)


def sample_batch(sampler, step):
    sampler.prepare_step(step)
    return sampler.draw_batch()


def read_centres(batch):
    """Return the value of each channel and slice at the patch's centre."""
    return batch["data"][:, :, 8, 6].unflatten(1, (3, -1)).round().long().numpy()


@pytest.mark.parametrize("max_bytes", [2**30, 2**18, 2**16])
def test_draw_batch_stacks_slices_by_the_shared_rule(max_bytes):
    sampler = make_sampler(spec=replace(SPEC, max_bytes=max_bytes))
    assert sampler.pool.is_streamed == (max_bytes < 2**30)
    for step in range(0, 60, 3):
        batch = sample_batch(sampler, step)
        assert batch["data"].shape == (12, 9, 16, 12)
        assert torch.equal(batch["data"][:, 7], batch["target"][:, 0].float())
        for case_numbers, slice_numbers, _ in read_centres(batch):
            depth = make_case(case_numbers[1] - 1).image.shape[1]
            expected = compute_neighbour_indices(slice_numbers[1] - 1, depth, 3) + 1
            assert slice_numbers.tolist() == expected.tolist()


@pytest.mark.parametrize("max_bytes", [2**30, 2**18, 2**16])
def test_draw_batch_draws_cases_of_any_depth_equally_often(max_bytes):
    sampler = make_sampler(spec=replace(SPEC, max_bytes=max_bytes, batch_size=48))
    counts = Counter()
    for step in range(7 * min(sampler.pool.steps_per_fill, 5) * 3):
        counts.update(read_centres(sample_batch(sampler, step))[:, 0, 1].tolist())
    assert len(counts) == 7
    assert max(counts.values()) < 1.35 * min(counts.values())


@pytest.mark.parametrize("max_bytes", [2**30, 2**16])
def test_draw_batch_with_three_planes_centres_each_on_the_foreground(max_bytes):
    labels = np.zeros((1, 18, 22, 20), np.int16)
    labels[0, 8, 11, 9] = 1
    case = Case(np.indices(labels.shape[1:], np.float32), labels, [np.argwhere(labels[0])])
    spec = replace(SPEC, max_bytes=max_bytes, plane_count=3)
    sampler, slice_axes = make_sampler({"case": case}, spec, foreground_count=12), Counter()
    assert sampler.pool.is_streamed == (max_bytes < 2**30)
    for step in range(12):
        batch = sample_batch(sampler, step)
        assert batch["target"][:, 0, 8, 6].all()
        for coordinates in read_centres(batch):
            assert coordinates[:, 1].tolist() == [8, 11, 9]
            slice_axes[np.ptp(coordinates, axis=1).tolist().index(2)] += 1
    assert min(slice_axes[axis] for axis in range(3)) > 30


def test_augment_intensities_changes_only_the_selected_channels():
    torch.manual_seed(0)
    stacks = torch.randn(64, 2, 3, 8, 8)
    augmentation = Augmentation(intensity_factor=1, intensity_channels=(False, True))
    augmented = augment_intensities(augmentation, stacks)
    assert torch.equal(augmented[:, 0], stacks[:, 0])
    assert (augmented[:, 1] - stacks[:, 1]).abs().mean() > 0.05


def test_streamed_pool_keeps_its_buffers_within_max_bytes_and_in_place():
    pool = make_sampler(spec=replace(SPEC, max_bytes=2**18)).pool
    addresses, fills = [buffer.data_ptr() for buffer in pool.buffers], []
    for fill_index in range(3):
        pool.prepare_step(fill_index * pool.steps_per_fill)
        fills.append(pool.buffers.anchors.clone())
    assert pool.buffers.image.nbytes + pool.buffers.labels.nbytes <= 2**18
    assert [buffer.data_ptr() for buffer in pool.buffers] == addresses
    assert not torch.equal(fills[0], fills[1])


@pytest.mark.parametrize("max_bytes", [2**30, 2**16])
def test_batch_depends_only_on_seed_and_step(max_bytes):
    spec = replace(SPEC, max_bytes=max_bytes)
    options = {"augmentation": replace(GEOMETRIC, intensity_factor=2, bias_field=0.5)}
    sampler = make_sampler(spec=spec, **options)
    expected = [sample_batch(sampler, step)["data"] for step in range(12)][-1]
    assert torch.equal(sample_batch(make_sampler(spec=spec, **options), 11)["data"], expected)
    other = make_sampler(spec=replace(spec, seed=[1]), **options)
    assert not torch.equal(sample_batch(other, 11)["data"], expected)


def test_draw_batch_centres_foreground_patches_on_each_class_equally():
    sampler = make_sampler(
        spec=replace(SPEC, batch_size=300, max_overhang=0.5), foreground_count=300
    )
    counts = np.bincount(sample_batch(sampler, 0)["target"][:, 0, 8, 6], minlength=3)
    assert counts == pytest.approx([0, 150, 150], abs=30)


def test_draw_batch_moves_foreground_patches_back_into_the_image():
    case = replace(make_case(0), foreground=[np.array([[1, 0, 17]])])
    case.labels[0, 1, 0, 17] = 2
    batch = sample_batch(make_sampler({"corner": case}, foreground_count=12), 0)
    assert batch["data"][:, :3].all()
    assert (batch["target"][:, 0, 0, -1] == 2).all()


def test_draw_batch_centres_random_patches_on_annotated_voxels():
    case = replace(make_case(3), annotated=np.array([[7, 10, 9], [7, 11, 9]]))
    batch = sample_batch(make_sampler({"sparse": case}, foreground_count=0), 0)
    assert set(read_centres(batch)[:, 1, 1]) == {8}


def test_spatial_augmentation_moves_labels_with_the_image():
    batch = sample_batch(make_sampler(augmentation=GEOMETRIC, foreground_count=12), 0)
    interpolated, labels = batch["data"][:, 7], batch["target"][:, 0]
    assert (interpolated != interpolated.round()).any()
    assert (interpolated.round() == labels).float().mean() > 0.97


def test_read_patches_matches_grid_sample():
    image = np.random.default_rng(0).normal(size=(3, 4, 20, 18)).astype(np.float32)
    spec = replace(SPEC, slice_count=1, image_type=torch.float32)
    pool = make_sampler({"noise": replace(make_case(0), image=image)}, spec).pool
    pool.prepare_step(0)
    rows, columns = torch.rand(2, 1, 9, 9, generator=torch.manual_seed(0)) * 26 - 3
    actual, _ = read_patches(
        pool.buffers, torch.tensor([2]), torch.tensor([[False]]), rows, columns
    )
    grid = torch.stack([columns / 17, rows / 19], -1) * 2 - 1
    plane = torch.from_numpy(image[None, :, 2])
    expected = torch.nn.functional.grid_sample(plane, grid, align_corners=True)
    torch.testing.assert_close(actual[:, :, 0], expected, atol=1e-4, rtol=0)


def test_draw_batch_without_mirroring_never_swaps_sides():
    case = make_case(0)
    case.image[2] = np.arange(1, 19)
    augmentation = Augmentation(small_rotation=1, scaling=1, deformation=1)
    data = sample_batch(make_sampler({"ramp": case}, augmentation=augmentation), 0)["data"]
    assert (data[:, 7, 8, 8] > data[:, 7, 8, 4]).all()


def test_augment_intensities_shares_one_draw_between_the_slices_of_a_stack():
    planes = torch.randn(64, 2, 1, 16, 16, generator=torch.manual_seed(0))
    stacks = augment_intensities(
        Augmentation(bias_field=1, intensity_factor=2), planes.repeat(1, 1, 3, 1, 1)
    )
    is_noise_free = (stacks[:, :, 0] - stacks[:, :, 2]).abs().amax((2, 3)) < 1e-5
    assert 0.7 < is_noise_free.float().mean() < 0.9
    assert (stacks - planes).abs().amax((2, 3, 4)).min() > 0.01


def test_draw_batch_zeroes_masked_channels_outside_the_mask():
    case = make_case(0)
    case.labels[:, :, :, :4] = -1
    case.image[1] = case.labels[0] >= 0
    options = {"augmentation": Augmentation(intensity_factor=0)}
    sampler = replace(
        make_sampler({"brain": case}, **options), masked_channels=[True, False, False]
    )
    batch = sample_batch(sampler, 0)
    assert torch.equal(batch["data"][:, :3], batch["data"][:, 3:6])
    assert batch["target"].min() == 0


def test_draw_batch_encodes_regions_at_each_deep_supervision_scale():
    labels = sample_batch(make_sampler(), 0)["target"]
    target_spec = TargetSpec([[1, 2], [2]], [[1, 1], [0.5, 0.5]])
    fine, coarse = sample_batch(make_sampler(target_spec=target_spec), 0)["target"]
    assert torch.equal(fine, torch.cat([labels > 0, labels == 2], 1))
    assert torch.equal(coarse, fine[:, :, 1::2, 1::2])


def test_pool_refuses_a_case_with_nan_by_name():
    case = make_case(0)
    case.image[0, 2, 3, 4] = np.nan
    with pytest.raises(SunetppError, match="images of broken hold NaN"):
        sample_batch(make_sampler({"broken": case}), 0)
