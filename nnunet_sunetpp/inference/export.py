"""Exports a label map that already exists, with the names and colours of its data set."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import ImageColor

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom_export import AlgorithmType, Kind, Structure, write_dicom
from nnunet_sunetpp.imaging.scans.segment_labels import map_values_to_labels, select_region_values
from nnunet_sunetpp.imaging.volumes.files import VOLUME_EXTENSIONS, is_volume_file
from nnunet_sunetpp.imaging.volumes.label_files import (
    Segmentation,
    format_value_counts,
    read_segmentation,
)
from nnunet_sunetpp.imaging.volumes.mask_checksum import is_unedited_mask
from nnunet_sunetpp.inference.series_choice import choose_series
from nnunet_sunetpp.report.overlay import get_label_colour
from nnunet_sunetpp.storage.dataset_json import read_dataset_json
from nnunet_sunetpp.storage.label_sets import find_dataset_json, parse_label_set, read_label_set
from nnunet_sunetpp.storage.predictions import is_unedited_prediction
from nnunet_sunetpp.storage.structures import list_nested_labels, parse_structure_records

_MAX_UNNAMED_VALUES = 255


@dataclass(frozen=True)
class Export:
    """``remarks`` has warnings about repairs, assumptions and empty structures."""

    series: Series
    structures: list[Structure]
    remarks: list[str]
    algorithm_type: AlgorithmType


def export(
    mask: Path | str,
    series_dir: Path | str,
    format: Kind,
    output: Path | str,
    *,
    names: Path | str | None = None,
    pick: str | None = None,
    overwrite: bool = False,
    algorithm_type: AlgorithmType | None = None,
) -> Export:
    """Write the label map ``mask`` to ``output``, as an ``"rtstruct"`` or a ``"seg"``.

    ``series_dir`` holds the DICOM series whose voxels the mask labels, in any orientation. Among
    several, the one on the mask's grid is taken, or the one that the pattern ``pick`` fits.
    ``names`` is a dataset.json or a model folder. Without it, names come from a 3D Slicer file
    itself, from a dataset.json beside the mask or its folder, or else from the values.
    ``algorithm_type`` is by default ``"AUTOMATIC"`` for an unedited mask of ``predict``, and
    ``"SEMIAUTOMATIC"`` for any other, which a person may have corrected.
    """
    mask = Path(mask)
    if not (mask.is_file() and is_volume_file(mask)):
        raise SunetppError(
            f"{mask} is not a label map. Name a file ending in {', '.join(VOLUME_EXTENSIONS)}."
        )
    if Path(output).exists() and Path(output).samefile(mask):
        raise SunetppError(f"{output} is the mask itself, so it is kept. Choose another -o.")
    warnings: list[str] = []
    mask_file = read_segmentation(mask, warnings)
    labels, counts = mask_file.volume, mask_file.counts
    structures = _resolve_structures(
        mask, mask_file, None if names is None else Path(names), warnings
    )
    (series,) = choose_series(
        Path(series_dir), [] if pick is None else [str(pick)], "--pick", labels.grid
    )
    # The masks of earlier releases have no checksum, and are known only in their output directory.
    is_unedited = is_unedited_mask(mask) or is_unedited_prediction(mask.resolve())
    algorithm_type = algorithm_type or ("AUTOMATIC" if is_unedited else "SEMIAUTOMATIC")
    warnings += write_dicom(
        format,
        labels,
        structures,
        series,
        Path(output),
        overwrite=overwrite,
        algorithm_type=algorithm_type,
    )
    if empty := [s.name for s in structures if not counts.keys() & s.values]:
        warnings.append(
            f"These structures are listed in the export, but without any voxel: {', '.join(empty)}."
        )
    return Export(series, structures, warnings, algorithm_type)


def read_structures(path: Path) -> list[Structure]:
    """The labels or regions of a dataset.json, or of the model folder that holds one."""
    path = _resolve_dataset_json_path(path)
    return build_structures(read_dataset_json(path), path)


def build_structures(dataset_json: Mapping[str, Any], path: Path) -> list[Structure]:
    """``path`` is the source of ``dataset_json``, for error messages."""
    regions = parse_label_set(dataset_json, path).names
    colours = dataset_json.get("colors", {})
    if not isinstance(colours, dict) or colours.keys() - {
        *regions.values(),
        "background",
        "ignore",
    }:
        raise SunetppError(
            f'"colors" in {path} must map names to colours, and the names are: '
            f"{', '.join(regions.values())}."
        )
    # A region gets the overlay colour of its value in regions_class_order.
    value_by_region = dict(
        zip(regions, dataset_json.get("regions_class_order") or (), strict=False)
    )
    records = parse_structure_records(dataset_json, list(regions.values()), path)
    region_by_name = {name: region for region, name in regions.items()}
    return [
        Structure(
            name,
            tuple(filter(None, values)),
            _parse_colour(colours[name], path)
            if name in colours
            else _get_palette_colour(value_by_region.get(values, values[0])),
            tuple(
                value
                for nested_name in list_nested_labels(name, records)
                for value in region_by_name[nested_name]
                if value not in (0, *values)
            ),
            records[name].name,
            records[name].terminology,
        )
        for values, name in regions.items()
    ]


def _resolve_dataset_json_path(path: Path) -> Path:
    return path / "dataset.json" if path.is_dir() else path


def _resolve_structures(
    mask: Path, mask_file: Segmentation, names: Path | None, warnings: list[str]
) -> list[Structure]:
    counts, segments = mask_file.counts, mask_file.segments
    if not names and not segments and (names := find_dataset_json(*[mask.absolute().parent] * 2)):
        warnings.append(f"Names were taken from {names}.")
    unused = (max(counts, default=0) + 1,)  # The values of a structure without voxels
    if segments and not names:
        return [
            Structure(
                s.name,
                s.values or unused,
                _get_palette_colour(n if mask_file.is_layered else s.number),
            )
            for n, s in enumerate(segments, 1)
        ]
    if not names:
        if len(counts) > _MAX_UNNAMED_VALUES:
            raise SunetppError(
                f"{mask} holds {len(counts):,} different values, as a scan does. Name a label map, "
                f"or declare its labels with --dataset-json."
            )
        return [Structure(f"Label {v}", (v,), _get_palette_colour(v)) for v in counts or [1]]
    label_set = read_label_set(_resolve_dataset_json_path(names))
    structures = read_structures(names)
    if segments:
        aliases = {s.clinical_name: s.values for s in structures if s.clinical_name}
        ignored = {(label_set.ignore,): "ignore"} if label_set.ignore else {}
        labels = map_values_to_labels(mask_file, label_set.names | ignored, mask, aliases)
        counts = {v: counts[value] for value in labels for part in labels[value] for v in part}
    declared_values = {*label_set.declared, label_set.ignore}
    if undeclared := {
        value: voxels for value, voxels in counts.items() if value not in declared_values
    }:
        raise SunetppError(
            f"{mask} holds {format_value_counts(undeclared)}, which {label_set.source} "
            f"does not declare. Name the mask's own model with -m, or its labels with "
            f"--dataset-json."
        )
    if label_set.ignore in counts:
        warnings.append("Voxels with the ignore label were left out.")
    if segments:
        return [
            replace(
                s,
                values=select_region_values(s.values, labels) or unused,
                nested_values=select_region_values(s.nested_values, labels),
            )
            for s in structures
        ]
    return structures


def _get_palette_colour(value: int) -> tuple[int, int, int]:
    red, green, blue = get_label_colour(value)
    return red, green, blue


def _parse_colour(colour: object, path: Path) -> tuple[int, int, int]:
    try:
        match ImageColor.getrgb(colour) if isinstance(colour, str) else colour:
            case [int(red), int(green), int(blue)]:
                red, green, blue = bytes([red, green, blue])
                return red, green, blue
    except ValueError:
        pass
    raise SunetppError(
        f'{json.dumps(colour)} in {path} is not a valid colour. Write it as "#E69F00" or as '
        "[230, 159, 0]."
    )
