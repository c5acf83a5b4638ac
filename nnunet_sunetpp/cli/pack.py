"""Pack trained models into one file, which predicts without torch and holds no patient data."""

from argparse import ArgumentParser, Namespace

from nnunet_sunetpp.cli import shared_options


def add_arguments(parser: ArgumentParser) -> None:
    shared_options.add_models_argument(
        parser,
        "MODEL_DIR",
        "the directory of a trained model; several models are packed as an ensemble",
    )
    shared_options.add_output_argument(parser, "FILE", "the file to write, such as liver.sunetpp")
    parser.add_argument(
        "-f",
        "--folds",
        nargs="+",
        metavar="K",
        help="the folds to pack (default: all finished folds)",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="compute in 8-bit integers, which is faster and smaller; this needs the raw training "
        "data, and is refused if it costs accuracy",
    )
    parser.add_argument(
        "--int8-cases",
        type=int,
        default=10,
        metavar="N",
        help="measure that cost on at most N validation cases of each fold (default: 10)",
    )
    parser.add_argument(
        "--orientation",
        metavar="CODE",
        help="the orientation of the training scans, such as RAS, if the model does not record it",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    shared_options.add_postprocessing_arguments(parser)


def run(options: Namespace) -> int:
    from nnunet_sunetpp.inference.packing import pack

    card = pack(
        options.models,
        options.output,
        int8=options.int8,
        int8_cases=options.int8_cases,
        folds=options.folds,
        orientation=options.orientation,
        overwrite=options.overwrite,
        progress=options.progress,
        **shared_options.get_postprocessing_options(options),
    )
    print(card)
    return 0
