"""Predicts a scan's labels on its grid, with the folds of one or several models."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Self

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import Structure
from nnunet_sunetpp.imaging.geometry import MAX_VOXELS, Grid, Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.files import is_volume_file
from nnunet_sunetpp.inference.engine.assembly import (
    Segmentation,
    assemble_segmentation,
    get_foreground_heads,
    reorient_chunk,
)
from nnunet_sunetpp.inference.engine.postprocessing import Postprocessing
from nnunet_sunetpp.inference.engine.preprocessing import LazyImage, Preprocessed
from nnunet_sunetpp.inference.engine.probability_store import ProbabilityMap, ProbabilityStore
from nnunet_sunetpp.inference.engine.runner import (
    SCREENING_THRESHOLD,
    ModelRunner,
    ProbabilityChunk,
)
from nnunet_sunetpp.inference.export import build_structures
from nnunet_sunetpp.inference.modality import assign_pet_units, check_modalities
from nnunet_sunetpp.inference.models import (
    Model,
    get_stored_postprocessing,
    load_model_runner,
    open_models,
)
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.orientation import (
    choose_orientation,
    get_reader_view,
    get_training_orientations,
)
from nnunet_sunetpp.inference.raster_format import find_raster_format
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes
from nnunet_sunetpp.storage.annotations import get_output_labels
from nnunet_sunetpp.storage.postprocessing_rules import read_rules
from nnunet_sunetpp.storage.processing import VOLUME_READERS, Processing
from nnunet_sunetpp.utils.reporting import Progress, log


@dataclass
class PreparedScan:
    """A scan, reoriented and preprocessed for one model.

    ``reader_grid`` is the grid that the model's reader assigns to the scan's array, and
    ``model_grid`` is that grid in the model's orientation. ``remarks`` has the warnings.
    """

    reader_grid: Grid
    model_grid: Grid
    preprocessed: Preprocessed
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def from_arrays(
        cls, arrays: Iterable[np.ndarray], reader_grid: Grid, orientation: str, runner: ModelRunner
    ) -> Self:
        """Reorient each channel in ``arrays`` to ``orientation``, and preprocess them."""
        channels = [Volume(array, reader_grid).reorient(orientation) for array in arrays]
        grid = channels[0].grid
        _check_resampled_size(grid, runner.processing)
        properties = {"spacing": grid.spacing_mm[::-1].tolist()}
        return cls(reader_grid, grid, runner.preprocess([c.array for c in channels], properties))

    @property
    def is_large(self) -> bool:
        """Whether the image is preprocessed lazily during inference, to limit memory use."""
        return isinstance(self.preprocessed.image, LazyImage)

    def to_reader_orientation(self, array: np.ndarray) -> np.ndarray:
        return Volume(array, self.model_grid).reorient(self.reader_grid.orientation).array

    def restore_orientation(self, chunk: ProbabilityChunk) -> ProbabilityChunk:
        """Reorient ``chunk`` from ``model_grid`` to ``reader_grid``."""
        return reorient_chunk(chunk, self.model_grid, self.reader_grid.orientation)


class Ensemble:
    """Folds are averaged by their logits, and models by their probabilities, as in nnU-Net."""

    def __init__(self, sources: Sequence["str | Path | Model"], options: Options) -> None:
        self.models = open_models(sources, options)
        self._stored = get_stored_postprocessing(self.models)
        threshold = self._stored.threshold if options.threshold is None else options.threshold
        self.options = options = replace(options, threshold=threshold)
        if options.mode == "fast" and threshold is not None and threshold < SCREENING_THRESHOLD:
            raise SunetppError(
                f"--fast discards slices whose probabilities are below "
                f"{SCREENING_THRESHOLD}, so it cannot be used with a lower --threshold. Leave "
                f"out one of the two."
            )
        self.channel_names = self.models[0].channel_names
        first = self.models[0]
        self.raster_format = find_raster_format(first.processing, first.dataset_json["file_ending"])
        self._check_models_compatible()
        self.channels = assign_pet_units(options.resolve_channels(self.channel_names), self.models)
        self._orientations = [
            get_training_orientations(m, options.orientation) for m in self.models
        ]
        for model, orientations in zip(self.models, self._orientations, strict=True):
            if not orientations:
                log.warning(
                    "%s does not show the orientation of its training scans, so files are taken "
                    "as they are stored. --orientation states it.",
                    model.path,
                )

    @cached_property
    def runners(self) -> list[ModelRunner]:
        """One runner per model, loaded on first use."""
        return [load_model_runner(model, self.options) for model in self.models]

    @cached_property
    def structures(self) -> list[Structure]:
        return build_structures(self.models[0].dataset_json, self.models[0].path)

    @cached_property
    def postprocessing(self) -> Postprocessing:
        path = self.options.postprocessing
        rules = self._stored.rules if path is None else read_rules(Path(path))
        return Postprocessing(self.options, self.structures, replace(self._stored, rules=rules))

    def prepare(self, scan: Scan) -> PreparedScan:
        """Preprocess ``scan`` for the first model. Raises ``SunetppError`` for a wrong modality."""
        # The values in PNG, BMP and TIFF files have no unit that would show a modality.
        models_to_check = [] if self.options.trust_modality or self.raster_format else self.models
        modality_warnings = dict.fromkeys(
            r for model in models_to_check for r in check_modalities(scan, model)
        )
        prepared = self._prepare(scan, 0)
        prepared.remarks += [*scan.warnings, *modality_warnings]
        reader_code = prepared.reader_grid.orientation
        if scan.file and scan.has_orientation and reader_code != scan.grid.orientation:
            prepared.remarks.append(
                f"Its header is ambiguous. The model's reader takes it as {reader_code}, and other "
                f"programs may take it as {scan.grid.orientation}. Check left and right."
            )
        return prepared

    def _prepare(self, scan: Scan, model_index: int) -> PreparedScan:
        model, runner = self.models[model_index], self.runners[model_index]
        view = get_reader_view(scan, model)
        code = choose_orientation(scan, view, self._orientations[model_index], model)
        arrays = (channel.array for channel in scan.channels)
        return PreparedScan.from_arrays(arrays, view.to_grid(scan.grid.size), code, runner)

    def segment(
        self,
        scan: Scan,
        first_prepared: PreparedScan,
        probabilities: bool,
        progress: Progress | None,
        stream: IO[bytes] | None = None,
    ) -> Segmentation:
        """``first_prepared`` is the result of ``prepare(scan)``.

        ``stream`` stores the probabilities, if several models run or ``probabilities`` is true. It
        must stay open until the result's maps are read. The default is an in-memory buffer.
        """
        labels, options = self.runners[0].labels, self.options
        ensemble_votes = EnsembleVotes(get_foreground_heads(labels), labels.has_regions)
        stream = io.BytesIO() if stream is None else stream
        store = ProbabilityStore(stream, scan.grid.shape, labels, len(self.models))

        def generate_model_chunks(model_index: int, is_stored: bool) -> Iterator[ProbabilityChunk]:
            prepared = self._prepare(scan, model_index) if model_index else first_prepared
            runner = self.runners[model_index]
            for chunk in runner.generate_chunks(
                prepared.preprocessed, options.mode, progress, ensemble_votes
            ):
                if is_stored:
                    store.add_chunk(prepared.restore_orientation(chunk))
                yield chunk
                del chunk

        if len(self.models) == 1:
            chunks = generate_model_chunks(0, probabilities)
        else:
            for model_index in range(len(self.models)):
                deque(generate_model_chunks(model_index, True), maxlen=0)
            reorient = partial(
                reorient_chunk,
                grid=first_prepared.reader_grid,
                orientation=first_prepared.model_grid.orientation,
            )
            chunks = map(reorient, store.generate_chunks())
        shape = first_prepared.model_grid.shape
        result = assemble_segmentation(
            chunks, shape, labels, options.findings, options.threshold, ensemble_votes
        )
        result.labels = first_prepared.to_reader_orientation(result.labels)
        if result.confidence is not None:
            result.confidence = first_prepared.to_reader_orientation(result.confidence)
        heads = ensemble_votes.heads if probabilities else {}
        maps = {values: ProbabilityMap(store, head) for values, head in heads.items()}
        return replace(result, probabilities=maps, ensemble_votes=ensemble_votes)

    def _check_models_compatible(self) -> None:
        first = self.models[0]
        for model in self.models:
            reader, extension = model.processing.reader, model.dataset_json["file_ending"]
            raster = find_raster_format(model.processing, extension)
            if not raster and not (
                reader in VOLUME_READERS and is_volume_file(Path("x" + extension))
            ):
                raise SunetppError(
                    f"{model.path} reads {extension} files with {reader}, which sunetpp does not "
                    "implement. Predict with nnUNetv2_predict."
                )
            if raster != self.raster_format:
                raise SunetppError(
                    f"{first.path} and {model.path} read different file formats, so their "
                    "probabilities cannot be averaged."
                )
            if _get_network_schema(model) != _get_network_schema(first):
                raise SunetppError(
                    f"{first.path} and {model.path} have different channels or labels, so "
                    f"their probabilities cannot be averaged."
                )


def _get_network_schema(model: Model) -> tuple[object, ...]:
    """Return the channels and the output labels. The ignore label is not an output."""
    labels = get_output_labels(model.dataset_json["labels"])
    return model.channel_names, labels, model.dataset_json.get("regions_class_order")


def _check_resampled_size(grid: Grid, processing: Processing) -> None:
    """Raise if the resampled scan would be empty or exceed ``MAX_VOXELS``, as with a wrong unit."""
    order = processing.transpose_forward
    shape, source_spacing = np.array(grid.shape, float)[order], grid.spacing_mm[::-1][order]
    target_spacing = processing.get_target_spacing(source_spacing)[-len(processing.spacing) :]
    shape[-len(target_spacing) :] *= source_spacing[-len(target_spacing) :] / target_spacing
    if shape.prod() > MAX_VOXELS or shape.round().min() < 1:
        size, planned = (
            " × ".join(f"{mm:.3g}" for mm in spacing)
            for spacing in (source_spacing, target_spacing)
        )
        raise SunetppError(
            f"The scan's voxels measure {size}, and the model works at {planned}, so the scan "
            f"cannot be resampled. Check the spacing and the unit in its header."
        )
