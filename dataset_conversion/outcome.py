"""The results of a conversion, for each case and for the data set."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nnunet_sunetpp.dataset_conversion.case_summary import CaseSummary
from nnunet_sunetpp.dataset_conversion.request import CaseSource
from nnunet_sunetpp.dataset_conversion.splits import Split


def get_source_table_path(dataset_directory: Path) -> Path:
    """The table is outside ``dataset_directory``, so that a shared copy has no source names."""
    return dataset_directory.with_name(f"{dataset_directory.name}_sources.csv")


@dataclass(frozen=True)
class CaseOutcome:
    """Has a ``summary`` or an ``error_message``. Only ``case`` and ``warnings`` are anonymous.

    ``status`` is relative to the existing data set. An unchanged case may be unread, and have
    neither. ``stamp`` identifies the state of the source's files before they were read.
    ``stored_case`` is the existing case that has the same scan.
    """

    case: str
    source: CaseSource
    choices: list[str]
    warnings: list[str]
    summary: CaseSummary | None = None
    error_message: str = ""
    status: Literal["new", "corrected", "unchanged"] = "new"
    stamp: str = ""
    stored_case: str = ""

    def __str__(self) -> str:
        lines = [*self.choices, *(f"repair: {warning}" for warning in self.warnings)]
        lines += [f"REFUSED: {self.error_message}"] if self.error_message else []
        if self.summary and self.summary.unannotated:
            lines.append(f"not annotated: {', '.join(self.summary.unannotated)}")
        status = "" if self.status == "new" or self.error_message else f" ({self.status})"
        return "\n    ".join([f"{self.case} <- {self.source.name}{status}", *lines])


@dataclass
class Conversion:
    """``skip_messages`` name skipped source files. ``warnings`` apply to the whole data set.

    The cases that the data set already had are in ``unchanged``, and not in ``outcomes``.
    """

    folder: Path
    label_names: list[str]
    outcomes: list[CaseOutcome]
    skip_messages: list[str]
    warnings: list[str] = field(default_factory=list)
    channel_names: list[str] = field(default_factory=list)
    patients: dict[str, str] = field(default_factory=dict)
    split: Split = field(default_factory=lambda: Split([], []))
    unchanged: list[CaseOutcome] = field(default_factory=list)
    version: int = 1

    @property
    def refused(self) -> list[CaseOutcome]:
        return [outcome for outcome in self.outcomes if outcome.error_message]

    @property
    def summaries(self) -> dict[str, CaseSummary]:
        return {outcome.case: outcome.summary for outcome in self.outcomes if outcome.summary}

    @property
    def labelled(self) -> dict[str, CaseSummary]:
        labelled_outcomes = (
            outcome for outcome in self.outcomes if not outcome.source.is_unlabelled_test
        )
        return {outcome.case: outcome.summary for outcome in labelled_outcomes if outcome.summary}

    @property
    def page(self) -> Path:
        return self.folder / f"conversion{f'_v{self.version}' * (self.version > 1)}.html"

    @property
    def source_table(self) -> Path:
        return get_source_table_path(self.folder)

    def get_partitions(self) -> dict[str, str]:
        """Map each converted case to "fold 0" to "fold 4", or to "test"."""
        folds = {
            case: f"fold {fold_index}"
            for fold_index, cases in enumerate(self.split.folds)
            for case in cases
        }
        return {case: folds.get(case, "test") for case in self.summaries}
