"""The scans, packed files and environment that the benchmark times."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.speed.environment import generate_synthetic_scan
from nnunet_sunetpp.inference.loading import load_network
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.packing.graphs import export_graph
from nnunet_sunetpp.inference.packing.model_metadata import build_member
from nnunet_sunetpp.inference.packing.quantization import quantize
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import (
    Manifest,
    StoredPostprocessing,
    get_graph_name,
    write_packed,
)

_SLICE_MM = 5.0
# Another spacing than in training, so that both the input and the output are resampled.
_PIXEL_SCALE = 0.975


def write_synthetic_scan(model_directory: Path, shape: tuple[int, int, int], root: Path) -> Path:
    """Return a directory with one synthetic scan, near the model's own pixel size."""
    model, scans = StoredModel.find(model_directory), root / "x".join(map(str, shape))
    if not scans.exists():
        scans.mkdir()
        image = sitk.GetImageFromArray(generate_synthetic_scan(shape, 4, 99)[0])
        pixel_mm = [_PIXEL_SCALE * mm for mm in model.processing.spacing[::-1]]
        image.SetSpacing((*pixel_mm[:2], _SLICE_MM))
        for channel in range(len(model.channel_names)):
            sitk.WriteImage(image, scans / f"scan_{channel:04}.nii.gz", compressionLevel=1)
    return scans


def crop_real_scan(path: Path, slice_count: int, root: Path) -> tuple[Path, tuple[int, ...]]:
    """Return a directory with the central axial slices of the scan at ``path``, and their shape."""
    scan = read_single_scan([path], [Channel("image")], False)
    image = scan.channels[0].to_ras().to_itk()
    start = max(0, (image.GetDepth() - slice_count) // 2)
    image = image[:, :, start : start + slice_count]
    (directory := root / "real").mkdir()
    sitk.WriteImage(image, directory / "scan_0000.nii.gz", compressionLevel=1)
    return directory, image.GetSize()[::-1]


def write_packed_files(directory: Path, root: Path) -> dict[str, Path]:
    """Return a packed file for each precision. They are for timing only.

    Every fold is a copy of the first, and the int8 ranges are fitted to noise. ``sunetpp pack``
    would spend minutes on measuring accuracy, which does not change the speed.
    """
    model, graph = StoredModel.find(directory), root / "graph.onnx"
    processing, files = model.processing, {}
    export_graph(load_network(model, model.folds[0]), model, graph)
    shape = (1, 1, len(model.channel_names) * processing.slices, *processing.patch_size)
    member = replace(
        build_member(replace(model, folds=model.folds[:1]), "stored"), folds=model.folds
    )
    for precision in ("float32", "int8"):
        if precision == "int8":
            quantize(graph, np.random.default_rng(0).standard_normal(shape, np.float32))
        files[precision] = root / f"{len(list(root.iterdir()))}.sunetpp"
        manifest = Manifest([member], StoredPostprocessing(), precision, {})
        write_packed(files[precision], manifest, {get_graph_name(0, k): graph for k in model.folds})
    return files


def get_cpu_name() -> str:
    """The model name on Linux, with the instruction sets that decide the speed of int8."""
    cpuinfo = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    names = re.findall(r"model name\s*: (.*)", cpuinfo) or [platform.machine()]
    flags = sorted({"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8"} & {*cpuinfo.split()})
    return f"{names[0]} ({', '.join(flags)})"


def build_avx2_environment(root: Path) -> dict[str, str]:
    """It needs a C compiler, and Linux on a processor with the flag cpuid_fault."""
    library, source = root / "avx2.so", Path(__file__).with_name("avx2.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    variables = {"LD_PRELOAD": str(library)}
    check_script = "import torch; assert torch.backends.cpu.get_cpu_capability() == 'AVX2'"
    subprocess.run([sys.executable, "-c", check_script], env=os.environ | variables, check=True)
    return variables
