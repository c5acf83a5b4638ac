"""Which labels are lesions, and where they may be pasted. All masks are synthetic."""

from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.storage.lesion_labels import find_lesion_hosts
from nnunet_sunetpp.training.pasting import LesionPaster
from tests import datasets, running

SHAPE, CASE_COUNT = (20, 64, 64), 16
GRID = np.moveaxis(np.indices(SHAPE), 0, -1)


def make_ball(centre, radius):
    return np.linalg.norm((GRID - centre) * (2, 1, 1), axis=-1) < radius


def make_masks(draw_label):
    """Label 1 is a large organ, and ``draw_label(mask, rng, index)`` adds the others."""
    rng, masks = np.random.default_rng(0), []
    for index in range(CASE_COUNT):
        mask = np.zeros(SHAPE, np.int8)
        mask[2:18, 8:56, 8:40] = 1
        draw_label(mask, rng, index)
        masks.append(mask)
    return masks


def draw_tumour(mask, rng, index):
    ball = make_ball(rng.uniform((6, 12, 12), (14, 52, 38)), 2 + index % 4 * 1.5)
    mask[ball & (mask == 1)] = 2


def draw_bladder(mask, rng, index):
    mask[make_ball(rng.normal((10, 32, 50), 0.7), 3 + index % 4 * 2.5)] = 2


def draw_truncated_kidney(mask, rng, index):
    mask[make_ball((-3 if index % 2 else 9, *rng.uniform((12, 50), (52, 54))), 9)] = 2


def draw_sided_pair(mask, rng, index):
    for value, rows in ((2, (8, 28)), (3, (36, 56))):
        centre = rng.uniform((5, rows[0], 12), (15, rows[1], 52))
        mask[make_ball(centre, 2 + index % 4 * 1.5)] = value


def draw_sparse_annotation(mask, rng, index):
    mask[make_ball(rng.uniform((6, 12, 12), (14, 52, 52)), 8)] = 2
    mask[np.arange(20) % (1 + index % 2 * 7) > 0] = 3


@pytest.mark.parametrize(
    "labels",
    [{"liver": 1, "tumour": 2}, {"a": 1, "b": 2}, {"liver and tumour": [1, 2], "tumour": [2]}],
)
def test_find_lesion_hosts_returns_the_organ_around_a_scattered_label(labels):
    assert find_lesion_hosts(make_masks(draw_tumour), labels) == {2: {1}}


@pytest.mark.parametrize(
    ("draw_label", "labels"),
    [
        (draw_bladder, {"a": 1, "b": 2}),
        (draw_bladder, {"a": 1, "lesion": 2}),
        (draw_truncated_kidney, {"a": 1, "b": 2}),
        (draw_sided_pair, {"a": 1, "b": 2, "c": 3}),
        (draw_sparse_annotation, {"a": 1, "b": 2, "ignore": 3}),
        (draw_tumour, {"a": 1, "tumour_left": 2}),
        (draw_tumour, {"a": 1, "small_bowel": 2}),
        (draw_tumour, {"a": 1, "tumour bed": 2}),
    ],
)
def test_find_lesion_hosts_rejects_fixed_truncated_sided_and_anatomical_labels(draw_label, labels):
    assert find_lesion_hosts(make_masks(draw_label), labels) == {}


def test_find_lesion_hosts_gives_nested_lesions_the_outer_host():
    def draw_nested(mask, rng, index):
        centre = rng.uniform((7, 16, 16), (13, 48, 32))
        mask[make_ball(centre, 6)], mask[make_ball(centre, 3)] = 2, 3

    labels = {"brain": 1, "oedema": 2, "tumour": 3}
    assert find_lesion_hosts(make_masks(draw_nested), labels) == {2: {1}, 3: {1}}


def test_find_lesion_hosts_needs_a_lesion_name_for_two_2d_cases():
    masks = [np.pad(np.ones((edge, edge), np.uint8), 4) for edge in (2, 9)]
    assert find_lesion_hosts(masks, {"Polyps": 1}) == {1: {0}}
    assert find_lesion_hosts(masks, {"a": 1}) == {}


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Dataset004_Hippocampus", {}),
        ("Dataset010_HIE", {1: {0}}),
        ("Dataset020_LiverTumours", {2: {1}}),
        ("Dataset030_ACDC", {}),
    ],
)
def test_find_lesion_hosts_classifies_real_labels_without_names(real_data, name, expected):
    paths = sorted(real_data.glob(f"raw/{name}/labelsTr/*"))[:42]
    images = list(map(sitk.ReadImage, paths))
    masks, spacings = map(sitk.GetArrayFromImage, images), (i.GetSpacing()[::-1] for i in images)
    assert find_lesion_hosts(masks, {"a": 1, "b": 2, "c": 3}, spacings) == expected


def make_paster(host, surrounding_label):
    labels = np.full((1, 3, 40, 40), surrounding_label, np.int8)
    labels[0, :, 15:25, 15:25] = 2
    case = np.where(labels == 2, -1.0, 1.0), labels, {2: [[0, 1, 20, 20]]}
    donors = SimpleNamespace(dataset=SimpleNamespace(identifiers=["donor"]), open=lambda _: case)
    return LesionPaster(donors, {2: frozenset({host})}, 3, 1.0)


@pytest.mark.parametrize("host", [0, 1])
def test_lesion_paster_changes_only_host_pixels_in_every_slice(host):
    paster, paste_count = make_paster(host, host), 0
    original = np.full((3, 48, 96), host, np.int16)
    original[:, :, 80:], original[:, :4] = 1 - host, -1
    original[0, :, ::2], original[2, ::2], original[1, 20] = 3, 1 - host, 3
    for seed in range(20):
        np.random.seed(seed)
        image, labels = np.full((3, 48, 96), 1.5, np.float32), original.copy()
        image[:, :, :24] = -3  # Unlike the tissue around the donor lesion
        paster(image, labels)
        is_changed = (labels != original) | ~np.isin(image, (1.5, -3))
        assert (original[is_changed] == host).all()
        assert not is_changed[:, :, :12].any()
        if (labels == 2).any():
            paste_count += 1
            assert -0.8 < np.median(image[labels == 2]) < 0.3
            assert is_changed.any(axis=(1, 2)).all()
    assert paste_count >= 5


@pytest.mark.parametrize("surrounding_label", [0, 3])
def test_lesion_paster_skips_a_donor_outside_its_host(surrounding_label):
    paster = make_paster(1, surrounding_label)
    image, labels = np.ones((3, 64, 64), np.float32), np.full((3, 64, 64), surrounding_label)
    for _ in range(10):
        paster(image, labels)
    assert (image == 1).all() and (labels == surrounding_label).all()


def test_training_loader_pastes_only_into_the_host_with_regions_and_an_ignore_label(results):
    masks = make_masks(draw_tumour)[:10]
    images = [100 + 5 * (mask == 2).astype(np.float32) + GRID[..., 1] for mask in masks]
    for mask in masks:
        mask[::3, :, 24:] = 3
    labels = {"background": 0, "liver": [1, 2], "tumour": 2, "ignore": 3}
    cases = [([image.astype(np.float32)], mask) for image, mask in zip(images, masks, strict=True)]
    name = datasets.write_dataset(
        "Dataset794_Pasting", cases, ["T1"], labels, regions_class_order=[1, 2]
    )
    trainer = running.build_trainer(
        datasets.prepare_dataset(name),
        "MFPNetTunedTrainer",
        slices=3,
        depth=2,
        device_resident=False,
    )
    loader = trainer.build_samplers()[0].loader
    paster, changed_labels = loader.paster, []

    def paste_and_record(image, labels):
        original_image, original_labels = image.copy(), labels.copy()
        paster(image, labels)
        changed_labels.extend(
            original_labels[(image != original_image) | (labels != original_labels)]
        )

    loader.paster = paste_and_record
    np.random.seed(0)
    for _ in range(10):
        assert loader.generate_train_batch()["target"].shape[1] == 3
    assert set(changed_labels) == {1}
