"""Checks the manual and the docstrings against the code. ``make docs`` checks the links."""

import ast
import dataclasses
import doctest
import importlib
import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_sunetpp import cli
from nnunet_sunetpp.dataset_conversion.example_scans import write_example_scans
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.settings import Settings
from tests.manual import DOCS, PAGES, PROJECT, read_code_blocks, read_shell_lines
from tests.test_architecture import TREES


def find_pages_with_code(language):
    return [page for page in PAGES if read_code_blocks(page, language)]


def get_page_name(page):
    return page.relative_to(PROJECT).as_posix()


@pytest.mark.parametrize("page", find_pages_with_code("sh"), ids=get_page_name)
def test_parser_accepts_every_documented_command(page):
    for line in read_shell_lines(page):
        if command := re.match(r"(?:\w+=\S+ +)*sunetpp (.*)", line):
            cli._build_parser().parse_args(shlex.split(command[1], comments=True))


@pytest.mark.parametrize("page", find_pages_with_code("python"), ids=get_page_name)
def test_python_examples_match_imported_signatures(page):
    nodes = list(ast.walk(ast.parse("".join(read_code_blocks(page, "python")))))
    imported = {
        alias.asname or alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nnunet_sunetpp")
        for alias in node.names
    }
    assert imported
    for call in nodes:
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in imported:
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(imported[call.func.id]).bind(*call.args, **keywords)


def run_examples(name):
    names = {}
    exec("".join(read_code_blocks(DOCS / name, "python")), names)
    return names


def test_network_examples_return_finite_logits():
    assert run_examples("networks.md")["logits"].isfinite().all()


def test_conversion_and_export_examples_write_expected_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    write_example_scans(tmp_path)
    conversion = run_examples("conversion.md")["conversion"]
    assert (len(conversion.summaries), conversion.refused) == (15, [])

    mask = Path(conversion.folder, "labelsTr/lesions_001.nii.gz").rename("mask.nii.gz")
    Path(conversion.folder, "dataset.json").rename("dataset.json")
    Path("scans/P01/CT").rename("scan")
    run_examples("export.md")
    exported = pydicom.dcmread("segments.dcm")
    assert exported.SegmentSequence[0].SegmentLabel == "lesion"
    assert exported.pixel_array.sum() == np.sum(sitk.GetArrayFromImage(sitk.ReadImage(mask))) > 0
    assert pydicom.dcmread("bone.dcm").StructureSetROISequence[0].ROIName == "Bone"


def test_examples_command_rejects_existing_directory(tmp_path):
    (tmp_path / "new_scans").mkdir()
    with pytest.raises(SunetppError, match="new_scans exists already"):
        cli.main(["examples", "-o", str(tmp_path)])
    assert [path.name for path in tmp_path.rglob("*")] == ["new_scans"]


@pytest.mark.parametrize("module", [name for name in TREES if ">>> " in ast.dump(TREES[name])])
def test_docstring_examples_pass(module):
    result = doctest.testmod(importlib.import_module(f"nnunet_sunetpp.{module}"))
    assert result.attempted > 0
    assert result.failed == 0


def test_settings_reference_lists_every_setting():
    table = runpy.run_path(DOCS / "conf.py")["format_settings_reference"]()
    names = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert names == [field.name for field in dataclasses.fields(Settings)]
    assert "| `epochs` | recipe | `1000` |" in table
    assert "<!-- generated: settings -->" in (DOCS / "settings.md").read_text(encoding="utf-8")


def test_command_reference_has_help_of_every_subcommand():
    reference = runpy.run_path(DOCS / "conf.py")["format_command_reference"]()
    modules = [module for module in vars(cli).values() if hasattr(module, "run")]
    expected = {module.__name__.rpartition(".")[2] for module in modules}
    assert set(re.findall(r"^usage: sunetpp (\w+)", reference, re.MULTILINE)) == expected
    assert "--int8-cases" in reference
    assert "<!-- generated: commands -->" in (DOCS / "commands.md").read_text(encoding="utf-8")
