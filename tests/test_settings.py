import json

import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.settings import Settings, read_environment_overrides
from tests import datasets, running


@pytest.fixture
def edit_plans(organs):
    """Adds configurations to a copy of the stock plans, and returns the copy's name."""

    def edit(**configurations):
        plans = datasets.read_json(datasets.get_preprocessed_directory(organs) / "nnUNetPlans.json")
        plans["plans_name"] = "EditedPlans"
        plans["configurations"] |= configurations
        (datasets.get_preprocessed_directory(organs) / "EditedPlans.json").write_text(
            json.dumps(plans)
        )
        return "EditedPlans"

    return edit


def test_environment_overrides_parses_text_to_typed_values():
    variables = {
        "SLICES": " 3 ",
        "NESTED": "False",
        "LEARNING_RATE": "3e-4",
        "RESIZE": "90, 512,512",
    }
    variables |= {
        "SKIPS": "ADD",
        "VARIANT": "1",
        "EPOCHS": "",
        "MIRRORING": "auto",
        "TEST_DATA": "x",
    }
    assert read_environment_overrides(
        {f"SUNETPP_{name}": text for name, text in variables.items()}
    ) == {
        **{"slices": 3, "nested": False, "learning_rate": 3e-4, "resize": (90, 512, 512)},
        **{"skips": "add", "variant": 1, "mirroring": None},
    }


def test_settings_json_round_trip_gives_equal_settings():
    settings = Settings(slices=7, class_weights=(1.0, 2.5), precision="float32", residual=False)
    stored = json.loads(json.dumps({"sunetpp": settings.to_json()}))
    assert Settings.from_configuration(stored) == settings


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("SUNETPP_SLICES", "4", "SUNETPP_SLICES=3 or SUNETPP_SLICES=5"),
        ("SUNETPP_EPOCH", "4", "Did you mean SUNETPP_EPOCHS?"),
        ("sunetpp_epochs", "4", "Did you mean SUNETPP_EPOCHS?"),
        ("SUNETPP_EPOCHS", "0", "a whole number above 0"),
        ("SUNETPP_BATCH_SIZE", "2.5", "a whole number above 0"),
        ("SUNETPP_LEARNING_RATE", "nan", "a number above 0"),
        ("SUNETPP_LEARNING_RATE", "0,01", "SUNETPP_LEARNING_RATE=0.5"),
        ("SUNETPP_UPSAMPLING", "cubic", "learned or bilinear"),
        ("SUNETPP_NESTED", "maybe", "true or false"),
    ],
)
def test_environment_overrides_with_invalid_value_raises_one_line_with_the_fix(
    variable, text, advice
):
    with pytest.raises(SunetppError) as error:
        read_environment_overrides({variable: text})
    assert advice in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("stored", [{"slice": 3}, {"slices": True}, {"epochs": None}, [3]])
def test_from_configuration_with_invalid_entry_raises(stored):
    with pytest.raises(SunetppError):
        Settings.from_configuration({"sunetpp": stored})


def test_trainer_settings_inherit_per_key_and_environment_overrides_plans(
    organs, results, edit_plans
):
    plans = edit_plans(
        parent={"inherits_from": "2d", "sunetpp": {"slices": 3, "seed": 7, "epochs": 9}},
        child={"inherits_from": "parent", "sunetpp": {"nested": False}},
    )
    settings = running.build_trainer(organs, plans=plans, configuration="child", epochs=2).settings
    assert (settings.slices, settings.seed, settings.nested, settings.epochs) == (3, 7, False, 2)


def test_predictor_uses_stored_settings_and_ignores_environment(organs, results, monkeypatch):
    run = running.train_model(organs, slices=3)
    monkeypatch.setenv("SUNETPP_SLICES", "4")
    predictor = running.load_predictor(run)
    images = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    assert predictor.network.slices == 3
    assert running.predict_mask(predictor, images).shape == (6, 36, 30)


@pytest.mark.parametrize(
    ("trainer", "options", "advice"),
    [
        ("SUNetPPTrainer", {"configuration": "3d_fullres"}, "2d FOLD -tr SUNetPPTrainer"),
        ("MFPNetPaperTrainer", {"configuration": "3d_fullres"}, "2d FOLD -tr MFPNetPaperTrainer"),
        ("BaselineTrainer", {"configuration": "3d_fullres", "slices": 3}, "needs a 2D"),
        ("SUNetPPTrainer", {"configuration": "3d"}, "has no configuration 3d"),
        ("BaselineTrainer", {"width": 8}, "Remove SUNETPP_WIDTH"),
        ("SUNetPPTrainer", {"variant": 1}, "Remove SUNETPP_VARIANT"),
        ("SUNetPPTrainer", {"resize": "64,64"}, "unset SUNETPP_RESIZE"),
        ("MFPNetPaperTrainer", {"class_weights": "1,2"}, "SUNETPP_CLASS_WEIGHTS=1,8,8"),
    ],
)
def test_trainer_with_invalid_options_raises_with_the_fix_and_writes_nothing(
    organs, results, trainer, options, advice
):
    with pytest.raises(SunetppError, match=advice):
        running.build_trainer(organs, trainer, **options)
    assert not results.exists()
