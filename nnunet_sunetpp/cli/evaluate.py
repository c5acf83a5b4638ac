"""Score predicted masks from any tool by overlap, surface distance and lesions found."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "references",
        type=Path,
        metavar="REFERENCE_DIR",
        help="the directory of reference masks, RTSTRUCT or SEG files",
    )
    parser.add_argument(
        "predictions",
        type=Path,
        metavar="PREDICTION_DIR",
        help="the directory of predicted masks, with the same case names",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--scans",
        type=Path,
        metavar="DIR",
        help="the DICOM scans of the RTSTRUCT or SEG files (default: those beside them)",
    )
    parser.add_argument(
        "--roi",
        action="append",
        default=[],
        metavar="LABEL=NAME,...",
        help="other names of a label's structure in RTSTRUCT or SEG files, where * is a wildcard",
    )
    parser.add_argument(
        "--labels",
        nargs="+",
        default=[],
        metavar="VALUE",
        help="score only these labels or regions, such as 2 or 1+2",
    )
    parser.add_argument(
        "--dataset-json",
        type=Path,
        metavar="FILE",
        help="the file that names the labels (default: the dataset.json beside the masks)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=SUPPRESS,
        metavar="MM",
        help="the tolerance of the normalised surface Dice, in mm or pixels (default: 2)",
    )
    parser.add_argument(
        "--predicted-only", action="store_true", help="leave out cases without a prediction"
    )
    parser.add_argument(
        "--probabilities",
        type=Path,
        metavar="DIR",
        help="a directory of .npz files or probability maps for the FROC curve (default: those "
        "beside the masks)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that you made or edited yourself",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.dataset_conversion.request import read_assignments
    from nnunet_sunetpp.evaluation.scores import DEFAULT_TOLERANCE_MM, SCORE_NAMES
    from nnunet_sunetpp.evaluation.units import rename_unit
    from nnunet_sunetpp.experiments.evaluate import evaluate

    summary = evaluate(
        options.references,
        options.predictions,
        options.output,
        labels=options.labels,
        dataset_json=options.dataset_json,
        tolerance_mm=getattr(options, "tolerance", DEFAULT_TOLERANCE_MM),
        predicted_only=options.predicted_only,
        probabilities=options.probabilities,
        overwrite=options.overwrite,
        scans=options.scans,
        rois=read_assignments("--roi", options.roi),
        progress=options.progress,
    )
    names = [rename_unit(name, summary["length_unit"]) for name in (*SCORE_NAMES, "apl_mm")]
    rows = [["label", "n", *names, "lesion_recall"]]
    for label in summary["labels"].values():
        means = [label[name]["mean"] for name in names]
        recall = label["lesions"]["any_overlap"]["recall"]
        rows.append([label["name"], str(label["dice"]["n"]), *map(_format_score, [*means, recall])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.rjust, row, widths)))
    if label_mapping := summary.get("prediction_labels"):
        pairs = ", ".join(
            f"{predicted_value} as {reference_value}"
            for reference_value, predicted_value in label_mapping.items()
        )
        print(f"Labels were matched by name. Predicted values were scored as follows: {pairs}.")
    print(f"Each mean is over the n of {summary['cases']} cases whose reference holds the label.")
    if "froc" in summary:
        print(f"Recall at equal false positives is in {options.output / 'tables' / 'froc.csv'}")
    print(f"The definitions and all other scores are in {options.output / 'summary.json'}")
    return 0


def _format_score(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}"
