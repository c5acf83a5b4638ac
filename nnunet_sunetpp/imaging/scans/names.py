"""Compares the names of structures, series and files, ignoring case and punctuation."""

import re
import unicodedata
from fnmatch import fnmatchcase

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
# Words that say what kind of file something is, and not what it shows.
MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "labelmap", "seg", "segs", "segmentation", "segmentations"}
    | {"gt", "roi", "rois", "contour", "contours", "structures", "annotation", "annotations"}
)
IMAGE_WORDS = frozenset({"image", "images", "img", "volume", "volumes", "vol", "scan", "scans"})


def split_words(name: str) -> list[str]:
    """
    >>> split_words("FemoralHead (Left)_2")
    ['femoral', 'head', 'left', '2']
    """
    unaccented = "".join(
        c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c)
    )
    return [word.casefold() for word in _WORD_PATTERN.findall(unaccented)]


def normalize_name(name: str) -> str:
    """Without case, accents, spaces or punctuation."""
    return "".join(split_words(name))


def is_name_match(name: str, pattern: str) -> bool:
    """Whether all of ``name`` matches ``pattern`` after normalisation. ``*`` is a wildcard."""
    return fnmatchcase(normalize_name(name), "*".join(map(normalize_name, pattern.split("*"))))


def list_phrases(name: str) -> set[str]:
    """Every sequence of consecutive words in ``name``, normalised.

    >>> "t2" in list_phrases("tse_T2W"), "t2" in list_phrases("t1_post_20min")
    (True, False)
    """
    parts = split_words(name)
    return {"".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}


def get_natural_sort_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts 2 before 10."""
    return [(int(w), "") if w.isdecimal() else (-1, w) for w in split_words(name)], name
