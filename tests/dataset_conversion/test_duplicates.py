"""Detection of duplicate scans under different case names."""

import numpy as np
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_sunetpp.dataset_conversion import Options, convert
from nnunet_sunetpp.dataset_conversion.synthetic import write_synthetic_source
from nnunet_sunetpp.imaging.scans.duplicates import (
    compute_scan_signature,
    group_cases,
    iter_grouping_keys,
)


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)), st.integers(2, 300))
def test_scan_signature_ignores_dtype_and_orientation_but_not_moved_lesion(axes, flips, depth):
    scan = np.random.default_rng(depth).integers(-100, 100, (depth, 9, 8)).astype(np.int16)
    assert compute_scan_signature(
        np.flip(scan, tuple(flips)).transpose(axes) / 1
    ) == compute_scan_signature(scan)
    phantom = np.zeros((12, 9, 8))
    phantom[2, 2, 2] = 1
    assert compute_scan_signature(phantom) != compute_scan_signature(np.roll(phantom, 1, axes[0]))


def test_group_cases_joins_shared_channel_unless_blank_or_atlas():
    signatures = {name: [name, "", "atlas"] for name in "abcde"} | {"f": ["a", "other", "atlas"]}
    groups = group_cases(signatures, iter_grouping_keys(signatures))
    assert groups == {name: name for name in "abcde"} | {"f": "a"}


def test_convert_with_duplicate_scans_assigns_both_to_one_partition(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    write_synthetic_source(source := tmp_path / "source", 10)
    for number in range(10):
        for kind in ("volume", "segmentation"):
            volume = sitk.DICOMOrient(sitk.ReadImage(source / f"{kind}-{number}.nii"), "RAS")
            sitk.WriteImage(volume, source / f"{kind}-{number + 10}.nii.gz")
    conversion = convert("lits", source, 77, Options(test_fraction=0.3))
    parts = conversion.get_partitions()
    assert all(parts[f"lits_{n:03}"] == parts[f"lits_{n + 10:03}"] for n in range(10))
    assert "lits_010 holds the same scan as lits_000" in " ".join(conversion.warnings)
