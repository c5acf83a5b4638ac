"""Builds ensembles by averaging the models' probabilities on their held-out cases."""

import hashlib
import itertools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnunet_sunetpp.evaluation.probabilities import convert_reader_order, read_probabilities
from nnunet_sunetpp.experiments.compare.runs import Run, RunsByModel
from nnunet_sunetpp.inference.engine.assembly import assemble_segmentation, split_into_slice_chunks
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.pickles import read_properties
from nnunet_sunetpp.utils.atomic import atomic_path, write_json

# Five models with one seed each, or three models with three seeds
_MAX_RUN_PAIR_COUNT = 10
# Limits memory use to one case at a time: a large scan's probabilities take gigabytes.
PROBABILITY_LOCK = threading.Lock()


def list_candidate_ensembles(runs_by_model: RunsByModel) -> list[tuple[str, ...]]:
    """Return the ensemble of all models, and each pair if there are few. Scores are not used."""
    pairs = list(itertools.combinations(runs_by_model, 2))
    if len(runs_by_model) <= 2:
        return [*pairs]
    run_pair_count = sum(
        min(len(runs_by_model[first]), len(runs_by_model[second])) for first, second in pairs
    )
    return [*(pairs if run_pair_count <= _MAX_RUN_PAIR_COUNT else ()), tuple(runs_by_model)]


def create_ensemble_directory(members: Sequence[Run], split_name: str) -> Path:
    names = sorted(member.model.folder.name for member in members)
    # The joined names could exceed the maximum length of a directory name.
    key = hashlib.sha256("/".join(names).encode()).hexdigest()[:12]
    directory = members[0].model.folder.parent / "sunetpp_ensembles" / key
    (directory / split_name).mkdir(parents=True, exist_ok=True)
    write_json(directory / "members.json", names)
    return directory / split_name


def merge_case(members: Sequence[Run], masks: Sequence[Path], output_directory: Path) -> Path:
    """Average the .npz files beside ``masks``, and cache the mask in ``output_directory``."""
    model = members[0].model
    file_extension = model.dataset_json["file_ending"]
    case = masks[0].name.removesuffix(file_extension)
    files = [mask.with_name(f"{case}.npz") for mask in masks]
    merged, record = output_directory / (case + file_extension), output_directory / f".{case}.json"
    sources: Mapping[str, list[int]] = {
        "/".join(file.parts[-4:]): [file.stat().st_size, file.stat().st_mtime_ns] for file in files
    }
    if not merged.exists() or read_json_or_empty(record) != sources:
        record.unlink(missing_ok=True)
        labels = model.plans.get_label_manager(model.dataset_json)
        properties = read_properties(files[0].parent, case)
        with PROBABILITY_LOCK:
            mean = read_probabilities(files[0]).astype(np.float32, copy=False)
            for file in files[1:]:
                # The members' readers may differ, and only some of them reorient to RAS.
                source = read_properties(file.parent, case)
                for total, channel in zip(mean, read_probabilities(file), strict=True):
                    total += convert_reader_order(channel, source, properties)
            mean /= len(files)
            mask = assemble_segmentation(
                split_into_slice_chunks(mean), mean.shape[1:], labels
            ).labels
        with atomic_path(merged) as partial:
            model.plans.image_reader_writer_class().write_seg(mask, str(partial), properties)
        write_json(record, sources)
    return merged
