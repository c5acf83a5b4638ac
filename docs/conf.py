"""Sphinx's configuration. ``make docs`` builds the site."""

import re
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from io import StringIO
from textwrap import indent
from typing import Any

from nnunet_sunetpp import __version__, cli
from nnunet_sunetpp.settings import Settings

project = "nnunet-sunetpp"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
default_role = "literal"
napoleon_use_ivar = True
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 88

_FENCED_CODE = re.compile(r"^( *)```python\n(.*?)\n *```", re.DOTALL | re.MULTILINE)


def _convert_fenced_code(*arguments: Any) -> None:
    """Docstrings fence their examples as Markdown does, which editors display and Sphinx cannot."""
    lines = arguments[-1]
    lines[:] = _FENCED_CODE.sub(
        lambda code: f"\n{code[1]}.. code-block:: python\n\n{indent(code[2], '   ')}\n",
        "\n".join(lines),
    ).split("\n")


def _capture_help(*command: str) -> str:
    with redirect_stdout(StringIO()) as output, suppress(SystemExit):
        cli.main([*command, "--help"])
    return output.getvalue()


def format_command_reference() -> str:
    """Return a Markdown section with the ``--help`` text of each subcommand."""
    commands = re.findall(r"^ {4}([a-z]+)\b", _capture_help(), re.MULTILINE)
    return "\n".join(f"## {name}\n\n```text\n{_capture_help(name)}```\n" for name in commands)


def format_settings_reference() -> str:
    """Return a Markdown table with one row for each field of ``Settings``."""
    rows = ["| Name | Group | Default | Description |", "| --- | --- | --- | --- |"]
    for field in fields(Settings):
        default = "By trainer" if field.default is None else f"`{str(field.default).lower()}`"
        group, description = field.metadata["group"], field.metadata["help_text"]
        group = "recipe" if group == "loss" else group  # "loss" marks trainer-specific settings.
        rows.append(f"| `{field.name}` | {group} | {default} | {description} |")
    return "\n".join(rows)


def _insert_generated_reference(app: Any, page_name: str, source: list[str]) -> None:
    generators = {"commands": format_command_reference, "settings": format_settings_reference}
    source[0] = re.sub(r"<!-- generated: (\w+) -->", lambda m: generators[m[1]](), source[0])


def setup(app: Any) -> None:
    app.connect("source-read", _insert_generated_reference)
    app.connect("autodoc-process-docstring", _convert_fenced_code)
