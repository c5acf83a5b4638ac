"""Write small synthetic DICOM scans with contours, to follow the tutorial with."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnunet_sunetpp.cli.shared_options import add_output_argument


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "the directory for scans/ and new_scans/ (default: the current directory)"
    add_output_argument(parser, "DIR", help_text, Path())


def run(options: Namespace) -> int:
    from nnunet_sunetpp.dataset_conversion.example_scans import (
        ANNOTATED_PATIENT_COUNT,
        NEW_PATIENT_COUNT,
        write_example_scans,
    )

    output_directory = options.output
    write_example_scans(output_directory)
    print(
        f"Wrote {ANNOTATED_PATIENT_COUNT} synthetic patients with contours to "
        f"{output_directory / 'scans'}"
    )
    print(
        f"Wrote {NEW_PATIENT_COUNT} synthetic patients without contours to "
        f"{output_directory / 'new_scans'}"
    )
    return 0
