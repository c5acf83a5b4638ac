"""Times ``sunetpp evaluate`` on two RTSTRUCT files beside plastimatch, in CPU seconds.

The files hold five organs of a synthetic 512×512×150 CT series. plastimatch converts both to
masks, and scores each organ: by Dice alone, and also with surface distances, as ``evaluate`` does.

    python benchmarks/contours.py [--repeats 3]
"""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from export import GRID, ORGANS, generate_organ_labels, write_series

from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.series_choice import choose_series

SIDES = ("corrected", "automatic")
EVALUATE = ["sunetpp evaluate corrected.dcm automatic.dcm --scans series -o scores"]
CONVERT = [
    f"plastimatch convert --input {side}.dcm --referenced-ct series --output-prefix {side}"
    for side in SIDES
]
DICE = [f"plastimatch dice corrected/{name}.mha automatic/{name}.mha" for name in ORGANS]
DISTANCES = [command.replace("dice", "dice --all") for command in DICE]


def write_inputs(directory: Path) -> None:
    write_series(directory / "series")
    (series,) = choose_series(directory / "series", [])
    structures = [Structure(name, (value,), (255, 0, 0)) for value, name in enumerate(ORGANS, 1)]
    labels = generate_organ_labels()
    for side, array in zip(SIDES, (labels, np.roll(labels, (1, 2), (0, 1))), strict=True):
        path = directory / f"{side}.dcm"
        write_dicom(
            "rtstruct", Volume(array, GRID), structures, series, path, algorithm_type="MANUAL"
        )


def measure_cpu_seconds(commands: list[str], directory: Path, repeats: int) -> tuple[float, str]:
    """Return the median time of all ``commands``, and their output."""
    seconds = []
    for _ in range(repeats):
        started = sum(os.times()[2:4])
        outputs = [subprocess.check_output(c.split(), cwd=directory, text=True) for c in commands]
        seconds.append(sum(os.times()[2:4]) - started)
    return median(seconds), "".join(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with TemporaryDirectory() as temporary_directory:
        write_inputs(directory := Path(temporary_directory))
        seconds, _ = measure_cpu_seconds(EVALUATE, directory, repeats)
        labels = json.loads((directory / "scores/summary.json").read_text())["labels"].values()
        print(f"sunetpp: {seconds:.1f} s, Dice {[round(x['global_dice'], 6) for x in labels]}")
        seconds, output = measure_cpu_seconds(CONVERT + DICE, directory, repeats)
        dice = re.findall(r"DICE:\s*(\S+)", output)
        print(f"plastimatch: {seconds:.1f} s, Dice {dice}")
        seconds, _ = measure_cpu_seconds(CONVERT + DISTANCES, directory, 1)
        print(f"plastimatch with distances, one run: {seconds:.1f} s")


if __name__ == "__main__":
    main()
