"""The directories of a model's versions. Each holds one version of the data set, and never moves.

A model that is trained after ``convert --add`` gets a configuration with a suffix, as in
``SUNetPPTrainer__nnUNetPlans__2d@v2``. The directory without a suffix keeps the version that was
first trained in it, which its dataset.json gives.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.versions import get_version_name, get_version_number, read_versions
from nnunet_sunetpp.utils.reporting import log

_SUFFIX_PATTERN = re.compile(r"@v([1-9]\d*)(?=:|$)")
_PRETRAINED_PATTERN = re.compile(r"\+pretrained=[^+@]*")


def split_version(name: str) -> tuple[str, int]:
    """Return ``name`` without its version suffix, and the version's number or 0.

    >>> split_version("sunetpp:slices=3@v2"), split_version("sunetpp")
    (('sunetpp:slices=3', 2), ('sunetpp', 0))
    """
    match = _SUFFIX_PATTERN.search(name)
    return _SUFFIX_PATTERN.sub("", name, count=1), int(match[1]) if match else 0


def join_version(name: str, number: int) -> str:
    return f"{split_version(name)[0]}@{get_version_name(number)}" if number else name


def read_model_version(directory: Path) -> int:
    """Return the number of the version that ``directory`` is for, or 0 if any can use it."""
    stored = read_json_or_empty(directory / "dataset.json")
    return split_version(directory.name)[1] or (get_version_number(stored) if stored else 0)


def needs_suffix(directory: Path, number: int, current_number: int) -> bool:
    """Whether version ``number`` of the model belongs beside the unsuffixed ``directory``."""
    if directory.with_name(join_version(directory.name, number)).exists():
        return True
    stored_number = read_model_version(directory)
    return stored_number != number if stored_number else current_number > 1


def get_version_dataset_json(directory: Path, current: dict[str, Any]) -> dict[str, Any]:
    """Return the dataset.json of the version that ``directory`` is for, or else ``current``."""
    number, current_number = read_model_version(directory), get_version_number(current)
    if number in (0, current_number):
        return current
    if number > current_number:
        raise SunetppError(
            f"{directory} is for version {get_version_name(number)} of the data set, but its "
            f"newest version is {get_version_name(current_number)}."
        )
    versions = [version.to_json() for version in read_versions(current)[: number - 1]]
    earlier = current | {"sunetpp": current["sunetpp"] | {"versions": versions}}
    return read_json_or_empty(directory / "dataset.json") or earlier


def list_model_versions(directory: Path) -> list[tuple[int, Path]]:
    """Return the model's directories with a finished fold, and their versions, newest first.

    A suffixed directory that was fine-tuned within this data set is a version of the model too.
    """
    name = split_version(directory.name)[0]
    own_tag = f"+pretrained={directory.parent.name[7:10]}-"

    def is_version(path: Path) -> bool:
        other, number = split_version(path.name)
        is_same_model = _PRETRAINED_PATTERN.sub("", other) == _PRETRAINED_PATTERN.sub("", name)
        return other == name or (number > 1 and own_tag in other and is_same_model)

    paths = filter(_list_finished_folds, filter(is_version, directory.parent.glob("*__*__*")))
    return sorted(((read_model_version(path), path) for path in paths), reverse=True)


def select_model_version(directory: Path, folds: Collection[str] = ()) -> Path:
    """Return the version that the suffix of ``directory`` names, or else the newest usable one.

    A usable version has finished ``folds``, or by default every fold that the one before has.
    """
    name, number = split_version(directory.name)
    versions = list_model_versions(directory)
    if not versions or (number and directory.exists()):
        return directory
    numbers = list(dict.fromkeys(version for version, _ in versions))
    if number and number not in numbers:
        names = ", ".join(map(get_version_name, sorted(numbers)))
        raise SunetppError(f"{directory} does not exist. This model has the versions {names}.")
    for version in [number] if number else numbers:
        paths = usable = [path for other, path in versions if other == version]
        if not number and (earlier := [path for other, path in versions if other < version]):
            required = {*folds} or _list_finished_folds(earlier[0]) - {"all"}
            usable = [path for path in paths if _list_finished_folds(path) >= required]
        if usable := [path for path in usable if split_version(path.name)[0] == name] or usable:
            break
        log.warning("%s is newer, but is not used, since some folds are not finished.", paths[0])
    if len(usable) > 1:
        raise SunetppError(
            f"{' and '.join(map(str, usable))} are both version {get_version_name(version)} of "
            f"{name}. Pass one of these directories."
        )
    if usable[0] != directory:
        log.info("Using version %s of the model: %s", get_version_name(version), usable[0])
    return usable[0]


def select_previous_version(directory: Path, current_number: int, folds: Collection[str]) -> Path:
    """Return the newest version before ``current_number`` that has finished ``folds``.

    If none has, return the newest. If there is no earlier version, return ``directory``.
    """
    versions = [(n, path) for n, path in list_model_versions(directory) if n < current_number]
    if not versions:
        return directory
    usable = [(n, path) for n, path in versions if _list_finished_folds(path) >= {*folds}]
    number = (usable or versions)[0][0]
    if number < versions[0][0]:
        log.warning(
            "%s is newer, but is not used, since some folds are not finished.", versions[0][1]
        )
    paths = [path for n, path in usable if n == number]
    selected = paths[0] if len(paths) == 1 else directory
    return selected.with_name(join_version(selected.name, number))


def _list_finished_folds(directory: Path) -> set[str]:
    paths = directory.glob("fold_*/checkpoint_final.*")
    return {path.parent.name.removeprefix("fold_") for path in paths}
