"""The installation's environment: nnU-Net's directory variables, and light or full install."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnunet_sunetpp.errors import SunetppError


def is_light() -> bool:
    from importlib import metadata

    return not any(
        requirement.startswith("nnunetv2")
        for requirement in metadata.requires("nnunet-sunetpp") or ()
    )


@contextmanager
def require_full_install(task: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if not is_light():
            raise
        raise SunetppError(
            f"{task} needs the full install, because {error.name} is not part of the light one. "
            f"In the nnunet-sunetpp folder, type: pip install ."
        ) from error


RAW_VARIABLE = "nnUNet_raw"
DIRECTORY_VARIABLES = (RAW_VARIABLE, "nnUNet_preprocessed", "nnUNet_results")
