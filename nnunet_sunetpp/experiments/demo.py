"""An end-to-end run of convert, crossval and compare, small enough for two CPU cores."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunet_sunetpp.dataset_conversion import Options, convert
from nnunet_sunetpp.dataset_conversion.synthetic import write_synthetic_source
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare import compare
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.settings import ENVIRONMENT_PREFIX
from nnunet_sunetpp.utils.devices import choose_device
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES
from nnunet_sunetpp.utils.reporting import Progress, log

_DATASET_ID, _DATASET_NAME, _CASE_COUNT = 901, "SyntheticLiverLesions", 30
_MODELS = ("nnunet-2d", "sunetpp:width=8", "mfpnet")
_MARKER_FILE_NAME = ".sunetpp-demo"


def run_demo(
    folder: Path,
    device: str | None = None,
    epochs: int = 5,
    folds: Sequence[int] | None = None,
    *,
    progress: Progress | None = None,
) -> tuple[Comparison, Path]:
    """Return the comparison of three models on synthetic lesions, and the path of its report.

    All output is written to ``folder``. ``nnUNet_*`` and ``SUNETPP_*`` variables are ignored.
    """
    folder = folder.resolve()
    source_directory = folder / "synthetic_scans"
    torch_device = choose_device(device)
    _clear_previous_demo(folder, source_directory)
    variables = {name: str(folder / name) for name in DIRECTORY_VARIABLES}
    # torch.compile or starting data loader processes would take longer than the training.
    with _override_environment(variables | {"nnUNet_compile": "false", "nnUNet_n_proc_DA": "0"}):
        log.info("Converting synthetic scans in %s", source_directory)
        write_synthetic_source(source_directory, _CASE_COUNT)
        convert(
            "lits",
            source_directory,
            _DATASET_ID,
            Options(name=_DATASET_NAME, test_fraction=1 / 6),
            progress=progress,
        )
        outcome = crossval(
            _DATASET_ID,
            _MODELS,
            folds=folds,
            settings={"epochs": epochs, "iterations": 25, "batch_size": 8},
            device=str(torch_device),
            at_once=min(os.cpu_count() or 1, 3),
            progress=progress,
        )
        for job, reason in outcome.failures.items():
            raise SunetppError(f"{job} failed. {reason}")
        return compare(_DATASET_ID, folder, models=_MODELS, progress=progress)


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    original_environment = dict(os.environ)
    for name in original_environment:
        if name.upper().startswith((ENVIRONMENT_PREFIX, "NNUNET_")):
            del os.environ[name]
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_environment)


def _clear_previous_demo(output_directory: Path, source_directory: Path) -> None:
    if (
        output_directory.exists()
        and not (output_directory / _MARKER_FILE_NAME).exists()
        and any(output_directory.iterdir())
    ):
        raise SunetppError(
            f"{output_directory} holds other files, and the demo needs an empty directory. Type "
            "sunetpp demo -o NEW_DIRECTORY."
        )
    for generated_directory in (
        source_directory,
        *(
            output_directory / name / f"Dataset{_DATASET_ID}_{_DATASET_NAME}"
            for name in DIRECTORY_VARIABLES
        ),
    ):
        shutil.rmtree(generated_directory, ignore_errors=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / _MARKER_FILE_NAME).touch()
