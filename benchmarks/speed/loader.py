"""Times our loader on five slices beside nnU-Net's, from the compressed file to the batch."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from threadpoolctl import threadpool_limits

from nnunet_sunetpp.slice_stacking import stack_slices
from nnunet_sunetpp.training.sampling.augmentation import adapt_transforms_to_stacks
from nnunet_sunetpp.training.sampling.loaders import SlabLoader
from nnunet_sunetpp.training.sampling.samplers import RandomSampler

SLICES = 5
DEPTH = 16
LABELS = LabelManager({"background": 0, "organ": 1, "lesion": 2}, None)
# nnU-Net plans 12 slices of 512×512 for a batch, and more of smaller ones.
BATCH_PIXELS = 12 * 512 * 512
ROTATION = (-np.pi, np.pi)


def measure_sample_rates(size: int, modalities: int, samples: int) -> dict[str, float]:
    """Samples per CPU second on one thread, for slices and patches of ``size`` × ``size``.

    "One channel" is one for each modality. Samples differ widely in cost, so take hundreds.
    There is one case, which our loader keeps open, and no worker to pass the batches on.
    """
    batch_size = max(1, min(samples, BATCH_PIXELS // size**2))
    batch_count = -(-samples // batch_size)
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        sources = build_samplers(Path(directory), (size, size), modalities, batch_size)
        seconds = dict.fromkeys(sources, 0.0)
        # Interleaved, so that system load affects all three equally. Round 0 is a warm-up.
        for round_index in range(batch_count + 1):
            for name, batches in sources.items():
                started = time.process_time()
                batches.sample_batch(round_index)
                seconds[name] += time.process_time() - started if round_index else 0
    return {name: batch_count * batch_size / elapsed for name, elapsed in seconds.items()}


def build_samplers(
    directory: Path, patch: tuple[int, int], modalities: int, batch_size: int
) -> dict[str, RandomSampler]:
    image, labels = _generate_scan(patch, modalities)
    plain = _save_case(directory / "plain", image, labels)
    stacked = _save_case(directory / "stacked", stack_slices(image, SLICES), labels)
    read_size = get_patch_size(patch, ROTATION, ROTATION, ROTATION, (0.85, 1.25))
    arguments = (batch_size, read_size, patch, LABELS, 0.33)
    levels = max(1, (min(patch) // 4).bit_length() - 1)
    pipeline = nnUNetTrainer.get_training_transforms(
        patch, ROTATION, [[0.5**level] * 2 for level in range(levels)], (0, 1), False
    )
    _warm_up_blur(pipeline, patch)
    stack_transforms = adapt_transforms_to_stacks(pipeline, SLICES)
    loaders = {
        "ours, five slices": SlabLoader(
            plain, *arguments, transforms=stack_transforms, slices=SLICES
        ),
        "stock, five channels": nnUNetDataLoader(stacked, *arguments, transforms=pipeline),
        "stock, one channel": nnUNetDataLoader(plain, *arguments, transforms=pipeline),
    }
    return {name: RandomSampler(loader, [0]) for name, loader in loaders.items()}


def _warm_up_blur(pipeline: ComposeTransforms, patch: tuple[int, int]) -> None:
    """Trigger nnU-Net's one-time benchmark of two blur algorithms for each kernel size."""
    for step in pipeline.transforms:
        if isinstance(blur := getattr(step, "transform", None), GaussianBlurTransform):
            for sigma in blur.blur_sigma:
                draw = {"apply_to_channel": [True], "sigmas": [[sigma, sigma]]}
                blur.apply({"image": torch.rand(1, *patch)}, **draw)


def _generate_scan(shape: tuple[int, int], modalities: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy body in air, in integer grey values, so that it compresses as a clipped CT does."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in (DEPTH, *shape)), indexing="ij")
    body = np.hypot(y / 0.7, x / 0.9) < 1
    organ = (z / 1.2) ** 2 + (y / 0.4) ** 2 + ((x + 0.3) / 0.4) ** 2 < 1
    lesion = (z / 0.4) ** 2 + (y / 0.1) ** 2 + ((x + 0.3) / 0.1) ** 2 < 1
    grey = np.random.default_rng(0).normal(60 * organ - 40 * lesion, 15, (modalities, *z.shape))
    image = np.where(body, grey.round(), -200) / 50
    return image.astype(np.float32), (organ.astype(np.int16) + lesion)[None]


def _save_case(directory: Path, image: np.ndarray, labels: np.ndarray) -> nnUNetDatasetBlosc2:
    directory.mkdir()
    locations = DefaultPreprocessor._sample_foreground_locations(labels, LABELS.foreground_labels)
    (blocks, chunks), (label_blocks, label_chunks) = (
        comp_blosc2_params(array.shape, array.shape[2:], array.itemsize)
        for array in (image, labels)
    )
    nnUNetDatasetBlosc2.save_case(
        *(image, labels, {"class_locations": locations}, str(directory / "case")),
        *(chunks, blocks, label_chunks, label_blocks),
    )
    return nnUNetDatasetBlosc2(str(directory))
