"""Ranges and averages of a model's training scans, without case identifiers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnunet_sunetpp.imaging.dummy_spacing import is_dummy_spacing
from nnunet_sunetpp.inference.review.measures import (
    CaseMeasures,
    Measures,
    compute_pattern_distance,
)
from nnunet_sunetpp.storage.documents import check_format, make_corrupt_file_error

PROFILE_FORMAT = 1
# Fewer cases are not representative, and their average could identify a patient.
MIN_CASE_COUNT = 5


@dataclass
class Summary:
    """The lowest and highest of each value, and the average of each pattern.

    Under a pattern's name, ``ranges`` holds the median and the 90th percentile of the distances
    between one case and the average of the others.
    """

    ranges: dict[str, list[float]] = field(default_factory=dict)
    patterns: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def from_cases(cls, cases: Sequence[Measures]) -> Self:
        summary = cls()
        for name in dict.fromkeys(name for case in cases for name in case.values):
            summary.extend_range(name, [case.values[name] for case in cases if name in case.values])
        for name in dict.fromkeys(name for case in cases for name in case.patterns):
            patterns = np.array([case.patterns[name] for case in cases if name in case.patterns])
            if len(patterns) >= MIN_CASE_COUNT:
                total = patterns.sum(0)
                distances = [
                    compute_pattern_distance(pattern, total - pattern) for pattern in patterns
                ]
                summary.extend_range(name, np.percentile(distances, (50, 90)).tolist())
                summary.patterns[name] = patterns.mean(0).round(3).tolist()
        return summary

    def extend_range(self, name: str, values: Sequence[float]) -> None:
        all_values = [*self.ranges.get(name, ()), *values]
        self.ranges[name] = [float(f"{bound:.3g}") for bound in (min(all_values), max(all_values))]

    def to_json(self) -> dict[str, Any]:
        return {"ranges": self.ranges, "patterns": self.patterns}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            {name: [float(low), float(high)] for name, (low, high) in stored["ranges"].items()},
            {name: list(map(float, pattern)) for name, pattern in stored["patterns"].items()},
        )


@dataclass
class Profile:
    """``measured_cases`` is 0 if only nnU-Net's own statistics were available.

    ``labels`` has the keys of ``format_region_key``. ``rescaled`` says of each channel whether
    the model normalises every scan by that scan's intensities, so that their unit does not matter.
    """

    measured_cases: int = 0
    grid: Summary = field(default_factory=Summary)
    channels: list[Summary] = field(default_factory=list)
    labels: dict[str, Summary] = field(default_factory=dict)
    rescaled: list[bool] = field(default_factory=list)

    @classmethod
    def from_cases(cls, cases: Sequence[CaseMeasures]) -> Self:
        channels = zip(*(case.channels for case in cases), strict=True)
        return cls(
            len(cases),
            Summary.from_cases([case.grid for case in cases]),
            list(map(Summary.from_cases, channels)),
            {
                key: Summary.from_cases([case.labels[key] for case in cases])
                for key in cases[0].labels
            },
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": PROFILE_FORMAT,
            "measured_cases": self.measured_cases,
            "grid": self.grid.to_json(),
            "channels": [summary.to_json() for summary in self.channels],
            "labels": {key: summary.to_json() for key, summary in self.labels.items()},
            "rescaled": self.rescaled,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], source: Path) -> Self:
        """``source`` is the file to name if the profile is damaged or too new."""
        check_format(stored.get("format"), PROFILE_FORMAT, source)
        try:
            profile = cls(
                int(stored["measured_cases"]),
                Summary.from_json(stored["grid"]),
                list(map(Summary.from_json, stored["channels"])),
                {key: Summary.from_json(entry) for key, entry in stored["labels"].items()},
                list(map(bool, stored["rescaled"])),
            )
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise make_corrupt_file_error(
                source, f"its training profile cannot be read: {error!r}"
            ) from error
        profile._drop_dummy_ranges()
        return profile

    def _drop_dummy_ranges(self) -> None:
        """Earlier releases measured the sizes of 2D images with nnU-Net's dummy spacing."""
        ranges = self.grid.ranges
        if not {"slice_mm", "pixel_mm"} <= ranges.keys():
            return
        if is_dummy_spacing(ranges["slice_mm"][1], ranges["pixel_mm"][1]):
            self.grid.ranges = {"pixel_mm": ranges["pixel_mm"]}
            for label in self.labels.values():
                label.ranges.pop("volume_ml", None)
