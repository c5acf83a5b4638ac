"""Small data sets, planned and preprocessed once by the real nnU-Net."""

import gc
import os

# nnU-Net reads these on import. More workers would only spend their time importing torch.
os.environ.update(nnUNet_def_n_proc="1", nnUNet_n_proc_DA="0", OMP_WAIT_POLICY="PASSIVE")
os.environ["OMP_NUM_THREADS"] = "1"  # Each core already has a worker of pytest.
# The hub's HTTP client overflows on a timeout of over 24 days, if its connection is slow to open.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

from pathlib import Path

import pytest
import torch
from hypothesis import settings

from nnunet_sunetpp.experiments.crossval import preparation
from nnunet_sunetpp.utils.fork_server import reuse_fork_servers
from tests import datasets
from tests.speedups import apply_speedups

torch.set_num_threads(1)
gc.set_threshold(100_000)  # A full collection visits all of torch's objects.


def pytest_configure(config):
    example_count = 15 if "not slow" in config.option.markexpr else 40
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=example_count
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each of xdist's workers whole files, the slowest first to balance the load.

    One worker runs all of tests/inference, so that its model is trained once.
    """
    for item in items:
        directory = item.path.parent.name
        group = directory if directory == "inference" else f"{directory}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    ranks = {"inference": 0, "experiments": 1, "trainers": 1, "cli": 1, "tests": 1}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, 2))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_data") and not os.environ.get("SUNETPP_TEST_DATA"):
        pytest.skip("set SUNETPP_TEST_DATA to the directory of real scans")


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["SUNETPP_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def nnunet_folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("nnunet")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("SUNETPP_") and name != "SUNETPP_TEST_DATA":
                patch.delenv(name)
        for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            (root / name).mkdir()
            patch.setenv(name, str(root / name))
        yield root


@pytest.fixture(scope="session", autouse=True)
def speedups():
    """All tests share the fork servers, so that no job process has to import torch."""
    with reuse_fork_servers(), apply_speedups():
        yield


@pytest.fixture
def quick_preparation(monkeypatch):
    """crossval runs nnU-Net's commands in this process. The tutorial's test uses subprocesses."""
    monkeypatch.setattr(preparation, "run_command", datasets.run_in_process)


@pytest.fixture
def results(tmp_path, monkeypatch):
    """An empty results directory for one test."""
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    return tmp_path / "results"


@pytest.fixture(scope="session")
def organs():
    return datasets.prepare_dataset(datasets.write_organs("Dataset801_Organs"))


@pytest.fixture(scope="session")
def regions():
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    name = datasets.write_organs("Dataset802_Regions", labels, regions_class_order=[1, 2])
    return datasets.prepare_dataset(name)


@pytest.fixture(scope="session")
def lateral():
    """Left and right label names, and an ignore label without regions."""
    labels = {"background": 0, "Femur_Head_L": 1, "Femur_Head_R": 2, "ignore": 3}
    return datasets.prepare_dataset(datasets.write_organs("Dataset803_Lateral", labels))


@pytest.fixture(scope="session")
def partial():
    """Even cases have only the liver annotated, and odd cases only the spleen."""
    annotated = {f"case_{index}": [("liver", "spleen")[index % 2]] for index in range(10)}
    name = datasets.keep_annotations(datasets.write_organs("Dataset807_Partial"), annotated)
    return datasets.prepare_dataset(name, configurations=("2d", "3d_fullres"))


@pytest.fixture(scope="session")
def partial_regions():
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    name = datasets.write_organs("Dataset808_PartialRegions", labels, regions_class_order=[1, 2])
    annotated = {f"case_{index}": ["core"] for index in range(0, 10, 2)}
    return datasets.prepare_dataset(datasets.keep_annotations(name, annotated))


@pytest.fixture(scope="session")
def numbered():
    return datasets.prepare_dataset(datasets.write_numbered("Dataset804_Numbered"))
