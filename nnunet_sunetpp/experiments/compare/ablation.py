"""The ablation table: the rows that are one trainer with different settings."""

from collections.abc import Sequence
from typing import Any

from nnunet_sunetpp.evaluation.scores import SCORE_NAMES
from nnunet_sunetpp.experiments.catalogue import serialize_value
from nnunet_sunetpp.experiments.compare.entries import (
    Entry,
    EvaluationSplit,
    SeedResult,
    compute_nanmean,
)
from nnunet_sunetpp.report.publication import Table
from nnunet_sunetpp.settings import list_setting_names

# The seed is not a hyperparameter, and budgets.py checks the budget settings.
_NOT_ABLATED = {"seed", "epochs", "minutes", "iterations", "validation_iterations"}
_SETTINGS = [n for n in list_setting_names("network", "loss", "recipe") if n not in _NOT_ABLATED]


def build_ablation_table(split: EvaluationSplit) -> Table:
    """Each variant is tested against the first row of its trainer."""
    families = _group_ablation_families(split)
    pairs = [(variant, family[0]) for family in families for variant in family[1:]]
    differences = {
        contrast.first: contrast.difference
        for contrast in split.compute_contrasts(SeedResult.values, pairs=pairs)
    }
    varied = [
        name
        for name in _SETTINGS
        if any(_has_different_values(name, family) for family in families)
    ]
    rows = []
    for family in families:
        for entry in family:
            changed = [name for name in varied if _has_different_values(name, [entry, family[0]])]
            change = ", ".join(_format_setting(name, _get_setting(entry, name)) for name in changed)
            row: dict[str, Any] = {"model": entry.name, "change": change or "reference"}
            row |= {name: _get_setting(entry, name) for name in varied}
            row |= {f"{score}_mean": compute_nanmean(entry.values(score)) for score in SCORE_NAMES}
            difference = differences.get(entry)
            row |= {"difference": difference and difference.mean}
            row |= {
                name: difference and getattr(difference, name) for name in ("low", "high", "holm_p")
            }
            row |= {
                "result": difference and ("clear" if difference.is_clear else "no clear difference")
            }
            rows.append(row | {"seeds": len(entry.repeats)})
    columns = {
        "Model": "{model}",
        "Change": "{change}",
        "Dice": "{dice_mean:.3f}",
        "PPV": "{ppv_mean:.3f}",
        "Sensitivity": "{sensitivity_mean:.3f}",
        "HD95 (mm)": "{hd95_mm_mean:.1f}",
        "Difference in Dice": "{difference:+.3f}",
        "95% interval": "{low:+.3f} to {high:+.3f}",
        "Holm's p": "{holm_p:.2g}",
        "Result": "{result}",
    }
    references = "; ".join(
        f"{family[0].name} has "
        + ", ".join(
            _format_setting(n, _get_setting(family[0], n))
            for n in varied
            if _has_different_values(n, family)
        )
        for family in families
    )
    note = (
        f"Each variant is compared with the reference above it, by the same test as the other "
        f"differences, and Holm's correction covers this table. Scores are means over the labels "
        f"and the {len(split.patients)} cases, leaving out those with an empty reference. "
        f"The reference {references}."
    )
    return Table("ablation", "Ablation", columns, rows, note, text_columns=2)


def _group_ablation_families(split: EvaluationSplit) -> list[list[Entry]]:
    """Each group starts with its reference: the baseline, or the model with fewest overrides."""
    groups: dict[tuple[Any, ...], list[Entry]] = {}
    for entry in split.models:
        run = entry.members[0]
        if run.seed is not None:  # Other packages' trainers have no settings.
            kind = (run.recipe["trainer"], run.recipe["data_identifier"], run.version)
            groups.setdefault((*kind, *sorted(run.recipe["origins"])), []).append(entry)

    def rank_as_reference(entry: Entry) -> tuple[bool, bool, int]:
        base, *changes = entry.members[0].model.folder.name.rpartition("__")[2].split("+")
        overrides = [change for change in changes if not change.startswith("seed=")]
        return entry.name != split.baseline, "_" in base.replace("3d_", ""), len(overrides)

    families = []
    for group in groups.values():
        reference = min(group, key=rank_as_reference)
        if variants := [
            e for e in group if any(_has_different_values(n, [e, reference]) for n in _SETTINGS)
        ]:
            families.append(
                [reference, *sorted(variants, key=lambda e: _get_variant_sort_key(e, reference))]
            )
    return families


def _get_variant_sort_key(entry: Entry, reference: Entry) -> tuple[int, list[tuple[int, float]]]:
    """Single changes first, and a sweep in the order of its values."""
    changes = [
        (index, value if isinstance(value := _get_setting(entry, name), int | float) else 0)
        for index, name in enumerate(_SETTINGS)
        if _has_different_values(name, [entry, reference])
    ]
    return len(changes), changes


def _get_setting(entry: Entry, name: str) -> Any:
    value = entry.members[0].recipe[name]
    return serialize_value(value) if isinstance(value, list) else value


def _has_different_values(name: str, entries: Sequence[Entry]) -> bool:
    return len({_get_setting(entry, name) for entry in entries}) > 1


def _format_setting(name: str, value: Any) -> str:
    state = "on" if value is True else "off" if value is False or value is None else value
    return f"{name} {state}"
