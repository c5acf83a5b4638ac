"""Predicts a data set's scans that are stored in another orientation than the training scans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.reader_views import read_reader_view
from nnunet_sunetpp.inference.engine.nnunet_runner import NnunetRunner
from nnunet_sunetpp.inference.engine.preprocessing import Preprocessed
from nnunet_sunetpp.inference.engine.runner import ProbabilityChunk
from nnunet_sunetpp.inference.ensemble import PreparedScan
from nnunet_sunetpp.inference.orientation import choose_orientation
from nnunet_sunetpp.storage.model import StoredModel


@dataclass
class _ReorientedScan:
    """``properties`` describe the scan as it is stored, which is how its mask is written."""

    prepared: PreparedScan
    properties: dict[str, Any]


class ReorientingRunner:
    """Wraps ``runner`` to reorient scans as ``sunetpp predict`` does, and its results back."""

    def __init__(
        self, runner: NnunetRunner, model: StoredModel, training_orientations: list[str]
    ) -> None:
        self._runner, self._model = runner, model
        self._training_orientations = training_orientations
        self.plans, self.labels = runner.plans, runner.labels
        self.dataset_json = runner.dataset_json

    def read(self, files: Sequence[Path]) -> Preprocessed | _ReorientedScan:
        reader = self._model.plans.image_reader_writer_class
        image, properties = reader().read_images(list(map(str, files)))
        reorients = self._model.processing.has_reorienting_reader
        if reorients or (view := read_reader_view(files[0], reader.__name__)) is None:
            return self._runner.preprocess(image, properties)
        reader_grid = view.to_grid(image.shape[:0:-1])
        channels = [Volume(channel, reader_grid) for channel in image]
        code = choose_orientation(Scan(channels), view, self._training_orientations, self._model)
        if code == reader_grid.orientation:
            return self._runner.preprocess(image, properties)
        prepared = PreparedScan.from_arrays(image, reader_grid, code, self._runner)
        shape = tuple(reader_grid.shape[axis] for axis in self._runner.plans.transpose_forward)
        return _ReorientedScan(prepared, properties | {"shape_before_cropping": shape})

    def generate_chunks(self, scan: Preprocessed | _ReorientedScan) -> Iterable[ProbabilityChunk]:
        if isinstance(scan, Preprocessed):
            return self._runner.generate_chunks(scan)
        chunks = self._runner.generate_chunks(scan.prepared.preprocessed)
        return map(scan.prepared.restore_orientation, chunks)
