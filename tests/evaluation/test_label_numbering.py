"""sunetpp evaluate, where references and predictions each have a dataset.json."""

import json

import numpy as np
import pytest

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from tests.dataset_conversion.sources import make_box_mask, make_itk_image, save_itk_image

LABELS = {"liver": 1, "tumour": 2}


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Both masks mark the same liver and tumour, and the prediction uses ``values`` for them."""
    monkeypatch.chdir(tmp_path)

    def run_evaluate(labels, values, *options, masks="model", reference_labels=LABELS):
        for directory, declared_labels, (liver, tumour) in (
            ("raw/gt", reference_labels, (1, 2)),
            (masks, labels, values),
        ):
            array = make_box_mask(value=liver) + make_box_mask(np.s_[7], tumour)
            save_itk_image(make_itk_image(array), tmp_path / directory / "a.nii.gz")
            dataset_json = json.dumps({"labels": {"background": 0} | declared_labels})
            (tmp_path / directory.partition("/")[0] / "dataset.json").write_text(dataset_json)
        main(["evaluate", "raw/gt", masks, "-o", "out", *options])
        summary = json.loads((tmp_path / "out/summary.json").read_text())
        return {label["name"]: label["dice"]["mean"] for label in summary["labels"].values()}

    return run_evaluate


@pytest.mark.parametrize("masks", ["model", "model/fold_0/validation", "other/labelsTr"])
@pytest.mark.parametrize("options", [(), ("--dataset-json", "raw/dataset.json")])
def test_evaluate_with_swapped_label_numbers_matches_by_name(scored, masks, options, capsys):
    actual = scored({"Tumour": 1, "Liver": 2}, (2, 1), *options, masks=masks)
    assert actual == {"liver": 1, "tumour": 1}
    assert "2 as 1, 1 as 2" in capsys.readouterr().out


def test_evaluate_with_extra_labels_or_regions_matches_by_name(scored):
    extra_labels = {"spleen": 1, "liver": 5, "tumour": 7}
    assert scored(extra_labels, (5, 7), "--labels", "2", "1+2") == {"tumour": 1, "1+2": 1}
    regions = {"organ": [1, 2], "tumour": 2}
    assert scored({"organ": [1, 2], "tumour": 1}, (2, 1), reference_labels=regions) == {
        "organ": 1,
        "tumour": 1,
    }


def test_evaluate_with_unmatched_label_names_raises(scored):
    with pytest.raises(SunetppError, match=r"liver = 1, tumour = 2, and .* has tumour = 1"):
        scored({"tumour": 1}, (0, 1))
    assert scored({"tumour": 1}, (0, 1), "--labels", "2") == {"tumour": 1}
    german, json_option = {"Leber": 1, "Tumor": 2}, ("--dataset-json", "raw/dataset.json")
    with pytest.raises(SunetppError, match="cannot be matched by name"):
        scored(german, (1, 2))
    assert scored(german, (1, 2), *json_option) == {"liver": 1, "tumour": 1}
    with pytest.raises(SunetppError, match="cannot be matched by name"):
        scored({"Tumor": 1, "liver": 2}, (2, 1), *json_option)
    with pytest.raises(SunetppError, match="numbers the labels differently"):
        scored({"tumour": 1, "liver": 2}, (2, 1), "--dataset-json", "model/dataset.json")
