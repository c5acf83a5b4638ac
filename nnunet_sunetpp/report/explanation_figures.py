"""The figures of ``sunetpp explain``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nnunet_sunetpp.report.plotting import create_subplots, get_plot_colour, use_plot_style
from nnunet_sunetpp.utils.atomic import atomic_path

_DISPLAYED_CHANNEL_COUNT = 4


@dataclass
class View:
    """Shows planes in radiological orientation. ``rows_end`` and ``columns_end`` are axis codes."""

    rows_end: str
    columns_end: str
    spacing_mm: Sequence[float]

    def show(self, axes: Axes, plane: np.ndarray, title: str, **style: Any) -> Any:
        plane, aspect = self.reorient_plane(plane)
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
        return axes.imshow(plane, aspect=aspect, interpolation="nearest", **style)

    def reorient_plane(self, plane: np.ndarray) -> tuple[np.ndarray, float]:
        steps = [-1 if end in "RAS" else 1 for end in (self.rows_end, self.columns_end)]
        plane, aspect = plane[:: steps[0], :: steps[1]], self.spacing_mm[0] / self.spacing_mm[1]
        is_transposed = self.rows_end in "RL" or self.columns_end in "SI"
        return (plane.T, 1 / aspect) if is_transposed else (plane, aspect)


def draw_slices(
    path: Path,
    view: View,
    planes: np.ndarray,
    probability: np.ndarray,
    losses: np.ndarray,
    record: Mapping[str, Any],
) -> None:
    count = len(planes)
    with use_plot_style():
        rows = 2 if len(losses) else 1
        panels = create_subplots(
            rows * (count + 1), columns=count + 1, height=2.7, width=2.3 * (count + 1)
        )
        low, high = np.percentile(planes, (0.5, 99.5))
        for index, (axes, plane) in enumerate(zip(panels, planes, strict=False)):
            title = f"Slice {record['stack'][index]}" + (", segmented" * (index == count // 2))
            view.show(axes, plane, title, cmap="gray", vmin=low, vmax=high)
        if probability.min() < 0.5 < probability.max():
            outline = view.reorient_plane(probability)[0]
            panels[count // 2].contour(outline, [0.5], colors=[get_plot_colour(0)], linewidths=1)
        title = f"Probability of {record['label']}"
        image = view.show(panels[count], probability, title, cmap="magma", vmin=0, vmax=1)
        panels[count].figure.colorbar(image, ax=panels[count], shrink=0.7)
        if not len(losses):
            _save_figure(panels[0], path, "The network's input and its result")
            return
        changes, limit = record["change_without_each_slice"], max(np.abs(losses).max(), 0.01)
        for axes, loss, change in zip(panels[count + 1 :], losses, changes, strict=False):
            title = f"Change without it: {change:.0%}"
            image = view.show(axes, loss, title, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.figure.colorbar(image, ax=axes, shrink=0.7)
        panels[-1].bar(range(count), changes, color=get_plot_colour(1), tick_label=record["stack"])
        panels[-1].set(xlabel="Slice", ylabel="Change ÷ probability")
        _save_figure(
            panels[0],
            path,
            "Each slice's contribution, measured by putting the mean of the others in its place."
            "\nRed is where the slice raises the probability, and blue where it lowers it.",
        )


def draw_attention(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    with use_plot_style():
        panels = create_subplots(len(weights), height=1.35)
        for axes, (level, values) in zip(panels, weights.items(), strict=True):
            axes.stairs(
                values, np.arange(len(values) + 1) - 0.5, fill=True, color=get_plot_colour(1)
            )
            axes.set(ylabel=f"Level {level}", ylim=(0, 1), xlim=(-0.5, len(values) - 0.5))
        axes.set_xlabel("Feature channel")
        _save_figure(
            axes, path, "Squeeze-and-excitation weights. They weigh feature channels, not slices."
        )


def draw_features(path: Path, view: View, features: Mapping[str, np.ndarray]) -> None:
    columns = 1 + _DISPLAYED_CHANNEL_COUNT
    with use_plot_style():
        panels = create_subplots(len(features) * columns, columns=columns, height=2.2)
        for axes in panels:
            axes.set_axis_off()
        for row, (name, maps) in enumerate(features.items()):
            mean, *others = panels[row * columns : (row + 1) * columns]
            view.show(mean, np.abs(maps).mean(0), f"{name}\nMean size of {len(maps)} channels")
            for axes, channel in zip(others, np.argsort(-maps.std((1, 2))), strict=False):
                view.show(axes, maps[channel], f"Channel {channel}")
        title = "Feature maps: the mean, and the channels that vary most. Each has its own scale."
        _save_figure(panels[0], path, title)


def _save_figure(axes: Axes, path: Path, title: str) -> None:
    figure: Any = axes.figure
    figure.suptitle(title, fontsize=10)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)
