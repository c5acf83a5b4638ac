"""Renders the best model's best, median and worst case, with every model's mask."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.patches import Patch
from PIL import Image

from nnunet_sunetpp.evaluation.organs import MAX_DETAILED_LABEL_COUNT
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.modality import is_ct
from nnunet_sunetpp.imaging.volumes.files import read_channels, read_volume
from nnunet_sunetpp.report.overlay import (
    get_label_colour,
    render_overlay_jpeg,
    select_display_slice,
)
from nnunet_sunetpp.report.plotting import (
    MAX_IMAGES_PER_ROW,
    PAPER_FONT_POINTS,
    Drawing,
    add_legend,
    draw_image_panels,
    use_plot_style,
)
from nnunet_sunetpp.report.surfaces import Surface, extract_surfaces, render_scenes
from nnunet_sunetpp.storage.label_sets import LabelSet


@dataclass
class Example:
    """``jpegs`` and ``surfaces`` have an entry for each caption. The reference comes first."""

    rank: str
    case: str
    captions: list[str]
    jpegs: list[bytes] = field(default_factory=list)
    surfaces: list[dict[int, Surface]] = field(default_factory=list)
    is_median: bool = False

    @property
    def pictures(self) -> list[tuple[str, str]]:
        """Each caption, with its JPEG in base 64."""
        encoded = (base64.b64encode(jpeg).decode() for jpeg in self.jpegs)
        return list(zip(self.captions, encoded, strict=False))


def build_examples(comparison: Comparison) -> list[Example]:
    """Only the median case is rendered in 3D. Slices are omitted if the raw image is missing."""
    split = comparison.validation
    dice = split.ranked_models[0].values()
    order = np.argsort(-dice)[: np.count_nonzero(~np.isnan(dice))]
    median = order[len(order) // 2]
    ranks = {median: "Median", order[-1]: "Worst", order[0]: "Best"}
    return [_build_example(comparison, k, ranks[k], k == median) for k in order if k in ranks]


def _build_example(comparison: Comparison, index: int, rank: str, is_median: bool) -> Example:
    split, labels = comparison.validation, comparison.labels
    case, first_repeats = list(split.patients)[index], [model.repeats[0] for model in split.models]
    captions = [f"{m.name}\nDice {m.repeats[0].values()[index]:.2f}" for m in split.models]
    example = Example(rank, case, ["Reference", *captions], is_median=is_median)
    is_in_3d = is_median and not comparison.has_many_labels
    path = comparison.dataset.raw / "imagesTr" / f"{case}_0000{comparison.dataset.file_extension}"
    if not (has_image := path.exists()) and not is_in_3d:
        return example
    # nnU-Net pairs an image and its masks by their arrays, and predicts with the image's header.
    image, *colours = read_channels(
        path if has_image else first_repeats[0].masks[case], warnings=[]
    )
    if colours:
        image = Volume(np.mean([c.array for c in (image, *colours[:2])], axis=0), image.grid)
    as_ct = has_image and is_ct(image.array, comparison.runs[0].model.channel_names[0])
    reference = _read_mask(split.references[case], image.grid, labels)
    slice_position = select_display_slice(image.to_ras(), reference.to_ras())
    for repeat in (None, *first_repeats):
        mask = _read_mask(repeat.masks[case], image.grid, labels) if repeat else reference
        if has_image:
            jpeg = render_overlay_jpeg(
                image.to_ras(), mask.to_ras(), as_ct, reference.to_ras(), slice_position
            )
            example.jpegs.append(jpeg)
        if is_in_3d and 1 not in image.grid.shape:
            example.surfaces.append(extract_surfaces(mask, sorted(labels.declared - {0})))
    return example


def _read_mask(path: Path, grid: Grid, labels: LabelSet) -> Volume:
    array = read_volume(path, []).array
    if array.dtype.kind == "f":
        array = array.round().astype(np.int16)
    if labels.ignore:
        array = array * (array != labels.ignore)
    return Volume(array, grid)


def draw_examples(example_cases: list[Example], labels: LabelSet) -> dict[str, Drawing]:
    """Draw the slice and surface figures, without case identifiers since they are published.

    With more than ``MAX_IMAGES_PER_ROW`` images per case, only the median case is drawn.
    """
    slices = [
        [
            (
                caption if k else f"{example.rank} case, reference",
                np.array(Image.open(io.BytesIO(jpeg))),
            )
            for k, (caption, jpeg) in enumerate(zip(example.captions, example.jpegs, strict=True))
        ]
        for example in example_cases
        if example.jpegs and (len(example.jpegs) <= MAX_IMAGES_PER_ROW or example.is_median)
    ]
    surfaces = [
        list(zip(example.captions, render_scenes(example.surfaces), strict=True))
        for example in example_cases
        if any(example.surfaces)
    ]
    values = sorted(labels.declared - {0})
    legend_handles = [Patch(color=f"#{bytes(get_label_colour(value)).hex()}") for value in values]
    drawings = {}
    with use_plot_style(PAPER_FONT_POINTS):
        for name, rows in (("slices", slices), ("surfaces", surfaces)):
            if rows:
                panels = draw_image_panels(rows)
                if len(labels.names) <= MAX_DETAILED_LABEL_COUNT:
                    add_legend(
                        panels[0],
                        [_get_label_name(value, labels) for value in values],
                        legend_handles,
                    )
                drawings[name] = Drawing.from_panels(panels)
    return drawings


def _get_label_name(value: int, labels: LabelSet) -> str:
    """Return the name of the smallest region in ``labels`` that contains ``value``."""
    return labels.names[min((region for region in labels.names if value in region), key=len)]
