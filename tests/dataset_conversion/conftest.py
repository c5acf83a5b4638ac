import itertools
from types import SimpleNamespace

import pytest

from nnunet_sunetpp.dataset_conversion import Options, convert
from nnunet_sunetpp.errors import SunetppError


@pytest.fixture(autouse=True)
def raw(tmp_path, monkeypatch):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "nnUNet_raw"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def patient(source):
    return source / "P01"


@pytest.fixture
def converted(source):
    """A function that converts ``source`` and returns the first case's paths and messages."""
    dataset_ids = itertools.count(1)

    def run_conversion(kind="sehpi", **options):
        conversion = convert(kind, source, next(dataset_ids), Options(**options))
        first = conversion.outcomes[0]
        return SimpleNamespace(
            conversion=conversion,
            image=conversion.folder / f"imagesTr/{first.case}_0000.nii.gz",
            labels=conversion.folder / f"labelsTr/{first.case}.nii.gz",
            warnings=" ".join(first.warnings),
            choices=" ".join(first.choices),
        )

    return run_conversion


@pytest.fixture
def refusal(source, raw):
    """A function that asserts that conversion fails without output, and returns the message."""

    def get_error_message(kind="sehpi", **options):
        paths_before = set(raw.rglob("*"))
        with pytest.raises(SunetppError) as error_info:
            convert(kind, source, 900, Options(**options))
        assert {path.suffix for path in set(raw.rglob("*")) - paths_before} <= {".lock"}
        return str(error_info.value)

    return get_error_message
