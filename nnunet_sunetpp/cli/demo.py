"""Convert synthetic liver lesions, cross-validate three models on them, and write the report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnunet_sunetpp.cli.shared_options import add_output_argument


def add_arguments(parser: ArgumentParser) -> None:
    add_output_argument(parser, "DIR", "the output directory (default: demo)", Path("demo"))
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda", "mps"),
        help="the device (default: cuda if it is available, otherwise cpu)",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
    from nnunet_sunetpp.experiments.demo import run_demo

    comparison, report_path = run_demo(options.output, options.device, progress=options.progress)
    print(summarize_comparison(comparison).as_text())
    print(
        f"These scans are synthetic, and say nothing about real ones. The report is {report_path}"
    )
    return 0
