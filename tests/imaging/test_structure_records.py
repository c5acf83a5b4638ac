"""Clinical names, types, codes and nested labels, from the source to an export."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from nnunet_sunetpp.dataset_conversion.presets import PELVIC, SEHPI
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.imaging.dicom.terminology import ANATOMICAL_STRUCTURE, Code, Terminology
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.nesting import detect_nesting
from nnunet_sunetpp.inference.export import build_structures
from nnunet_sunetpp.inference.predict.findings import measure_findings
from nnunet_sunetpp.storage.structures import (
    StructureEvidence,
    StructureRecord,
    build_structures_entry,
)
from tests.dataset_conversion.sources import make_box_mask, make_organ_map
from tests.imaging.readers import get_validation_errors, read_exported_masks

LIVER = make_box_mask(np.s_[1:7, 2:14, 2:14]) > 0
INNER_LESION = make_box_mask(np.s_[2:4, 2:6, 5:9]) > 0  # It reaches the liver's surface.
OUTER_LESION = make_box_mask(np.s_[2:4, 16:19, 16:20]) > 0
LABEL_MAP = np.where(INNER_LESION | OUTER_LESION, 2, LIVER).astype(np.uint8)
NESTED = {
    "labels": {"background": 0, "liver": 1, "lesion": 2},
    "structures": {"liver": {"name": "Liver", "contains": ["lesion"]}},
}


@pytest.mark.parametrize(
    ("lesion", "expected"),
    [
        (INNER_LESION, {(1, 2): True}),
        (INNER_LESION | OUTER_LESION, {(1, 2): True}),
        (make_box_mask(np.s_[2:4, 12:16, 5:9]) > 0, {(1, 2): False}),
        (make_box_mask(np.s_[2:4, 14:16, 5:9]) > 0, {(1, 2): False}),
        (OUTER_LESION, {}),
    ],
    ids=["inside", "inside and apart", "half inside", "adjacent", "apart"],
)
def test_detect_nesting_with_lesion_position_returns_expected_pairs(lesion, expected):
    label_map = np.where(lesion, 2, LIVER).astype(np.uint8)
    indices = {1: np.flatnonzero(LIVER), 2: np.flatnonzero(lesion)}
    assert detect_nesting(label_map, indices) == expected


def test_export_with_nested_label_restores_only_touching_components(exported, kind, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps(NESTED))
    masks = read_exported_masks(path := exported(kind, LABEL_MAP))
    np.testing.assert_array_equal(masks["Liver"], LIVER)
    np.testing.assert_array_equal(masks["lesion"], INNER_LESION | OUTER_LESION)
    assert not get_validation_errors(path)


def test_measure_findings_with_nested_label_reports_whole_organ():
    labels = Volume(LABEL_MAP, Grid(LABEL_MAP.shape[::-1], np.zeros(3), 10 * np.eye(3)))
    structures = build_structures(NESTED, Path())
    liver, *lesions = measure_findings(labels, np.ones(LABEL_MAP.shape), structures, None)
    assert (liver.label, liver.volume_ml, len(lesions)) == ("liver", LIVER.sum(), 2)


def test_build_structures_entry_prefers_existing_then_preset_then_majority(caplog):
    code = Code("10200004", "SCT", "Liver")
    nested = StructureEvidence({"a": Terminology("ORGAN", code)}, {("a", "b"): True})
    unusual = StructureEvidence({"a": Terminology("PTV")}, {("a", "b"): False, ("a", "c"): True})
    adjacent = StructureEvidence({}, {("a", "c"): False})
    cases = [unusual, nested, nested, adjacent, adjacent]
    expected = {"type": "ORGAN", "code": list(code), "contains": ["b"]}
    assert build_structures_entry("abc", cases, {}) == {"a": expected}
    assert "c lies inside a in 1 case" in caplog.text
    defaults = {"a": StructureRecord("A", Terminology("OAR"))}
    existing = {"a": {"name": "Mine", "contains": []}}
    assert build_structures_entry("abc", cases, defaults, existing) == {
        "a": expected | existing["a"] | {"type": "OAR"}
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"spleen": {}}, "must map label names"),
        ({"liver": {"typ": "ORGAN"}}, "whose keys can be"),
        ({"liver": {"type": "organ"}}, 'unknown "type"'),
        ({"liver": {"code": [10200004, "SCT", "Liver"]}}, "invalid code"),
        ({"liver": {"contains": "lesion"}}, "list of labels"),
        ({"liver": {"contains": ["lesion"]}, "lesion": {"contains": ["liver"]}}, "contains itself"),
    ],
)
def test_build_structures_with_invalid_entry_raises(entry, message):
    with pytest.raises(SunetppError, match=message):
        build_structures(NESTED | {"structures": entry}, Path())


def test_export_with_preset_records_writes_names_types_and_codes(exported, kind, tmp_path):
    names = [label.name for label in PELVIC.labels]
    dataset_json = {
        "labels": {name: value for value, name in enumerate(["background", *names])},
        "structures": build_structures_entry(names, [], PELVIC.structures),
    }
    (tmp_path / "dataset.json").write_text(json.dumps(dataset_json))
    path = exported(kind, make_organ_map())
    rois = (read_seg if kind == "seg" else read_rtstruct)(path, pydicom.dcmread(path)).structures
    assert [r.name for r in rois] == [
        "Canal_Anal",
        "Bladder",
        "Rectum",
        "Femur_Head_L",
        "Femur_Head_R",
    ]
    assert rois[3].terminology == Terminology(
        "" if kind == "seg" else "ORGAN",
        Code("2812003", "SCT", "Femoral head"),
        Code("7771000", "SCT", "Left"),
        ANATOMICAL_STRUCTURE,
    )
    assert not get_validation_errors(path)


@pytest.mark.parametrize("preset", [PELVIC, SEHPI], ids=lambda preset: preset.key)
def test_preset_records_match_their_labels_and_pydicom_codes(preset):
    known_codes = {tuple(code)[:3] for code in codes.SCT.concepts.values()}
    for name, record in preset.structures.items():
        labels = (*preset.labels, *preset.context)
        assert [label.name for label in labels if label.has_name(record.name)] == [name]
        assert len(record.name) <= 16  # The limit of TG-263
        terminology = record.terminology
        assert {terminology.code, terminology.modifier, terminology.category} <= {
            *known_codes,
            None,
        }
    assert {label.name for label in preset.labels} <= preset.structures.keys()
