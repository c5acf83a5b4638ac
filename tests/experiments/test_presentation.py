"""Names, ensembles and the test of small-lesion recall, on hand-made scores."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.candidates import Detections
from nnunet_sunetpp.evaluation.lesions import Lesions
from nnunet_sunetpp.evaluation.scores import Scores
from nnunet_sunetpp.experiments.compare.detection import DetectionComparison
from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit, SeedResult
from nnunet_sunetpp.experiments.compare.presentation import (
    keep_best_ensemble,
    parse_names,
    resolve_display_names,
)
from nnunet_sunetpp.report.publication import Table
from nnunet_sunetpp.storage.label_sets import LabelSet

CASES = [f"case_{k}" for k in range(12)]


def make_entry(name, shared=5, found_at=(0.9, 0.9), false_at=()):
    lesions = Lesions(np.array([5, 5]), np.ones(2))
    detections = Detections(np.array([4.0, 6.0]), np.array(found_at), np.array(false_at))
    scores = Scores(math.nan, lesions, lesions, shared, detections=detections)
    members = tuple(SimpleNamespace(name=member_name) for member_name in name.split(" + "))
    return Entry(name, [SeedResult(members, {}, {case: {(1,): scores} for case in CASES})])


def make_evaluation_split(*entries):
    return EvaluationSplit({}, {case: case for case in CASES}, list(entries))


def test_detection_with_equal_recall_and_more_false_positives_is_clearly_worse():
    oversegmenting = make_entry("eager", found_at=(0.9, 0.6), false_at=(0.8, 0.7))
    both = make_evaluation_split(make_entry("exact"), oversegmenting)
    (row,) = DetectionComparison(both, LabelSet({(1,): "lesion"})).build_tables()[1].rows
    assert (row["first"], row["mean"], row["result"]) == ("exact", 0.5, "clear")
    assert (row["lesions"], row["carried_forward"]) == (24, True)


def test_ranking_lists_models_first_and_all_ensembles_only_in_csv():
    scored = make_evaluation_split(
        make_entry("a", 6), make_entry("b", 5), make_entry("a + b", 7), make_entry("b + a", 8)
    )
    rows = [{"model": name} for name in ("b + a", "a + b", "a", "b")]
    table = keep_best_ensemble(Table("ranking", "", {"Model": "{model}"}, rows, ""), scored)
    assert table.format_cells() == [["a"], ["b"], ["b + a"]]
    assert table.csv_rows == rows


def test_table_with_many_columns_splits_into_sections_with_all_columns():
    columns = {f"c{k}": str(k) for k in range(20)}
    cells = [
        part.format_cells()[0]
        for part in Table("", "", columns, [{}], "", 20).split_into_sections()
    ]
    assert [len(row) for row in cells] == [6, 6, 6, 5]
    assert {row[0] for row in cells} == {"0"}
    assert [cell for row in cells for cell in row[1:]] == list(columns.values())[1:]


@pytest.mark.parametrize(
    ("argument", "problem"),
    [
        ("mfpnet", "MODEL=TEXT"),
        ("mfpnet= ", "empty"),
        ("mfpnet=sunetpp", "of its own"),
        ("unet=U-Net", "not one of the compared"),
    ],
)
def test_display_names_with_invalid_argument_raises(argument, problem):
    with pytest.raises(SunetppError, match=problem):
        resolve_display_names({"mfpnet": [], "sunetpp": []}, parse_names([argument]))
