"""Versions with known vulnerabilities in model loading are not accepted."""

import runpy
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import pytest
import setuptools
from packaging.requirements import Requirement

from nnunet_sunetpp import diagnosis

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("name", "unsafe_version", "safe_version"),
    [("torch", "2.9.1", "2.10.0+cpu"), ("onnxruntime", "1.24.0", "1.24.1")],
)
def test_doctor_reports_unsafe_version(name, unsafe_version, safe_version, monkeypatch):
    configuration = ConfigParser()
    configuration.read(ROOT / "setup.cfg", encoding="utf-8")
    requirements = configuration["options"]["install_requires"].split()
    (requirement,) = (line for line in requirements if Requirement(line).name == name)
    monkeypatch.setattr(metadata, "requires", lambda _: [requirement])
    monkeypatch.setattr(diagnosis, "is_light", lambda: True)
    for version, expected_level in ((unsafe_version, "PROBLEM"), (safe_version, "ok")):
        monkeypatch.setattr(metadata, "version", lambda _, version=version: version)
        (check,) = (check for check in diagnosis.diagnose() if check.subject == name)
        assert check.level == expected_level


def test_light_install_requires_safe_onnxruntime(monkeypatch):
    arguments = {}
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path(str(ROOT / "light/setup.py"))
    specifiers = {r.name: r.specifier for r in map(Requirement, arguments["install_requires"])}
    assert list(specifiers["onnxruntime"].filter(["1.24.0", "1.24.1"])) == ["1.24.1"]
