"""Which labels get FROC curves and lesion tables."""

import numpy as np
import pytest

from nnunet_sunetpp.evaluation.lesions import Lesions
from nnunet_sunetpp.evaluation.organs import select_lesion_labels
from nnunet_sunetpp.evaluation.scores import Scores

SIMILAR_SIZES = [[900 + 20 * index] for index in range(10)]


def is_lesion(name, component_sizes, other_label_count=0):
    names = {(1,): name} | {(2 + index,): "liver" for index in range(other_label_count)}
    lesions = (Lesions(np.array(sizes, int), np.zeros(len(sizes))) for sizes in component_sizes)
    return (1,) in select_lesion_labels(
        names, [{(1,): Scores(1.0, reference)} for reference in lesions]
    )


@pytest.mark.parametrize(
    ("name", "component_sizes", "expected"),
    [
        ("Kidney_L", [[5], [900]], False),
        ("left kidney tumour", SIMILAR_SIZES, True),
        ("lung haze", [[5], [900]], True),
        ("anterior", SIMILAR_SIZES, False),
        ("1", SIMILAR_SIZES[:3], True),
        ("1", [*SIMILAR_SIZES[:8], [], []], True),
        ("1", [[2**index] for index in range(10)], True),
        ("1", [[300, 300, 300]] * 10, True),
    ],
)
def test_select_lesion_labels_uses_name_then_references(name, component_sizes, expected):
    assert is_lesion(name, component_sizes) == expected


@pytest.mark.parametrize(("name", "expected"), [("structure_7", False), ("rib fracture", True)])
def test_select_lesion_labels_with_many_labels_requires_lesion_name(name, expected):
    assert is_lesion(name, [[5], [900]], other_label_count=99) == expected
