"""Applies the user's display names, and limits printed tables to the best ensemble."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.entries import EvaluationSplit
from nnunet_sunetpp.experiments.compare.runs import RunsByModel, find_model_name
from nnunet_sunetpp.report.publication import Table

_MAX_NAMED_MEMBER_COUNT = 3
_NAME_ARGUMENT_PATTERN = re.compile(r"([^:+=]+(?:[:+][^:+=]+=[^:+=]*)*)=(.*)", re.DOTALL)


def parse_names(arguments: Sequence[str]) -> dict[str, str]:
    """A model's own settings have equals signs too, and so may the text.

    >>> parse_names(["mfpnet=MFP-Net", "sunetpp:width=8:slices=3=SUNet++ (l=1)"])
    {'mfpnet': 'MFP-Net', 'sunetpp:width=8:slices=3': 'SUNet++ (l=1)'}
    """
    names = {}
    for text in arguments:
        if not (match := _NAME_ARGUMENT_PATTERN.fullmatch(text)):
            raise SunetppError(f"--name takes MODEL=TEXT, such as mfpnet=MFP-Net, and not {text}.")
        names[match[1]] = match[2]
    return names


def resolve_display_names(runs_by_model: RunsByModel, names: Mapping[str, str]) -> dict[str, str]:
    """Map each model to its display name: its entry in ``names``, or else the model name."""
    overrides = {
        find_model_name(runs_by_model, model): " ".join(text.split())
        for model, text in names.items()
    }
    resolved = {name: overrides.get(name, name) for name in runs_by_model}
    if not all(resolved.values()) or len(set(resolved.values())) < len(resolved):
        raise SunetppError("Give each model a name of its own with --name. None may be empty.")
    return resolved


def keep_best_ensemble(table: Table, validation: EvaluationSplit) -> Table:
    """The models come first, and only the CSV keeps the other ensembles.

    The cross-validation chooses the ensemble, for a test set's tables too.
    """
    ensembles = [
        ensemble.name for ensemble in sorted(validation.ensembles, key=lambda e: -e.mean_dice)
    ]
    best = max(validation.ensembles, key=lambda ensemble: ensemble.mean_dice, default=None)
    named = [(row.get("model", row.get("first")), row) for row in table.rows]
    if table.key.endswith("ranking"):
        named.sort(key=lambda pair: pair[0] in ensembles)
    rows = [row for name, row in named if name not in ensembles[1:]]
    note = table.note
    if best and len(best.members) > _MAX_NAMED_MEMBER_COUNT:
        short_name = f"Ensemble of {len(best.members)} models"
        rows = [{k: short_name if v == best.name else v for k, v in row.items()} for row in rows]
    if len(rows) < len(named):
        note += f" Of {len(ensembles)} ensembles, only the best in cross-validation is shown."
    return replace(table, rows=rows, note=note, csv_rows=table.csv_rows or table.rows)
