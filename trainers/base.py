"""The adapter between nnU-Net's trainer hooks and the typed parts in ``training``."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.review.sources import save_profile
from nnunet_sunetpp.networks.base import SliceNetwork, initialize_background_prior
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.networks.timm_backbone import TimmBackbone
from nnunet_sunetpp.nnunet_compat import (
    backport_signal_handler,
    backport_trainer_attributes,
    backport_uneven_batches,
    find_checkpoint,
)
from nnunet_sunetpp.settings import (
    PLANS_KEY,
    RESIDENT_SETTINGS,
    Settings,
    read_environment_overrides,
)
from nnunet_sunetpp.storage.annotations import get_output_labels
from nnunet_sunetpp.storage.architecture import build_training_network, get_network_defaults
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT, Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.model_versions import get_version_dataset_json
from nnunet_sunetpp.storage.records import Origin, TrainingRecord
from nnunet_sunetpp.storage.shared_scale import ensure_preprocessed
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.splits import ensure_splits
from nnunet_sunetpp.storage.versions import get_version_number
from nnunet_sunetpp.trainers.checks import validate_onnx_export, validate_preprocessed_data
from nnunet_sunetpp.trainers.validation import run_final_validation
from nnunet_sunetpp.trainers.version_check import check_training_version
from nnunet_sunetpp.training.checkpoints import CheckpointStore, load_initial_weights
from nnunet_sunetpp.training.distributed import ProcessGroup
from nnunet_sunetpp.training.initial_weights import transfer_weights
from nnunet_sunetpp.training.laterality import find_sided_labels
from nnunet_sunetpp.training.loop import (
    GPU_SYNC_INTERVAL,
    EpochLoop,
    StepOutput,
    ThrottledPlotLogger,
    TimeBudget,
    should_stop_early,
)
from nnunet_sunetpp.training.marginal import PartialCases, marginalize_outputs
from nnunet_sunetpp.training.memory_budget import should_checkpoint_activations
from nnunet_sunetpp.training.objectives import MaskedDiceCrossEntropy, Objective, PatchDice
from nnunet_sunetpp.training.optimization import restore_state_layout
from nnunet_sunetpp.training.pasting import LesionPaster, find_training_lesion_hosts
from nnunet_sunetpp.training.provenance import (
    WeightLoadHook,
    find_weights_file,
    get_weight_provenance,
)
from nnunet_sunetpp.training.resident.graph import (
    StepFunction,
    has_user_methods,
    try_capture_graphs,
)
from nnunet_sunetpp.training.resident.sampler import ResidentSampler, TargetSpec
from nnunet_sunetpp.training.run_metadata import describe_step
from nnunet_sunetpp.training.sampler_factory import WEIGHTS_STREAM, SamplerFactory, stream_samplers
from nnunet_sunetpp.training.sampling import Batch, Sampler
from nnunet_sunetpp.training.sampling.loaders import LoaderFactory, SlabLoader
from nnunet_sunetpp.training.sampling.samplers import SlicePassSampler
from nnunet_sunetpp.training.spec import (
    RUN_SPEC_KEY,
    PlannedConfiguration,
    Recipe,
    RunSpec,
    resolve_plans,
)
from nnunet_sunetpp.training.state import EpochProgress, TrainingState, unwrap_module
from nnunet_sunetpp.training.step import DivergenceGuard, TrainingStep, move_batch
from nnunet_sunetpp.utils.allocator import reuse_freed_memory

_UNLIMITED_EPOCH_COUNT = 10**9
# The device-resident sampler would bypass an override of one of these hooks.
_LOADER_HOOKS = (
    "augmentations",
    "slice_weight",
    "get_dataloaders",
    "build_samplers",
    "get_training_transforms",
    "get_validation_transforms",
    "build_training_loader",
    "build_validation_loader",
    "configure_rotation_dummyDA_mirroring_and_inital_patch_size",
)
# With torch's default of 2¹⁶, the first steps overflow, and a graph's update cannot be checked.
_GRAPH_LOSS_SCALE = 2.0**10


class Trainer(nnUNetTrainer):
    """nnU-Net's trainer, with settings, slice stacking, safe checkpoints and the fairness record.

    As it is, it trains nnU-Net's own network with nnU-Net's recipe. A subclass changes the
    attributes and methods below, and every hook of ``nnUNetTrainer`` works as usual.

    Attributes:
        defaults: The settings that differ from their usual defaults, such as ``{"slices": 3}``.
            A network setting such as ``width`` is accepted only if it is listed here.
        patch_multiple: The patch's edges are rounded up to a multiple of this.
        max_gradient_norm: Gradients are clipped to this norm.
        slice_weight: Define it as a method to choose the training slices yourself. It gets the mask
            of one slice, and returns how many times that slice is drawn in each pass over the
            data. By default, nnU-Net's random sampling is used.
        settings: The resolved settings of this run.

    Example:
        ```python
        from nnunet_sunetpp import Trainer


        class ThreeSliceTrainer(Trainer):
            defaults = {"slices": 3}
        ```
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    patch_multiple: ClassVar[int] = 1
    max_gradient_norm: ClassVar[float] = 12.0
    slice_weight: Callable[..., int] | None = None
    network_class: ClassVar[type[SliceNetwork] | None] = None
    epochs_are_passes: ClassVar[bool] = False
    # With custom augmentations, the maximum random shift of a crop, as a fraction of its edge.
    crop_shift: ClassVar[float] = 0.0

    # The label values that the loader pastes as lesions, for the training record
    pasted_labels: list[int] | None = None
    settings: Settings
    current_epoch: int
    output_folder_base: str
    dataset_class: Any
    grad_scaler: Any
    logger: Any
    lr_scheduler: Any
    my_init_kwargs: dict[str, Any]

    @classmethod
    def build_network(cls, channels: int, classes: int, settings: Settings) -> nn.Module | None:
        """Override this to train your own 2D network.

        It must map ``(batch, channels, height, width)`` to logits ``(batch, classes, height,
        width)``. ``channels`` already counts every slice of every modality.
        """
        return None

    def build_loss(self) -> nn.Module:
        """Override this to use your own loss, which is called with the logits and the target.

        The target holds label values as ``(batch, 1, height, width)``, or one map for each region.
        By default, this is nnU-Net's sum of Dice loss and cross-entropy.
        """
        with np.errstate(invalid="ignore"):  # nnU-Net's weights for one output are 0 / 0.
            base_loss = super()._build_loss()
        loss = base_loss.loss if self.enable_deep_supervision else base_loss
        if patch_fraction := self.settings.patch_dice:
            weights = (self.settings.empty_patch_weight or 0.0, self.settings.log_dice or 0.0)
            loss.dc = PatchDice(loss.dc, patch_fraction, *weights)
        labels = self.label_manager
        if self.settings.device_resident and labels.has_ignore_label and not labels.has_regions:
            return MaskedDiceCrossEntropy(loss.dc, labels.ignore_label)
        return loss

    def augmentations(self) -> list[BasicTransform] | None:
        """Override this to replace nnU-Net's augmentation. Mirroring follows its setting."""
        return None

    @classmethod
    def get_defaults(cls, plans: Mapping[str, Any]) -> dict[str, Any]:
        """Return ``defaults``, extended by the defaults that depend on ``plans``."""
        return dict(cls.defaults)

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        has_custom_network = cls.build_network.__func__ is not Trainer.build_network.__func__  # type: ignore[attr-defined]
        network = None if has_custom_network else cls.network_class
        defaults: dict[str, Any] = get_network_defaults(network) if network else {}
        defaults |= {"encoder_pretrained": None} if "encoder" in defaults else {}
        defaults |= {"deep_supervision": False} if has_custom_network else {}
        if cls.build_loss is Trainer.build_loss:
            defaults |= dict.fromkeys(["patch_dice", "empty_patch_weight", "log_dice"])
        if all(getattr(cls, hook) is getattr(Trainer, hook) for hook in _LOADER_HOOKS):
            defaults |= dict.fromkeys(RESIDENT_SETTINGS)
        shape = (has_custom_network, cls.patch_multiple, cls.epochs_are_passes)
        return Recipe(cls.__name__, defaults | cls.get_defaults(planned.plans), network, {}, *shape)

    # nnU-Net reads this signature's names from its own constructor, so they must match.
    def __init__(
        self,
        plans: dict,
        configuration: str,
        fold: int | str,
        dataset_json: dict,
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        # Validation comes first, before nnU-Net creates any directory.
        plans = dict(plans)
        is_continued, job_spec = (
            plans.pop("continue_training", False),
            plans.pop(RUN_SPEC_KEY, None),
        )
        dataset = Dataset.from_name(plans["dataset_name"])
        self.dataset_snapshot = Snapshot(dataset).get_reader_view(plans["image_reader_writer"])
        self._is_job = bool(job_spec)
        if not job_spec and self.dataset_snapshot.version > 1:
            name = f"{type(self).__name__}__{plans['plans_name']}__{configuration}"
            dataset_json = get_version_dataset_json(dataset.results / name, dataset.dataset_json)
        self._planned = PlannedConfiguration(plans, configuration, dataset_json)
        spec = (
            RunSpec.from_json(job_spec)
            if job_spec
            else self._resolve_spec(read_environment_overrides())
        )
        if device.type == "cuda" and not torch.cuda.is_available():
            raise SunetppError(
                "torch finds no CUDA device. Add -device cpu to train without one, or type "
                "sunetpp doctor to learn why."
            )
        resolved = spec.plans | {"continue_training": is_continued}
        super().__init__(resolved, configuration, fold, dataset_json, device)
        backport_trainer_attributes(self)
        self.logger.local_logger = ThrottledPlotLogger()
        self.partial_cases = PartialCases.from_dataset_json(
            self.dataset_snapshot.dataset_json, self.label_manager
        )
        self.progress = EpochProgress()
        self.time_budget: TimeBudget | None = None
        self.sync_interval = 1 if device.type == "cpu" else GPU_SYNC_INTERVAL
        self._pretrained_checkpoint: Path | None = None
        self._replay_step: StepFunction | None = None
        self._apply_spec(spec)

    def _resolve_spec(
        self, overrides: Mapping[str, Any], stored_settings: Mapping[str, Any] | None = None
    ) -> RunSpec:
        planned, snapshot = self._planned, self.dataset_snapshot
        request = (self.build_recipe(planned), planned, overrides)
        plans = resolve_plans(*request, lambda: bool(find_sided_labels(snapshot)), stored_settings)
        return RunSpec(plans, planned.name, planned.dataset_json, overrides)

    def _apply_spec(self, spec: RunSpec) -> None:
        self.spec, self.settings = spec, spec.settings
        self.checkpoints = CheckpointStore(self.fold_files, spec, self.dataset_snapshot)
        self.plans_manager = PlansManager(spec.plans)
        self.configuration_manager = self.plans_manager.get_configuration(self.configuration_name)
        if spec.has_three_planes:
            self.configuration_manager = ConfigurationManager(spec.plane_configuration)
        self.my_init_kwargs["plans"] = spec.plans
        preprocessed = self.dataset_snapshot.dataset.preprocessed
        self.preprocessed_dataset_folder = str(preprocessed / spec.configuration["data_identifier"])
        self.num_epochs = self.settings.epochs
        self.num_iterations_per_epoch = self.settings.iterations or 0
        self.num_val_iterations_per_epoch = self.settings.validation_iterations or 0
        self.initial_lr = self.settings.learning_rate
        self.enable_deep_supervision = self.settings.deep_supervision

    @property
    def process_group(self) -> ProcessGroup:
        return ProcessGroup(self.device, self.global_rank, self.world_size)

    @property
    def fold_files(self) -> Fold:
        return Fold(Path(self.output_folder))

    @property
    def record(self) -> TrainingRecord | None:
        return self.checkpoints.record

    def get_seed(self, stream: int) -> list[int]:
        return [self.settings.seed, 0 if self.fold == "all" else int(self.fold) + 1, stream]

    # Network and loss

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        settings = Settings.from_configuration(configuration_manager.configuration)
        custom_network = cls.build_network(
            num_input_channels * settings.slices, num_output_channels, settings
        )
        sizes = (num_input_channels, num_output_channels, enable_deep_supervision)
        return (
            custom_network
            if custom_network is not None
            else build_training_network(configuration_manager, *sizes)
        )

    def initialize(self) -> None:
        self.checkpoints.fold = self.fold_files  # A subclass may have changed output_folder.
        validate_preprocessed_data(
            self._planned, self.dataset_snapshot, Path(self.output_folder_base)
        )
        ensure_preprocessed(self.dataset_snapshot, self.plans_manager, self.configuration_name)
        entropy = np.random.SeedSequence(self.get_seed(WEIGHTS_STREAM))
        torch.manual_seed(entropy.generate_state(1)[0])
        self.compute_types = get_compute_types(self.settings.precision)
        if self.compute_types.get(self.device.type) != torch.float16:
            self.grad_scaler = None
        elif self._can_capture():
            self.grad_scaler = torch.GradScaler(init_scale=_GRAPH_LOSS_SCALE)
        super().initialize()
        if minutes := self.settings.minutes:
            budget = (60 * minutes, self.num_epochs)
            self.time_budget = TimeBudget(*budget, self.lr_scheduler, self.record)
        self.guard = DivergenceGuard(self.network, self.device)
        self._weight_load_hook = WeightLoadHook(self.network)
        if isinstance(network := unwrap_module(self.network), SliceNetwork):
            if self.label_manager.has_regions:
                initialize_background_prior(
                    network.decoder.seg_layers, first_map_is_background=False
                )
            if isinstance(backbone := getattr(network.encoder, "backbone", None), TimmBackbone):
                if backbone.size_error and not self.fold_files.list_checkpoints():
                    raise SunetppError(f"The {backbone.size_error} Choose a convolutional encoder.")
                backbone.accept_unpruned_state(self.optimizer)
            self._configure_activation_checkpointing(network)

    def _configure_activation_checkpointing(self, network: SliceNetwork) -> None:
        batch = (self.batch_size, self.configuration_manager.patch_size)
        network.activation_checkpointing = should_checkpoint_activations(
            lambda: self._build_new_network(self.enable_deep_supervision),
            *batch,
            self.settings,
            self.process_group,
        )
        if network.activation_checkpointing:
            self.print_to_log_file(f"Activation checkpointing is on, at batch size {batch[0]}.")

    def _build_new_network(self, deep_supervision: bool = False) -> Any:
        sizes = (self.num_input_channels, self.label_manager.num_segmentation_heads)
        managers = (self.plans_manager, self.configuration_manager)
        return self.build_network_architecture(*managers, *sizes, deep_supervision)

    def start_from(self, checkpoint: Path) -> None:
        """Fine-tune a trained fold, which may have had other labels or input channels."""
        if not self.was_initialized:
            self.initialize()
        source, network = Checkpoint.load(checkpoint), unwrap_module(self.network)
        labels = [get_output_labels(run.dataset_json["labels"]) for run in (source, self)]
        same_labels = labels[0] == labels[1]
        modality_count = self.num_input_channels
        weights = transfer_weights(
            source.weights, network.state_dict(), modality_count, same_labels
        )
        network.load_state_dict(weights)
        self._pretrained_checkpoint = checkpoint

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        if hasattr(getattr(unwrap_module(self.network), "decoder", None), "deep_supervision"):
            super().set_deep_supervision_enabled(enabled)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        network, patch_size = unwrap_module(self.network), self.configuration_manager.patch_size
        if not (self.enable_deep_supervision and isinstance(network, SliceNetwork)):
            return super()._get_deep_supervision_scales()
        # Pooling rounds up, and the targets must have exactly that size.
        levels = range(len(network.decoder.seg_layers))
        return [[-(-edge // 2**level) / edge for edge in patch_size] for level in levels]

    def _build_loss(self) -> nn.Module:
        loss, network = self.build_loss(), unwrap_module(self.network)
        if isinstance(loss, nn.Module):  # A subclass may return a plain function.
            backport_uneven_batches(loss)
        if not self.enable_deep_supervision:
            return loss
        if not isinstance(network, SliceNetwork):
            return DeepSupervisionWrapper(loss, super()._build_loss().weight_factors)
        # nnU-Net's halving weights. Its last weight is 0, and that output has no head here.
        weights = [0.5**level for level in range(len(network.decoder.seg_layers))]
        return DeepSupervisionWrapper(loss, [weight / sum(weights) for weight in weights])

    # Sampling

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        *others, axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if self.settings.mirroring:
            return *others, axes
        # No axis is safe: a front-to-back flip and a half turn make a left-to-right flip.
        self.inference_allowed_mirroring_axes = None
        if sided := find_sided_labels(self.dataset_snapshot):
            self.print_to_log_file(f"No mirroring, since labels have a side: {', '.join(sided)}")
        return *others, None

    def do_split(self) -> tuple[list[str], list[str]]:
        if self.fold != "all" and self.dataset_class is not None:
            cases = self.dataset_class.get_identifiers(self.preprocessed_dataset_folder)
            snapshot = self.dataset_snapshot
            ensure_splits(snapshot.dataset.splits_file, cases, snapshot.patients)
        training, validation = super().do_split()
        version = get_version_number(self.dataset_json)
        return self.dataset_snapshot.restrict_split(training, validation, version)

    def get_dataloaders(self) -> tuple[Iterator[Batch], Iterator[Batch]]:
        """Return the training and validation batches, from the step that the run has reached."""
        samplers, start = self.build_samplers(), self.current_epoch
        stop = _UNLIMITED_EPOCH_COUNT if self.time_budget else self.num_epochs
        counts = (self.num_iterations_per_epoch, self.num_val_iterations_per_epoch)
        steps = [range(start * count, stop * count) for count in counts]
        steps[0] = steps[0][len(self.progress.losses) :]
        if isinstance(samplers[0], ResidentSampler) and steps[0] and self._can_capture():
            self._capture_graphs(samplers[0], steps[0][0])
        return stream_samplers(samplers, steps, self.partial_cases, self.device.type == "cuda")

    def build_samplers(self) -> tuple[Sampler, Sampler]:
        """Return the training and validation samplers. With passes, set the epoch's length too."""
        training_set, validation_set = self.get_tr_and_val_datasets()
        loader, settings = self.build_training_loader(training_set), self.settings
        if settings.lesion_pasting and isinstance(loader, SlabLoader):
            loader.paster = self._build_paster(loader, settings.lesion_pasting)
        loaders = (loader, self.build_validation_loader(validation_set))
        factory = SamplerFactory(
            *loaders, settings, self.configuration_manager, self.process_group, self.get_seed
        )
        if settings.device_resident:
            targets = TargetSpec.from_labels(
                self.label_manager, self._get_deep_supervision_scales()
            )
            (_, max_angle), *_ = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
            return factory.build_resident_samplers(targets, self.partial_cases, max_angle)
        if self.slice_weight is None:
            return factory.build_random_samplers()
        passes, validation = factory.build_pass_samplers(self.slice_weight, self.epochs_are_passes)
        if isinstance(validation, SlicePassSampler) and validation.period:
            self.num_iterations_per_epoch = settings.iterations or passes.batches_per_pass
            self.num_val_iterations_per_epoch = validation.period
        return passes, validation

    def _can_capture(self) -> bool:
        is_supported = self.device.type == "cuda" and not self.is_ddp
        return (
            is_supported
            and bool(self.settings.device_resident)
            and not has_user_methods(type(self))
        )

    def _do_i_compile(self) -> bool:
        # A captured step is compiled with its loss, and the few validation steps are not compiled.
        return not self._can_capture() and super()._do_i_compile()

    def _capture_graphs(self, sampler: ResidentSampler, step: int) -> None:
        start_time, should_compile = time.monotonic(), super()._do_i_compile()
        self._replay_step = try_capture_graphs(
            sampler, step, self.build_training_step(), should_compile, self.print_to_log_file
        )
        if self.time_budget:  # Other trainers also compile within their time budget.
            self.progress.seconds += time.monotonic() - start_time

    def _build_paster(self, loader: SlabLoader, probability: float) -> LesionPaster | None:
        geometry = (self.plans_manager.transpose_forward[0], self.configuration_manager.spacing)
        hosts = find_training_lesion_hosts(loader.cases, self.dataset_snapshot, *geometry)
        self.pasted_labels = [*hosts]
        self.print_to_log_file(f"Label values that are pasted as lesions: {[*hosts] or 'none'}")
        return LesionPaster(loader.cases, hosts, loader.slices, probability) if hosts else None

    def build_training_loader(self, dataset: nnUNetBaseDataset) -> nnUNetDataLoader:
        rotation, dummy_2d, read_size, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        patch_size, factory = self.configuration_manager.patch_size, self._get_loader_factory()
        if (augmentations := self.augmentations()) is not None:
            mirror = [MirrorTransform(mirror_axes)] if mirror_axes else []
            targets = self.get_validation_transforms(**self.get_target_options()).transforms
            margins = [round(2 * self.crop_shift * edge) for edge in patch_size]
            transforms = ComposeTransforms([*augmentations, *mirror, *targets])
            return factory.build_loader(dataset, transforms, pad_sides=margins)
        transforms = self.get_training_transforms(
            patch_size,
            rotation,
            mirror_axes=mirror_axes,
            do_dummy_2d_data_aug=dummy_2d,
            use_mask_for_norm=self.configuration_manager.use_mask_for_norm,
            **self.get_target_options(),
        )
        return factory.build_loader(dataset, transforms, read_size)

    def build_validation_loader(self, dataset: nnUNetBaseDataset) -> nnUNetDataLoader:
        transforms = self.get_validation_transforms(**self.get_target_options())
        return self._get_loader_factory().build_loader(dataset, transforms)

    def get_target_options(self) -> dict[str, Any]:
        """Return the arguments of nnU-Net's transforms that turn a mask into the targets."""
        labels = self.label_manager
        return {
            "deep_supervision_scales": self._get_deep_supervision_scales(),
            "is_cascaded": self.is_cascaded,
            "foreground_labels": labels.foreground_labels,
            "regions": labels.foreground_regions if labels.has_regions else None,
            "ignore_label": labels.ignore_label,
        }

    def _get_loader_factory(self) -> LoaderFactory:
        return LoaderFactory(
            self.configuration_manager.patch_size,
            self.settings.slices,
            self.batch_size,
            self.label_manager,
            self.oversample_foreground_percent,
            self.probabilistic_oversampling,
            bool(self.partial_cases.flags),
        )

    # Steps. A hook may replace the network, the optimiser or the loss, so no part is cached.

    def get_training_state(self) -> TrainingState:
        return TrainingState(self.network, self.optimizer, self.grad_scaler)

    def build_training_step(self) -> TrainingStep:
        state, objective = self.get_training_state(), Objective(self.loss, self.compute_types)
        return TrainingStep(
            state, objective, self.guard, self.process_group, self.max_gradient_norm
        )

    def train_step(self, batch: Batch) -> StepOutput:
        return {"loss": (self._replay_step or self.build_training_step().train_on_batch)(batch)}

    def validation_step(self, batch: Batch) -> StepOutput:
        batch = move_batch(batch, self.device)
        self.guard.record_input(batch)
        # nnU-Net's step would run the network in float16 on CUDA, whatever the precision setting.
        objective = Objective(self.loss, self.compute_types)
        logits = objective.compute_logits(self.network, batch["data"])
        logits, target = marginalize_outputs(logits, batch)
        with _override_attribute(self, "network", lambda images: logits):
            output = super().validation_step(batch | {"target": target})
        if self.is_ddp:  # All ranks must drop the same non-finite outputs.
            loss = torch.as_tensor(output["loss"], device=self.device)
            output["loss"] = self.process_group.compute_mean(loss)
        return output

    # Epochs

    def run_training(self) -> None:
        with ExitStack() as stack:
            if self.global_rank == 0:
                stack.callback(self.fold_files.acquire_lock().release)
            stack.callback(lambda: self.checkpoints.wait_for_save())
            # Deleting these stops the loaders' workers, and frees the pool and the graphs.
            for name in ("dataloader_train", "dataloader_val", "_replay_step"):
                stack.callback(setattr, self, name, None)
            self.on_train_start()
            while not self._is_finished():
                self._run_epoch()
            self.on_train_end()

    def _is_finished(self) -> bool:
        dice = self.logger.get_value("mean_fg_dice", step=None)
        return should_stop_early(dice, self.settings.patience) or self._is_budget_exhausted()

    def _is_budget_exhausted(self) -> bool:
        if self.time_budget:  # An epoch that has begun is still validated and logged.
            return self.time_budget.is_exhausted and not self.progress.losses
        return self.current_epoch >= self.num_epochs

    def _run_epoch(self) -> None:
        """Call nnU-Net's hooks in their order, around the steps that remain in this epoch."""
        if self.time_budget:
            self.time_budget.restore(self.logger, self.progress, self.process_group)
            # Without this file, Fold.read_progress() would count logged epochs, not scheduled ones.
            self._save_progress(0)
        backport_signal_handler(self)
        self.on_epoch_start()
        parts = (self.progress, self.guard, self.process_group, self.time_budget)
        loop = EpochLoop(*parts, self.sync_interval)
        if self.progress.seconds:
            self.logger.log("epoch_start_timestamps", loop.start_time, self.current_epoch)
        # That hook passes current_epoch to the schedule, which a time budget must override.
        with _override_attribute(self, "lr_scheduler", self.time_budget):
            self.on_train_epoch_start()
        outputs = loop.run_training_steps(
            self._run_training_step,
            self.dataloader_train,
            self.num_iterations_per_epoch,
            self._save_latest_checkpoint,
            self.checkpoints.is_save_due,
            lambda: self.exit_training_flag,
        )
        self.print_to_log_file(
            f"Waiting for data: {loop.wait_fraction:.1%} of this epoch's training"
        )
        self.on_train_epoch_end(outputs)
        with torch.no_grad():
            self.on_validation_epoch_start()
            outputs = loop.run_validation_steps(
                self.validation_step, self.dataloader_val, self.num_val_iterations_per_epoch
            )
            self.on_validation_epoch_end(outputs)
        self.progress = EpochProgress()
        self.on_epoch_end()
        # A captured epoch takes about a second, of which saving would take a large part.
        if not self._replay_step or self.checkpoints.is_save_due():
            self._save_latest_checkpoint()
        self._save_progress(time.time() - loop.start_time)

    def _run_training_step(self, batch: Batch) -> torch.Tensor:
        loss = self.train_step(batch)["loss"]
        if record := self.record:
            record.iterations += 1
            record.traits = record.traits or self._describe_run(batch)
        return loss

    def _describe_run(self, batch: Batch) -> dict[str, str]:
        step = self.build_training_step()
        metadata = describe_step(step, self.lr_scheduler, batch, self.initial_lr)
        metadata["deep supervision"] = str(self.enable_deep_supervision).lower()
        if self.pasted_labels is not None:
            metadata["pasted labels"] = " ".join(map(str, self.pasted_labels))
        return metadata

    def _save_progress(self, epoch_seconds: float) -> None:
        epoch = self.current_epoch
        if budget := self.time_budget:
            epoch, epoch_seconds = int(budget.scheduled_epoch), budget.seconds / budget.epoch_count
        if self.global_rank == 0:
            self.fold_files.save_progress(epoch, epoch_seconds)

    def on_train_start(self) -> None:
        check_training_version(self, may_be_older=self._is_job or self.checkpoints.is_resumed)
        if not self.was_initialized:
            self.initialize()
        # nnU-Net writes the files that all folds share in place, so it gets a temporary directory.
        with TemporaryDirectory() as shared_files:
            with _override_attribute(self, "output_folder_base", shared_files):
                super().on_train_start()
            self._start_fold(Path(shared_files))
        if self.device.type == "cpu":
            reuse_freed_memory(include_large_blocks=True)

    def _start_fold(self, shared_files: Path) -> None:
        store, pretrained, encoder = self.checkpoints, self._find_pretrained_origins(), []
        network = unwrap_module(self.network)
        if not store.is_resumed and any(type(m) is TimmBackbone for m in network.modules()):
            channel_count = self.num_input_channels * self.settings.slices
            tile_shape = (channel_count, *self.configuration_manager.patch_size)
            validate_onnx_export(self._build_new_network, tile_shape, self.settings.encoder)
        if not (pretrained or store.is_resumed):
            encoder = load_initial_weights(network, self.spec, self.dataset_snapshot)
        training, validation = (list(map(str, cases)) for cases in self.do_split())  # A collective
        if self.global_rank != 0:
            return
        save_profile(shared_files)
        will_train = not (store.is_resumed and self._is_finished())
        if will_train:
            if self.fold != "all" and not set(training) & set(validation):
                self.dataset_snapshot.check_patient_leakage(int(self.fold), training, validation)
            store.start_record(training, pretrained, encoder)
        will_save = will_train and not self.disable_checkpointing
        save_latest = self._save_latest_checkpoint if will_save else None
        if archive := store.start_fold(shared_files, save_latest):
            self.print_to_log_file(f"This fold's earlier results were moved to {archive}")

    def _find_pretrained_origins(self) -> list[Origin]:
        if not self._weight_load_hook.remove() or self.checkpoints.is_resumed:
            return []
        results = self.dataset_snapshot.dataset.results.parent
        return get_weight_provenance(
            self._pretrained_checkpoint
            or find_weights_file(unwrap_module(self.network), sys.argv[1:], results)
        )

    def on_train_end(self) -> None:
        if not self._is_budget_exhausted():
            self.print_to_log_file(
                f"Stopped early: no better validation Dice for {self.settings.patience} epochs."
            )
        super().on_train_end()
        self.checkpoints.weights_source = FINAL_CHECKPOINT
        if self.global_rank == 0:
            self.logger.local_logger.next_plot_time = 0
            self.logger.plot_progress_png(self.output_folder)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        volumetric = self.plans_manager.get_configuration(self.configuration_name)
        with _override_attribute(
            self, "configuration_manager", volumetric if self.spec.has_three_planes else None
        ):
            run_final_validation(self, self.checkpoints, self.process_group, save_probabilities)

    # Checkpoints

    def save_checkpoint(self, filename: str) -> None:
        self._save_checkpoint(Path(filename), finished_epochs=self.current_epoch + 1)

    def _save_latest_checkpoint(self) -> None:
        self._save_checkpoint(self.fold_files.latest_checkpoint, self.current_epoch)

    def _save_checkpoint(self, path: Path, finished_epochs: int) -> None:
        if self.disable_checkpointing or self.global_rank != 0:
            return
        log = self.logger.get_checkpoint()
        content = self.get_training_state().get_checkpoint_entries() | {
            "logging": {key: values[:finished_epochs] for key, values in log.items()},
            "_best_ema": self._best_ema,
            "current_epoch": finished_epochs,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
        }
        if self.record:
            self.record.record_peak_memory(self.device)
        # Most captured epochs are the best so far, and saving takes about as long as one of them.
        if self._replay_step and path.stem == "checkpoint_best":
            self.checkpoints.save_in_background(path, content, self.progress)
        else:
            self.checkpoints.save(path, content, self.progress)

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        checkpoint = Checkpoint.load(find_checkpoint(Path(filename_or_checkpoint)))
        if not self.was_initialized:  # The stored settings apply, so --c needs no variables.
            stored = Settings.from_configuration({PLANS_KEY: checkpoint.settings})
            spec = self._resolve_spec(self.spec.overrides, stored.to_json())
            if spec != self.spec:
                self._apply_spec(spec)
            self.initialize()
        epoch_count = None if self.time_budget else self.num_epochs
        self.progress = self.checkpoints.resume_from(checkpoint, epoch_count)
        with _override_attribute(self, "my_init_kwargs", self.my_init_kwargs):
            super().load_checkpoint(str(checkpoint.path))
        restore_state_layout(self.optimizer)
        if self.time_budget:
            self.time_budget.record = self.record
            self.time_budget.restore(self.logger, self.progress, self.process_group)


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute ``name`` to ``value`` within the block, unless ``value`` is ``None``."""
    original = getattr(owner, name)
    if value is None:
        yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
