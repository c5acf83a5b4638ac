"""Times Predictor beside nnU-Net's predict_single_npy_array, and measures their memory.

The small input is the middle two slices of SCAN, and the large input is the whole of it. Both
predictors use the model's first fold, with mirroring. With a small model and scan, such as those
of the hippocampus, a run takes under a minute.
"""

import argparse
import contextlib
import io
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_sunetpp import Predictor
from nnunet_sunetpp.storage.model import StoredModel


def measure_calls(
    name: str, call: Callable[[], np.ndarray], calls: int, seconds: float
) -> np.ndarray:
    """Stops after ``calls`` or ``seconds``. The first call is not counted."""
    process, times, sizes = psutil.Process(), [], []
    with contextlib.redirect_stdout(io.StringIO()):
        mask, start_cpu_seconds = call(), time.process_time()
        while len(times) < calls and sum(times) < seconds:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
            sizes.append(process.memory_info().rss / 2**20)
    cpu_ms = 1000 * (time.process_time() - start_cpu_seconds) / len(times)
    print(
        f"  {name:<16}second call {1000 * times[0]:7.1f} ms, median of {len(times):3} calls "
        f"{1000 * statistics.median(times):7.1f} ms, CPU {cpu_ms:7.1f} ms, "
        f"memory {sizes[-1] - sizes[0]:+.1f} MiB",
        flush=True,
    )
    return mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL_DIR")
    parser.add_argument("scan", nargs="+", metavar="SCAN", help="a file for each channel")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=500, help="on the small input")
    parser.add_argument("--seconds", type=float, default=15, help="the time limit for those calls")
    options = parser.parse_args()

    folds = StoredModel.find(options.model).folds[:1]
    sunetpp_predictor = Predictor(options.model, folds=folds, device=options.device)
    with contextlib.redirect_stdout(io.StringIO()):
        nnunet_predictor = nnUNetPredictor(device=torch.device(options.device), allow_tqdm=False)
        nnunet_predictor.initialize_from_trained_model_folder(options.model, folds)
    volume, properties = nnunet_predictor.plans_manager.image_reader_writer_class().read_images(
        options.scan
    )
    spacing, middle = properties["spacing"], volume.shape[1] // 2

    def predict_with_sunetpp(array: np.ndarray) -> np.ndarray:
        return sitk.GetArrayFromImage(sunetpp_predictor.predict(array, spacing))

    def predict_with_nnunet(array: np.ndarray) -> np.ndarray:
        return nnunet_predictor.predict_single_npy_array(array, {"spacing": spacing})

    for title, array, calls, seconds in (
        ("Small", volume[:, middle - 1 : middle + 1], options.calls, options.seconds),
        ("Large", volume, 5, 3),
    ):
        print(f"{title} input, {' × '.join(map(str, array.shape))}")
        sunetpp_mask = measure_calls(
            "Predictor", partial(predict_with_sunetpp, array), calls, seconds
        )
        nnunet_mask = measure_calls(
            "nnUNetPredictor", partial(predict_with_nnunet, array), calls, seconds
        )
        print(f"  The masks agree in {np.mean(sunetpp_mask == nnunet_mask):.3%} of the voxels.")


if __name__ == "__main__":
    main()
