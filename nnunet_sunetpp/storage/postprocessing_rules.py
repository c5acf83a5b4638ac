"""Reads the post-processing that nnUNetv2_find_best_configuration chose."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.documents import read_json
from nnunet_sunetpp.storage.packed import LargestComponentRule
from nnunet_sunetpp.storage.pickles import read_pickle

_FUNCTION_NAME = "remove_all_but_largest_component_from_segmentation"
_FUNCTION_PATH = f"nnunetv2.postprocessing.remove_connected_components.{_FUNCTION_NAME}"


def read_rules(path: Path) -> list[LargestComponentRule]:
    """Parse nnU-Net's lists of functions and arguments. Only ``_FUNCTION_NAME`` is accepted."""
    if path.suffix.lower() == ".json":
        stored = read_json(path)
        content = [stored.get("postprocessing_fns"), stored.get("postprocessing_kwargs")]
    else:
        content = read_pickle(path, {_FUNCTION_PATH: _FUNCTION_NAME})
    match content:
        case [[*functions], [*arguments]] if functions == [_FUNCTION_NAME] * len(arguments):
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                return list(map(_parse_rule, arguments))
    raise SunetppError(
        f"{path} is not a postprocessing.json or postprocessing.pkl from "
        "nnUNetv2_find_best_configuration."
    )


def _parse_rule(arguments: Mapping[str, Any]) -> LargestComponentRule:
    labels_or_regions = arguments["labels_or_regions"]
    groups = labels_or_regions if isinstance(labels_or_regions, list) else [labels_or_regions]
    values = {int(value) for group in groups for value in np.ravel(group)}
    return LargestComponentRule(sorted(values), int(arguments.get("background_label", 0)))
