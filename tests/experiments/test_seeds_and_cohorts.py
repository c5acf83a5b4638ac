"""Seeds, a baseline, ablations and external test sets, on two tiny models with two seeds each."""

import json
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments import held_out
from nnunet_sunetpp.experiments.catalogue import parse_model
from nnunet_sunetpp.experiments.compare import scoring
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.ensembles import list_candidate_ensembles
from nnunet_sunetpp.experiments.compare.methods import format_methods_paragraph
from nnunet_sunetpp.experiments.compare.tables import build_comparison_tables
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.experiments.crossval.job_steps import run_job
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running

NAME = "Dataset801_Organs"
BASE_MODEL, VARIANT_MODEL = "mfpnet", "mfpnet:residual=true"
TINY = {"epochs": 1, "iterations": 12, "batch_size": 4, "width": 4, "depth": 2}
VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def train_folds(name, folds=(0, 1), **settings):
    model = parse_model(name)
    Preparation(Dataset.find(NAME)).preprocess(model)
    for fold in folds:
        options = {"fold": fold, "configuration": model.configuration} | TINY | settings
        running.train_model(NAME, model.trainer, **options).perform_actual_validation(True)


@pytest.fixture(scope="module")
def trained(organs, tmp_path_factory):
    root = tmp_path_factory.mktemp("seeds")
    with pytest.MonkeyPatch.context() as monkeypatch:
        datasets.use_dataset_copy(organs, root, monkeypatch)
        monkeypatch.setenv("nnUNet_results", str(root / "nnUNet_results"))
        train_folds(BASE_MODEL, seed=7)  # As crossval --seed 7 leaves it
        for name in (f"{BASE_MODEL}:seed=1", VARIANT_MODEL, f"{VARIANT_MODEL}:seed=1"):
            train_folds(name)
    return root


@pytest.fixture
def data(trained, tmp_path, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, str(shutil.copytree(trained / name, tmp_path / name)))
    return Dataset.find(NAME)


def get_seeds_by_model(comparison):
    return {m.name: [run.seed for run in m.runs] for m in comparison.validation.models}


def get_table_rows(comparison, key):
    return next(
        candidate for candidate in build_comparison_tables(comparison) if candidate.key == key
    ).rows


def test_assess_with_seeds_pools_them_and_pairs_them_in_ensembles(data):
    comparison = build_comparison(NAME)
    assert get_seeds_by_model(comparison) == {BASE_MODEL: [1, 7], VARIANT_MODEL: [0, 1]}
    (ensemble,) = comparison.validation.ensembles
    assert [[run.seed for run in seed_result.members] for seed_result in ensemble.repeats] == [
        [1, 0],
        [7, 1],
    ]
    single_seed_dice = [
        build_comparison(NAME, [BASE_MODEL], seeds=[seed]).best.mean_dice for seed in (1, 7)
    ]
    (row,) = (row for row in get_table_rows(comparison, "ranking") if row["model"] == BASE_MODEL)
    assert row["dice_mean"] == pytest.approx(np.mean(single_seed_dice))
    assert row["dice_sd_between_seeds"] == pytest.approx(np.std(single_seed_dice, ddof=1))
    assert row["dice_sd_between_seeds"] > 0
    headline = summarize_comparison(comparison).headline
    assert "too few patients" in headline
    assert "4 are scored, and at least 6" in headline
    assert "one seed" not in headline
    assert (
        "With one seed each, this holds for"
        in summarize_comparison(build_comparison(NAME, seeds=[1])).headline
    )
    assert (
        "With one seed for mfpnet, this"
        in summarize_comparison(build_comparison(NAME, seeds=[0, 1])).headline
    )
    for models in ([BASE_MODEL], [BASE_MODEL, f"{BASE_MODEL}:seed=1"]):
        assert summarize_comparison(build_comparison(NAME, models)).headline.startswith(
            "mfpnet is the only model"
        )


def test_assess_pools_only_distinct_seeds_of_the_same_recipe(data):
    train_folds(f"{BASE_MODEL}:seed=7", [0])
    train_folds(f"{BASE_MODEL}:seed=2", [0], learning_rate=0.02)
    comparison = build_comparison(NAME, folds=[0], ensembles=False)
    assert get_seeds_by_model(comparison) == {
        BASE_MODEL: [1, 7],
        f"{BASE_MODEL}:seed=2": [2],
        VARIANT_MODEL: [0, 1],
    }
    assert "mfpnet:seed=7 is left out: it has the same seed as mfpnet." in comparison.caveats
    assert get_seeds_by_model(build_comparison(NAME, [BASE_MODEL], [0])) == {BASE_MODEL: [1, 7]}

    baseline_comparison = build_comparison(NAME, folds=[0], baseline=VARIANT_MODEL, ensembles=False)
    assert [row["second"] for row in get_table_rows(baseline_comparison, "differences")] == [
        VARIANT_MODEL
    ] * 2
    assert len(get_table_rows(comparison, "differences")) == 3
    assert get_table_rows(baseline_comparison, "ablation")[0]["model"] == VARIANT_MODEL
    with pytest.raises(SunetppError, match="sunetpp is not one of the compared models"):
        build_comparison(NAME, baseline="sunetpp")


@pytest.mark.parametrize(
    ("models", "seeds", "runs"), [(2, 5, 5), (3, 3, 12), (5, 1, 11), (5, 3, 3)]
)
def test_ensemble_candidates_with_many_seeds_stay_bounded(models, seeds, runs):
    assert (
        len(list_candidate_ensembles({str(k): [None] * seeds for k in range(models)})) * seeds
        == runs
    )


def test_assess_with_best_fold_reports_ablation_methods_and_best_fold(data):
    comparison = build_comparison(NAME, best_fold=True, ensembles=False)
    base, variant = comparison.validation.models
    reference, changed = get_table_rows(comparison, "ablation")
    assert (reference["change"], changed["change"]) == ("reference", "residual on")
    assert changed["difference"] == pytest.approx(variant.mean_dice - base.mean_dice)

    methods = format_methods_paragraph(comparison)
    for fact in ("2 folds of a 5-fold", "4 cases of 4 patients", "12 iterations", "seeds 1 and 7"):
        assert fact in methods
    assert "Wilcoxon" not in methods

    def compute_best_fold_dice(repeat):
        dice = dict(zip(repeat.table, repeat.values(), strict=True))
        return max(np.mean([dice[case] for case in split["val"]]) for split in data.splits[:2])

    row = get_table_rows(comparison, "ranking")[2]
    assert row["model"] == "mfpnet, best fold only (optimistic)"
    assert row["dice_mean"] == pytest.approx(
        np.mean(list(map(compute_best_fold_dice, base.repeats)))
    )
    assert len(get_table_rows(comparison, "differences")) == 1


def test_assess_rescores_only_after_mask_or_tolerance_changes(data):
    def count_scoring_calls(**options):
        with patch.object(scoring, "score_case", wraps=scoring.score_case) as score:
            comparison = build_comparison(NAME, **options)
        return score.call_count, [
            repr(entry.repeats[0].table) for entry in comparison.validation.entries
        ]

    (first, before), (second, after) = count_scoring_calls(), count_scoring_calls()
    assert (first, second) == (6 * 4, 0)
    assert before == after
    mask = next(data.results.glob("*2d/fold_0/validation/*.nii.gz"))
    status = mask.stat()
    sitk.WriteImage(sitk.ReadImage(mask) * 0, mask)
    os.utime(mask, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count_scoring_calls()[0] == 1
    assert count_scoring_calls(tolerance_mm=1)[0] == 6 * 4


def write_cohort(data, directory, orientation="LPS", noise=1):
    """Two of the training cases, with other voxels but the same names."""
    for case in ("case_0", "case_3"):
        files = data.list_training_files()[case]
        for source in (*files.images, files.mask):
            image, kind = sitk.ReadImage(source), "labels" if source == files.mask else "images"
            (directory / kind).mkdir(parents=True, exist_ok=True)
            image = image * (1 + 0.1 * noise) if kind == "images" else image
            sitk.WriteImage(sitk.DICOMOrient(image, orientation), directory / kind / source.name)
    return directory


def test_assess_with_reoriented_cohort_gives_equal_scores(data, tmp_path):
    test_sets = {code: write_cohort(data, tmp_path / code, code) for code in ("LPS", "SAR")}
    comparison = build_comparison(NAME, seeds=[1], test_sets=test_sets, best_fold=True)
    stored, reoriented = (
        [entry.values() for entry in (*part.entries, *part.best_folds)]
        for part in comparison.external.values()
    )
    assert np.array_equal(stored, reoriented)
    assert np.shape(stored) == (5, 2)
    assert np.max(stored) > 0.1
    assert [row["n"] for row in get_table_rows(comparison, "test_SAR__ranking")] == [2] * 5
    assert [len(e.members[0].folds) for e in comparison.external["LPS"].best_folds] == [1, 1]

    shutil.rmtree(test_sets["SAR"])
    later = build_comparison(NAME, seeds=[1])
    assert list(later.external) == ["LPS"]
    assert "The test set SAR is left out" in " ".join(later.caveats)


def test_predict_in_process_with_reoriented_test_cases_gives_equal_masks(data, tmp_path):
    model, masks = StoredModel.find(data.results / parse_model(BASE_MODEL).directory_name), []
    for orientation in ("LPS", "SAR"):
        cohort = write_cohort(data, tmp_path / orientation, orientation)
        for kind in ("images", "labels"):
            shutil.copytree(cohort / kind, data.raw / f"{kind}Ts", dirs_exist_ok=True)
        held_out.predict_in_process(snapshot := Snapshot(data), model, False)
        directory = held_out.get_predictions_directory(snapshot, model.folder, model.folds)
        mask = sitk.DICOMOrient(sitk.ReadImage(directory / "case_0.nii.gz"), "LPS")
        masks.append(sitk.GetArrayFromImage(mask))
    assert masks[0].any()
    np.testing.assert_array_equal(*masks)
    assert held_out.is_predicted(snapshot, model.folder, model.folds, False)
    record = datasets.read_json(directory / "sources.json")
    del record["orientation"]
    (directory / "sources.json").write_text(json.dumps(record))
    assert not held_out.is_predicted(snapshot, model.folder, model.folds, False)


def test_crossval_with_cohort_predicts_with_the_fold_ensemble(data, tmp_path):
    def run_jobs_in_process(jobs, *_):
        return [job for job in jobs if run_job(job)]

    test_sets = {"b": write_cohort(data, tmp_path / "b")}
    with patch(
        "nnunet_sunetpp.experiments.crossval.local_jobs.run_jobs_locally", run_jobs_in_process
    ):
        crossval(NAME, [BASE_MODEL], folds=[0, 1], seeds=[1, 7], settings=TINY, test_sets=test_sets)
    (model,) = build_comparison(NAME, [BASE_MODEL]).external["b"].models
    directory_names = [repeat.masks["case_0"].parent.name for repeat in model.repeats]
    assert directory_names == ["test_set_b_folds_0_1"] * 2


def test_assess_with_overlapping_or_incompatible_cohort_raises(data, tmp_path):
    copied = write_cohort(data, tmp_path / "copied", "RAS", noise=0)
    for command in (build_comparison, crossval):
        with pytest.raises(SunetppError, match=r"overlaps.*b/case_0 \(as case_0\)"):
            command(NAME, [BASE_MODEL], test_sets={"b": copied})
    other = write_cohort(data, tmp_path / "other")
    labels = {"background": 0, "liver": 2, "spleen": 1}
    for change, test_sets, message in (
        ({"labels": labels}, {"b": other}, "has the labels spleen = 1"),
        ({"channel_names": {"0": "T2", "1": "T1"}}, {"b": other}, "has the channels t2, t1"),
        ({}, {"../b": other}, "cannot be the name"),
        ({}, {"b": tmp_path / "nowhere"}, "is not a test set"),
    ):
        write_json(other / "dataset.json", data.dataset_json | change)
        with pytest.raises(SunetppError, match=message):
            build_comparison(NAME, test_sets=test_sets)
    shutil.rmtree(data.raw)
    with pytest.raises(SunetppError, match="overlaps with the training data of mfpnet"):
        build_comparison(NAME, test_sets={"b": copied})
