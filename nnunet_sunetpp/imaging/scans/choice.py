"""Selects scans and annotations by user-supplied series numbers and name patterns."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from nnunet_sunetpp.imaging.dicom.annotations import Annotation
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.scans.channels import ScanSource
from nnunet_sunetpp.imaging.scans.names import is_name_match, list_phrases, normalize_name
from nnunet_sunetpp.imaging.volumes.files import get_image_stem

Choice = TypeVar("Choice", bound=ScanSource | Annotation)


def describe_choice(choice: ScanSource | Annotation, root: Path) -> str:
    if isinstance(choice, Series):
        return str(choice)
    return str((choice if isinstance(choice, Path) else choice.path).relative_to(root))


def select_by_patterns(
    choices: Sequence[Choice], patterns: Sequence[str], root: Path
) -> list[Choice]:
    """The matches of the first of ``patterns`` that has any. Full matches precede partial ones."""
    for pattern in patterns:
        number_matches: list[Choice] = [
            c for c in choices if isinstance(c, Series) and c.key == pattern
        ]
        if number_matches:
            return number_matches
        is_number = pattern.replace(".", "").isdecimal()
        name_candidates = [c for c in choices if not (is_number and isinstance(c, Series))]
        for is_match in (is_name_match, _is_partial_match):
            if matches := [
                c
                for c in name_candidates
                if any(is_match(n, pattern) for n in _list_names(c, root))
            ]:
                return matches
    return []


def _is_partial_match(name: str, pattern: str) -> bool:
    return (
        is_name_match(name, f"*{pattern}*")
        if "*" in pattern
        else normalize_name(pattern) in list_phrases(name)
    )


def _list_names(choice: ScanSource | Annotation, root: Path) -> list[str]:
    if isinstance(choice, Series):
        directory = choice.frames[0].path.parent.relative_to(root)
        return [choice.description, str(directory)]
    if isinstance(choice, Path):
        return [get_image_stem(choice), describe_choice(choice, root)]
    return [choice.description, get_image_stem(choice.path), describe_choice(choice, root)]
