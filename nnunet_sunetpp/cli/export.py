"""Convert a label map to an RTSTRUCT or a DICOM SEG that belongs to its scan."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "mask",
        type=Path,
        metavar="MASK",
        help="the label map, as a NIfTI, NRRD, MetaImage or Analyze file",
    )
    parser.add_argument(
        "--series",
        type=Path,
        required=True,
        metavar="DICOM_DIR",
        help="the DICOM directory of the scan; it is never changed",
    )
    parser.add_argument(
        "--format",
        choices=("rtstruct", "seg"),
        required=True,
        help="rtstruct for an RT Structure Set, or seg for a DICOM Segmentation",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the DICOM file to write"
    )
    parser.add_argument(
        "--pick",
        metavar="PATTERN",
        help="choose one of several series, by its number or a part of its name",
    )
    parser.add_argument(
        "-m",
        "--model",
        "--dataset-json",
        dest="names",
        type=Path,
        metavar="PATH",
        help="a model directory or dataset.json with the labels (default: the one beside MASK)",
    )
    parser.add_argument(
        "--algorithm-type",
        type=str.upper,
        choices=("AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"),
        help="how the mask was made (default: AUTOMATIC for an unchanged result of predict, "
        "otherwise SEMIAUTOMATIC)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that you made or edited yourself",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.inference.export import export

    result = export(
        options.mask,
        options.series,
        options.format,
        options.output,
        names=options.names,
        pick=options.pick,
        overwrite=options.overwrite,
        algorithm_type=options.algorithm_type,
    )
    for warning in result.remarks:
        print(f"Note: {warning}")
    names = ", ".join(s.clinical_name or s.name for s in result.structures)
    print(f"Wrote {options.output} for {result.series}: {names}.")
    print(f"It is marked as {result.algorithm_type} and unapproved.")
    return 0
