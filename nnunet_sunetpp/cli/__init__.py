"""The ``sunetpp`` command. Each subcommand imports its heavy libraries only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from nnunet_sunetpp import __version__
from nnunet_sunetpp.cli import (
    compare,
    convert,
    crossval,
    demo,
    doctor,
    evaluate,
    examples,
    explain,
    export,
    info,
    pack,
    predict,
)
from nnunet_sunetpp.errors import SunetppError


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status. ``SunetppError`` is printed, or raised if ``arguments`` is given."""
    try:
        return _run_subcommand(_build_parser().parse_args(arguments))
    except SunetppError as error:
        if arguments is not None:
            raise
        print(error, file=sys.stderr)
        return 1


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sunetpp", description="SUNet++ and MFP-Net for nnU-Net v2. For research use."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    setup_commands = (doctor, demo, examples)
    model_commands = (predict, pack, info, export, explain)
    for command in (*setup_commands, convert, crossval, compare, evaluate, *model_commands):
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _run_subcommand(options: argparse.Namespace) -> int:
    from nnunet_sunetpp.cli.terminal import Terminal
    from nnunet_sunetpp.utils.installation import require_full_install
    from nnunet_sunetpp.utils.reporting import log

    terminal, level = Terminal(), log.level
    options.progress = terminal.update_progress
    log.addHandler(terminal)
    log.setLevel("DEBUG")
    try:
        with require_full_install("This command"):
            return options.run(options)
    except BrokenPipeError:  # The process that reads stdout, such as head, closed the pipe.
        return 1
    except OSError as error:
        from nnunet_sunetpp.utils.atomic import format_os_error

        action = f"use {error.filename}" if error.filename else "read or write a file"
        raise SunetppError(f"Cannot {action}: {format_os_error(error)}") from error
    finally:
        log.removeHandler(terminal)
        log.setLevel(level)
        terminal.close()
