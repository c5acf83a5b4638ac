"""Writes that are killed, run out of space, or target a file that is open."""

import errno
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO

from nnunet_sunetpp.cli import doctor, main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.utils import atomic
from nnunet_sunetpp.utils.atomic import atomic_path, write_text

NOISE = np.random.default_rng(0).random((4, 30, 30))


@contextmanager
def limit_file_size(size_bytes):
    """Make writes beyond ``size_bytes`` fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_atomic_path_with_3d_tiff_keeps_the_spacing_file(tmp_path):
    with atomic_path(tmp_path / "case.tif") as partial:
        Tiff3DIO().write_seg(np.ones((5, 6, 7)), str(partial), {"spacing": [3, 2, 1]})
    assert list_file_names(tmp_path) == ["case.json", "case.tif"]
    assert Tiff3DIO().read_seg(str(tmp_path / "case.tif"))[1]["spacing"] == [3, 2, 1]


def test_atomic_path_with_mhd_header_keeps_the_data_file(tmp_path):
    with atomic_path(tmp_path / "case.mhd") as partial:
        sitk.WriteImage(sitk.GetImageFromArray(NOISE), partial)
    assert list_file_names(tmp_path) == ["case.mhd", "case.raw"]
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "case.mhd")), NOISE)


@pytest.mark.parametrize("name", ["a.npy", "a.pth", "a.nii.gz", "a.nrrd", "a.mha"])
def test_atomic_path_on_full_disk_raises_and_keeps_the_old_file(tmp_path, name):
    writers = {".npy": lambda p: np.save(p, NOISE), ".pth": lambda p: torch.save(NOISE, p)}
    write = writers.get(name[1:], lambda p: sitk.WriteImage(sitk.GetImageFromArray(NOISE), p))
    (tmp_path / name).write_text("old")
    with (
        pytest.raises(SunetppError, match=rf"Cannot write \S+{name}: .*Free some space"),
        limit_file_size(1000),
        atomic_path(tmp_path / name) as partial,
    ):
        write(partial)
    assert (list_file_names(tmp_path), (tmp_path / name).read_text()) == ([name], "old")


def test_write_text_removes_partial_files_of_dead_writers_only(tmp_path):
    program = (
        "import sys, pathlib; from nnunet_sunetpp.utils.atomic import atomic_path\n"
        "with atomic_path(pathlib.Path(sys.argv[1])) as p:\n"
        "    p.write_text('half'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        before = set(tmp_path.rglob("*"))
        write_text(tmp_path / "a", "other")
        assert set(tmp_path.rglob("*")) == before | {tmp_path / "a"}
        writer.kill()
    (tmp_path / ".partial-0123abcd-a").write_text("from an earlier release")
    write_text(tmp_path / "a", "whole")
    assert list_file_names(tmp_path) == ["a"]


def test_write_text_to_open_file_retries_then_raises(tmp_path, monkeypatch):
    """As on Windows, where a file that another program has open cannot be replaced."""
    replace, remaining_failures = Path.replace, [2]

    def replace_or_fail(source, destination):
        remaining_failures[0] -= 1
        if remaining_failures[0] >= 0:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)
    write_text(tmp_path / "a.csv", "first")
    remaining_failures[0] = 99
    with pytest.raises(SunetppError, match=r"a\.csv: it is open in another program"):
        write_text(tmp_path / "a.csv", "second")
    assert (list_file_names(tmp_path), (tmp_path / "a.csv").read_text()) == (["a.csv"], "first")


def test_main_converts_os_error_to_sunetpp_error(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "run", lambda options: (tmp_path / "log").write_bytes(bytes(99)))
    with pytest.raises(SunetppError, match="Free some space"), limit_file_size(10):
        main(["doctor"])
