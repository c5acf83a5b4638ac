"""The final validation, through this package's batched prediction."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_sunetpp.inference.engine.nnunet_runner import NnunetRunner
from nnunet_sunetpp.inference.engine.preprocessing import Preprocessed
from nnunet_sunetpp.inference.nnunet_outputs import predict_cases, write_summary
from nnunet_sunetpp.nnunet_compat import load_case
from nnunet_sunetpp.storage.records import ValidationRecord
from nnunet_sunetpp.training.checkpoints import CheckpointStore
from nnunet_sunetpp.training.distributed import ProcessGroup
from nnunet_sunetpp.training.state import unwrap_module


def run_final_validation(
    trainer: nnUNetTrainer, store: CheckpointStore, group: ProcessGroup, save_probabilities: bool
) -> None:
    """Write the files of nnU-Net's validation, and a record of which checkpoint made them."""
    fold, is_first_rank = store.fold, group.global_rank == 0
    fold.validation.mkdir(exist_ok=True)
    with ExitStack() as stack:
        record = ValidationRecord(store.weights_source, save_probabilities)
        if is_first_rank:
            stack.callback(fold.acquire_lock().release)
            fold.summary_file.unlink(missing_ok=True)
            record.save(fold.validation)
        group.wait_for_all_ranks()  # Locking the fold removes partially written files.
        stack.callback(trainer.set_deep_supervision_enabled, trainer.enable_deep_supervision)
        cases = sorted(map(str, trainer.do_split()[1]))
        if trainer.is_cascaded or trainer.configuration_manager.next_stage_names:
            if trainer.is_ddp:  # A rank without cases would never join the exchange of buffers.
                trainer.network.require_forward_param_sync = False
            # Only nnU-Net's validation handles the masks that pass between a cascade's stages.
            nnUNetTrainer.perform_actual_validation(trainer, save_probabilities)
        else:
            trainer.set_deep_supervision_enabled(False)
            model = (trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json)
            networks = [deepcopy(unwrap_module(trainer.network))]
            mirror_axes = trainer.inference_allowed_mirroring_axes or ()
            runner = NnunetRunner(*model, networks, mirror_axes, trainer.device)
            rank_cases = _load_rank_cases(trainer, group, cases)
            record.seconds = predict_cases(runner, rank_cases, fold.validation, save_probabilities)
        group.wait_for_all_ranks()
        if is_first_rank:
            record.save(fold.validation)
            snapshot = store.dataset_snapshot
            directories = (snapshot.dataset.mask_copies_directory, fold.validation)
            plans, dataset_json = trainer.plans_manager, snapshot.dataset_json
            _log_summary(trainer, write_summary(plans, dataset_json, cases, *directories))


def _load_rank_cases(
    trainer: nnUNetTrainer, group: ProcessGroup, cases: list[str]
) -> Iterator[tuple[str, Preprocessed]]:
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder, cases)
    for start in range(0, len(cases), group.world_size):
        if (index := start + group.global_rank) < len(cases):
            trainer.print_to_log_file(f"predicting {cases[index]}")
            image, _, properties = load_case(dataset, cases[index])
            yield cases[index], Preprocessed(image[:], properties)
        group.wait_for_all_ranks()  # NCCL times out if a rank waits long for the others.


def _log_summary(trainer: nnUNetTrainer, summary: dict) -> None:
    for label, means in summary["mean"].items():
        trainer.logger.log_summary(f"final_val/class_{label}_dice", means["Dice"])
    dice = summary["foreground_mean"]["Dice"]
    trainer.logger.log_summary("final_val/foreground_dice", dice)
    trainer.print_to_log_file("Validation complete. Mean Validation Dice:", dice)
