"""Times ``sunetpp export`` beside rt-utils, on five organs in a synthetic 512×512×150 CT series.

Both go from a directory of slices to a file. A call starts with the labels in memory and its
libraries loaded. A command is a whole process, which also reads the labels from a .nii.gz.

    pip install --no-deps rt-utils opencv-python-headless
    python benchmarks/export.py [--repeats 5]
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import uid

from nnunet_sunetpp.imaging.dicom_export import Kind, Structure, write_dicom
from nnunet_sunetpp.imaging.dicom_export.header import make_item
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.volumes.nifti import write_nifti
from nnunet_sunetpp.inference.series_choice import choose_series

GRID = Grid((512, 512, 150), np.array([-249.51, -187.26, -310.5]), np.diag([0.9765, 0.9765, 2.5]))
# The centre and the radii, as (z, y, x) in voxels.
ORGANS = {
    "anal_canal": ((15, 320, 256), (12, 14, 13)),
    "bladder": ((85, 200, 256), (24, 48, 52)),
    "rectum": ((70, 320, 256), (42, 22, 24)),
    "femur_left": ((55, 256, 370), (45, 28, 30)),
    "femur_right": ((55, 256, 142), (45, 28, 30)),
}
RT_UTILS = """
from rt_utils import RTStructBuilder
def export_with_rt_utils(labels, series, output):
    structures = RTStructBuilder.create_new(str(series))
    for value in range(1, 6):
        structures.add_roi((labels == value).transpose(1, 2, 0), name=f"Label {value}")
    structures.ds.save_as(output)
"""
RT_UTILS_COMMAND = f"""{RT_UTILS}
import sys, SimpleITK as sitk
export_with_rt_utils(sitk.GetArrayFromImage(sitk.ReadImage(sys.argv[1])), *sys.argv[2:])
"""
SUNETPP = "import sys; from nnunet_sunetpp.cli import main; sys.exit(main())"


def generate_organ_labels() -> np.ndarray:
    labels, axes = np.zeros(GRID.shape, np.uint8), np.ogrid[tuple(map(slice, GRID.shape))]
    for value, (centre, radii) in enumerate(ORGANS.values(), 1):
        z, y, x = (((a - c) / r) ** 2 for a, c, r in zip(axes, centre, radii, strict=True))
        labels[y + x < 1 - z] = value
    return labels


def write_series(directory: Path) -> None:
    directory.mkdir()
    pixels = np.random.default_rng(0).integers(0, 2000, GRID.shape[1:], np.int16)
    shared = make_item(
        **dict.fromkeys(("PatientName", "PatientID", "StudyID", "StudyDate", "StudyTime"), ""),
        SOPClassUID=uid.CTImageStorage,
        Modality="CT",
        StudyInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        FrameOfReferenceUID=uid.generate_uid(),
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=GRID.spacing_mm[:2].tolist(),
        SliceThickness=GRID.spacing_mm[2],
    )
    for z in range(GRID.size[2]):
        position_mm = GRID.to_positions_mm(np.array([0, 0, z])).round(3).tolist()
        dataset = make_item(ImagePositionPatient=position_mm, InstanceNumber=z + 1)
        dataset.update(shared)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.save_as(directory / f"{z}.dcm", enforce_file_format=True)


def export_in_process(kind: Kind, labels: np.ndarray, series: Path, output: Path) -> None:
    structures = [Structure(name, (value,), (255, 0, 0)) for value, name in enumerate(ORGANS, 1)]
    write_dicom(kind, Volume(labels, GRID), structures, choose_series(series, [])[0], output)


def run_program(program: str, *arguments: object) -> None:
    command_line = [sys.executable, "-P", "-c", program, *map(str, arguments)]
    subprocess.run(command_line, check=True, stdout=subprocess.DEVNULL)


def compare_timings(
    title: str, runs: dict[str, Callable[[], None]], output: Path, repeats: int
) -> None:
    """Interleave ``runs``, so that system load affects all equally. Round one is a warm-up."""
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            started, cpu = time.perf_counter(), sum(os.times()[:4])
            run()
            seconds[name].append((time.perf_counter() - started, sum(os.times()[:4]) - cpu))
            output.unlink()
    medians = {
        name: [*map(median, zip(*times[1:], strict=True))] for name, times in seconds.items()
    }
    for name, (wall, cpu) in medians.items():
        speed = medians["rt-utils"][0] / wall
        print(f"{title}, {name}: {wall:.2f} s, CPU {cpu:.2f} s, {speed:.1f} times rt-utils' speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    rt_utils_namespace: dict[str, Callable] = {}
    exec(RT_UTILS, rt_utils_namespace)
    with TemporaryDirectory() as temporary_directory:
        series, mask, output = (
            Path(temporary_directory, n) for n in ("series", "mask.nii.gz", "out.dcm")
        )
        labels = generate_organ_labels()
        write_series(series)
        write_nifti(Volume(labels, GRID), mask)
        calls = {
            "rt-utils": partial(rt_utils_namespace["export_with_rt_utils"], labels, series, output)
        }
        commands = {"rt-utils": partial(run_program, RT_UTILS_COMMAND, mask, series, output)}
        for kind in ("rtstruct", "seg"):
            calls[f"sunetpp {kind}"] = partial(export_in_process, kind, labels, series, output)
            options = ("--series", series, "--format", kind, "-o", output)
            commands[f"sunetpp {kind}"] = partial(run_program, SUNETPP, "export", mask, *options)
        compare_timings("Call", calls, output, repeats)
        compare_timings("Command", commands, output, repeats)


if __name__ == "__main__":
    main()
