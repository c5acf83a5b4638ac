"""Omits the annotation files of a case that are unreviewed, or that a correction replaces."""

import math
from pathlib import Path

from nnunet_sunetpp.dataset_conversion.labelling import Labeller
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Request
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Annotation
from nnunet_sunetpp.imaging.scans.names import normalize_name
from nnunet_sunetpp.imaging.volumes.mask_checksum import is_unedited_mask
from nnunet_sunetpp.storage.documents import compute_file_digest


def select_current_annotations(
    source: CaseSource, annotations: list[Annotation], mask_files: list[Path], request: Request
) -> tuple[list[Annotation], list[Path]]:
    """An RTSTRUCT or a SEG replaces each older file that shares a structure with it.

    Unreviewed files are the oldest, and files that the data set has not seen are the newest.
    """
    is_label_name = Labeller(request.preset, request.labels, request.options).is_label_name
    rois = {a: [roi for roi in a.structures if is_label_name(roi.name)] for a in annotations}
    unreviewed = [a for a in annotations if rois[a] and all(r.is_unreviewed() for r in rois[a])]
    unreviewed_paths = [*(a.path for a in unreviewed), *filter(is_unedited_mask, mask_files)]
    if unreviewed_paths and not request.options.accept_unreviewed:
        annotations = [annotation for annotation in annotations if annotation not in unreviewed]
        mask_files = [path for path in mask_files if path not in unreviewed_paths]
        if not any(rois[annotation] for annotation in annotations):
            raise SunetppError(
                f"{unreviewed_paths[0]} holds automatic contours of this program, which nobody has "
                "edited or approved. Review them first. If they are correct as they are, add "
                "--accept-unreviewed. To use another mask file instead, name it with --annotation."
            )
    if len(annotations) < 2:
        return annotations, mask_files
    versions = {
        a: -1 if a in unreviewed else _get_version(source, a.path, request) for a in annotations
    }
    current_annotations = [
        annotation
        for annotation in annotations
        if not any(
            versions[other] > versions[annotation]
            and _has_same_structure(other, annotation, request)
            for other in annotations
        )
    ]
    return current_annotations, mask_files


def _get_version(source: CaseSource, path: Path, request: Request) -> float:
    """Earlier releases recorded no checksums, so their files are known by name."""
    keys = (compute_file_digest(path), f"{source.name}/{path.relative_to(source.root)}")
    versions = request.annotation_versions
    return next((versions[key] for key in keys if key in versions), math.inf)


def _has_same_structure(newer: Annotation, older: Annotation, request: Request) -> bool:
    """A label can have several lesions. Those are told apart by name, unless exported as one."""
    has_lesions = request.preset.has_lesions
    newer_names, older_names = (
        [roi.name for roi in annotation.structures if roi.draw or has_lesions]
        for annotation in (newer, older)
    )
    newer_keys = {*map(normalize_name, newer_names)}
    if has_lesions and newer_keys.intersection(map(normalize_name, older_names)):
        return True
    return any(
        label.match(older_names)
        and (
            newer_keys.intersection(map(normalize_name, label.exported_names))
            if has_lesions
            else label.match(newer_names)
        )
        for label in request.labels
    )
