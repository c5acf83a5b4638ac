"""Train several models on the same five folds and budget, and name the best choice."""

import shlex
import sys
from argparse import ArgumentParser, Namespace

from nnunet_sunetpp.cli.shared_options import add_test_set_argument, parse_test_sets
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import CATALOGUE, DEFAULT_MODELS, parse_assignment


def add_arguments(parser: ArgumentParser) -> None:
    other_models = [name for name in CATALOGUE if name not in DEFAULT_MODELS]
    parser.epilog = (
        f"Start with sunetpp-tuned, the recommended model, which downloads its encoder's weights "
        f"once. Add nnunet-2d, which is standard nnU-Net, as the baseline. sunetpp and mfpnet are "
        f"the two published networks with nnU-Net's recipe. For ablations and other comparisons, "
        f"there are {', '.join(other_models)}, and any TRAINER__PLANS__CONFIGURATION. Settings "
        f"may follow a model's name, as in sunetpp:slices=3:width=16."
    )
    parser.add_argument("dataset", metavar="ID", help="the ID of the data set, such as 3")
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="NAME",
        help=f"the models to train (default: {' '.join(DEFAULT_MODELS)})",
    )
    parser.add_argument(
        "--folds",
        nargs="+",
        type=int,
        metavar="K",
        help="the folds to train, such as 0 1 (default: all)",
    )
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="SETTING=A,B…",
        help="train one model for each value of a setting; you can repeat this option",
    )
    parser.add_argument(
        "--pretrained",
        nargs="?",
        const=True,
        metavar="MODEL",
        help="fine-tune from this trained model, which is a directory or a model of this data set "
        "(default: each model's previous version)",
    )
    add_test_set_argument(parser)
    parser.add_argument(
        "--replace",
        action="store_true",
        help="preprocess changed data again, and archive outdated folds; up-to-date folds stay",
    )
    parser.add_argument(
        "--prepare-only", action="store_true", help="plan and preprocess, but do not train"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="estimate the run's time from a few real steps of each model, and write no results",
    )
    parser.add_argument(
        "--no-ensembles",
        action="store_true",
        help="score no ensembles, which saves the disk space of the probabilities",
    )
    budget = parser.add_argument_group("budget, the same for every model")
    budget.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="the number of epochs (default: 1000; the tuned models choose their own)",
    )
    budget.add_argument(
        "--minutes",
        type=float,
        metavar="N",
        help="the training time of each fold, in place of --epochs",
    )
    budget.add_argument(
        "--iterations",
        type=int,
        metavar="N",
        help="the number of batches in an epoch (default: 250)",
    )
    budget.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="the batch size of 2D models (default: the one that nnU-Net plans)",
    )
    budget.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    budget.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        metavar="S",
        help="train each model once with each of these seeds, such as 0 1 2",
    )
    machine = parser.add_argument_group("machine")
    machine.add_argument(
        "--device", metavar="D", help="cpu, cuda, cuda:N or mps (default: all GPUs)"
    )
    machine.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="how many folds to train in parallel (default: one for each GPU)",
    )
    machine.add_argument(
        "--slurm",
        nargs="*",
        metavar="OPTION=VALUE",
        help="submit the folds to Slurm; sbatch options such as partition=gpu may follow",
    )


def run(options: Namespace) -> int:
    sweeps: dict[str, list[str]] = {}
    for name, values in map(parse_assignment, options.sweep):
        sweeps.setdefault(name, []).extend(values.split(","))
    budget_names = ("epochs", "minutes", "iterations", "batch_size", "seed")

    from nnunet_sunetpp.experiments.compare.comparison import build_comparison
    from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
    from nnunet_sunetpp.experiments.crossval import crossval

    outcome = crossval(
        options.dataset,
        options.models,
        folds=options.folds,
        seeds=options.seeds,
        settings={name: getattr(options, name) for name in budget_names},
        sweeps=sweeps,
        test_sets=parse_test_sets(options),
        pretrained=options.pretrained,
        device=options.device,
        at_once=options.jobs,
        slurm=None if options.slurm is None else dict(map(parse_assignment, options.slurm)),
        save_probabilities=not options.no_ensembles,
        replace=options.replace,
        prepare_only=options.prepare_only,
        dry_run=options.dry_run,
        progress=options.progress,
    )
    if outcome.estimate:
        print(outcome.estimate)
        return 0
    if options.prepare_only:
        print("The data is ready for training.")
        return 0
    for job, job_id in outcome.submitted.items():
        print(f"{job}: Slurm job {job_id}")
    if outcome.failures:
        failed = "\n".join(f"{job}: {reason}" for job, reason in outcome.failures.items())
        raise SunetppError(f"These jobs failed:\n{failed}\nRun the same command to retry them.")
    folds = ["--folds", *map(str, outcome.folds)] if options.folds else []
    command = ["sunetpp", "compare", options.dataset, "--models", *outcome.models, *folds]
    command += ["--seeds", *map(str, outcome.seeds)] if options.seeds else []
    command += ["--no-ensembles"] if options.no_ensembles else []
    if outcome.submitted:
        print(f"When the jobs have ended, type: {shlex.join(command)}")
        return 0
    try:
        comparison = build_comparison(
            options.dataset,
            outcome.models,
            outcome.folds,
            seeds=outcome.seeds if options.seeds else None,
            allow_unequal=True,
            ensembles=not options.no_ensembles,
            progress=options.progress,
        )
    except SunetppError as error:
        print(f"All folds are trained, but cannot be scored. {error}", file=sys.stderr)
        return 1
    print(summarize_comparison(comparison).as_text())
    unequal_option = ["--allow-unequal"] if comparison.problems else []
    print(f"For the report, type: {shlex.join([*command, *unequal_option])}")
    if comparison.dataset.version > 1:
        command = ["sunetpp", "compare", options.dataset, *folds]
        print(f"To compare it with the earlier versions, type: {shlex.join(command)}")
    return 0
