"""Every difference between nnU-Net 2.8 and 2.9, and nothing else.

torch and nnU-Net are imported inside the functions, so the light install can import this module.
"""

import signal
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.utils.atomic import create_temporary_directory

if TYPE_CHECKING:
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.label_handling.label_handling import LabelManager
    from torch import nn

# Empty in the light install.
NNUNET_VERSION = next((found.version for found in metadata.distributions(name="nnunetv2")), "")
IS_NNUNET_2_8 = NNUNET_VERSION.startswith("2.8")

# The suffixes that either release writes, the newer first, and those of the installed release.
CHECKPOINT_SUFFIXES = (".safetensors", ".pth")
PROPERTIES_SUFFIXES = ("_properties.json", ".pkl")
CHECKPOINT_SUFFIX = CHECKPOINT_SUFFIXES[IS_NNUNET_2_8]
PROPERTIES_SUFFIX = PROPERTIES_SUFFIXES[IS_NNUNET_2_8]
_UNVERSIONED_RELEASE = "before 2.9"


def backport_trainer_attributes(trainer: "nnUNetTrainer") -> None:
    """Add 2.9's ``global_rank``, ``world_size`` and ``exit_training_flag``, which SIGUSR1 sets."""
    if not IS_NNUNET_2_8:
        return
    from torch import distributed

    trainer.global_rank = distributed.get_rank() if trainer.is_ddp else 0
    trainer.world_size = distributed.get_world_size() if trainer.is_ddp else 1
    trainer.exit_training_flag = False
    backport_signal_handler(trainer)


def backport_signal_handler(trainer: "nnUNetTrainer") -> None:
    """Call this in each epoch too, since compiling with Triton replaces the handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if IS_NNUNET_2_8 and is_main_thread and hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, lambda *_: setattr(trainer, "exit_training_flag", True))


def backport_uneven_batches(loss: "nn.Module") -> None:
    """2.8's batch Dice gathers one sum for each sample, so all ranks need equally many samples.

    Each rank's batch is therefore passed as a single sample with one more spatial axis.
    """
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
    from torch import Tensor
    from torch.utils._pytree import tree_map_only

    def merge_samples(_: "nn.Module", *arguments: Any) -> Any:
        return tree_map_only(Tensor, lambda batch: batch.transpose(0, 1)[None], arguments)

    for part in loss.modules():
        is_dice = isinstance(part, MemoryEfficientSoftDiceLoss)
        if IS_NNUNET_2_8 and is_dice and part.ddp and part.batch_dice:
            part.register_forward_pre_hook(merge_samples, with_kwargs=True)


def check_readable(path: Path) -> None:
    """Raise ``SunetppError`` if ``path`` has a format that the installed nnU-Net cannot read."""
    if IS_NNUNET_2_8 and path.name.endswith((CHECKPOINT_SUFFIXES[0], PROPERTIES_SUFFIXES[0])):
        raise SunetppError(
            f"{path} was written by nnU-Net 2.9 or later, and the installed nnU-Net "
            f'{NNUNET_VERSION} cannot read it. Type: pip install "nnunetv2>=2.9,<2.10"'
        )


def find_checkpoint(path: Path) -> Path:
    """Return ``path``, unless only the file with its stem and another format's suffix exists."""
    return next(filter(Path.exists, (path, *map(path.with_suffix, CHECKPOINT_SUFFIXES))), path)


def list_checkpoints(directory: Path, pattern: str = "checkpoint_*") -> list[Path]:
    return sorted(p for suffix in CHECKPOINT_SUFFIXES for p in directory.glob(pattern + suffix))


def write_checkpoint(content: dict[str, Any], path: Path) -> None:
    """Write ``content`` in the format that the suffix of ``path`` names."""
    if path.suffix == ".pth":
        import torch

        torch.save(content, path)
    else:
        from nnunetv2.utilities.checkpoints import save_checkpoint_file

        save_checkpoint_file(content, str(path))


def read_safetensors_checkpoint(path: Path, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the top-level entries ``keys``, or all entries."""
    check_readable(path)
    from nnunetv2.utilities.checkpoints import load_checkpoint_file

    return load_checkpoint_file(str(path), keys=keys)


def read_safetensors_tensor(path: Path, name: str) -> Any:
    """Return one weight. A weight with several names is stored under the first."""
    from safetensors import safe_open

    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)


def read_safetensors_header(path: Path) -> dict[str, Any]:
    """Return nnU-Net's metadata. This raises an exception if the file is truncated."""
    check_readable(path)
    from nnunetv2.utilities.checkpoints import read_checkpoint_metadata

    return read_checkpoint_metadata(str(path))


def infer_nnunet_version(checkpoint: Path, debug_json: Mapping[str, Any]) -> str:
    """Return the release that trained ``checkpoint``. Releases before 2.9 record no version.

    A converted checkpoint's header names the converter's release, but its ``debug_json`` lacks
    the trainer attribute that 2.9 added.
    """
    if checkpoint.suffix == ".pth" or (debug_json and "global_rank" not in debug_json):
        return _UNVERSIONED_RELEASE
    return read_safetensors_header(checkpoint).get("nnunetv2_version") or "2.9 or later"


def describe_nnunet_versions(versions: Sequence[str]) -> str:
    """Name 2.8 as ``infer_nnunet_version`` does, so that one release compares equal to itself."""
    names = (_UNVERSIONED_RELEASE if version.startswith("2.8") else version for version in versions)
    return ", then ".join(dict.fromkeys(names))


def find_properties(directory: Path, case: str) -> Path | None:
    """Return the case's properties file. If both formats exist, nnU-Net reads the newer file."""
    paths = filter(Path.exists, (directory / (case + suffix) for suffix in PROPERTIES_SUFFIXES))
    return max(paths, key=lambda path: path.stat().st_mtime, default=None)


def read_json_properties(path: Path) -> dict[str, Any]:
    check_readable(path)
    from nnunetv2.utilities.serialization import load_properties

    return load_properties(str(path).removesuffix(PROPERTIES_SUFFIXES[0]))


def write_properties(properties: dict[str, Any], path: Path) -> None:
    """The name of ``path`` must end with ``PROPERTIES_SUFFIX``."""
    if IS_NNUNET_2_8:
        from batchgenerators.utilities.file_and_folder_operations import save_pickle

        save_pickle(properties, str(path))
    else:
        from nnunetv2.utilities.serialization import save_properties

        save_properties(properties, str(path).removesuffix(PROPERTIES_SUFFIX))


def list_preprocessed_cases(directory: Path) -> list[str]:
    paths = {p: suffix for suffix in PROPERTIES_SUFFIXES for p in directory.glob(f"[!.]*{suffix}")}
    for path in paths:
        check_readable(path)
    return sorted({path.name.removesuffix(suffix) for path, suffix in paths.items()})


def load_case(dataset: "nnUNetBaseDataset", case: str) -> tuple[Any, Any, dict[str, Any]]:
    """Return the image, the segmentation and the properties of a preprocessed case."""
    loaded = dataset.load_case(case)
    return *loaded[:2], loaded[3] if IS_NNUNET_2_8 else dataset.get_properties(case)


def has_earlier_label_resampling(properties: Mapping[str, Any]) -> bool:
    """Return whether 2.8 preprocessed a case that 2.9 reads. Their label boundaries can differ."""
    return not IS_NNUNET_2_8 and "class_locations" in properties


@dataclass
class _StoredLocations(Mapping[Any, Any]):
    """One case of 2.9's sampling store. Coordinates are decompressed on access."""

    store: Any
    case: str

    def __getitem__(self, label: Any) -> Any:
        return self.store.all_locations(self.case, label)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.store.eligible_classes(self.case))

    def __len__(self) -> int:
        return len(self.store.eligible_classes(self.case))


def open_case(dataset: "nnUNetBaseDataset", case: str) -> tuple[Any, Any, Mapping[Any, Any], int]:
    """Return the image, the segmentation, the foreground locations and their size in memory.

    The locations map each label or region to rows whose last three columns are voxel indices.
    """
    image, segmentation, *others = dataset.load_case(case)
    if not IS_NNUNET_2_8:
        return image, segmentation, _StoredLocations(dataset.foreground_locations, case), 0
    locations = others[1]["class_locations"]
    return image, segmentation, locations, sum(getattr(v, "nbytes", 0) for v in locations.values())


def sample_patch_origin(
    loader: "nnUNetDataLoader",
    case: str,
    shape: Sequence[int],
    force_foreground: bool,
    locations: Mapping[Any, Any],
) -> list[int]:
    """Return the lower corner of a patch, by the installed release's placement rule."""
    if IS_NNUNET_2_8:
        return loader.get_bbox(shape, force_foreground, locations)[0]
    return loader.get_bbox(case, shape, force_foreground)[0]


def compute_location_properties(segmentation: Any, labels: "LabelManager") -> dict[str, Any]:
    """Return the foreground locations that a preprocessor must add to a case's properties."""
    if not IS_NNUNET_2_8:
        return {}
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    foreground = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    # With an ignore label, the loader also samples from all annotated voxels.
    classes = [*foreground, *([[-1, *labels.all_labels]] if labels.has_ignore_label else [])]
    locations = DefaultPreprocessor._sample_foreground_locations(segmentation, classes)
    return {"class_locations": locations}


def build_sampling_store(
    directory: Path, labels: "LabelManager", changed_cases: Collection[str] | None = None
) -> None:
    """Complete a directory of cases that ``run_case_save`` wrote, without starting a process.

    With ``changed_cases``, the other cases keep the locations that the existing store has.
    """
    if IS_NNUNET_2_8:
        return
    from nnunetv2.preprocessing.sampling_locations.extract_sampling_locations import extract_case
    from nnunetv2.training.dataloading import foreground_locations as locations

    keys = list(map(locations.normalize_class_key, labels.classes_or_regions_for_sampling))
    reusable_cases: set[str] = set()
    if changed_cases is not None and locations.has_foreground_locations(str(directory)):
        store = locations.ForegroundLocations(str(directory))
        reusable_cases = {*store.identifiers} - {*changed_cases}
        reusable_cases = reusable_cases if store.class_keys == keys else set()

    def read_locations(case: str) -> tuple[Any, dict[Any, Any]]:
        if case not in reusable_cases:
            return extract_case(f"{directory / case}_seg.b2nd", str(directory / case), keys)
        shape, classes = store.case_shape(case), store.eligible_classes(case)
        return shape, {
            k: locations.ravel_coords(store.all_locations(case, k), shape) for k in classes
        }

    # nnU-Net allows no other file in directory, such as a lock that a kill leaves.
    (scratch_directory := directory / ".sunetpp").mkdir(exist_ok=True)
    with create_temporary_directory(scratch_directory) as staging:
        with locations.ForegroundLocationsWriter(str(staging), keys) as writer:
            for case in list_preprocessed_cases(directory):
                writer.add(case, *read_locations(case))
        store = None  # Windows cannot move open files.
        if (destination := Path(locations.store_folder(str(directory)))).exists():
            destination.rename(staging / "replaced")
        Path(writer.folder).rename(destination)
