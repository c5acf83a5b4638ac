"""Compare a data set's finished runs, and write a report and its tables."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from nnunet_sunetpp.cli.shared_options import add_test_set_argument, parse_test_sets


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="ID", help="the ID of the data set, such as 3")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="the output directory (default: comparison, in the data set's results directory)",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="NAME",
        help="the models to compare (default: all finished runs)",
    )
    parser.add_argument(
        "--folds",
        nargs="+",
        type=int,
        metavar="K",
        help="the folds to compare (default: all finished folds)",
    )
    parser.add_argument("--seeds", nargs="+", type=int, metavar="S", help="default: all finished")
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="test each model against this one only; default: all pairs",
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="MODEL=TEXT",
        help="show a model under this name in the report; you can repeat this option",
    )
    add_test_set_argument(parser)
    parser.add_argument(
        "--best-fold", action="store_true", help="add a row for each model's best fold alone"
    )
    parser.add_argument(
        "--allow-unequal",
        action="store_true",
        help="write the report even if the comparison is unfair; the report then says so",
    )
    parser.add_argument(
        "--no-ensembles", action="store_true", help="compare single models only, and no ensembles"
    )
    parser.add_argument(
        "--no-pictures",
        action="store_true",
        help="leave the pictures of scans and the 3D surfaces out of the report",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=SUPPRESS,
        metavar="MM",
        help="the tolerance of the normalised surface Dice, in mm or pixels (default: 2)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that you made or edited yourself",
    )


def run(options: Namespace) -> int:
    from nnunet_sunetpp.evaluation.scores import DEFAULT_TOLERANCE_MM
    from nnunet_sunetpp.experiments.compare import compare
    from nnunet_sunetpp.experiments.compare.presentation import parse_names
    from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison

    comparison, report_path = compare(
        options.dataset,
        options.output,
        models=options.models,
        folds=options.folds,
        seeds=options.seeds,
        baseline=options.baseline,
        names=parse_names(options.name),
        test_sets=parse_test_sets(options),
        best_fold=options.best_fold,
        allow_unequal=options.allow_unequal,
        ensembles=not options.no_ensembles,
        pictures=not options.no_pictures,
        tolerance_mm=getattr(options, "tolerance", DEFAULT_TOLERANCE_MM),
        overwrite=options.overwrite,
        progress=options.progress,
    )
    print(summarize_comparison(comparison).as_text())
    print(f"The report is {report_path}")
    return 0
