"""Detects left and right in structure names. The word lists are in lower case."""

import re
from collections.abc import Iterable

LEFT_WORDS = frozenset(
    {"left", "l", "lt", "lh", "sin", "sx", "li", "links", "gauche", "izq", "izquierdo"}
    | {"izquierda", "sinister", "sinistra", "sinistro"}
)
RIGHT_WORDS = frozenset(
    {"right", "r", "rt", "rh", "dex", "dx", "re", "rechts", "droit", "droite", "derecho"}
    | {"derecha", "dexter", "dextra", "destra", "destro"}
)
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_SIDE_SUBSTRING_PATTERN = re.compile(r"(?<!c)left|(?<!b)right|左|右")


def split_words(name: str) -> list[str]:
    """The lower-case words of ``name``, split at separators and at camel-case boundaries."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def find_lateral_labels(names: Iterable[str]) -> list[str]:
    """Return the ``names`` that state a side, or differ from another only by l and r.

    A false positive only disables mirroring, but a false negative makes the sides unlearnable.

    >>> find_lateral_labels(["bladder", "Femur_Head_L", "LV", "RV", "L1", "bright spot"])
    ['Femur_Head_L', 'LV', 'RV']
    """
    names = list(names)
    lowered = {name.lower() for name in names}
    return [
        name
        for name in names
        if _has_side_word(name) or _generate_mirrored_names(name.lower()) & lowered
    ]


def _has_side_word(name: str) -> bool:
    words = set(split_words(name))
    return bool(words & (LEFT_WORDS | RIGHT_WORDS) or _SIDE_SUBSTRING_PATTERN.search(name.lower()))


def _generate_mirrored_names(name: str) -> set[str]:
    other_side = {"l": "r", "r": "l"}
    return {
        name[:index] + other_side[letter] + name[index + 1 :]
        for index, letter in enumerate(name)
        if letter in other_side
    }
