"""The behaviour of predict and explain when the output directory is not empty."""

import json
import shutil

import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.explain import explain
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from tests.dataset_conversion import sources
from tests.inference.phantom import make_phantom

ONE, OTHER = Options(folds=[0]), Options(folds=[1])
REPLACING = Options(folds=[1], overwrite=True)


@pytest.fixture
def scans(tmp_path):
    return [
        sources.save_itk_image(make_phantom()[0], tmp_path / "scans" / f"{name}.nii.gz")
        for name in "ab"
    ]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def list_mask_names(directory):
    return sorted(path.name[0] for path in directory.glob("*.nii.gz"))


def test_predict_rejects_output_directory_of_another_model(model, scans, out):
    predict(model, scans[0], out, ONE)
    for options in (OTHER, REPLACING):
        with pytest.raises(SunetppError, match=r"other models or options, for 1 case.* such as a"):
            predict(model, scans[1], out, options)
    with pytest.raises(SunetppError, match="add --overwrite"):
        predict(model, scans, out, OTHER)
    assert list_mask_names(out) == ["a"]
    assert [r.status for r in predict(model, scans, out, ONE)] == ["skipped", "predicted"]
    with pytest.raises(SunetppError, match="such as b"):
        predict(model, scans[0], out, REPLACING)


def test_predict_with_overwrite_removes_stale_mask_of_failed_case(model, scans, out):
    predict(model, scans, out, ONE)
    scans[1].write_bytes(scans[1].read_bytes()[:500])
    assert [r.status for r in predict(model, scans, out, REPLACING)] == ["predicted", "failed"]
    assert list_mask_names(out) == ["a"]


def test_predict_rejects_output_directory_with_nnunet_predictions(model, scans, out):
    sources.save_itk_image(make_phantom()[1], out / "z.nii.gz")
    (out / "predict_from_raw_data_args.json").write_text("{}")
    with pytest.raises(SunetppError, match="such as z"):
        predict(model, scans, out, ONE)


def test_predict_rejects_truncated_or_newer_record_and_names_it(model, scans, out):
    predict(model, scans[0], out, OTHER)
    record = out / ".sunetpp" / "a.json"
    stored = json.loads(record.read_text())
    assert (stored["format"], list(stored)) == (1, ["format", "recipe", "scan", "review", "files"])
    record.write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(SunetppError, match=r"a\.json was written by a newer release"):
        predict(model, scans[0], out, REPLACING)
    record.write_text(json.dumps(stored)[:30])
    with pytest.raises(SunetppError, match=r"a\.json is truncated"):
        predict(model, scans[0], out, OTHER)
    assert predict(model, scans[0], out, REPLACING)[0].status == "predicted"
    assert not list(out.rglob(".partial*"))


def test_explain_preserves_unknown_or_edited_files(model, scans, out):
    out.mkdir()
    (out / "explanation.json").write_text("{}")
    with pytest.raises(SunetppError, match=r"explanation\.json is not a known result"):
        explain(model, scans[0], out)
    explain(model, scans[0], out, options=Options(overwrite=True))
    earlier = shutil.copytree(out, out.with_name("earlier"), ignore=shutil.ignore_patterns(".*"))
    assert explain(model, scans[0], earlier, slice_index=1)["slice"] == 1
    (out / "features.png").write_text("with my arrows")
    with pytest.raises(SunetppError, match=r"features\.png was edited"):
        explain(model, scans[0], out, slice_index=1)
    assert json.loads((out / "explanation.json").read_text())["slice"] != 1
