"""Writes review.csv for all cases in a prediction directory, including those of earlier runs."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

from nnunet_sunetpp.inference.review.reasons import Review
from nnunet_sunetpp.report.tables import write_csv
from nnunet_sunetpp.storage.outputs import OutputRecord
from nnunet_sunetpp.storage.predictions import MANIFEST_DIRECTORY, PredictionDirectory
from nnunet_sunetpp.utils import atomic
from nnunet_sunetpp.utils.reporting import log

REVIEW_FILE = "review.csv"
_HEADER = ("case", "check", "agreement", "reasons")
# Risk 1.0 sorts after flagged results, and before unflagged ones.
_UNKNOWN = Review(
    1.0, None, ["It was predicted by an earlier release. To review it, add --overwrite."]
)


def write_review_table(
    directory: PredictionDirectory, failures: Mapping[str, list[str]], staging: Path
) -> dict[str, Review]:
    """``failures`` maps this run's failed cases to error messages. Return the stored reviews."""
    stored_reviews = {
        case: Review.from_json(stored) for case, stored in directory.read_reviews().items()
    }
    reviews = {case: review or _UNKNOWN for case, review in stored_reviews.items()}
    for case, causes in failures.items():
        reviews[case] = Review(math.inf, None, ["The prediction failed.", *causes])
    rows = [
        (
            case,
            "unknown" if review is _UNKNOWN else "yes" if review.reasons else "no",
            "" if review.agreement is None else round(review.agreement, 3),
            " ".join(review.reasons),
        )
        for case, review in sorted(reviews.items(), key=lambda item: (-item[1].risk, item[0]))
    ]
    write_csv(staging / REVIEW_FILE, _HEADER, rows)
    # Use a subdirectory, since any file name here could collide with a case's record.
    (records := directory.path / MANIFEST_DIRECTORY / "tables").mkdir(exist_ok=True)
    record = OutputRecord.read(directory.path, records / "review.json", overwrite=True)
    if (path := directory.path / REVIEW_FILE).exists() and not record.is_unmodified(REVIEW_FILE):
        _archive_edited_table(path)
    record.commit({REVIEW_FILE: staging / REVIEW_FILE})
    return {case: review for case, review in stored_reviews.items() if review}


def _archive_edited_table(path: Path) -> None:
    """Rename ``path`` to the first unused ``.edited-N`` name, to preserve the user's notes."""
    names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
    with atomic.translate_write_errors(path):
        atomic.replace(path, copy := next(name for name in names if not name.exists()))
    log.warning("%s had been edited, so that version is now %s.", path, copy.name)
