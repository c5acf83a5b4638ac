"""Installs this project in new environments, which link to the dependencies of this one."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nnunetv2
import pytest

from tests.markers import mark_slow

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")

PROJECT = Path(__file__).parent.parent
PACKAGED_PATHS = ["nnunet_sunetpp", "trainers", "planners", "dataset_conversion"]
PACKAGED_PATHS += ["setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "nnunet_sunetpp.pth"]
PACKAGED_PATHS += ["README.md", "LICENSE"]

LOOKUP_PROGRAM = """
import nnunetv2
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class as find
package = "nnunetv2.preprocessing.normalization"
folder = nnunetv2.__path__[0] + "/preprocessing/normalization"
for name in ("ClippedZScoreNormalization", "ZScoreNormalization"):
    print(getattr(find(folder, name, package), "__module__", "missing").split(".")[0])
print(nnunetv2.__path__[0])
"""


def run_command(*command, cwd=None):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    for name in PACKAGED_PATHS:
        copy = shutil.copytree if (PROJECT / name).is_dir() else shutil.copy
        copy(PROJECT / name, directory / name)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run_command(*git, *arguments)
    return directory


@pytest.fixture(scope="module", params=["normal", *mark_slow("editable")])
def environment(request, tmp_path_factory):
    """A Python executable with a normal or editable install of nnU-Net, and nnU-Net's path."""
    root = tmp_path_factory.mktemp("environment")
    venv.create(root)
    python, (packages,) = root / "bin/python", root.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("nnunet", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    install_directory = packages if request.param == "normal" else root / "nnUNet"
    shutil.copytree(nnunetv2.__path__[0], install_directory / "nnunetv2")
    if request.param == "editable":
        (install_directory / "pyproject.toml").write_text(
            '[project]\nname = "nnunetv2"\nversion = "2.8.1"\n'
        )
        install_package(python, "-e", install_directory)
    return python, str(install_directory / "nnunetv2")


def install_package(python, *arguments):
    run_command(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *arguments)


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the source distribution, so that it is tested too."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, checkout)
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("method", ["wheel", *mark_slow("git", "editable", "strict")])
def test_pip_install_registers_the_hook_and_uninstall_removes_it(
    environment, checkout, wheel, tmp_path, method
):
    python, nnunet = environment
    sources = {"wheel": [wheel], "git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}
    sources["strict"] = [*sources["editable"], "--config-settings", "editable_mode=strict"]
    install_package(python, *sources[method])
    for directory in (tmp_path, checkout):
        actual = run_command(python, "-c", LOOKUP_PROGRAM, cwd=directory).split()
        assert actual == ["nnunet_sunetpp", "nnunetv2", nnunet]
    assert run_command(python.with_name("sunetpp"), "--version").startswith("sunetpp ")
    find_spec_program = (
        "import importlib.util as u; print(u.find_spec('trainers'), u.find_spec('planners'))"
    )
    assert run_command(python, "-c", find_spec_program, cwd=tmp_path).split() == ["None", "None"]

    run_command(python, "-m", "pip", "uninstall", "-y", "nnunet-sunetpp")
    assert run_command(python, "-c", LOOKUP_PROGRAM, cwd=tmp_path).split() == [
        "missing",
        "nnunetv2",
        nnunet,
    ]


def test_pth_file_imports_only_the_lookup_hook(checkout):
    program = (
        "import sys; before = set(sys.modules); exec(open('nnunet_sunetpp.pth').read());"
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = run_command(sys.executable, "-S", "-c", program, cwd=checkout).split()
    assert loaded == ["nnunet_sunetpp", "nnunet_sunetpp.lookup_hook"]
