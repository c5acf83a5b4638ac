"""Groups volume files into cases, with one file for each of a model's channels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nnunet_sunetpp.imaging.volumes.files import get_image_stem, has_common_geometry
from nnunet_sunetpp.inference.options import Channel

_NUMBERED = re.compile(r"(.+)_(\d{4})")
Members = list[tuple[int | None, Path]]


def group_channels(
    files: Mapping[Path, Sequence[str]], channels: Sequence[Channel]
) -> Iterator[tuple[str, list[Path], str]]:
    """Yield each case's name, files and error message. ``files`` maps paths to name prefixes."""
    names = {path: _build_full_name(path, name_parts) for path, name_parts in sorted(files.items())}
    grouped_by_number: dict[str, Members] = defaultdict(list)
    for path, name in names.items():
        match = _NUMBERED.fullmatch(name)
        grouped_by_number[match[1] if match else name].append(
            (int(match[2]) if match else None, path)
        )
    grouped_by_term: dict[str, Members] = defaultdict(list)
    for name, members in grouped_by_number.items():
        numbers, paths = [number for number, _ in members], [path for _, path in members]
        if _is_complete(members, channels):
            yield _build_case(name, members, channels)
        elif len(channels) > 1:
            for number, path in members:
                rest, channel = _split_channel_term(name, channels)
                grouped_by_term[rest].append((number if channel is None else channel, path))
        elif 0 in numbers and 1 in numbers and has_common_geometry(paths):
            yield _build_case(name, members, channels)
        else:  # Scans that are merely numbered, as in patient_0001 and patient_0002
            yield from ((names[path], [path], "") for path in paths)
    for name, members in grouped_by_term.items():
        yield _build_case(name or members[0][1].parent.name, members, channels)


def _build_full_name(path: Path, name_parts: Sequence[str]) -> str:
    repeats_directory_name = name_parts and re.match(
        rf"{re.escape(name_parts[-1])}(?![^\W_])", get_image_stem(path)
    )
    return "_".join(
        [*(name_parts[:-1] if repeats_directory_name else name_parts), get_image_stem(path)]
    )


def _split_channel_term(name: str, channels: Sequence[Channel]) -> tuple[str, int | None]:
    """Return ``name`` without its channel's search term, and that channel's index.

    The match that ends last is used, and then the longest, as with T1 and T1_post.
    """
    matches = [
        (match.end(), -match.start(), index)
        for index, channel in enumerate(channels)
        for match in re.finditer(
            rf"(?:^|[\W_]){re.escape(channel.search_term)}(?![^\W_])", name, re.I
        )
    ]
    if not matches:
        return name, None
    end, negated_start, index = max(matches)
    return (name[:-negated_start] + name[end:]).strip("_-. "), index


def _is_complete(members: Members, channels: Sequence[Channel]) -> bool:
    return Counter(number for number, _ in members) == Counter(range(len(channels)))


def _build_case(
    name: str, members: Members, channels: Sequence[Channel]
) -> tuple[str, list[Path], str]:
    if _is_complete(members, channels):
        return name, [path for _, path in sorted(members)], ""
    paths = [path for _, path in members]
    remedy = (
        "Put the channel's name or its number, from _0000, in each file's name, or give another "
        "word with --channel NAME=WORD."
        if len(channels) > 1
        else "If these are separate scans, end each name with _0000."
    )
    needed = ", ".join(channel.name for channel in channels)
    listed = ", ".join(path.name for path in paths)
    problem = f"The model needs one file for each of {needed}, and this case has {listed}. {remedy}"
    return name, paths, problem
