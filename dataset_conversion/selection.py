"""Selects a case's scans and annotations. If that is ambiguous, the error names the option."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from nnunet_sunetpp.dataset_conversion.annotation_history import select_current_annotations
from nnunet_sunetpp.dataset_conversion.inventory import Inventory
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Options, Request
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Annotation
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.scans.channels import ScanSource, get_frames_of_reference
from nnunet_sunetpp.imaging.scans.choice import describe_choice, select_by_patterns


@dataclass(frozen=True)
class Selection:
    """``annotated_scan`` need not be one of ``channels``."""

    channels: list[ScanSource]
    annotated_scan: ScanSource
    annotations: list[Annotation]
    mask_files: list[Path]


def select_inputs(
    source: CaseSource, inventory: Inventory, request: Request, warnings: list[str]
) -> Selection:
    options = request.options
    annotations, mask_files = _select_annotations(source, inventory, options)
    annotations, mask_files = select_current_annotations(source, annotations, mask_files, request)
    if not inventory.scans:
        raise SunetppError(f"No scan was found in {source.root}. Add its DICOM series or volume.")
    if options.channels:
        channels = [
            _select_single_scan(
                select_by_patterns(inventory.scans, patterns, source.root),
                inventory.scans,
                source,
                name,
            )
            for name, patterns in options.channels.items()
        ]
        if len(set(channels)) < len(channels):
            raise SunetppError("Two --channel options pick the same scan. Make them more specific.")
    else:
        patterns = _get_case_patterns(options.series, source)
        scans = (
            select_by_patterns(inventory.scans, patterns, source.root)
            if patterns
            else inventory.scans
        )
        channels = [
            _select_single_scan(
                _find_annotated_scans(scans, annotations) or scans, inventory.scans, source
            )
        ]

    referenced_scans = _find_referenced_scans(channels, annotations) or _find_referenced_scans(
        inventory.scans, annotations
    )
    annotated_scan = (
        referenced_scans[0]
        if referenced_scans
        else (_find_annotated_scans(channels, annotations) or channels)[0]
    )
    selected_annotations = (
        [
            candidate
            for candidate in annotations
            if _find_referenced_scans([annotated_scan], [candidate])
            or not _find_referenced_scans(inventory.scans, [candidate])
        ]
        if referenced_scans
        else [
            candidate
            for candidate in annotations
            if _find_annotated_scans([annotated_scan], [candidate])
        ]
        or annotations
    )
    if unused_annotations := [
        annotation for annotation in annotations if annotation not in selected_annotations
    ]:
        if _find_referenced_scans(channels, unused_annotations):
            annotation_list = "; ".join(
                describe_choice(annotation, source.root) for annotation in annotations
            )
            raise SunetppError(
                f"Its annotations were drawn on different channels: {annotation_list}. Merge them "
                "on one series, or pick one with --annotation."
            )
        warnings.append(f"Annotations of other scans were not used: {len(unused_annotations)}.")
    if isinstance(annotated_scan, Series) and any(
        not _find_referenced_scans([annotated_scan], [candidate])
        for candidate in selected_annotations
    ):
        warnings.append(
            "An annotation refers to a series that is not in the folder, so it was placed by "
            "position."
        )
    if not options.trust_positions:
        _check_frames_of_reference([annotated_scan, *channels], selected_annotations)
        _check_patient_ids(inventory, selected_annotations)
    return Selection(channels, annotated_scan, selected_annotations, mask_files)


def _select_annotations(
    source: CaseSource, inventory: Inventory, options: Options
) -> tuple[list[Annotation], list[Path]]:
    all_annotations: list[Annotation | Path] = [*inventory.annotations, *inventory.mask_files]
    if source.is_unlabelled_test:
        return [], []
    if not all_annotations:
        raise SunetppError(
            "It has no mask, RTSTRUCT or SEG. Add one. A case without any lesion needs an empty "
            "mask, so that a lost file is never mistaken for a healthy patient."
        )
    patterns = _get_case_patterns(options.annotations, source)
    selected = (
        select_by_patterns(all_annotations, patterns, source.root) if patterns else all_annotations
    )
    if not selected:
        annotation_list = "; ".join(
            describe_choice(choice, source.root) for choice in all_annotations
        )
        raise SunetppError(
            f"No annotation fits --annotation. The case has these annotations: {annotation_list}."
        )
    return [annotation for annotation in inventory.annotations if annotation in selected], [
        mask_file for mask_file in inventory.mask_files if mask_file in selected
    ]


def _get_case_patterns(patterns: Sequence[str], source: CaseSource) -> list[str]:
    """Return the ``CASE=PATTERN`` entries for ``source``, or else the unscoped ``patterns``."""
    case_patterns = [
        p.removeprefix(f"{source.name}=") for p in patterns if p.startswith(f"{source.name}=")
    ]
    return case_patterns or [pattern for pattern in patterns if "=" not in pattern]


def _select_single_scan(
    candidates: Sequence[ScanSource],
    all_scans: Sequence[ScanSource],
    source: CaseSource,
    channel: str = "",
) -> ScanSource:
    if len(candidates) == 1:
        return candidates[0]
    listed_scans = candidates or all_scans
    example = (
        listed_scans[0].key
        if isinstance(listed_scans[0], Series)
        else describe_choice(listed_scans[0], source.root)
    )
    option = (
        f"--channel {quote(f'{channel}={example}')}"
        if channel
        else f"--series {quote(f'{source.name}={example}')}"
    )
    problem = f"{len(candidates)} scans could be" if candidates else "No scan fits the pattern for"
    raise SunetppError(
        f"{problem} {f'channel {channel}' if channel else 'its image'}: "
        f"{'; '.join(describe_choice(scan, source.root) for scan in listed_scans)}. Pick one by "
        f"its number or a part of its name, as in {option}."
    )


def _find_referenced_scans(
    scans: Sequence[ScanSource], annotations: Sequence[Annotation]
) -> list[ScanSource]:
    series = [scan for scan in scans if isinstance(scan, Series)]
    sop_uids = {uid for annotation in annotations for uid in annotation.sop_uids}
    series_uids = {uid for annotation in annotations for uid in annotation.series_uids}
    instance_matches: list[ScanSource] = [
        s for s in series if any(frame.sop_uid in sop_uids for frame in s.frames + s.repeats)
    ]
    return instance_matches or [s for s in series if s.uid in series_uids]


def _find_annotated_scans(
    scans: Sequence[ScanSource], annotations: Sequence[Annotation]
) -> list[ScanSource]:
    """Match by reference, or else by frame of reference, which anonymisers often preserve."""
    frame_of_reference_uids = {
        uid for annotation in annotations for uid in annotation.frames_of_reference
    }
    return _find_referenced_scans(scans, annotations) or [
        scan
        for scan in scans
        if isinstance(scan, Series) and scan.frame_of_reference in frame_of_reference_uids
    ]


def _check_frames_of_reference(scans: list[ScanSource], annotations: list[Annotation]) -> None:
    frame_of_reference_uids = get_frames_of_reference(scans)
    mismatched_annotations = [
        annotation
        for annotation in annotations
        if frame_of_reference_uids
        and annotation.frames_of_reference
        and not _find_annotated_scans(scans, [annotation])
    ]
    if len(frame_of_reference_uids) > 1 or mismatched_annotations:
        subject = (
            f"{mismatched_annotations[0].path} and the scan"
            if mismatched_annotations
            else "Its scans"
        )
        raise SunetppError(
            f"{subject} have different frames of reference, so their positions may not agree. Add "
            f"the series that the annotation was drawn on, or register the scans. If anonymising "
            f"merely changed the UIDs, add --trust-positions."
        )


def _check_patient_ids(inventory: Inventory, annotations: list[Annotation]) -> None:
    for annotation in annotations:
        has_other_patient_id = annotation.patient_id not in ("", inventory.patient_id)
        if has_other_patient_id and not _find_referenced_scans(inventory.scans, [annotation]):
            raise SunetppError(
                f"{annotation.path} carries another patient ID than the scans, and refers to none "
                "of their images. If anonymisation only changed the ID, add --trust-positions."
            )
