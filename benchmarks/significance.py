"""How often compare calls a difference clear, on simulated Dice scores. It takes a CPU minute.

Every trial goes through the test that compare uses.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import special

from nnunet_sunetpp.evaluation.statistics import compute_paired_difference

FOLDS = 5
SEEDS = ((2, 2), (3, 3), (5, 5), (2, 5))
TRUE_DIFFERENCES = (0.05, 0.10)


@dataclass(frozen=True)
class Noise:
    """Standard deviations, in Dice.

    ``seed`` shifts all cases of a run, and ``fold`` the cases of one of its folds. ``patient`` is
    how much a model suits one patient, and ``case`` is what is left. The first model's ``seed`` and
    ``fold`` are multiplied by ``first_model_scale``. With ``differing_patient_count``, both models
    have identical scores in all other patients.
    """

    seed: float = 0.0
    fold: float = 0.0
    patient: float = 0.05
    case: float = 0.07
    first_model_scale: float = 1.0
    patients: int = 42
    is_skewed: bool = False
    differing_patient_count: int | None = None


SCENARIOS = {
    "A seed shifts all cases": Noise(seed=0.047),
    "A seed shifts each fold by itself": Noise(fold=0.047),
    "Both, with 130 patients": Noise(seed=0.033, fold=0.033, patients=130),
    "Only one model varies with the seed": Noise(seed=0.047, first_model_scale=0, patients=130),
    "Skewed Dice": Noise(seed=0.033, fold=0.033, is_skewed=True),
    "A seed shifts nothing": Noise(),
    "A seed changes nothing at all": Noise(case=0),
    "Only 4 patients differ": Noise(differing_patient_count=4),
    "Only 8 patients differ": Noise(differing_patient_count=8),
}


def simulate_scores(
    noise: Noise, seeds: tuple[int, int], difference: float, trials: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Both models' scores, as (trial, seed, patient)."""
    count = noise.patients
    difficulty, models = rng.normal(size=(trials, 1, count)), []
    for runs, scale, gain in zip(seeds, (noise.first_model_scale, 1), (difference, 0), strict=True):
        folds = rng.normal(0, noise.fold, (trials, runs, FOLDS))[..., np.arange(count) % FOLDS]
        shift = gain + scale * (rng.normal(0, noise.seed, (trials, runs, 1)) + folds)
        shift += rng.normal(0, noise.patient, (trials, 1, count))
        shift += rng.normal(0, noise.case, (trials, runs, count))
        if noise.is_skewed:
            # Most cases are good, and one in twenty is missed. 6.7 undoes the curve's mean slope.
            is_found = rng.random(shift.shape) > 0.05
            models.append(special.expit(1.2 + 1.3 * difficulty + 6.7 * shift) * is_found)
        else:
            models.append(0.5 + 0.15 * difficulty + shift)
    if noise.differing_patient_count is not None:
        for scores in models:
            scores[..., noise.differing_patient_count :] = 0
    return models


def compute_rejection_rate(
    noise: Noise, seeds: tuple[int, int], difference: float, trials: int
) -> float:
    """With a true ``difference``, only a significant result of the same sign counts."""
    patients = np.arange(noise.patients).astype(str).tolist()
    scores = simulate_scores(noise, seeds, difference, trials, np.random.default_rng(0))
    results = (compute_paired_difference(a, b, patients) for a, b in zip(*scores, strict=True))
    return (
        sum(result.is_clear and (not difference or result.mean > 0) for result in results) / trials
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000, help="a quarter of them for the power")
    trials = parser.parse_args().trials
    for difference in (0, *TRUE_DIFFERENCES):
        # The bootstrap for one seed is slow, and so gets fewer trials.
        columns = dict.fromkeys(SEEDS, trials // 4) if difference else {(1, 1): trials // 15}
        columns |= {} if difference else dict.fromkeys(SEEDS, trials)
        print(f"\nTrue difference {difference}; trials for each pair of seed counts: {columns}")
        for name, noise in SCENARIOS.items():
            rates = (
                compute_rejection_rate(noise, s, difference, count) for s, count in columns.items()
            )
            print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
