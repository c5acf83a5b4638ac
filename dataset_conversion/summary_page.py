"""Renders conversion.html, which must contain no source file name or patient identifier."""

import math
from base64 import b64encode
from collections import Counter
from typing import Any

import numpy as np

from nnunet_sunetpp.dataset_conversion.outcome import Conversion
from nnunet_sunetpp.evaluation.lesions import (
    SIZE_CLASSES,
    classify_size,
    compute_equivalent_diameter_mm,
)
from nnunet_sunetpp.report.overlay import get_label_colour
from nnunet_sunetpp.report.pages import render_page


def render_summary_page(conversion: Conversion) -> str:
    partitions = conversion.get_partitions()
    spacings_mm = [
        summary.spacing_mm for summary in conversion.summaries.values() if summary.spacing_is_known
    ]
    warning_counts = Counter(
        message for o in conversion.outcomes if o.summary for message in o.warnings
    )
    return render_page(
        "conversion.html",
        conversion=conversion,
        patients=len({conversion.patients[case] for case in conversion.labelled}),
        labels=[
            _build_label_row(conversion, index) for index in range(len(conversion.label_names))
        ],
        parts=[
            _build_partition_row(conversion, partitions, partition)
            for partition in sorted(set(partitions.values()))
        ],
        spacings_mm=np.percentile(spacings_mm, (0, 50, 100), axis=0) if spacings_mm else None,
        repairs=[
            (warning, [o.case for o in conversion.outcomes if o.summary and warning in o.warnings])
            for warning, _ in warning_counts.most_common()
        ],
        cases=[
            {
                "name": outcome.case,
                "part": partitions[outcome.case],
                "status": outcome.status,
                "summary": outcome.summary,
                "picture": b64encode(outcome.summary.overlay).decode(),
                "repairs": outcome.warnings,
            }
            for outcome in conversion.outcomes
            if outcome.summary
        ],
    )


def _build_label_row(conversion: Conversion, index: int) -> dict[str, Any]:
    summaries = conversion.labelled.values()
    volumes_mm3 = [
        summary.components[index] * summary.voxel_mm3
        for summary in summaries
        if summary.spacing_is_known
    ]
    diameters_mm = compute_equivalent_diameter_mm(np.concatenate([*volumes_mm3, []]))
    return {
        "name": conversion.label_names[index],
        "colour": "#{:02x}{:02x}{:02x}".format(*get_label_colour(index + 1)),
        "cases": sum(bool(summary.label_voxels[index]) for summary in summaries),
        "share": sum(summary.label_voxels[index] for summary in summaries)
        / max(1, sum(math.prod(summary.size) for summary in summaries)),
        "by_size": np.bincount(classify_size(diameters_mm), minlength=len(SIZE_CLASSES)),
        "median_mm": np.median(diameters_mm) if len(diameters_mm) else None,
    }


def _build_partition_row(
    conversion: Conversion, partitions: dict[str, str], partition: str
) -> dict[str, Any]:
    labelled = [
        summary for case, summary in conversion.labelled.items() if partitions[case] == partition
    ]
    return {
        "name": partition,
        "cases": list(partitions.values()).count(partition),
        "with_label": [
            sum(bool(s.label_voxels[index]) for s in labelled) if labelled else None
            for index in range(len(conversion.label_names))
        ],
        "ml": sum(s.label_voxels.sum() * s.voxel_mm3 for s in labelled if s.spacing_is_known)
        / 1000,
    }
