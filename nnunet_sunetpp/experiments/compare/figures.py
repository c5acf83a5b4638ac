"""The plots of a comparison."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES
from nnunet_sunetpp.evaluation.organs import MAX_DETAILED_LABEL_COUNT
from nnunet_sunetpp.evaluation.units import MILLIMETRES
from nnunet_sunetpp.experiments.compare.budgets import compute_mean_minutes, find_budget_differences
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.experiments.compare.detection import DetectionComparison
from nnunet_sunetpp.experiments.compare.entries import EvaluationSplit, compute_nanmean
from nnunet_sunetpp.experiments.compare.volumes import draw_bland_altman
from nnunet_sunetpp.report.detection import draw_froc_panels
from nnunet_sunetpp.report.plotting import (
    COLUMN_INCHES,
    FOREGROUND_COLOUR,
    PAPER_FONT_POINTS,
    Drawing,
    add_legend,
    create_paper_panels,
    create_subplots,
    get_plot_colour,
    get_series_style,
    use_plot_style,
    wrap_text,
)
from nnunet_sunetpp.storage.label_sets import LabelSet, Region

# Above this loss the axis is symlog, so that one early outlier does not flatten the other curves.
_MAX_LINEAR_SCALE_LOSS = 5
_CURVES = {
    "train_losses": "Training loss",
    "val_losses": "Validation loss",
    "mean_fg_dice": "Dice of validation patches",
}
# With more labels than rows × columns, the overview omits their names.
_OVERVIEW_ROW_COUNT, _OVERVIEW_COLUMN_COUNT = 50, 3
_HATCHES = ("", "////", "....", "xxxx")


def draw_split_figures(
    comparison: Comparison, detection: DetectionComparison
) -> dict[str, Drawing]:
    """Draw the figures of ``detection.split``. A test set gets only the publication figures.

    Empty plots are omitted. With many labels, an overview replaces the per-label panels.
    """
    split, labels, lesions = detection.split, comparison.labels, detection.labels
    names, is_validation = [model.name for model in split.models], split is comparison.validation
    plots: dict[str, Callable[[], list[Axes]]] = {}
    if comparison.has_many_labels:
        plots["overview"] = lambda: _draw_overview(split, labels)
    else:
        plots["boxplots"] = lambda: _draw_boxplots(split, labels)
        plots["bland_altman"] = lambda: draw_bland_altman(split, labels)
        if is_validation:
            plots["dice_by_size"] = lambda: _draw_dice_by_size(split, labels)
    if len(lesions.names) <= MAX_DETAILED_LABEL_COUNT:
        plots["froc"] = lambda: (
            draw_froc_panels(curves, names) if (curves := detection.curves) else []
        )
        if is_validation and comparison.length_unit == MILLIMETRES:
            plots["recall_by_size"] = lambda: _draw_recall_by_size(split, lesions)
    if is_validation:
        plots["differences"] = lambda: _draw_differences(split)
        if find_budget_differences(comparison.runs):
            plots["dice_by_time"] = lambda: _draw_dice_by_time(split)
        plots["learning_curves"] = lambda: _draw_learning_curves(split)
    with use_plot_style(PAPER_FONT_POINTS):
        return {
            name: Drawing.from_panels(panels) for name, plot in plots.items() if (panels := plot())
        }


def _draw_differences(split: EvaluationSplit) -> list[Axes]:
    if not (contrasts := split.compute_headline_contrasts()):
        return []
    others = [pair.first if split.baseline else pair.second for pair in contrasts]
    names = [wrap_text(entry.name) for entry in others]
    (axes,) = create_subplots(
        1, height=0.65 + _compute_rows_height_inches(names), width=COLUMN_INCHES
    )
    for row, (contrast, entry) in enumerate(zip(contrasts, others, strict=True)):
        difference, style = contrast.difference, get_series_style(split.models.index(entry))
        axes.plot([difference.low, difference.high], [row, row], color=style["color"], linewidth=2)
        axes.plot(difference.mean, row, markersize=5, **style)
    axes.axvline(0, color=FOREGROUND_COLOUR, linewidth=0.6)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.locator_params("x", nbins=4)
    best_name = split.ranked_models[0].name
    operands = (
        f"each model minus {split.baseline}" if split.baseline else f"{best_name} minus each model"
    )
    label = wrap_text(f"Dice of {operands},\nwith its 95% interval", 54)
    axes.figure.supxlabel(label, fontsize="medium")
    return [axes]


def _draw_overview(split: EvaluationSplit, labels: LabelSet) -> list[Axes]:
    """Each label's mean Dice for each model, with the labels in the order of their Dice."""
    if not (scored := _select_scored_labels(split, labels)):
        return []
    dice = np.array([[compute_nanmean(m.values("dice", r)) for m in split.models] for r in scored])
    order, names = np.argsort(-dice.mean(1), kind="stable"), list(scored.values())
    column_count = min(math.ceil(len(order) / _OVERVIEW_ROW_COUNT), _OVERVIEW_COLUMN_COUNT)
    columns = np.array_split(order, column_count)
    row_count = len(columns[0])
    has_names = row_count <= _OVERVIEW_ROW_COUNT
    height = 0.7 + 0.12 * min(row_count, _OVERVIEW_ROW_COUNT)
    panels = create_paper_panels(column_count, height, _OVERVIEW_COLUMN_COUNT)
    for axes, indices in zip(panels, columns, strict=True):
        for index, means in enumerate(dice[indices].T):
            style = get_series_style(index, has_line=False)
            axes.plot(means, range(len(indices)), ms=3, mew=0, alpha=0.8, **style)
        tick_labels = [_shorten_name(names[index]) for index in indices if has_names]
        # Ticks are slow to lay out. One hidden tick label reserves the margin for plain text.
        axes.set_yticks([0], [max(tick_labels, key=len, default="")], fontsize="small", alpha=0)
        axes.tick_params("y", length=0)
        text_style: Any = {"ha": "right", "va": "center", "size": "small", "in_layout": False}
        for row, name in enumerate(tick_labels):
            axes.text(-0.06, row, name, **text_style)
        axes.hlines(range(len(tick_labels)), -0.05, 1.05, colors="0.8", linewidth=0.3, zorder=0)
        axes.set(xlabel="Mean Dice", xlim=(-0.05, 1.05), ylim=(row_count - 0.5, -0.5))
        axes.set_xticks([0, 0.5, 1])
    add_legend(panels[0], [model.name for model in split.models])
    return panels


def _shorten_name(name: str) -> str:
    """Both ends are kept, since names often differ only in a final side or number."""
    return name if len(name) <= 28 else f"{name[:15]}…{name[-12:]}"


def _draw_dice_by_time(split: EvaluationSplit) -> list[Axes]:
    """A large marker for each model, and a small one for each of its seeds."""
    minutes = [compute_mean_minutes(model.runs) for model in split.models]
    if len(minutes) < 2 or min(minutes) <= 0:
        return []
    (axes,) = create_paper_panels(1, height=2.3)
    for index, model in enumerate(split.models):
        style = get_series_style(index, has_line=False)
        seed_minutes = [compute_mean_minutes(repeat.members) for repeat in model.repeats]
        axes.plot(seed_minutes, [r.mean_dice for r in model.repeats], ms=3, alpha=0.5, **style)
        axes.plot(minutes[index], model.mean_dice, ms=6, **style)
    if max(minutes) > 10 * min(minutes):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0, 1.2 * max(minutes))
    axes.margins(0.15)
    axes.set(xlabel="Training time of one fold (minutes)", ylabel="Mean Dice")
    add_legend(axes, [model.name for model in split.models])
    return [axes]


def _draw_boxplots(split: EvaluationSplit, labels: LabelSet) -> list[Axes]:
    if not (scored := _select_scored_labels(split, labels)):
        return []
    names = [wrap_text(model.name) for model in split.models]
    panels = create_paper_panels(len(scored), height=0.8 + _compute_rows_height_inches(names))
    for axes, (region, name) in zip(panels, scored.items(), strict=True):
        for row, model in enumerate(split.models):
            dice = model.values("dice", region)
            dice = dice[~np.isnan(dice)]
            box = axes.bxp(
                boxplot_stats(dice),
                [row],
                widths=0.62,
                orientation="horizontal",
                patch_artist=True,
                showfliers=False,
                manage_ticks=False,
                medianprops={"color": FOREGROUND_COLOUR, "linewidth": 1.4},
            )
            box["boxes"][0].set(facecolor=(get_plot_colour(row), 0.45), linewidth=0.6)
            for line in (*box["whiskers"], *box["caps"]):
                line.set_linewidth(0.6)
            jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(dice))
            axes.plot(
                dice,
                row + jitter,
                ".",
                color=FOREGROUND_COLOUR,
                ms=3,
                mew=0,
                alpha=0.6,
                clip_on=False,
            )
        subplot_spec: Any = axes.get_subplotspec()
        axes.set_yticks(
            range(len(names)), names if subplot_spec.is_first_col() else [""] * len(names)
        )
        low, high = axes.get_xlim()
        axes.set(xlabel="Dice", xlim=(max(low, -0.02), min(high, 1.02)))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.locator_params("x", nbins=4)
        axes.set_title(f"{wrap_text(name)}, n = {len(dice)}", y=1)
    return panels


def _draw_dice_by_size(split: EvaluationSplit, labels: LabelSet) -> list[Axes]:
    scored = _select_scored_labels(split, labels)
    panels = create_paper_panels(len(scored))
    for axes, (region, name) in zip(panels, scored.items(), strict=True):
        for index, model in enumerate(split.models):
            voxels, dice = (
                model.values(field_name, region) for field_name in ("reference_voxels", "dice")
            )
            style = get_series_style(index, has_line=False)
            axes.plot(voxels[voxels > 0], dice[voxels > 0], ms=3, mew=0, alpha=0.8, **style)
        axes.set(xlabel="Voxels in the reference", ylabel="Dice", ylim=(-0.03, 1.03))
        axes.set_title(wrap_text(name), y=1)
        if (span := voxels.max() / voxels[voxels > 0].min()) < 10:
            axes.locator_params("x", nbins=3, integer=True)
        else:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(
                LogLocator(subs=(1, 3) if span < 100 else (1,), numticks=4)
            )
            axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:,.0f}")
    add_legend(panels[0], [model.name for model in split.models])
    return panels


def _draw_recall_by_size(split: EvaluationSplit, labels: LabelSet) -> list[Axes]:
    models, scored = split.models, _select_scored_labels(split, labels)
    if not scored:
        return []
    panels = create_paper_panels(len(scored), max_columns=2)
    colours = list(map(get_plot_colour, range(len(models))))
    styles: list[Any] = [
        {"facecolor": c, "hatch": _HATCHES[colours[:k].count(c) % 4], "edgecolor": "white", "lw": 0}
        for k, c in enumerate(colours)
    ]
    for axes, (region, name) in zip(panels, scored.items(), strict=True):
        for index, entry in enumerate(models):
            sizes = entry.summarise_region(region)["lesions"]["any_overlap"]["recall_by_size"]
            positions = np.arange(len(sizes)) - 0.4 + 0.8 * (index + 0.5) / len(models)
            recall = [size["recall"] or 0 for size in sizes.values()]
            axes.bar(positions, recall, 0.72 / len(models), **styles[index])
        ticks = [f"{size}\nn = {sizes[size]['n']}" for size in SIZE_CLASSES]
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set(ylabel="Recall at any overlap", ylim=(0, 1))
        axes.set_title(wrap_text(name), y=1)
    add_legend(panels[0], [model.name for model in models], [Patch(**style) for style in styles])
    return panels


def _draw_learning_curves(split: EvaluationSplit) -> list[Axes]:
    panels = create_paper_panels(len(_CURVES))
    for axes, (key, title) in zip(panels, _CURVES.items(), strict=True):
        for index, entry in enumerate(split.models):
            for fold in (fold for run in entry.runs for fold in run.folds.values()):
                values, style = fold.log[key], get_series_style(index)
                steps = np.arange(1, len(values) + 1) * (fold.iterations or np.nan) / len(values)
                axes.plot(steps, values, lw=0.8, alpha=0.7, ms=3, markevery=[-1], **style)
        axes.set_xlabel("Iterations")
        axes.set_title(title, y=1)
        axes.locator_params("x", nbins=4)
        if axes.get_ylim()[1] > _MAX_LINEAR_SCALE_LOSS:
            axes.set_yscale("symlog", linthresh=1, linscale=3)
            axes.yaxis.set_major_formatter("{x:g}")
    add_legend(panels[0], [model.name for model in split.models])
    return panels


def _select_scored_labels(split: EvaluationSplit, labels: LabelSet) -> dict[Region, str]:
    model = split.models[0]
    return {
        r: name for r, name in labels.names.items() if model.values("reference_voxels", r).any()
    }


def _compute_rows_height_inches(names: list[str]) -> float:
    return len(names) * (0.1 + 0.13 * max(name.count("\n") + 1 for name in names))
