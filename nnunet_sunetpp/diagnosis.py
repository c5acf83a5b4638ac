"""Checks whether this environment can train: versions, directories, device and class look-up."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.lookup_hook import EXTENSIONS
from nnunet_sunetpp.settings import get_variable_name, read_environment_overrides
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES, RAW_VARIABLE, is_light

_REINSTALL_HINT = "in the nnunet-sunetpp folder, type: pip install --force-reinstall --no-deps ."

_LOOKUP_SCRIPT = """
import importlib, sys
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class as find
for package, name in zip(sys.argv[1::2], sys.argv[2::2]):
    if find(importlib.import_module(package).__path__[0], name, package):
        print(name)
"""


@dataclass(frozen=True)
class Check:
    level: Literal["ok", "note", "PROBLEM"]
    subject: str
    detail: str
    fix: str = ""


def diagnose() -> list[Check]:
    """Everything that ``sunetpp doctor`` prints."""
    if is_light():
        return [
            *_check_versions(),
            Check("note", "Install", "light, so only packed models can predict"),
        ]
    return [
        *_check_versions(),
        *_check_directories(),
        *_check_setting_variables(),
        _check_device(),
        *_check_class_lookup(),
    ]


def _check_versions() -> Iterator[Check]:
    yield Check("ok", "Python", platform.python_version())
    yield Check("ok", "nnunet-sunetpp", __version__)
    for requirement in map(Requirement, metadata.requires("nnunet-sunetpp") or ()):
        if requirement.marker:
            continue
        fix = f'pip install "{requirement}"'
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            yield Check("PROBLEM", requirement.name, "not installed", fix)
            continue
        if requirement.specifier.contains(version, prereleases=True):
            yield Check("ok", requirement.name, version)
        else:
            yield Check("PROBLEM", requirement.name, f"{version} is not supported", fix)


def _check_directories() -> Iterator[Check]:
    for variable in DIRECTORY_VARIABLES:
        value = os.environ.get(variable)
        if not value:
            yield Check("PROBLEM", variable, "not set", f'export {variable}="$HOME/{variable}"')
        elif not Path(value).is_dir():
            yield Check("PROBLEM", variable, f"{value} is not a folder", f'mkdir -p "${variable}"')
        elif not os.access(value, os.W_OK):
            # Raw data is only read, unless a data set is to be converted into it.
            level: Literal["note", "PROBLEM"] = "note" if variable == RAW_VARIABLE else "PROBLEM"
            yield Check(level, variable, f"{value} is read-only", f'chmod u+w "${variable}"')
        else:
            free_gb = shutil.disk_usage(value).free / 1e9
            yield Check("ok", variable, f"{value} ({free_gb:.0f} GB free)")


def _check_setting_variables() -> Iterator[Check]:
    try:
        overrides = read_environment_overrides()
    except SunetppError as error:
        yield Check("PROBLEM", "Settings", "a SUNETPP_ variable is wrong", str(error))
        return
    for name, value in overrides.items():
        yield Check("note", get_variable_name(name), f"{value} overrides the plans in training")


def _check_device() -> Check:
    try:
        import torch

        from nnunet_sunetpp.networks.precision import get_compute_types
    except (ImportError, OSError) as error:
        fix = "pip install --force-reinstall torch"
        return Check("PROBLEM", "Device", f"torch does not load: {error}", fix)
    if torch.cuda.is_available():
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        names = (f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in gpus)
        return Check("ok", "Device", ", ".join(names))
    remedy = (
        "check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        if torch.version.cuda
        else "install a CUDA build of torch"
    )
    cpu_type = str(get_compute_types("auto")["cpu"]).removeprefix("torch.")
    return Check(
        "note",
        "Device",
        f"no CUDA device; {os.cpu_count()} CPU cores, computing in {cpu_type}",
        f"add -device cpu to nnU-Net's commands. If the machine has a GPU, {remedy}.",
    )


def _check_class_lookup() -> Iterator[Check]:
    """Look up each class in a new interpreter, as each nnU-Net command and worker does."""
    pairs = [(package, name) for package, names in EXTENSIONS.items() for name in names]
    arguments = [argument for pair in pairs for argument in pair]
    result = subprocess.run(
        [sys.executable, "-P", "-c", _LOOKUP_SCRIPT, *arguments], capture_output=True, text=True
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        fix = "repair the package that this error names; pip check may show what is wrong."
        yield Check("PROBLEM", "nnU-Net's look-up", cause, fix)
        return
    for _, name in pairs:
        if name in result.stdout.split():
            yield Check("ok", name, "found by nnU-Net")
        else:
            yield Check(
                "PROBLEM", name, "not found: nnunet_sunetpp.pth did not run", _REINSTALL_HINT
            )
