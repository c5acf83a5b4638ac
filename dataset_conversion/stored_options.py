"""Combines the options that a data set was made with and the options of one ``--add``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnunet_sunetpp.dataset_conversion.labels import Label, parse_labels
from nnunet_sunetpp.dataset_conversion.record import ConversionRecord
from nnunet_sunetpp.dataset_conversion.request import Options, Preset, Request
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export.structures import sanitize_name


def merge_options(
    record: ConversionRecord, preset: Preset, given: Options, clinical_names: Mapping[str, str]
) -> Request:
    """Return the request for this run, and update ``record`` with the options that later runs keep.

    Those are the names of ROIs and channels, and the options for single cases. An option that
    disables a check, or that selects files in every case, applies only to this run.
    """
    stored = record.options
    labels = parse_labels(stored.labels) or preset.labels
    _check_conflicts(stored, given, labels, preset)
    for name, rois in given.labels.items():
        record.extra_rois[name] = _join(record.extra_rois.get(name, ()), [*map(str, rois)])
    labels = tuple(
        replace(
            label,
            rois=tuple(_join(label.rois, record.extra_rois.get(label.name, ()))),
            exported_names=tuple(map(sanitize_name, (label.name, clinical_names[label.name]))),
        )
        for label in labels
    )
    parse_labels({label.name: [*label.rois, *map(str, label.values)] for label in labels})
    record.options = stored = replace(
        stored,
        ignore_rois=_join(given.ignore_rois, stored.ignore_rois),
        series=_join([p for p in given.series if "=" in p], stored.series),
        annotations=_join([p for p in given.annotations if "=" in p], stored.annotations),
        channels={n: _join(given.channels.get(n, ()), p) for n, p in stored.channels.items()},
        spacings_mm={**stored.spacings_mm, **given.spacings_mm},
        patient_pattern=stored.patient_pattern or given.patient_pattern,
    )
    options = replace(
        stored,
        allow_missing=_join(given.allow_missing, stored.allow_missing),
        series=_join(given.series, stored.series),
        annotations=_join(given.annotations, stored.annotations),
        trust_positions=given.trust_positions or stored.trust_positions,
        partial=given.partial or stored.partial,
        accept_unreviewed=given.accept_unreviewed,
    )
    preset = replace(preset, refuses_unknown_rois=record.is_recovered)
    return Request(preset, labels, options, record.annotation_versions)


def _join(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))


def _check_conflicts(
    stored: Options, given: Options, labels: Sequence[Label], preset: Preset
) -> None:
    values = {label.name: {*preset.resolve_mask_values(label)} for label in labels}
    conflicts = []
    for label in parse_labels(given.labels):
        given_values = {*preset.resolve_mask_values(label)}
        if label.name not in values:
            conflicts.append(f"--label {label.name} is none of its labels: {', '.join(values)}")
        elif values[label.name] and given_values and given_values != values[label.name]:
            expected = "+".join(map(str, sorted(values[label.name])))
            conflicts.append(f"it reads label maps with --label {label.name}={expected}")
    if unknown := given.channels.keys() - stored.channels.keys():
        conflicts.append(f"it has no --channel {min(unknown)}")
    if given.keep_pet_units and not stored.keep_pet_units:
        conflicts.append("it has no --keep-pet-units")
    if given.seed not in (0, stored.seed):
        conflicts.append(f"it has --seed {stored.seed}")
    if stored.patient_pattern and given.patient_pattern not in (None, stored.patient_pattern):
        conflicts.append(f"it has --patient-pattern {stored.patient_pattern}")
    if conflicts:
        raise SunetppError(
            f"--add cannot change how the data set was made: {'; '.join(conflicts)}. Leave out the "
            "option, or convert all cases to a new data set."
        )
