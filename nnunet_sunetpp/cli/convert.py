"""Convert a download or a hospital export to an nnU-Net raw data set."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_sunetpp.errors import SunetppError

if TYPE_CHECKING:
    from nnunet_sunetpp.dataset_conversion.outcome import Conversion


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=("lesions", "organs", "lits", "sehpi", "pelvic"),
        help="lesions or organs, with your own --label; or a preset with default labels: lits for "
        "the LiTS download, sehpi for liver lesions in MRI, or pelvic for five pelvic organs",
    )
    parser.add_argument(
        "source",
        type=Path,
        metavar="SOURCE",
        help="the directory of scans and annotations; it is never changed",
    )
    parser.add_argument(
        "-d",
        type=int,
        required=True,
        metavar="ID",
        help="an unused ID for the new data set, from 1 to 999, or with --add an existing one",
    )
    parser.add_argument(
        "--add",
        action="store_true",
        help="add new cases and corrected contours to the data set, with the options that it was "
        "made with",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="accept cases in which only some labels were contoured",
    )
    parser.add_argument(
        "--accept-unreviewed",
        action="store_true",
        help="take this program's own contours as ground truth, though nobody edited or approved "
        "them",
    )
    parser.add_argument("--name", help="the data set's name, which is the NAME in DatasetID_NAME")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check every case and show what would be done, but write nothing",
    )
    parser.add_argument(
        "--skip-bad", action="store_true", help="convert the other cases even if some are refused"
    )
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="how many cases to convert at once (default: one for each core, up to 4)",
    )

    selection_group = parser.add_argument_group(
        "labels and scans (you can repeat all but the -file options)"
    )
    for option, metavar, help_text in (
        ("--label", "NAME=ROI[,ROI…]", "set a label; A,B takes either ROI, and A+B merges both"),
        ("--ignore-roi", "ROI", "leave out this ROI, mask value or file on purpose"),
        ("--allow-missing", "LABEL", "accept cases in which this organ is truly absent"),
        ("--series", "[CASE=]PATTERN", "pick a scan by its series number or a part of its name"),
        ("--annotation", "[CASE=]PATTERN", "pick annotation files by a part of their name"),
        ("--channel", "NAME=PATTERN[,…]", "use the matching scan as an input channel"),
        ("--spacing", "CASE=X,Y,Z", "give a case's true spacing in mm"),
    ):
        selection_group.add_argument(
            option, action="append", default=[], metavar=metavar, help=help_text
        )
    for option in ("--label", "--spacing"):
        selection_group.add_argument(
            f"{option}-file",
            type=Path,
            metavar="FILE",
            help=f"a text file with one {option} per line",
        )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing _sources.csv, even if you edited it",
    )
    parser.add_argument(
        "--trust-positions",
        action="store_true",
        help="accept scans in different DICOM frames of reference, if you know that they are "
        "aligned",
    )
    parser.add_argument(
        "--keep-pet-units",
        action="store_true",
        help="write PET series with their stored values, such as Bq/ml, instead of as SUV",
    )

    folds = parser.add_argument_group("folds")
    folds.add_argument(
        "--test-fraction",
        type=float,
        metavar="F",
        help="the fraction of patients to hold out as a test set, such as 0.2 (default: 0, "
        "or with --add the data set's fraction)",
    )
    folds.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the random seed for the folds and the test set (default: 0)",
    )
    folds.add_argument(
        "--patient-pattern",
        metavar="REGEX",
        help="a regular expression for the part of a case's name that identifies the patient",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.dataset_conversion import Options, convert
    from nnunet_sunetpp.dataset_conversion.request import read_assignments

    spacings = read_assignments("--spacing", options.spacing, options.spacing_file)
    request = Options(
        name=options.name,
        labels=read_assignments("--label", options.label, options.label_file),
        ignore_rois=options.ignore_roi,
        allow_missing=options.allow_missing,
        series=options.series,
        annotations=options.annotation,
        channels=read_assignments("--channel", options.channel),
        trust_positions=options.trust_positions,
        keep_pet_units=options.keep_pet_units,
        spacings_mm={case: _parse_spacing(case, sizes) for case, sizes in spacings.items()},
        patient_pattern=options.patient_pattern,
        test_fraction=options.test_fraction,
        seed=options.seed,
        skip_bad=options.skip_bad,
        dry_run=options.dry_run,
        workers=options.workers,
        overwrite=options.overwrite,
        add=options.add,
        partial=options.partial,
        accept_unreviewed=options.accept_unreviewed,
    )
    conversion = convert(
        options.kind, options.source, options.d, request, progress=options.progress
    )
    _print_conversion(conversion, options)
    is_empty = not (
        conversion.labelled or conversion.unchanged or (options.add and conversion.summaries)
    )
    return int(is_empty or bool(conversion.refused and not options.skip_bad))


def _parse_spacing(case: str, sizes: list[str]) -> list[float]:
    try:
        return [float(size) for size in sizes]
    except ValueError:
        raise SunetppError(
            f"The spacing of {case} must be three numbers, as in {case}=0.7,0.7,2.5."
        ) from None


def _print_conversion(conversion: "Conversion", options: Namespace) -> None:
    for outcome in (*conversion.unchanged, *conversion.outcomes):
        if outcome.summary or outcome.error_message:
            print(outcome)
    for message in conversion.skip_messages:
        print(f"Left out: {message}")
    for warning in conversion.warnings:
        print(f"Warning: {warning}")
    counts = f"{len(conversion.summaries)} cases, and {len(conversion.refused)} refused"
    if options.add:
        statuses = [outcome.status for outcome in conversion.outcomes if outcome.summary]
        counts = (
            f"{statuses.count('new')} new cases and {statuses.count('corrected')} corrections, "
            f"with {len(conversion.unchanged)} unchanged and {len(conversion.refused)} refused"
        )
    if options.dry_run:
        print(f"Dry run, so nothing was written. {conversion.folder} would get {counts}.")
        return
    if not conversion.summaries:
        print(f"{conversion.folder} stays at version v{conversion.version}: {counts}.")
        return
    version = f"version v{conversion.version} of " * options.add
    print(f"Wrote {version}{conversion.folder}: {counts}.")
    print(f"Check the result in {conversion.page}")
    print(f"Keep this file private, because it identifies the patients: {conversion.source_table}")
    print(f"To train and compare models, type: sunetpp crossval {options.d}")
