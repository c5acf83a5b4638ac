"""nnU-Net's fingerprint for a data set with partial cases."""

from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
    DatasetFingerprintExtractor,
)
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.paths import nnUNet_preprocessed

from nnunet_sunetpp.storage.annotations import get_annotated_labels
from nnunet_sunetpp.utils.atomic import write_json

_SAMPLE_COUNT = 10**6


class PartialFingerprintExtractor(DatasetFingerprintExtractor):
    """Takes the foreground intensities, which set the CT window, from annotated labels only.

    nnU-Net counts the ignore label as foreground, and that fills most of a partial case.
    """

    def run(self, overwrite_existing: bool = False) -> dict[str, Any]:
        fingerprint = super().run(overwrite_existing=overwrite_existing)
        if get_annotated_labels(self.dataset_json):
            samples = [self._sample_foreground(files) for files in self.dataset.values()]
            fingerprint["foreground_intensity_properties_per_channel"] = {
                channel: _summarize_intensities(np.concatenate(values))
                for channel, values in enumerate(zip(*samples, strict=True))
            }
            path = Path(nnUNet_preprocessed, self.dataset_name, "dataset_fingerprint.json")
            write_json(path, fingerprint)
        return fingerprint

    def _sample_foreground(self, files: dict[str, Any]) -> list[np.ndarray]:
        reader = determine_reader_writer_from_dataset_json(
            self.dataset_json, files["images"][0], verbose=False
        )()
        images, mask = reader.read_images(files["images"])[0], reader.read_seg(files["label"])[0]
        mask = mask * (mask != self.dataset_json["labels"]["ignore"])
        count = -(-_SAMPLE_COUNT // len(self.dataset))
        return self.collect_foreground_intensities(mask, images, num_samples=count)[0]


def _summarize_intensities(values: np.ndarray) -> dict[str, float]:
    percentiles = {"min": 0, "percentile_00_5": 0.5, "median": 50, "percentile_99_5": 99.5}
    statistics = {name: np.percentile(values, q) for name, q in percentiles.items()}
    statistics |= {"max": values.max(), "mean": values.mean(), "std": values.std()}
    return {name: float(value) for name, value in statistics.items()}
