"""Recognises one scan that is stored under two names, and groups cases by patient."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

_MAX_SAMPLES_PER_AXIS = 128


def compute_scan_signature(voxels: np.ndarray) -> str:
    """A checksum of a scan's values that ignores their type, flips and the order of the axes.

    It is empty for a blank volume, which is often a placeholder for a missing channel.
    """
    sample = voxels[np.ix_(*map(_compute_symmetric_indices, voxels.shape))].astype(np.float32)
    if sample.min() == sample.max():
        return ""
    # Sums of integers do not depend on their order. Adding 0 turns −0 into 0.
    bits, axes = (sample + 0).view(np.uint32), set(range(voxels.ndim))
    profiles = (bits.sum(tuple(axes - {axis}), dtype=np.uint64) for axis in axes)
    undirected = sorted(min(profile.tobytes(), profile[::-1].tobytes()) for profile in profiles)
    return hashlib.sha256(b"".join(undirected)).hexdigest()[:16]


def _compute_symmetric_indices(length: int) -> np.ndarray:
    half = np.linspace(0, (length - 1) // 2, _MAX_SAMPLES_PER_AXIS // 2).astype(int)
    return np.union1d(half, length - 1 - half)


def select_distinctive_signatures(signatures: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """Each case's ``signatures``, except those that most cases share, such as an atlas's."""
    counts = Counter(
        signature for case_signatures in signatures.values() for signature in set(case_signatures)
    )
    rare = {
        signature
        for signature, count in counts.items()
        if signature and count <= len(signatures) / 2
    }
    return {
        case: rare.intersection(case_signatures) for case, case_signatures in signatures.items()
    }


def iter_grouping_keys(signatures: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str]]:
    """Yield (case, grouping key) pairs for ``group_cases``, from the channels' ``signatures``."""
    for case, case_signatures in select_distinctive_signatures(signatures).items():
        yield from ((case, f"channel {signature}") for signature in sorted(case_signatures))
        if any(signatures[case]):
            yield case, "scan " + " ".join(signatures[case])


def group_cases(cases: Iterable[str], grouping_keys: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Union-find: map each of ``cases`` to the first case connected to it by ``grouping_keys``."""
    parents = {case: case for case in cases}
    order = {case: index for index, case in enumerate(parents)}

    def find_root(case: str) -> str:
        while parents[case] != case:
            parents[case] = parents[parents[case]]
            case = parents[case]
        return case

    first_case_by_key: dict[str, str] = {}
    for case, grouping_key in grouping_keys:
        pair = (find_root(case), find_root(first_case_by_key.setdefault(grouping_key, case)))
        first, second = sorted(pair, key=order.__getitem__)
        parents[second] = first
    return {case: find_root(case) for case in parents}
