"""Compares how well each model's volumes agree with the reference's."""

from dataclasses import asdict

import numpy as np
from matplotlib.axes import Axes

from nnunet_sunetpp.evaluation.summary import compute_volume_agreement, compute_volumes_ml
from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit
from nnunet_sunetpp.report.plotting import (
    FOREGROUND_COLOUR,
    add_legend,
    create_paper_panels,
    get_series_style,
    wrap_text,
)
from nnunet_sunetpp.report.publication import Table
from nnunet_sunetpp.storage.label_sets import LabelSet, Region


def build_agreement_table(split: EvaluationSplit, labels: LabelSet) -> Table:
    rows = [
        {"label": name, "model": model.name} | asdict(agreement)
        for region, name in labels.names.items()
        for model in split.models
        if (agreement := compute_volume_agreement(_compute_seed_volumes(model, region))).n
    ]
    columns = {
        "Label": "{label}",
        "Model": "{model}",
        "Reference (ml)": "{reference_ml:.2f}",
        "Bias (ml)": "{bias_ml:+.2f}",
        "95% limits of agreement (ml)": "{lower_limit_ml:+.2f} to {upper_limit_ml:+.2f}",
        "ICC": "{icc:.3f}",
        "n": "{n}",
    }
    note = (
        "Over the n 3D cases whose reference holds the label and whose spacing is known. The bias "
        "is the mean of the predicted minus the reference volume, and the limits are the bias ± "
        "1.96 SD. The ICC is ICC(2,1), for absolute agreement."
    ) + " With several seeds, each figure is the mean of the seeds' figures." * split.has_seeds
    return Table("volumes", "Agreement of volumes", columns, rows, note, text_columns=2)


def draw_bland_altman(split: EvaluationSplit, labels: LabelSet) -> list[Axes]:
    """A dot for each case and seed. The bars on the right give each model's bias and limits."""
    names = {
        r: name
        for r, name in labels.names.items()
        if len(_compute_seed_volumes(split.models[0], r)[0])
    }
    if not names:
        return []
    panels = create_paper_panels(
        len(names), height=2.3, max_columns=3 if len(split.models) < 6 else 2
    )
    for axes, (region, name) in zip(panels, names.items(), strict=True):
        volumes = [_compute_seed_volumes(model, region) for model in split.models]
        for index, seeds in enumerate(volumes):
            points, style = np.concatenate(seeds), get_series_style(index, has_line=False)
            axes.plot(points.mean(1), points[:, 1] - points[:, 0], ms=3, mew=0, alpha=0.7, **style)
        left, right = axes.get_xlim()
        ticks = [tick for tick in axes.xaxis.get_major_locator()() if left <= tick <= right]
        for index, agreement in enumerate(map(compute_volume_agreement, volumes)):
            position, style = right + (right - left) * 0.04 * (index + 1), get_series_style(index)
            limits = [agreement.lower_limit_ml, agreement.upper_limit_ml]
            axes.plot([position, position], limits, color=style["color"], marker="_", ms=4, lw=1.2)
            axes.plot(position, agreement.bias_ml, ms=4, **style)
        axes.axhline(0, color=FOREGROUND_COLOUR, linewidth=0.6, zorder=1)
        axes.set_xticks(ticks[:: 1 + len(ticks) // 6])
        axes.spines["bottom"].set_bounds(left, right)
        axes.set(xlabel="Mean of both volumes (ml)", ylabel="Predicted – reference (ml)")
        axes.set_title(wrap_text(name), y=1)
    add_legend(panels[0], [model.name for model in split.models])
    return panels


def _compute_seed_volumes(model: Entry, region: Region) -> list[np.ndarray]:
    return [compute_volumes_ml(repeat.get_scores(region)) for repeat in model.repeats]
