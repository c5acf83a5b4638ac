"""Reads the examples in the manual's pages."""

import re
from pathlib import Path

PROJECT = Path(__file__).parent.parent
DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", *sorted(DOCS.rglob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_shell_lines(page):
    return "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
