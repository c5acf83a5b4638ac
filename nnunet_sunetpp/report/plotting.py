"""The shared style, layout and short model names of all plots. It does not use pyplot."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nnunet_sunetpp.report.overlay import PALETTE
from nnunet_sunetpp.utils.atomic import atomic_path

_NNUNET_MODEL_PATTERN = re.compile(r"\bnnUNetTrainer(\w*?)__(\w+?)__(\w+)")


def shorten_nnunet_names(text: str) -> str:
    """Omit the default trainer and plans from each name in `text`. The other parts stay.

    >>> shorten_nnunet_names("nnUNetTrainer__nnUNetPlans__2d minus sunetpp")
    'Stock nnU-Net 2D minus sunetpp'
    >>> shorten_nnunet_names("nnUNetTrainer_5epochs__nnUNetResEncUNetMPlans__3d_fullres")
    'Stock nnU-Net 5epochs ResEnc M 3D fullres'
    """
    return _NNUNET_MODEL_PATTERN.sub(_format_short_name, text)


def _format_short_name(match: re.Match[str]) -> str:
    trainer_suffix, plans, configuration = match.groups()
    plans = re.sub(r"^nnUNetResEncUNet(\w+)Plans$", r"ResEnc \1", plans)
    configuration = re.sub(r"^([23])d(?:_|$)", r"\1D ", configuration).strip()
    parts = (trainer_suffix.lstrip("_"), "" if plans == "nnUNetPlans" else plans, configuration)
    return " ".join(["Stock nnU-Net", *filter(None, parts)])


# The widths of a journal's column and page
COLUMN_INCHES, PAGE_INCHES = 3.5, 7.2
PAPER_FONT_POINTS = 8
FOREGROUND_COLOUR = "#1c2430"
_DOTS_PER_INCH = 300
MAX_IMAGES_PER_ROW = 6
# Yellow is too pale for a thin line on white.
_COLOURS = [f"#{colour}" for colour in PALETTE if colour != "F0E442"] + ["#000000"]
_MARKERS, _DASHES = "osD^vPX<>*ph", ("-", "--", ":", "-.")


@contextmanager
def use_plot_style(font_points: float = 9) -> Iterator[None]:
    style: Any = {
        "text.parse_math": False,  # A $ in a label name must not start mathtext.
        "font.size": font_points,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": font_points + 1,
        "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    }
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Emitted once per glyph
        yield


def get_plot_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def get_series_style(index: int, has_line: bool = True) -> dict[str, Any]:
    """Markers and dashes distinguish series in greyscale, and when the colours repeat."""
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)] if has_line else ""
    return {
        "color": get_plot_colour(index),
        "marker": _MARKERS[index % len(_MARKERS)],
        "ls": dashes,
    }


def create_subplots(
    count: int, *, height: float, columns: int = 1, width: float = 10
) -> list[Axes]:
    """``height`` is that of one row, in inches."""
    rows = -(-count // columns)
    figure = Figure((width, height * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def create_paper_panels(count: int, height: float = 2.1, max_columns: int = 3) -> list[Axes]:
    """One panel is a column wide, and several share the page's width."""
    columns = -(-count // -(-count // max_columns))
    width = COLUMN_INCHES if count == 1 else PAGE_INCHES
    return create_subplots(count, height=height, columns=columns, width=width)


def draw_image_panels(groups: Sequence[Sequence[tuple[str, np.ndarray]]]) -> list[Axes]:
    """Draw (caption, image) pairs. Each of ``groups`` starts a row, and may take several."""
    rows_per_group = -(-len(groups[0]) // MAX_IMAGES_PER_ROW)
    columns = -(-len(groups[0]) // rows_per_group)
    width = COLUMN_INCHES if columns < 3 else PAGE_INCHES
    aspect = min(max(group[0][1].shape[0] / group[0][1].shape[1] for group in groups), 1.3)
    line_width = int(14 * width / columns)
    caption_line_count = max(
        wrap_text(caption, line_width).count("\n") + 1 for caption, _ in groups[0]
    )
    height = aspect * width / columns + 0.15 * caption_line_count + 0.1
    panels = create_subplots(
        len(groups) * rows_per_group * columns, height=height, columns=columns, width=width
    )
    for axes in panels:
        axes.set_axis_off()
    for index, group in enumerate(groups):
        for axes, (caption, image) in zip(
            panels[index * rows_per_group * columns :], group, strict=False
        ):
            axes.imshow(image, interpolation="none")
            axes.set_title(wrap_text(caption, line_width), fontsize="medium", y=1, pad=3)
    return panels


def wrap_text(text: str, line_width: int = 24) -> str:
    """Wrap ``text`` to ``line_width`` without truncation: names may differ only at the end."""
    lines = shorten_nnunet_names(text).split("\n")
    return "\n".join(textwrap.fill(line, line_width) for line in lines)


def add_legend(axes: Axes, names: Sequence[str], handles: Sequence[Any] | None = None) -> None:
    """Add a legend below all panels, and increase the figure's height to fit it."""
    figure: Any = axes.figure
    lines = handles or [
        Line2D([], [], markersize=4, **get_series_style(k)) for k in range(len(names))
    ]
    texts = [wrap_text(name, 36) for name in names]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    columns = max(1, min(len(names), int(figure.get_figwidth() / (0.6 + 0.07 * longest))))
    legend = figure.legend(lines, texts, loc="outside lower center", ncols=columns, frameon=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


@dataclass(frozen=True)
class Drawing:
    """A figure rendered as PDF and PNG. HTML pages embed the PNG."""

    pdf: bytes
    png: bytes
    inches: float

    @classmethod
    def from_panels(cls, panels: Sequence[Axes]) -> Self:
        """Call this within ``use_plot_style``."""
        figure: Any = panels[0].figure
        pdf, png = io.BytesIO(), io.BytesIO()
        figure.get_layout_engine().execute(figure)
        figure.set_layout_engine(None)  # Otherwise savefig draws each format twice.
        figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", dpi=_DOTS_PER_INCH, metadata={"CreationDate": None})
        return cls(pdf.getvalue(), png.getvalue(), figure.get_figwidth())

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    def write(self, output_directory: Path, name: str) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        for file_extension, content in (("pdf", self.pdf), ("png", self.png)):
            with atomic_path(output_directory / f"{name}.{file_extension}") as partial:
                partial.write_bytes(content)
