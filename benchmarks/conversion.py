"""Times ``sunetpp convert lits`` beside plain SimpleITK loops, on synthetic CT-like volumes.

It then times one DICOM series of 512 × 512 × 300, straight and with gantry tilt.

Each figure is one whole command, start-up included. It needs about 5 GB of scratch space.

    python benchmarks/conversion.py [--slices 500] [--cases 4] [--ending .nii.gz]

With ``--add-to``, it instead compares the CPU time of adding ten tiny cases to a preprocessed data
set of that size with the time of converting and preprocessing ten.

    python benchmarks/conversion.py --add-to 1000
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

SIMPLEITK_LOOP = """
import sys, SimpleITK as sitk
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
source, output, workers = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
def copy(path):
    sitk.WriteImage(sitk.ReadImage(path), output / (path.name.split(".")[0] + ".nii.gz"))
with ThreadPoolExecutor(workers) as pool:
    list(pool.map(copy, source.iterdir()))
"""
SUNETPP = "import sys; from nnunet_sunetpp.cli import main; sys.exit(main())"


def write_case(directory: Path, slices: int, file_extension: str) -> None:
    """Noisy air and tissue inside a round field of view, which compress much as CT does."""
    import numpy as np
    import SimpleITK as sitk

    rng = np.random.default_rng(0)
    y, x = np.mgrid[-1:1:512j, -1:1:512j]
    image, mask = np.empty((slices, 512, 512), np.int16), np.empty((slices, 512, 512), np.uint8)
    for index, z in enumerate(np.linspace(-1, 1, slices)):
        liver = np.sqrt((x + 0.25) ** 2 + y**2 + (0.8 * z) ** 2)
        mask[index] = (liver < 0.35).astype(np.uint8) + (liver < 0.08)
        tissue = np.where(np.hypot(x, 1.4 * y) < 0.8, 40 + 60 * (mask[index] == 1), -1000)
        image[index] = np.where(np.hypot(x, y) < 1, tissue + rng.normal(0, 15, x.shape), -2048)
    for name, array in (("volume", image), ("segmentation", mask)):
        volume = sitk.GetImageFromArray(array)
        volume.SetSpacing((0.75, 0.75, 1.0))
        sitk.WriteImage(volume, directory / f"{name}{file_extension}")


def write_series(root: Path, file_extension: str, slices: int = 300) -> None:
    """The case's first slices as DICOM, with contours: straight, and tilted by 20°."""
    import numpy as np
    import SimpleITK as sitk
    from pydicom import Dataset, uid

    def build_dataset(**attributes: object) -> Dataset:
        dataset = Dataset()
        dataset.update(attributes)
        return dataset

    def save_dataset(dataset: Dataset, path: Path) -> None:
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dataset.save_as(path, enforce_file_format=True)

    image = sitk.GetArrayFromImage(sitk.ReadImage(root / f"volume{file_extension}"))
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    circle_mm = 190 + 50 * np.column_stack([np.cos(angles), np.sin(angles)])
    for name, tilt in (("straight", 0), ("tilted", np.radians(20))):
        (directory := root / name / "patient").mkdir(parents=True)
        directions = np.array([(1, 0, 0), (0, np.cos(tilt), -np.sin(tilt))]).round(6)
        contours = []
        for z in range(slices):
            dataset = build_dataset(
                SOPClassUID=uid.CTImageStorage,
                Modality="CT",
                SeriesInstanceUID="1.2.3",
                FrameOfReferenceUID="1.2.4",
                ImagePositionPatient=[0, 0, z],
                ImageOrientationPatient=directions.ravel().tolist(),
                PixelSpacing=[0.75, 0.75],
            )
            dataset.set_pixel_data(image[z % len(image)], "MONOCHROME2", 16)
            save_dataset(dataset, directory / f"{z}.dcm")
            points_mm = (circle_mm @ directions + (0, 0, z)).round(3).ravel().tolist()
            contours.append(
                build_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points_mm)
            )
        structures = build_dataset(
            SOPClassUID=uid.RTStructureSetStorage,
            SOPInstanceUID=uid.generate_uid(),
            Modality="RTSTRUCT",
            FrameOfReferenceUID="1.2.4",
            StructureSetROISequence=[build_dataset(ROINumber=1, ROIName="cyst")],
            ROIContourSequence=[
                build_dataset(ReferencedROINumber=1, ContourSequence=contours[100:200])
            ],
        )
        save_dataset(structures, directory / "contours.dcm")


def link_source_cases(root: Path, cases: int, file_extension: str) -> Path:
    source = root / f"source_{cases}"
    source.mkdir()
    for number in range(cases):
        for name in ("volume", "segmentation"):
            (source / f"{name}-{number}{file_extension}").hardlink_to(
                root / f"{name}{file_extension}"
            )
    return source


def measure_command(title: str, output: Path, program: str, *arguments: object) -> float:
    output.mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("nnUNet_")}
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", program, *map(str, arguments)],
        env=environment | {"nnUNet_raw": str(output)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"{title} failed")
    written = sum(path.stat().st_size for path in output.rglob("*.nii.gz"))
    shutil.rmtree(output)
    print(
        f"{title}: {seconds:.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB, {written / 1e6:.0f} MB"
    )
    return seconds


def write_tiny_cases(directory: Path, numbers: range) -> Path:
    import numpy as np
    import SimpleITK as sitk

    for number in numbers:
        image = np.random.default_rng(number).integers(1, 900, (8, 32, 32), np.int16)
        mask = np.zeros(image.shape, np.uint8)
        mask[2:6, 8:16, 8:20] = 1
        (patient := directory / f"P{number}").mkdir(parents=True)
        for name, array in (("image", image), ("mask", mask)):
            sitk.WriteImage(sitk.GetImageFromArray(array), patient / f"{name}.nii.gz")
    return directory


def measure_addition(root: Path, case_count: int) -> None:
    names = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
    environment = os.environ | {name: str(root / name) for name in names}

    def measure_cpu_time(title: str, command: str, *arguments: object) -> None:
        """An empty ``title`` marks a step that only prepares a data set."""
        command_line = [Path(sys.executable).with_name(command), *map(str, arguments)]
        process = subprocess.Popen(command_line, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command_line} failed")
        if title:
            print(f"{title}: {usage.ru_utime + usage.ru_stime:.1f} CPU s", flush=True)

    convert, label = ("sunetpp", "convert", "lesions"), ("--label", "lesion=1")
    prepare = ("sunetpp", "crossval", "--models", "nnunet-2d", "--device", "cpu", "--prepare-only")
    new = write_tiny_cases(root / "new", range(10))
    measure_cpu_time("Converting 10", *convert, new, "-d", 1, *label)
    measure_cpu_time("", *prepare, 1)
    measure_cpu_time("Preprocessing 10", "nnUNetv2_preprocess", "-d", 1, "-c", "2d", "-np", 1)
    old = write_tiny_cases(root / "old", range(20, 20 + case_count))
    measure_cpu_time(f"Converting {case_count}", *convert, old, "-d", 2, *label)
    measure_cpu_time("", *prepare, 2)
    measure_cpu_time(f"Adding 10 to {case_count}", *convert, new, "-d", 2, "--add")
    write_tiny_cases(old, range(10, 20))
    measure_cpu_time("Adding 10 that lie among the old sources", *convert, old, "-d", 2, "--add")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=500)
    parser.add_argument("--cases", type=int, default=4)
    parser.add_argument("--ending", choices=(".nii", ".nii.gz"), default=".nii")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--tenfold", action="store_true", help="also convert ten times the cases")
    parser.add_argument("--add-to", type=int, metavar="CASES")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        root, workers = Path(temporary_directory), options.workers
        if options.add_to:
            measure_addition(root, options.add_to)
            return
        output = root / "output"
        # In another process, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_case, root, options.slices, options.ending).result()
            pool.submit(write_series, root, options.ending).result()

        def measure_conversion(source: Path, title: str) -> float:
            arguments = ("convert", "lits", source, "-d", 1, "--workers", workers)
            return measure_command(title, output, SUNETPP, *arguments)

        source = link_source_cases(root, options.cases, options.ending)
        sunetpp_seconds = measure_conversion(source, f"sunetpp convert, {workers} workers")
        for count in sorted({1, workers}):
            title = f"SimpleITK loop, {count} threads"
            simpleitk_seconds = measure_command(
                title, output, SIMPLEITK_LOOP, source, output, count
            )
            print(f"  sunetpp is {simpleitk_seconds / sunetpp_seconds:.1f} times as fast")
        straight, tilted = (
            measure_command(
                f"A {name} series", output, SUNETPP, "convert", "sehpi", root / name, "-d", 1
            )
            for name in ("straight", "tilted")
        )
        print(f"  tilt takes {tilted / straight:.2f} times as long")
        if options.tenfold:
            source = link_source_cases(root, 10 * options.cases, options.ending)
            measure_conversion(source, "sunetpp convert, ten times the cases")


if __name__ == "__main__":
    main()
