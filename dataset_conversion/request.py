"""The inputs of a conversion: options, ``NAME=A,B`` assignments, case sources and presets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_sunetpp.dataset_conversion.labels import Label
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Grid
from nnunet_sunetpp.storage.structures import StructureRecord


@dataclass(frozen=True)
class Options:
    """The options of `convert`. Each one is also an option of `sunetpp convert`.

    Attributes:
        name: The NAME in `DatasetID_NAME`.
        labels: For each label, the names of its ROIs. This replaces the default labels.
        ignore_rois: ROIs or mask values to omit without an error.
        allow_missing: Labels that a case may lack.
        series: Patterns that choose a scan by its series number or a part of its name. A pattern
            of the form `CASE=PATTERN` applies to one case.
        annotations: Patterns that choose annotation files by a part of their name.
        channels: For each channel's name, the patterns that choose its scan.
        trust_positions: Whether to ignore that DICOM frames of reference differ.
        keep_pet_units: Whether a PET series keeps its stored values, instead of becoming SUV.
        spacings_mm: For a case whose header is wrong, its true spacing as `(x, y, z)`.
        patient_pattern: A regular expression for the part of a case's name that is its patient.
        test_fraction: The fraction of the patients to hold out as a test set. The default is 0,
            or with `add` the data set's fraction.
        seed: The seed for the folds and the test set.
        skip_bad: Whether to continue without the cases that are refused.
        dry_run: Whether to read everything, and write nothing.
        workers: The number of cases to convert in parallel. The default is up to 4.
        overwrite: Whether to replace an existing table of sources.
        add: Whether to add new cases and corrected contours to an existing data set.
        partial: Whether a label that a case lacks is unannotated, unless it is in `allow_missing`.
        accept_unreviewed: Whether this package's own unreviewed contours count as ground truth.

    Example:
        ```python
        from nnunet_sunetpp.dataset_conversion import Options

        options = Options(labels={"bladder": ["Bladder", "Blase"]}, test_fraction=0.2)
        ```
    """

    name: str | None = None
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ignore_rois: Sequence[str] = ()
    allow_missing: Sequence[str] = ()
    series: Sequence[str] = ()
    annotations: Sequence[str] = ()
    channels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    trust_positions: bool = False
    spacings_mm: Mapping[str, Sequence[float]] = field(default_factory=dict)
    patient_pattern: str | None = None
    test_fraction: float | None = None
    seed: int = 0
    skip_bad: bool = False
    dry_run: bool = False
    workers: int | None = None
    overwrite: bool = False
    keep_pet_units: bool = False
    add: bool = False
    partial: bool = False
    accept_unreviewed: bool = False

    def list_scoped_cases(self) -> list[str]:
        """Return the source names in the options of the form ``CASE=VALUE``."""
        patterns = (*self.series, *self.annotations)
        return [*self.spacings_mm, *(p.partition("=")[0] for p in patterns if "=" in p)]

    def list_scoped_options(self, source_name: str) -> list[str]:
        """Return the options that have a value of the form ``CASE=VALUE`` for ``source_name``."""
        patterns = {"--series": self.series, "--annotation": self.annotations}
        return ["--spacing"] * (source_name in self.spacings_mm) + [
            option
            for option, values in patterns.items()
            if any(value.startswith(f"{source_name}=") for value in values)
        ]


@dataclass(frozen=True)
class CaseSource:
    """The files of one case. ``name`` can identify a patient, so the data set omits it.

    ``label_maps`` are the ``masks`` that are named only after their case. ``unclassified_files``
    may be images or annotations. ``other_files`` are neither volumes nor DICOM files.
    ``error_message`` is set if discovery already found the case invalid.
    """

    name: str
    number: int
    root: Path
    images: tuple[Path, ...] = ()
    masks: tuple[Path, ...] = ()
    label_maps: tuple[Path, ...] = ()
    unclassified_files: tuple[Path, ...] = ()
    other_files: tuple[Path, ...] = ()
    is_unlabelled_test: bool = False
    error_message: str = ""


@dataclass
class Discovery:
    cases: list[CaseSource] = field(default_factory=list)
    skip_messages: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Preset:
    """One kind of source.

    With ``has_lesions`` a label may be absent from a case, or consist of several structures.
    ``context`` lists other structures that such data annotates, which are dropped without an error.
    With ``refuses_unknown_rois``, any other ROI may be a lesion, even in a case with every label.
    ``structures`` has the default clinical name, type and codes for each label name.
    """

    key: str
    dataset_name: str
    discover: Callable[[Path], Discovery]
    labels: tuple[Label, ...]
    modality: str | None
    has_lesions: bool
    context: tuple[Label, ...] = ()
    unit_spacing_is_unreliable: bool = False
    refuses_unknown_rois: bool = False
    structures: Mapping[str, StructureRecord] = field(default_factory=dict)

    def resolve_mask_values(self, label: Label) -> list[int]:
        """Return the values of ``label``, resolving preset names as in ``--label liver=liver``."""
        parts = [part for roi in label.rois for part in roi.split("+")]
        named = [
            known for known in (*self.labels, *self.context) if any(map(known.has_name, parts))
        ]
        return [*label.values, *(value for known in named for value in known.values)]

    def has_false_spacing(self, grid: Grid) -> bool:
        return self.unit_spacing_is_unreliable and bool(np.allclose(grid.spacing_mm, 1))


@dataclass(frozen=True)
class Request:
    """The resolved inputs for reading any case.

    ``annotation_versions`` has the data set version that first used each known RTSTRUCT or SEG.
    """

    preset: Preset
    labels: Sequence[Label]
    options: Options
    annotation_versions: Mapping[str, int] = field(default_factory=dict)

    @property
    def label_names(self) -> list[str]:
        return [label.name for label in self.labels]

    @property
    def label_values(self) -> dict[str, int]:
        return {name: value for value, name in enumerate(["background", *self.label_names])}


def read_assignments(
    option: str, arguments: Iterable[str], file: Path | None = None
) -> dict[str, list[str]]:
    """Parse the lines of ``file``, except blank lines and ``#`` comments, then ``arguments``."""
    lines = [(f"{option} {text!r}", text) for text in arguments]
    if file is not None:
        lines = [*_read_assignment_lines(file), *lines]
    assignments: dict[str, list[str]] = {}
    for location, text in lines:
        # A line may be pasted from a command, or be a spreadsheet's quoted cell.
        assignment = text.strip().removeprefix(option)
        name, equals, value_list = (part.strip().strip("\"'") for part in assignment.partition("="))
        values = [value for part in value_list.split(",") if (value := part.strip().strip("\"'"))]
        if not (name and equals and values):
            raise SunetppError(f"{location} is not of the form NAME=VALUE or NAME=VALUE,VALUE.")
        if name in assignments:
            raise SunetppError(f"{location} gives {name} again. List its values once, with commas.")
        assignments[name] = values
    return assignments


def _read_assignment_lines(file: Path) -> list[tuple[str, str]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SunetppError(f"Cannot read {file} as UTF-8 text: {error}") from error
    lines = [
        (f"Line {line_number} of {file}, {line!r},", line)
        for line_number, line in enumerate(text.splitlines(), 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    if not lines:
        raise SunetppError(f"{file} holds no line of the form NAME=VALUE.")
    return lines
