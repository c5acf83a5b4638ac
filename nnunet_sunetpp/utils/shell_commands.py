"""Formats the commands that messages print, so that a POSIX shell reads them unchanged."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from nnunet_sunetpp.settings import get_variable_name, serialize_value


def format_command(arguments: Iterable[object], settings: Mapping[str, Any] | None = None) -> str:
    """Quote `arguments`, and put `settings` before them as variables.

    >>> format_command(["sunetpp", "crossval", 3], {"encoder_weights": "my weights.pth"})
    "SUNETPP_ENCODER_WEIGHTS='my weights.pth' sunetpp crossval 3"
    """
    variables = [
        f"{get_variable_name(name)}={shlex.quote(serialize_value(value))}"
        for name, value in (settings or {}).items()
    ]
    return " ".join([*variables, shlex.join(map(str, arguments))])
