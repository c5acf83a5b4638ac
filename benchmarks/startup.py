"""Times what installing this package adds to every start of Python, and ``sunetpp --help``.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

PROJECT = Path(__file__).parent.parent


def measure_milliseconds(*command_line: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command_line)), check=True, stdout=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    with TemporaryDirectory() as temporary_directory:
        install_modes = {"absent": None, "wheel": [PROJECT], "editable": ["-e", PROJECT]}
        install_modes["strict-editable"] = [
            "-e",
            PROJECT,
            "--config-settings",
            "editable_mode=strict",
        ]
        pythons = {mode: Path(temporary_directory, mode, "bin", "python") for mode in install_modes}
        for mode, source in install_modes.items():
            venv.create(Path(temporary_directory, mode), symlinks=True)
            if source:
                pip = [sys.executable, "-m", "pip", "--python", pythons[mode], "install", "-q"]
                subprocess.run([*pip, "--no-deps", *source], check=True)
        rounds = [
            {mode: measure_milliseconds(p, "-c", "") for mode, p in pythons.items()}
            for _ in range(100)
        ]
        medians = {
            mode: statistics.median(times[mode] for times in rounds) for mode in install_modes
        }
        for mode, median in medians.items():
            print(f"{mode}: {median:.1f} ms ({median - medians['absent']:+.1f})")
        command = pythons["wheel"].with_name("sunetpp")
        helps = [measure_milliseconds(command, "--help") for _ in range(20)]
        print(f"sunetpp --help: {statistics.median(helps):.0f} ms")


if __name__ == "__main__":
    main()
