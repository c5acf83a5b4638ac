"""Checks training budgets and stalls, and decides when unequal budgets still give a fair result."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit
from nnunet_sunetpp.experiments.compare.runs import (
    FinishedFold,
    Run,
    describe_groups,
    group_runs_by_version,
)
from nnunet_sunetpp.training.stalls import STALL_METADATA_KEY

TIME_TOLERANCE = 0.05
_FULL_RUN_ITERATIONS = 250_000


def find_budget_differences(runs: Sequence[Run]) -> list[str]:
    """One sentence for each way in which the budgets of ``runs`` differ within a version.

    A newer version has more data, or starts from the earlier one, so it may have another budget.
    """
    return [text for group in group_runs_by_version(runs) for text in _find_differences(group)]


def _find_differences(runs: Sequence[Run]) -> list[str]:
    folds = _list_folds(runs)
    if any(fold.minutes for fold in folds):
        return list(_find_time_differences(runs))
    if len({fold.budget for fold in folds} - {None}) > 1:
        groups = describe_groups(runs, _list_budgets, always=True)
        return [f"The training budgets differ, in iterations: {groups}."]
    return []


def describe_fair_differences(split: EvaluationSplit) -> list[str] | None:
    """A sentence for each tested pair with unequal budgets, or ``None`` if one pair is unfair.

    A pair is fair if the model with more training is the baseline, or clearly loses. Without
    ``split.baseline``, nnU-Net's own trainers count as baselines.
    """
    if any(find_budget_differences(model.runs) for model in split.models):
        return None
    sentences = []
    for contrast in split.compute_model_contrasts():
        shorter, longer = contrast.first, contrast.second
        if not find_budget_differences([*shorter.runs, *longer.runs]):
            continue
        if not _has_less_training(shorter, longer):
            shorter, longer = longer, shorter
        is_ahead = shorter.mean_dice >= longer.mean_dice
        is_reference = _is_baseline(longer, split) or _is_tuned_against_full_run(shorter, longer)
        is_fair = is_reference or (is_ahead and contrast.difference.is_clear)
        if not (is_fair and _has_less_training(shorter, longer)):
            return None
        sentences.append(
            f"{shorter.name} had less training than {longer.name}: {_describe_cost(shorter)}, "
            f"against {_describe_cost(longer)}."
            + f" The lead of {longer.name} may come from its longer training."
            * (not is_ahead)
        )
    return sentences


def compute_mean_minutes(runs: Sequence[Run]) -> float:
    """The mean training time of a fold."""
    return statistics.fmean(fold.training_seconds for fold in _list_folds(runs)) / 60


def _is_baseline(model: Entry, split: EvaluationSplit) -> bool:
    if split.baseline is not None:
        return model.name == split.baseline
    return model.runs[0].recipe["trainer"].startswith(("nnUNetTrainer", "BaselineTrainer"))


def _is_tuned_against_full_run(shorter: Entry, longer: Entry) -> bool:
    """These are the default budgets of ``crossval``, where only the tuned models choose theirs."""
    is_tuned = shorter.runs[0].recipe["trainer"].endswith("TunedTrainer")
    return is_tuned and _compute_mean_iterations(longer) >= _FULL_RUN_ITERATIONS


def _has_less_training(first: Entry, second: Entry) -> bool:
    """In iterations, or in time if either budget is a time. Across devices, both must be less."""
    folds = _list_folds([*first.runs, *second.runs])
    first_count, second_count = map(_compute_mean_iterations, (first, second))
    has_fewer_iterations = 0 < first_count < second_count
    if not any(fold.minutes for fold in folds):
        return has_fewer_iterations
    is_same_device = len({fold.metadata["device"] for fold in folds}) == 1
    has_less_time = compute_mean_minutes(first.runs) < compute_mean_minutes(second.runs)
    return has_less_time and (is_same_device or has_fewer_iterations)


def _compute_mean_iterations(model: Entry) -> float:
    """0 if a fold did not record its iterations."""
    counts = [fold.iterations or 0 for fold in _list_folds(model.runs)]
    return statistics.fmean(counts) if all(counts) else 0


def _describe_cost(model: Entry) -> str:
    count = _compute_mean_iterations(model)
    return f"{count:,.0f} iterations in " * bool(count) + (
        f"{compute_mean_minutes(model.runs):.4g} minutes a fold on {_list_devices(*model.runs)}"
    )


def _find_time_differences(runs: Sequence[Run]) -> Iterator[str]:
    """A run with a budget in epochs is judged by the time that it took."""
    minutes = {
        run: statistics.fmean(f.minutes or f.training_seconds / 60 for f in run.folds.values())
        for run in runs
    }
    if max(minutes.values()) > min(minutes.values()) * (1 + TIME_TOLERANCE):
        groups = describe_groups(runs, lambda run: f"{minutes[run]:.4g}", always=True)
        yield f"The training times differ, in minutes for each fold: {groups}."
    if len({fold.metadata["device"] for fold in _list_folds(runs)}) > 1:
        groups = describe_groups(runs, _list_devices, always=True)
        yield f"The budget is a time, but the devices differ: {groups}."


def _list_folds(runs: Sequence[Run]) -> list[FinishedFold]:
    return [fold for run in runs for fold in run.folds.values()]


def _list_devices(*runs: Run) -> str:
    return " and ".join(sorted({fold.metadata["device"] for fold in _list_folds(runs)}))


def _list_budgets(run: Run) -> str:
    known = sorted({fold.budget for fold in run.folds.values() if fold.budget})
    return " and ".join(f"{budget:,}" for budget in known) or "unknown"


_MAX_STALLED_FRACTION = 0.2
_MIN_STALLED_SECONDS = 1
# Between the epochs of one fold, and between the folds and seeds of one model
_MAX_EPOCH_RATIO, _MAX_THROUGHPUT_RATIO = 3, 2
# In a shorter run, the start-up dominates the throughput.
_MIN_ITERATION_COUNT = 20


def find_stalls(runs: Sequence[Run]) -> Iterator[str]:
    """Yield a sentence for each fold that stalled, or was far slower than its model's others."""
    for run in runs:
        repeats = [other for other in runs if other is run or other.is_repeat_of(run)]
        for number, fold in run.folds.items():
            seconds, stalled_seconds = fold.training_seconds, _estimate_stalled_seconds(fold)
            peers = (peer for other in repeats for peer in other.folds.values())
            expected = seconds * max(
                (peer.iterations or 0) / peer.training_seconds if peer.training_seconds else 0
                for peer in peers
                if peer.metadata["device"] == fold.metadata["device"]
            )
            if stalled_seconds > max(_MAX_STALLED_FRACTION * seconds, _MIN_STALLED_SECONDS):
                yield (
                    f"Fold {number} of {run.name} stalled for {stalled_seconds:.1f} of its "
                    f"{seconds:.1f} seconds of training time."
                )
            elif fold.iterations and expected > max(
                _MAX_THROUGHPUT_RATIO * fold.iterations, _MIN_ITERATION_COUNT
            ):
                yield (
                    f"Fold {number} of {run.name} did {fold.iterations:,} iterations, where its "
                    f"fastest fold or seed did {expected:,.0f} in the same time."
                )


def _estimate_stalled_seconds(fold: FinishedFold) -> float:
    """From the recorded steps, or from the epoch durations, which every checkpoint has."""
    starts, ends = (fold.log[f"epoch_{edge}_timestamps"] for edge in ("start", "end"))
    # The first epoch includes the start-up, and the last one may be cut short.
    durations = np.subtract(ends, starts[: len(ends)])[1:]
    median = statistics.median_low(durations[:-1]) if len(durations) > 1 else np.inf
    logged = float((durations[durations > _MAX_EPOCH_RATIO * median] - median).sum())
    return max(
        logged, float(fold.training.traits.get(STALL_METADATA_KEY, 0)) if fold.training else 0
    )
