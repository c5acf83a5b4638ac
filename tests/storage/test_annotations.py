import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.annotations import (
    get_unannotated_regions,
    mask_unannotated,
    record_annotations,
    select_annotated_labels,
)

LABELS = {"background": 0, "liver": 1, "tumour": 2, "spleen": 3}


@pytest.mark.parametrize("depth", [1, 3])
def test_mask_unannotated_keeps_background_only_outside_the_nonzero_mask(depth):
    image, mask = np.zeros((2, 5, 8, 8), np.uint8)
    image[1:-1, 1:-1, 1:-1], mask[2, 1, 1], mask[2, 1, 2] = 9, 1, 3
    image[2, 4, 4] = 0
    if depth == 1:
        image, mask = image[2:3], mask[2:3]
    expected = np.where(image > 0, 4, 0)
    expected[len(mask) // 2, 4, 4], expected[mask == 3] = 4, 3
    assert np.array_equal(mask_unannotated(mask, [image], LABELS, ["spleen"]), expected)
    assert mask_unannotated(mask, [image], LABELS, ["liver", "tumour", "spleen"]) is mask


def test_select_annotated_labels_drops_the_container_of_a_missing_label():
    nested = {"liver": ["tumour"]}
    assert select_annotated_labels(LABELS, ["tumour"], nested) == ["spleen"]
    assert select_annotated_labels(LABELS, ["liver"], nested) == ["tumour", "spleen"]


def test_record_annotations_lists_partial_cases_until_they_are_complete():
    names = ["liver", "tumour", "spleen"]
    assert record_annotations({"labels": LABELS}, {"a": names})["labels"] == LABELS
    recorded = record_annotations({"labels": LABELS}, {"a": names, "b": ["spleen"]})
    assert recorded["labels"] == LABELS | {"ignore": 4}
    assert get_unannotated_regions(recorded) == {"b": {(1,), (2,)}}
    completed = record_annotations(recorded, {"b": names})
    assert completed == {"labels": recorded["labels"], "sunetpp": {}}


@pytest.mark.parametrize(
    ("labels", "record"),
    [(LABELS, {"a": ["liver"]}), (LABELS | {"ignore": 4}, {"a": ["lung"]}), (LABELS, ["a"])],
)
def test_get_unannotated_regions_raises_for_an_invalid_record(labels, record):
    with pytest.raises(SunetppError, match="annotated_labels"):
        get_unannotated_regions({"labels": labels, "sunetpp": {"annotated_labels": record}})
