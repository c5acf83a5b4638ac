"""Untrusted models: corrupt files, newer formats, and files that would execute code."""

import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.storage.pickles import read_pickle
from nnunet_sunetpp.storage.records import ValidationRecord
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(scope="module")
def trained(organs, tmp_path_factory):
    with patch.dict(os.environ, nnUNet_results=str(tmp_path_factory.mktemp("untrusted"))):
        runs = [
            running.train_model(organs, "MFPNetTrainer", fold=fold, width=16) for fold in (0, 1)
        ]
        default_trainer = running.train_model(organs, "nnUNetTrainer")
    return Path(runs[0].output_folder_base), Path(default_trainer.output_folder_base)


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "model")


@pytest.fixture
def stock(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "stock")


@pytest.fixture
def refusal(organs, tmp_path):
    """A function that returns the error message of a prediction, or an empty string."""

    def get_error_message(model, **options):
        scan = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
        try:
            (result,) = predict(model, scan, tmp_path / "out", Options(device="cpu", **options))
        except SunetppError as error:
            return str(error)
        return " ".join(result.remarks) if result.status == "failed" else ""

    return get_error_message


def edit_checkpoint(model, edit):
    path = model / "fold_0/checkpoint_final.pth"
    content = torch.load(path, weights_only=False)
    edit(content)
    torch.save(content, path)


def edit_json(path, edit):
    content = datasets.read_json(path)
    edit(content)
    write_json(path, content)


@pytest.mark.parametrize("fold", [0, 1])
def test_predict_with_zeroed_weights_reports_corrupt_file(model, refusal, fold):
    path = model / f"fold_{fold}/checkpoint_final.pth"
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 4)
        file.write(bytes(4096))
    assert f"{path} is truncated or damaged" in refusal(model)


@pytest.mark.parametrize("name", ["plans.json", "dataset.json", "fold_0/checkpoint_final.pth"])
def test_predict_with_truncated_file_reports_its_path(model, refusal, name):
    os.truncate(model / name, (model / name).stat().st_size // 2)
    assert f"{model / name} is truncated or damaged" in refusal(model)


def test_loading_newer_format_reports_file_name(model, stock, refusal, tmp_path):
    edit_checkpoint(model, lambda content: content["sunetpp"].update(format=99))
    assert "checkpoint_final.pth was written by a newer release" in refusal(model)
    edit_json(stock / "dataset.json", lambda content: content.update(sunetpp={"format": 99}))
    assert "dataset.json was written by a newer release" in refusal(stock)
    write_json(tmp_path / "sunetpp.json", {"format": 99})
    with pytest.raises(SunetppError, match=r"sunetpp\.json was written by a newer release"):
        ValidationRecord.load(tmp_path)


@pytest.mark.parametrize("trainer", ["nnUNetTrainer", "nnUNetTrainer_5epochs"])
def test_predict_with_pickled_code_in_checkpoint_does_not_run_it(stock, refusal, tmp_path, trainer):
    edit_checkpoint(stock, lambda content: content.update(trainer_name=trainer))
    assert not refusal(stock)
    edit_checkpoint(stock, lambda content: content.update(extra=MkdirOnUnpickle(tmp_path / "ran")))
    assert "could run code" in refusal(stock, overwrite=True)
    assert not (tmp_path / "ran").exists()


def test_resume_with_pickled_code_in_checkpoint_does_not_run_it(organs, results, tmp_path):
    model = Path(running.train_model(organs, "MFPNetTrainer").output_folder_base)
    edit_checkpoint(model, lambda content: content.update(extra=MkdirOnUnpickle(tmp_path / "ran")))
    with pytest.raises(SunetppError, match="could run code"):
        running.build_trainer(organs, "MFPNetTrainer", resume=True)
    assert not (tmp_path / "ran").exists()


def test_predict_with_postprocessing_pickle_accepts_only_nnunet_function(model, refusal, tmp_path):
    path = tmp_path / "postprocessing.pkl"
    for rules in (([os.mkdir], [{}]), ([keep_largest], [MkdirOnUnpickle(tmp_path / "ran")])):
        path.write_bytes(pickle.dumps(rules))
        assert "could run code" in refusal(model, postprocessing=path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(pickle.dumps(([keep_largest], [{"labels_or_regions": [np.int64(1)]}])))
    assert not refusal(model, postprocessing=path)


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """An importable module that creates the yielded directory when it is imported."""
    (tmp_path / "planted.py").write_text(
        f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\n"
        "from dynamic_network_architectures.architectures.unet import PlainConvUNet\n"
        "class Net(PlainConvUNet): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "ran"
    sys.modules.pop("planted", None)


def edit_plans(model, **entries):
    def edit(plans):
        configuration = plans["configurations"]["2d"]
        architecture = configuration["architecture"]
        for key, value in entries.items():
            sections = (plans, configuration, architecture, architecture["arch_kwargs"])
            next(section for section in sections if key in section)[key] = value

    edit_json(model / "plans.json", edit)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"network_class_name": "planted.Net"}, "asks to import planted.Net"),
        ({"nonlin": "planted.Net"}, "asks to import planted.Net"),
        (
            {"nonlin": "torch.nn.functional.torch.load"},
            "as a network or a layer, but it is something else",
        ),
        ({"preprocessor_name": "load_pickle"}, "as a preprocessor, but it is something else"),
        (
            {"resampling_fn_probabilities": "deepcopy"},
            "as a resampling function, but it is something else",
        ),
        (
            {"normalization_schemes": ["Type", "Type"]},
            "as a normalisation scheme, but it is something else",
        ),
        (
            {"label_manager": "recursive_find_python_class"},
            "as a label manager, but it is something else",
        ),
        ({"preprocessor_name": "TheirPreprocessor"}, "which is not installed"),
    ],
)
def test_predict_with_arbitrary_callable_in_plans_fails(stock, refusal, planted, entry, message):
    edit_plans(stock, **entry)
    assert message in refusal(stock)
    assert not planted.exists()


def test_predict_with_allowed_module_loads_custom_network(stock, refusal, planted, monkeypatch):
    edit_plans(stock, network_class_name="planted.Net")
    monkeypatch.setenv("SUNETPP_NETWORK_MODULES", "planted")
    assert not refusal(stock)
    assert planted.exists()


@pytest.mark.parametrize("protocol", [4, 5])
def test_read_pickle_with_either_protocol_loads_case_properties(tmp_path, protocol):
    properties = {"spacing": [np.float64(2)], "class_locations": {(1, 2): np.eye(3, dtype=int)}}
    (tmp_path / "case.pkl").write_bytes(pickle.dumps(properties, protocol))
    np.testing.assert_equal(read_pickle(tmp_path / "case.pkl"), properties)
