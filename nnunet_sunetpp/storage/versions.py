"""The versions of a data set, which ``convert --add`` records in dataset.json.

A data set without a record is version 1, named ``v1``. To record the next version, write the result
of ``add_version`` as the new dataset.json, so that the same rename commits both:

>>> dataset_json = add_version({}, added={"case_7": []}, corrected={"case_2": []})
>>> get_version_name(get_version_number(dataset_json)), sorted(list_cases_since(dataset_json, 1))
('v2', ['case_2', 'case_7'])

It hashes only the files that it is given, and imports neither torch nor nnU-Net. A case never
changes its name, fold or test membership, so a version consists of the current cases without those
that later versions added.

Incremental preprocessing may update the cases of ``find_recorded_cases``: a change to any other
case happened outside ``--add``. It must keep the plans, and copy the new dataset.json to
nnUNet_preprocessed, since trainers save that copy with the model. Nothing in nnUNet_results moves.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.documents import compute_file_digest

# For each case, the checksum of each file that was written, by file name
Checksums = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Version:
    """The difference from the previous version. It includes test cases."""

    name: str
    added: Checksums
    corrected: Checksums

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "added": self.added, "corrected": self.corrected}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(str(stored["name"]), {**stored["added"]}, {**stored["corrected"]})


def read_versions(dataset_json: Mapping[str, Any], since: int = 1) -> list[Version]:
    """Return the versions after version number ``since``, oldest first."""
    try:
        stored = dataset_json.get("sunetpp", {}).get("versions", [])
        return [Version.from_json(version) for version in stored][since - 1 :]
    except (AttributeError, KeyError, TypeError) as error:
        raise SunetppError(
            f'The entry "versions" in dataset.json is damaged ({error!r}). Restore it from a copy.'
        ) from error


def get_version_number(dataset_json: Mapping[str, Any]) -> int:
    return 1 + len(read_versions(dataset_json))


def get_version_name(number: int) -> str:
    return f"v{number}"


def add_version(
    dataset_json: Mapping[str, Any],
    added: Mapping[str, Iterable[Path]],
    corrected: Mapping[str, Iterable[Path]],
) -> dict[str, Any]:
    """Return ``dataset_json`` with one more version, unless there is no case to record.

    ``added`` and ``corrected`` map each training or test case to the files that were written for
    it. The files may be in a staging directory, but must have their final names and content.
    """
    if not added and not corrected:
        return dict(dataset_json)
    added_checksums, corrected_checksums = (
        {case: {p.name: compute_file_digest(p) for p in paths} for case, paths in cases.items()}
        for cases in (added, corrected)
    )
    name = get_version_name(get_version_number(dataset_json) + 1)
    versions = [*read_versions(dataset_json), Version(name, added_checksums, corrected_checksums)]
    entry = {"versions": [version.to_json() for version in versions]}
    return {**dataset_json, "sunetpp": dataset_json.get("sunetpp", {}) | entry}


def list_cases_since(dataset_json: Mapping[str, Any], number: int) -> set[str]:
    """Return the cases that were added or corrected after version ``number``."""
    versions = read_versions(dataset_json, number)
    return {case for version in versions for case in (*version.added, *version.corrected)}


def find_recorded_cases(
    dataset_json: Mapping[str, Any], files: Mapping[str, Iterable[Path]]
) -> set[str]:
    """Return the added or corrected cases whose ``files`` are as the versions recorded them."""
    recorded: Checksums = {}
    for version in read_versions(dataset_json):
        for case, checksums in (version.added | version.corrected).items():
            recorded[case] = recorded.get(case, {}) | checksums
    return {
        case
        for case in recorded.keys() & files.keys()
        if recorded[case]
        == {p.name: compute_file_digest(p) for p in files[case] if p.name in recorded[case]}
    }


def list_added_cases(dataset_json: Mapping[str, Any], number: int) -> set[str]:
    """Return the cases that version ``number`` does not have."""
    return {case for version in read_versions(dataset_json, number) for case in version.added}
