"""Separates the volumes that share a series UID, such as echoes, phases and diffusion directions.

Only acquisition attributes are used, since InstanceNumber may follow any order.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import parse_optional_number, read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.frames import (
    PRIVATE_SETTINGS,
    SETTINGS,
    TIMING_TAGS,
    VARIABLE_SETTINGS,
    Frame,
)
from nnunet_sunetpp.imaging.dicom.pixels import decode_frame
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom.slice_spacing import (
    HEIGHT_TOLERANCE_MM,
    is_at_missing_position,
    is_evenly_spaced,
)

FrameGroups = list[list[Frame]]

_MIN_SLICE_COUNT = 2
_MIN_PAUSE_S = 2
_TIMESTAMP_TAGS = (
    "FrameAcquisitionDateTime",
    "AcquisitionDateTime",
    "AcquisitionTime",
    "ContentTime",
)
_TIME_PATTERN = re.compile(r"(?:\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)(?:[+-]\d{4})?")


def split_series(series: Series, frames: list[Frame]) -> Iterator[Series]:
    stacks: FrameGroups = []
    for frame in sorted(frames, key=lambda f: (f.instance, f.number)):
        stack = next((s for s in stacks if s[0].can_stack_with(frame)), None)
        if stack is None:
            stacks.append(stack := [])
        stack.append(frame)
    for stack in stacks:
        if stack[0].is_mosaic or stack[0].is_localiser:
            yield replace(series, frames=tuple(stack))
        else:
            copies = _Stack(stack).group_duplicates()
            for volume in _Stack(list(copies)).split_volumes(series):
                duplicates = (
                    copy for frame in volume.frames + volume.repeats for copy in copies[frame]
                )
                yield replace(volume, repeats=(*volume.repeats, *duplicates))


class _Stack:
    """Parallel frames of one size. Frames at one position have exactly the same ``height``."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames, normal = frames, frames[0].plane.normal
        self.height: dict[Frame, float] = {}
        level = -np.inf
        for frame in sorted(frames, key=lambda f: f.plane.origin_mm @ normal):
            frame_height = float(frame.plane.origin_mm @ normal)
            self.height[frame] = level = (
                level if frame_height - level < HEIGHT_TOLERANCE_MM else frame_height
            )
        self.levels = self._get_levels(frames)

    def group_duplicates(self) -> dict[Frame, list[Frame]]:
        """Map each distinct frame to its duplicates. ContentTime is ignored: archives change it."""
        frames_by_key: dict[tuple, list[Frame]] = defaultdict(list)
        for frame in self.frames:
            tags = frozenset((frame.tags | {"ContentTime": ""}).items())
            frames_by_key[self.height[frame], tags].append(frame)
        copies: dict[Frame, list[Frame]] = {}
        for frames in frames_by_key.values():
            is_single_image = len(frames) == 1 or _are_duplicates(frames)
            copies |= (
                {frames[0]: frames[1:]} if is_single_image else {frame: [] for frame in frames}
            )
        return copies

    def split_volumes(self, series: Series) -> Iterator[Series]:
        for tag_name, parts in self._iter_candidate_splits():
            for part in parts:
                suffix = f", {tag_name} {part[0].tags.get(tag_name) or 'absent'}"
                described_series = replace(
                    series, description=(series.description + suffix).lstrip(", ")
                )
                yield from _Stack(part).split_volumes(described_series)
            return
        unique_frames = self._drop_repeated_frames()
        repeats = tuple(set(self.frames) - set(unique_frames))
        yield replace(series, frames=tuple(unique_frames), repeats=repeats)

    def _iter_candidate_splits(self) -> Iterator[tuple[str, FrameGroups]]:
        """Yield each tag that separates volumes, with those volumes, in priority order."""
        for tag_name in (*SETTINGS, *PRIVATE_SETTINGS):
            if self._are_volumes(parts := self._group_by_tag(tag_name)):
                yield tag_name, parts
        for tag_name in (*VARIABLE_SETTINGS, *TIMING_TAGS):
            groups = self._group_by_tag(tag_name)
            for passes in (groups, self._split_at_pauses(tag_name, groups)):
                if len(passes) > 1 and self._are_dense(passes):
                    parts = (
                        self._merge_consecutive_passes(passes)
                        if tag_name in TIMING_TAGS
                        else passes
                    )
                    if self._are_volumes(parts):
                        yield tag_name, parts
        for tag_name in TIMING_TAGS:
            if parts := self._group_by_temporal_position(tag_name):
                yield tag_name, parts

    def _get_levels(self, frames: list[Frame]) -> np.ndarray:
        return np.array(sorted({self.height[frame] for frame in frames}))

    def _group_by_tag(self, tag_name: str) -> FrameGroups:
        """Group the frames by the value of ``tag_name``, in ascending order."""
        groups: dict[str, list[Frame]] = defaultdict(list)
        for frame in self.frames:
            groups[frame.tags.get(tag_name, "")].append(frame)
        return [
            groups[text] for text in sorted(groups, key=lambda t: (parse_optional_number(t, 0), t))
        ]

    def _are_volumes(self, parts: FrameGroups) -> bool:
        """Whether ``parts`` cover the same anatomy, and consist mostly of multi-slice volumes."""
        if len(parts) < 2:
            return False
        levels = [self._get_levels(part) for part in parts]
        min_count = min(_MIN_SLICE_COUNT, len(self.levels))
        volumes = [part_levels for part_levels in levels if len(part_levels) >= min_count]
        fragments = [part_levels for part_levels in levels if len(part_levels) < min_count]
        if sum(map(len, volumes)) <= sum(map(len, fragments)):
            return False
        # One slice with a corrupt tag must not prevent the split.
        if len(self.levels) == 1 or _are_overlapping(volumes):
            return True
        if not fragments or (
            len(self.levels) == len(self.frames) and is_evenly_spaced(self.levels)
        ):
            return False
        # An extra image, such as one that tracks the bolus, but never a volume's end slice
        fragment_levels = np.concatenate(fragments)
        return all(
            part_levels[0] <= fragment_levels.min() and fragment_levels.max() <= part_levels[-1]
            for part_levels in volumes
        )

    def _are_dense(self, passes: FrameGroups) -> bool:
        """Whether ``passes`` are not interleaved, as MR's odd and even slices of one volume are."""
        gaps_mm = [
            np.diff(pass_levels).min()
            for pass_levels in map(self._get_levels, passes)
            if len(pass_levels) > 1
        ]
        if 2 * len(gaps_mm) < len(passes):
            return len(self.levels) == 1 or max(map(len, passes)) > len(self.frames) / 2
        declared_mm = max(frame.plane.spacing_hint_mm or np.inf for frame in self.frames)
        return max(gaps_mm) <= max(1.5 * declared_mm, 1.1 * np.median(np.diff(self.levels)))

    def _split_at_pauses(self, tag_name: str, groups: FrameGroups) -> FrameGroups:
        """Merge ``groups`` into passes, starting a new pass after each long interval in time."""
        times = [_TIME_PATTERN.fullmatch(group[0].tags.get(tag_name, "")) for group in groups]
        seconds = [int(t[1]) * 3600 + int(t[2]) * 60 + float(t[3]) for t in times if t]
        if tag_name not in _TIMESTAMP_TAGS or len(seconds) < max(len(groups), 3):
            return []
        intervals_s = np.diff(seconds)
        passes = [list(groups[0])]
        is_pause = intervals_s > max(_MIN_PAUSE_S, 3 * np.median(intervals_s))
        for group, starts_pass in zip(groups[1:], is_pause, strict=True):
            if starts_pass:
                passes.append([])
            passes[-1] += group
        return passes

    def _merge_consecutive_passes(self, passes: FrameGroups) -> FrameGroups:
        """Merge each of ``passes`` with its predecessor, unless their ranges of heights overlap."""
        chains: FrameGroups = []
        low, high = -np.inf, np.inf
        for frames in passes:
            pass_levels = self._get_levels(frames)
            if len(self.levels) == 1 or (pass_levels[0] < high and pass_levels[-1] > low):
                chains.append([])
                low, high = pass_levels[0], pass_levels[-1]
            chains[-1] += frames
            low, high = min(low, pass_levels[0]), max(high, pass_levels[-1])
        return self._separate_ambiguous_slices(chains, passes)

    def _separate_ambiguous_slices(self, chains: FrameGroups, passes: FrameGroups) -> FrameGroups:
        """Split off single-slice passes that continue a chain, since their tag may be corrupt."""
        single_slice_passes = [frames for frames in passes if len(self._get_levels(frames)) == 1]
        if len(chains) < 2 or not 0 < 2 * len(single_slice_passes) <= len(passes):
            return chains
        heights_mm = np.array([[self.height[frames[0]]] for frames in single_slice_passes])
        is_ambiguous = np.any(
            [
                is_at_missing_position(self._get_levels(chain)[:, None], heights_mm)
                for chain in chains
            ],
            axis=0,
        )
        ambiguous_passes = list(compress(single_slice_passes, is_ambiguous))
        ambiguous_frames = {frame for frames in ambiguous_passes for frame in frames}
        remaining_chains = (
            [frame for frame in chain if frame not in ambiguous_frames] for chain in chains
        )
        return [*filter(None, remaining_chains), *ambiguous_passes]

    def _group_by_temporal_position(self, tag_name: str) -> FrameGroups:
        """Group the n-th frames in time of all heights, or return [] if their counts differ."""
        frames_by_height: dict[float, dict[str, list[Frame]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for group in self._group_by_tag(tag_name):
            for frame in group:
                frames_by_height[self.height[frame]][frame.tags.get(tag_name, "")].append(frame)
        counts = {len(frames_by_time) for frames_by_time in frames_by_height.values()}
        if (
            len(counts) > 1
            or counts == {1}
            or any("" in frames_by_time for frames_by_time in frames_by_height.values())
        ):
            return []
        temporal_positions = zip(
            *(frames_by_time.values() for frames_by_time in frames_by_height.values()), strict=True
        )
        return [[frame for frames in groups for frame in frames] for groups in temporal_positions]

    def _drop_repeated_frames(self) -> list[Frame]:
        """The frames without duplicates, and without the second frame at a pass boundary."""
        frames_by_height: dict[float, list[Frame]] = defaultdict(list)
        for frame in self.frames:
            frames_by_height[self.height[frame]].append(frame)
        if len(frames_by_height) == len(self.frames):
            return self.frames
        boundaries = self._find_acquisition_boundaries()
        unique_frames = []
        for height, frames in frames_by_height.items():
            is_repeat = (
                len(frames) == 1 or _are_duplicates(frames) or (height, len(frames)) in boundaries
            )
            unique_frames += frames[:1] if is_repeat else frames
        return unique_frames

    def _find_acquisition_boundaries(self) -> set[tuple[float, int]]:
        """(height, frame count of 2) for each height where one pass ends and another begins."""
        boundaries = set()
        for tag_name in TIMING_TAGS:
            groups = self._group_by_tag(tag_name)
            for passes in (groups, self._split_at_pauses(tag_name, groups)):
                spans = [
                    pass_levels
                    for pass_levels in map(self._get_levels, passes)
                    if len(pass_levels) > 1
                ]
                shared = {pass_levels[0] for pass_levels in spans} & {
                    pass_levels[-1] for pass_levels in spans
                }
                boundaries |= {(height, 2) for height in shared}
        return boundaries


def _are_overlapping(levels: list[np.ndarray]) -> bool:
    """Whether parts share or interleave slices. A thin run between two thick runs does neither."""
    spans = sorted((part_levels[0], part_levels[-1]) for part_levels in levels)
    if all(after[0] >= before[1] for before, after in pairwise(spans)):
        return False
    heights = np.concatenate(levels)
    part_indices = np.repeat(np.arange(len(levels)), [len(part_levels) for part_levels in levels])[
        heights.argsort()
    ]
    changes = np.flatnonzero(np.diff(part_indices))
    return len(np.unique(heights)) < len(heights) or bool((np.diff(changes) == 1).any())


def _are_duplicates(frames: list[Frame]) -> bool:
    """Compare pixel data, since an archive may give a duplicate a new UID or compression."""
    checksums = set()
    for frame in frames:
        try:
            with wrap_read_errors(frame.path):
                pixels = decode_frame(read_dataset(frame.path, pixels=True), frame.number)
        except SunetppError:
            return False  # The error is raised later, only if this series is selected.
        offset_mm = frame.plane.origin_mm - frames[0].plane.origin_mm
        checksums.add((zlib.crc32(pixels.astype(float).data), frame.slope, frame.intercept))
        if len(checksums) > 1 or np.abs(offset_mm).max() > 10 * HEIGHT_TOLERANCE_MM:
            return False
    return True
