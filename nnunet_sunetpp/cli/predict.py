"""Segment volume files or DICOM series, with one model or several."""

import atexit
import gc
from argparse import ArgumentParser, Namespace
from collections import Counter

from nnunet_sunetpp.cli import shared_options


def add_arguments(parser: ArgumentParser) -> None:
    shared_options.add_models_argument(
        parser,
        "MODEL",
        "the directory of a trained model, or a .sunetpp file; several models are used as an "
        "ensemble",
    )
    shared_options.add_input_argument(
        parser, "INPUT", "volume files, or directories of volume files or DICOM series"
    )
    shared_options.add_output_argument(parser, "DIR", "the output directory")
    parser.add_argument(
        "-f",
        "--folds",
        nargs="+",
        metavar="K",
        help="the folds to use (default: all finished folds)",
    )
    parser.add_argument(
        "--fast",
        action="store_true",
        help="run the full ensemble only near slices where a first pass finds something; this "
        "can miss lesions",
    )
    parser.add_argument(
        "--fastest",
        action="store_true",
        help="use one fold without mirroring; this is less accurate",
    )
    parser.add_argument(
        "--no-mirroring",
        action="store_true",
        help="turn off test-time mirroring, so the network runs once instead of four times",
    )
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the floating-point precision (default: auto, which suits the device and the model)",
    )
    shared_options.add_scan_arguments(parser)
    shared_options.add_postprocessing_arguments(parser)
    results = parser.add_argument_group("results")
    results.add_argument(
        "--format",
        nargs="+",
        action="extend",
        choices=("nifti", "rtstruct", "seg"),
        help="the formats to write (default: nifti, or the format of a model trained on PNG, BMP "
        "or TIFF); rtstruct and seg need DICOM input",
    )
    results.add_argument(
        "--findings",
        action="store_true",
        help="write a table of each scan's findings, with their sizes",
    )
    results.add_argument(
        "--overlay", action="store_true", help="write a picture of each scan with its mask"
    )
    results.add_argument(
        "--probabilities", action="store_true", help="write each label's probabilities as NIfTI"
    )
    results.add_argument(
        "--overwrite", action="store_true", help="replace existing results, even if you edited them"
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.inference.options import Options
    from nnunet_sunetpp.inference.predict import predict
    from nnunet_sunetpp.utils.allocator import reuse_freed_memory

    request = Options(
        folds=options.folds,
        mirroring=not options.no_mirroring,
        fast=options.fast,
        fastest=options.fastest,
        precision=options.precision,
        formats=options.format,
        findings=options.findings,
        overlay=options.overlay,
        probabilities=options.probabilities,
        overwrite=options.overwrite,
        **shared_options.get_postprocessing_options(options),
        **shared_options.parse_scan_options(options),
    )
    reuse_freed_memory(include_large_blocks=False)
    # Skip the garbage collection at exit, which takes a fifth of the time for a small scan.
    atexit.register(gc.freeze)
    results = predict(
        options.models, options.input, options.output, request, progress=options.progress
    )
    for result in results:
        if result.remarks and result.status != "failed":  # Failures are already logged.
            print(f"{result.case}: {' '.join(result.remarks)}")
    if flagged_results := [result for result in results if result.warnings]:
        for result in flagged_results:
            print(f"{result.case}: CHECK. {' '.join(result.warnings)}")
        print(
            f"{len(flagged_results)} result(s) should be checked. review.csv lists the worst first."
        )
    counts = Counter(result.status for result in results)
    print(
        f"{counts['predicted']} predicted, {counts['skipped']} finished before, and "
        f"{counts['failed']} failed. The results are in {options.output}"
    )
    return int(counts["failed"] > 0)
