"""The labels and regions of a network's outputs, with the API of nnU-Net's ``LabelManager``."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class Labels:
    def __init__(self, dataset_json: Mapping[str, Any]) -> None:
        values_by_name = dict(dataset_json["labels"])
        self.ignore_label: int | None = values_by_name.pop("ignore", None)
        groups = [list(map(int, np.ravel(values))) for values in values_by_name.values()]
        self.has_regions = any(len(group) > 1 for group in groups)
        self.all_labels = sorted({value for group in groups for value in group})
        self.foreground_labels = [value for value in self.all_labels if value]
        self.regions_class_order: list[int] = dataset_json.get("regions_class_order") or []
        self.foreground_regions = [
            tuple(label_values) if isinstance(label_values, list | tuple) else label_values
            for label_values, group in zip(values_by_name.values(), groups, strict=True)
            if any(group)
        ]
        heads = self.foreground_regions if self.has_regions else self.all_labels
        self.num_segmentation_heads = len(heads)

    def convert_probabilities_to_segmentation(self, probabilities: np.ndarray) -> np.ndarray:
        label_map = np.zeros(probabilities.shape[1:], np.uint16)
        if self.has_regions:
            for region, value in zip(probabilities, self.regions_class_order, strict=True):
                label_map[region > 0.5] = value
            return label_map
        # NumPy's argmax along a first axis takes several times as long.
        max_probability = probabilities[0]
        for value, class_probability in enumerate(probabilities[1:], 1):
            label_map[class_probability > max_probability] = value
            max_probability = np.maximum(max_probability, class_probability)
        return label_map
