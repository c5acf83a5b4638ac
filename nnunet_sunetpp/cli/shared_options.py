"""Options that several subcommands share: paths, test sets, post-processing and scans."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError


def add_models_argument(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument(
        "-m",
        "--models",
        nargs="+",
        action="extend",
        type=Path,
        required=True,
        metavar=metavar,
        help=help_text,
    )


def add_input_argument(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument(
        "-i", "--input", nargs="+", type=Path, required=True, metavar=metavar, help=help_text
    )


def add_output_argument(
    parser: ArgumentParser, metavar: str, help_text: str, default: Path | None = None
) -> None:
    """The option is required unless it has a ``default``."""
    presence: Any = {"required": True} if default is None else {"default": default}
    parser.add_argument("-o", "--output", type=Path, metavar=metavar, help=help_text, **presence)


def add_test_set_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--test-set",
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="an external cohort, with images and labels as in nnUNet_raw; can be repeated",
    )


def parse_test_sets(options: Namespace) -> dict[str, str]:
    directories: dict[str, str] = {}
    for text in options.test_set:
        name, _, directory = text.partition("=")
        if not name or not directory:
            raise SunetppError(f"--test-set takes NAME=DIR, such as hospital-b=data/b, not {text}.")
        if directories.setdefault(name, directory) != directory:
            raise SunetppError(
                f"Two test sets are named {name}. Give each --test-set a unique NAME."
            )
    return directories


def add_postprocessing_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("post-processing")
    group.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="label a voxel if a foreground label's probability reaches P; default: take the most "
        "probable label",
    )
    group.add_argument(
        "--postprocessing",
        type=Path,
        metavar="FILE",
        help="apply this postprocessing.json or postprocessing.pkl from nnU-Net",
    )
    group.add_argument(
        "--keep-largest",
        nargs="*",
        metavar="LABEL",
        help="keep only the largest connected component of each of these labels",
    )
    group.add_argument(
        "--min-volume",
        type=float,
        metavar="ML",
        help="remove connected components smaller than this volume in ml",
    )


def get_postprocessing_options(options: Namespace) -> dict[str, Any]:
    names = ("threshold", "postprocessing", "keep_largest")
    return {name: getattr(options, name) for name in names} | {"min_volume_ml": options.min_volume}


def add_scan_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="D",
        help="cpu, cuda, cuda:N or mps (default: cuda if it is available, otherwise cpu)",
    )
    group = parser.add_argument_group("scans")
    group.add_argument(
        "--series", metavar="PATTERN", help="choose a series by its number or a part of its name"
    )
    group.add_argument(
        "--channel",
        action="append",
        default=[],
        metavar="NAME=PATTERN",
        help="choose the series or file for one of several channels, by a number or a word",
    )
    group.add_argument(
        "--orientation",
        metavar="CODE",
        help="the orientation of the training scans, such as RAS, if the model does not record it",
    )
    group.add_argument(
        "--trust-modality",
        action="store_true",
        help="accept a scan even if its modality seems to differ from the model's",
    )
    group.add_argument(
        "--trust-positions",
        action="store_true",
        help="accept scans in different DICOM frames of reference, if you know that they are "
        "aligned",
    )


def parse_scan_options(options: Namespace) -> dict[str, Any]:
    channels = [[part.strip() for part in text.partition("=")[::2]] for text in options.channel]
    if not all(name and pattern for name, pattern in channels):
        raise SunetppError("--channel takes NAME=PATTERN, as in --channel T2=t2_tse.")
    names = ("device", "series", "orientation", "trust_modality", "trust_positions")
    return {name: getattr(options, name) for name in names} | {"channels": dict(channels)}
