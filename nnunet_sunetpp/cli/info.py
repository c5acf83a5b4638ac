"""Check a packed model's file, and print its model card."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a file that sunetpp pack wrote")


def run(options: Namespace) -> int:
    from nnunet_sunetpp.inference.model_card import info

    print(info(options.file))
    return 0
