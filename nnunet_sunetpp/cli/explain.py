"""Draw what a model used for one slice: neighbouring slices, attention and feature maps."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnunet_sunetpp.cli import shared_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        type=Path,
        required=True,
        metavar="MODEL_DIR",
        help="the directory of a trained 2D model",
    )
    shared_options.add_input_argument(
        parser, "IMAGE", "one scan, as a DICOM directory or a volume file for each channel"
    )
    shared_options.add_output_argument(parser, "DIR", "the output directory")
    parser.add_argument(
        "--slice",
        type=int,
        metavar="N",
        help="the slice to explain, counted from 0 (default: the one with the most of the label)",
    )
    parser.add_argument("--label", metavar="NAME", help="the label to explain (default: any label)")
    parser.add_argument(
        "--nodes",
        nargs="+",
        default=[],
        metavar="A_B",
        help="the feature maps to draw: ROW_COLUMN for SUNet++, or FROM_TO for an MFP-Net branch",
    )
    parser.add_argument("--fold", metavar="K", help="the fold to use (default: the first)")
    shared_options.add_scan_arguments(parser)
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that you made or edited yourself",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.inference.explain import explain
    from nnunet_sunetpp.inference.options import Options

    record = explain(
        options.model,
        options.input,
        options.output,
        slice_index=options.slice,
        label=options.label,
        nodes=options.nodes,
        fold=options.fold,
        options=Options(overwrite=options.overwrite, **shared_options.parse_scan_options(options)),
    )
    for warning in record["remarks"]:
        print(f"Note: {warning}")
    print(f"The {record['plane']} slice {record['slice']} is drawn in {options.output}")
    return 0
