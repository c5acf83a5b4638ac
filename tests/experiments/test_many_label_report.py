"""evaluate and compare on a synthetic data set with many organs and one lesion label."""

import numpy as np
import pytest

from nnunet_sunetpp.experiments.compare import compare
from nnunet_sunetpp.experiments.evaluate import evaluate
from tests import datasets, running
from tests.evaluation.test_evaluation import read_csv_rows


@pytest.fixture(scope="module")
def dataset():
    mask = np.arange(16, dtype=np.uint8).reshape(1, 4, 4).repeat(3, 0).repeat(6, 1).repeat(6, 2)
    images = np.random.default_rng(0).normal(mask, 0.1, (5, 1, *mask.shape)).astype(np.float32)
    labels = {"background": 0, "tumour": 1} | {f"structure_{v}": v for v in range(2, 16)}
    cases = [(image, mask) for image in images]
    return datasets.prepare_dataset(
        datasets.write_dataset("Dataset843_Atlas", cases, ["T1"], labels)
    )


def test_reports_with_many_labels_have_one_overview_and_no_organ_froc(dataset, results, tmp_path):
    running.train_model(dataset, "MFPNetTrainer", depth=2).perform_actual_validation(True)
    report = compare(dataset, tmp_path / "report")[1].parent
    figures = {path.stem for path in report.glob("figures/*.png")}
    assert figures == {"overview", "froc", "recall_by_size", "learning_curves", "slices"}
    assert len(read_csv_rows(report / "tables/scores.csv")) == 15
    for name in ("froc", "lesions_any_overlap"):
        assert {row["label"] for row in read_csv_rows(report / f"tables/{name}.csv")} == {"tumour"}

    paths = (
        datasets.get_raw_directory(dataset) / "labelsTr",
        *results.glob("*/*/*/validation"),
        tmp_path / "e",
    )
    summary = evaluate(*paths, predicted_only=True)
    assert {point["label"] for point in summary["froc"]} == {"tumour"}
    assert "froc" not in evaluate(*paths, predicted_only=True, labels=range(2, 16))
    summary = evaluate(*paths, predicted_only=True, labels=range(2, 16), probabilities=paths[1])
    assert len({point["label"] for point in summary["froc"]}) == 14
