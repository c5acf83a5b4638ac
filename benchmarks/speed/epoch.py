"""Times a trainer's real epochs after the first, and samples how busy the GPU is meanwhile."""

import json
import math
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from statistics import mean
from tempfile import TemporaryFile

import torch
from nnunetv2.run.run_training import get_trainer_from_args

_UTILIZATION_QUERY = "--query-gpu=timestamp,utilization.gpu --format=csv,noheader,nounits -lms 100"


def read_utilization(lines: list[str], start_time: float, end_time: float) -> float:
    """Return the mean percentage of the nvidia-smi samples between two POSIX timestamps."""
    samples = (line.split(",") for line in lines if line.endswith("\n"))
    return mean(
        int(percentage)
        for timestamp, percentage in samples
        if start_time < datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f").timestamp() < end_time
    )


def main() -> None:
    result_path, device, dataset, trainer_name, epoch_count, core_count = sys.argv[1:]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(core_count)])
    torch.backends.cudnn.benchmark = True  # As in nnUNetv2_train
    trainer = get_trainer_from_args(dataset, "2d", 0, trainer_name, device=torch.device(device))
    trainer.num_epochs = int(epoch_count)
    if device != "cuda":
        trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
    with TemporaryFile("w+") as samples:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        command = ["nvidia-smi", f"--id={gpu}", *_UTILIZATION_QUERY.split()]
        sampler = subprocess.Popen(command, stdout=samples) if device == "cuda" else None
        try:
            trainer.run_training()
        finally:
            if sampler:
                sampler.terminate()
                sampler.wait()
        samples.seek(0)
        lines = samples.readlines()
    # The first epoch includes compilation.
    starts, ends = (
        trainer.logger.get_value(f"epoch_{event}_timestamps", step=None)[1:]
        for event in ("start", "end")
    )
    batch_shape = [trainer.batch_size, *trainer.configuration_manager.patch_size]
    seconds = (ends[-1] - starts[0]) / len(starts)
    result = {
        "batch": "×".join(map(str, batch_shape)),
        "epoch_seconds": seconds,
        "megapixels_per_second": trainer.num_iterations_per_epoch
        * math.prod(batch_shape)
        / seconds
        / 1e6,
        "gpu_percentage": read_utilization(lines, starts[0], ends[-1]) if sampler else math.nan,
    }
    Path(result_path).write_text(json.dumps(result))
