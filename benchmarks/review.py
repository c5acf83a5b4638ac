"""Measures how well review.csv ranks and flags, on a cross-validated model's held-out cases.

    python benchmarks/review.py MODEL_DIR [--other SCAN…] [--no-mirroring]

nnU-Net's three variables must lead to the model's data set. Each --other is a volume file or a
DICOM directory of another body part or sequence, which is given to every channel.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage, stats

from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.files import read_volume
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.export import read_structures
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes
from nnunet_sunetpp.inference.review.measures import CaseMeasures
from nnunet_sunetpp.inference.review.profile import Profile
from nnunet_sunetpp.inference.review.reasons import Review, Reviewer
from nnunet_sunetpp.inference.review.sources import add_nnunet_statistics, measure_files
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.model import StoredModel


@dataclass
class Result:
    name: str
    reviewer: Reviewer
    measures: CaseMeasures
    agreement: EnsembleVotes | None
    dice: float = float("nan")

    def review(self, profile: Profile | None = None) -> Review:
        reviewer = replace(self.reviewer, profile=profile) if profile else self.reviewer
        return reviewer.review(self.measures, self.agreement)


def review_cases(
    model_directory: Path, other_paths: list[Path], mirroring: bool
) -> tuple[list[Result], list[Result]]:
    """Each case is predicted by its own fold, and compared with that fold's training cases."""
    model, structures = StoredModel.find(model_directory), read_structures(model_directory)
    dataset = Dataset.find(model.plans.dataset_name)
    files, names = dataset.list_training_files(), {item.values: item.name for item in structures}
    measured = {case: measure_files(case_files, list(names)) for case, case_files in files.items()}
    rescaled = add_nnunet_statistics(Profile(), model_directory).rescaled
    held_out, outliers = [], []
    for fold in model.folds:
        split = dataset.splits[int(fold)]
        profile = replace(
            Profile.from_cases([measured[c] for c in split["train"]]), rescaled=rescaled
        )
        reviewer = Reviewer(profile, model.channel_names, names)
        options = Options(folds=[fold], mirroring=mirroring, trust_modality=True)
        ensemble = Ensemble([model_directory], options)
        for case in split["val"]:
            scan = read_single_scan(files[case].images, ensemble.channels, False)
            result, mask = predict_case(case, scan, ensemble, reviewer)
            truth = read_volume(files[case].mask, []).array
            pairs = [(item.mask(mask), item.mask(truth)) for item in structures]
            dice = [2 * (a & b).sum() / n for a, b in pairs if (n := a.sum() + b.sum())]
            held_out.append(replace(result, dice=float(np.mean(dice or [1]))))
        if fold == model.folds[0]:
            outliers = [
                predict_case(*item, ensemble, reviewer)[0]
                for item in generate_outlier_scans(scan, other_paths)
            ]
    return held_out, outliers


def predict_case(
    name: str, scan: Scan, ensemble: Ensemble, reviewer: Reviewer
) -> tuple[Result, np.ndarray]:
    prediction = ensemble.segment(scan, ensemble.prepare(scan), False, None)
    measures = reviewer.measure(scan.channels, prediction.labels)
    return Result(name, reviewer, measures, prediction.ensemble_votes), prediction.labels


def generate_outlier_scans(
    reference_scan: Scan, other_paths: list[Path]
) -> Iterator[tuple[str, Scan]]:
    """Yield out-of-distribution scans, rescaled to the intensity range of ``reference_scan``."""

    def match_intensities(volume: Volume) -> Scan:
        source_range = np.percentile(volume.array[volume.array != 0], (1, 99))
        target_ranges = (
            np.percentile(c.array[c.array != 0], (1, 99)) for c in reference_scan.channels
        )
        arrays = (
            np.interp(volume.array, source_range, target_range) * (volume.array != 0)
            for target_range in target_ranges
        )
        return Scan([Volume(array.astype(np.float32), volume.grid) for array in arrays])

    noise = np.random.default_rng(0).normal(size=reference_scan.grid.shape)
    yield "noise", match_intensities(Volume(noise, reference_scan.grid))
    yield (
        "smooth noise",
        match_intensities(Volume(ndimage.gaussian_filter(noise, 2), reference_scan.grid)),
    )
    if len(reference_scan.channels) > 1:
        yield "channels in reverse order", Scan(reference_scan.channels[::-1])
    for path in other_paths:
        scan = read_single_scan([path], Options().resolve_channels(["image"]), False)
        yield "/".join(path.parts[-4:]), match_intensities(scan.channels[0])


def print_report(model_directory: Path, held_out: list[Result], outliers: list[Result]) -> None:
    reviews = [result.review() for result in held_out]
    dice, risk = np.array([r.dice for r in held_out]), np.array([r.risk for r in reviews])
    flagged = np.array([bool(review.reasons) for review in reviews])
    worst, good = dice <= np.quantile(dice, 0.25), dice >= np.median(dice)
    area = stats.mannwhitneyu(risk[worst], risk[~worst]).statistic / worst.sum() / (~worst).sum()
    print(f"{len(dice)} held-out cases, mean Dice {dice.mean():.3f}")
    print(f"Spearman's correlation of rank and Dice: {stats.spearmanr(-risk, dice).statistic:.2f}")
    print(f"Area under the ROC curve for the worst quarter: {area:.2f}")
    print(
        f"Flagged in the worst quarter (Dice to {dice[worst].max():.2f}):",
        _format_count(flagged[worst]),
    )
    print(
        f"Flagged in the better half (Dice from {dice[good].min():.2f}):",
        _format_count(flagged[good]),
    )
    print("Flagged in all:", _format_count(flagged))
    # These statistics cover the held-out cases too, so they are only tried on the wrong scans.
    statistics = add_nnunet_statistics(Profile(), model_directory)
    for result in outliers:
        print(f"\n{result.name}")
        for kind, profile in (("training profile", None), ("nnU-Net's statistics", statistics)):
            review = result.review(profile)
            rank = f"above {np.sum(review.risk > risk)} of the held-out cases"
            print(f"  With {kind}, {rank}: {' '.join(review.reasons) or 'NOT FLAGGED'}")


def _format_count(flags: np.ndarray) -> str:
    return f"{flags.sum()} of {len(flags)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--other", nargs="+", type=Path, default=[])
    parser.add_argument("--no-mirroring", action="store_true")
    arguments = parser.parse_args()
    print_report(
        arguments.model, *review_cases(arguments.model, arguments.other, not arguments.no_mirroring)
    )
