"""Builds a run's samplers from nnU-Net's loaders, and turns them into streams of batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.slice_stacking import PLANE_ORDERS
from nnunet_sunetpp.training.distributed import ProcessGroup
from nnunet_sunetpp.training.marginal import PartialCases
from nnunet_sunetpp.training.resident.augmentation import Augmentation
from nnunet_sunetpp.training.resident.lesion_bank import LesionBank
from nnunet_sunetpp.training.resident.pool import Case, PoolSpec, SlicePool
from nnunet_sunetpp.training.resident.sampler import ResidentSampler, TargetSpec
from nnunet_sunetpp.training.sampling import Batch, Sampler, stream_batches
from nnunet_sunetpp.training.sampling.loaders import SlabLoader
from nnunet_sunetpp.training.sampling.samplers import RandomSampler, SlicePassSampler, list_slices

TRAINING_STREAM, VALIDATION_STREAM, WEIGHTS_STREAM = range(3)
_DEFAULT_POOL_GB = 4.0
_MAX_POOL_FRACTION_OF_GPU = 0.25
# Other schemes can leave values that float16 would round or overflow.
_STANDARDIZING_SCHEMES = {"ZScoreNormalization", "CTNormalization"}


@dataclass(frozen=True)
class SamplerFactory:
    """The ``build`` methods return the training sampler and the validation sampler.

    ``get_seed`` returns the seed of ``TRAINING_STREAM`` or ``VALIDATION_STREAM``.
    """

    training_loader: nnUNetDataLoader
    validation_loader: nnUNetDataLoader
    settings: Settings
    configuration: ConfigurationManager
    process_group: ProcessGroup
    get_seed: Callable[[int], list[int]]

    def build_random_samplers(self) -> tuple[RandomSampler, RandomSampler]:
        rank = self.process_group.global_rank
        return (
            RandomSampler(self.training_loader, self.get_seed(TRAINING_STREAM), rank),
            RandomSampler(self.validation_loader, self.get_seed(VALIDATION_STREAM), rank),
        )

    def build_pass_samplers(
        self, get_weight: Callable[[np.ndarray], int], has_fixed_validation: bool
    ) -> tuple[SlicePassSampler, RandomSampler]:
        """With ``has_fixed_validation``, early stopping compares the same slices in each epoch."""
        training, validation = self.build_random_samplers()
        sizes = {"batch_size": self.configuration.batch_size}
        sizes["world_size"] = self.process_group.world_size
        if not (slices := list_slices(training.loader.cases.dataset, get_weight)):
            raise SunetppError(
                "The trainer finds no slice to train on in this fold. If it trains on labelled "
                "slices only, check the label files and the label values in dataset.json."
            )
        passes = SlicePassSampler(**vars(training), slices=slices, **sizes)
        if not has_fixed_validation:
            return passes, validation
        slices = list_slices(validation.loader.cases.dataset)
        fixed = SlicePassSampler(**vars(validation), slices=slices, **sizes)
        limit = self.settings.validation_iterations or fixed.batches_per_pass
        fixed.period = min(fixed.batches_per_pass, limit)
        return passes, fixed

    def build_resident_samplers(
        self, target_spec: TargetSpec, partial_cases: PartialCases, max_angle: float
    ) -> tuple[ResidentSampler, ResidentSampler]:
        """``max_angle`` is nnU-Net's rotation limit, which is small for elongated patches."""
        settings, configuration, device = (
            self.settings,
            self.configuration,
            self.process_group.device,
        )
        pool_bytes = _get_pool_bytes(settings.pool_gb, device)
        plane_count = len(PLANE_ORDERS) if len(configuration.spacing) == 3 else 1

        def build_sampler(
            loader: SlabLoader, stream: int, augmentation: Augmentation, max_bytes: int
        ) -> ResidentSampler:
            is_standardized = _STANDARDIZING_SCHEMES.issuperset(configuration.normalization_schemes)
            image_type = torch.float16 if is_standardized else torch.float32
            sizes = (tuple(configuration.patch_size), loader.slices, loader.batch_size, max_bytes)
            seed = [*self.get_seed(stream), self.process_group.global_rank]
            spec = PoolSpec(*sizes, seed, image_type, augmentation.max_overhang, plane_count)
            pool, lesion_bank = _build_pool(loader, spec, device), None
            if loader.paster and (lesions := loader.paster.list_lesions()):
                lesion_bank = LesionBank(lesions, loader.paster.probability, device)
            return ResidentSampler(
                pool,
                loader.batch_size,
                round(loader.batch_size * loader.oversample_foreground_percent),
                configuration.use_mask_for_norm,
                augmentation,
                target_spec,
                lesion_bank,
                partial_cases.get_flags(pool.identifiers).to(device)
                if partial_cases.flags
                else None,
            )

        augmentation = replace(
            _select_augmentation(settings, max_angle),
            intensity_channels=settings.intensity_augmentation,
        )
        if plane_count > 1 and settings.mirroring:  # Prediction mirrors some planes' slice axis.
            augmentation = replace(augmentation, slice_reversal=0.5)
        return (
            build_sampler(self.training_loader, TRAINING_STREAM, augmentation, pool_bytes),
            build_sampler(
                self.validation_loader, VALIDATION_STREAM, Augmentation(), pool_bytes // 8
            ),
        )


def stream_samplers(
    samplers: Sequence[Sampler],
    steps: Sequence[range],
    partial_cases: PartialCases,
    pin_memory: bool,
) -> tuple[Iterator[Batch], Iterator[Batch]]:
    """Return the batches of the training and the validation sampler, for their ``steps``."""
    worker_counts = get_allowed_n_proc_DA(), (get_allowed_n_proc_DA() + 1) // 2
    training, validation = (
        map(sampler.sample_batch, indices)
        if isinstance(sampler, ResidentSampler)
        else map(partial_cases.add_flags, stream_batches(sampler, indices, count, pin_memory))
        for sampler, indices, count in zip(samplers, steps, worker_counts, strict=True)
    )
    return training, validation


def _build_pool(loader: SlabLoader, spec: PoolSpec, device: torch.device) -> SlicePool:
    def open_case(identifier: str) -> Case:
        image, labels, locations = loader.cases.open(identifier)
        voxels = {key: np.asarray(v)[:, -3:] for key, v in locations.items() if len(v)}
        annotated = voxels.pop(loader.annotated_classes_key, None)
        return Case(
            image, labels, [*voxels.values()], annotated if loader.samples_annotated else None
        )

    shapes = {case: loader.cases.open(case)[0].shape for case in loader.cases.dataset.identifiers}
    return SlicePool(shapes, open_case, spec, device)


def _get_pool_bytes(pool_gb: float | None, device: torch.device) -> int:
    if pool_gb is None and device.type == "cuda":
        total_gb = torch.cuda.get_device_properties(device).total_memory / 2**30
        pool_gb = min(_DEFAULT_POOL_GB, _MAX_POOL_FRACTION_OF_GPU * total_gb)
    return int((pool_gb or _DEFAULT_POOL_GB) * 2**30)


def _select_augmentation(settings: Settings, max_angle: float) -> Augmentation:
    mirroring = bool(settings.mirroring)
    # Without mirroring, a half turn would still move a left-sided structure to the right.
    full_rotation = 0.2 * (mirroring and max_angle > np.pi / 2)
    if settings.strong_augmentation:
        return Augmentation(
            full_rotation, 0.7, 0.7, 0.4, 0.3, 2.0, mirroring, 0.5 * mirroring, 1 / 6
        )
    return Augmentation(full_rotation, 0.2 - full_rotation, 0.2, 0.0, 0.0, 1.0, mirroring)
