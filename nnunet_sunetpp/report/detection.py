"""FROC curves as a plot and as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nnunet_sunetpp.evaluation.candidates import MIN_PROBABILITY
from nnunet_sunetpp.evaluation.froc import (
    ALL_SIZES,
    RATES,
    RESAMPLES,
    SIZES,
    FrocCurve,
    compute_operating_points,
)
from nnunet_sunetpp.report.plotting import (
    add_legend,
    create_paper_panels,
    get_series_style,
    wrap_text,
)
from nnunet_sunetpp.report.publication import Table

# By the label's name and then the model's, a curve for each seed
Curves = Mapping[str, Mapping[str, Sequence[FrocCurve]]]
_DRAWN_RATES = (2.0 ** np.linspace(-3, 3, 97)).tolist()
_NOTE = (
    f"Recall at a number of false positives (FP) per case, with its 95% interval from "
    f"{RESAMPLES:,} bootstrap draws of patients. Candidates are ranked by their highest "
    f"probability. They are the mask's lesions, which count at any overlap, and fainter spots down "
    f"to {MIN_PROBABILITY:g}, which count at their peak. False positives of all sizes and in all "
    f"cases count. No interval is shown if all draws agree, as when every lesion is found. † The "
    f"curve ends before this point, so its last recall is carried forward."
)
_SEEDS_NOTE = " Recall is the mean over the seeds, and the interval covers only the patients."


def select_displayed_sizes(curve: FrocCurve) -> list[str]:
    """Omit the size classes that are empty, or that hold every lesion of ``curve``."""
    total = curve.count_lesions().sum()
    return [s for s in SIZES if 0 < curve.count_lesions(s).sum() < total + (s == ALL_SIZES)]


def build_froc_table(curves: Curves, patients: Sequence[str]) -> Table:
    """The CSV has a row for each rate, and the printed forms have a column for each."""
    points: list[dict[str, Any]] = []
    rows: dict[tuple[int, int, str], dict[str, Any]] = {}
    for label_index, (label, models) in enumerate(curves.items()):
        for model, seeds in models.items():
            for point in compute_operating_points(seeds, patients):
                names = {"label": label, "model": model}
                points.append(names | asdict(point))
                if point.size not in select_displayed_sizes(seeds[0]):
                    continue
                row = rows.setdefault(
                    (label_index, SIZES.index(point.size), model), dict(points[-1])
                )
                interval = f" ({point.low:.2f}–{point.high:.2f})" * (point.high - point.low > 1e-9)
                cell = f"{point.recall:.2f}{interval}{'†' * point.carried_forward}"
                row[f"at_{RATES.index(point.false_positives_per_case)}"] = cell
    columns = {"Label": "{label}", "Size": "{size}", "Model": "{model}"}
    columns |= {f"{rate:g} FP": f"{{at_{k}}}" for k, rate in enumerate(RATES)}
    has_seeds = any(len(seeds) > 1 for models in curves.values() for seeds in models.values())
    return Table(
        "froc",
        "Lesion recall at equal false positives",
        columns | {"Lesions": "{lesions}"},
        [rows[key] for key in sorted(rows, key=lambda key: key[:2])],
        _NOTE + _SEEDS_NOTE * has_seeds,
        text_columns=3,
        csv_rows=points,
    )


def draw_froc_panels(curves: Curves, models: Sequence[str]) -> list[Axes]:
    """A panel for each label and size. ``models`` gives the order of the colours."""
    first = {label: next(iter(model_curves.values()))[0] for label, model_curves in curves.items()}
    panel_keys = [
        (label, size) for label, curve in first.items() for size in select_displayed_sizes(curve)
    ]
    panels = create_paper_panels(len(panel_keys), height=2.0, max_columns=4)
    for axes, (label, size) in zip(panels, panel_keys, strict=True):
        for model, seeds in curves[label].items():
            _draw_curve(axes, seeds, size, get_series_style(models.index(model)))
        axes.set_xscale("log")
        axes.set_xticks([0.25, 1, 4], ["0.25", "1", "4"])
        axes.minorticks_off()
        axes.set(xlim=(_DRAWN_RATES[0], _DRAWN_RATES[-1]), ylim=(-0.03, 1.03))
        axes.set_yticks([0, 0.5, 1])
        axes.set_xlabel("False positives per case")
        title = f"{wrap_text(label)}\n{size}, n = {first[label].count_lesions(size).sum()}"
        axes.set_title(title, fontsize="medium", y=1)
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("Lesion recall")
    if len(models) > 1:
        add_legend(panels[0], models)
    return panels


def _draw_curve(axes: Axes, seeds: Sequence[FrocCurve], size: str, style: dict[str, Any]) -> None:
    """Draw a translucent line and hollow markers where the recall is carried forward."""
    line: dict[str, Any] = style | {"marker": ""}
    dots: dict[str, Any] = style | {"ls": ""}
    rates = np.array(_DRAWN_RATES)
    recall = np.mean([seed.compute_recall(_DRAWN_RATES, size) for seed in seeds], axis=0)
    is_reached, is_tabulated = rates <= min(s.last_rate for s in seeds), np.isin(rates, RATES)
    for selected, alpha in ((rates > 0, 0.3), (is_reached, 1)):
        axes.plot(rates[selected], recall[selected], lw=1.1, alpha=alpha, **line)
    for selected, face in (
        (is_tabulated & is_reached, None),
        (is_tabulated & ~is_reached, "white"),
    ):
        axes.plot(rates[selected], recall[selected], ms=3.5, mew=0.7, mfc=face, **dots)
