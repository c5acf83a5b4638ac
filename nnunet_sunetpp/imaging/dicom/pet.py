"""Converts PET frames between activity concentration and body-weight SUV.

SUV = concentration in Bq/ml × weight in g ÷ dose in Bq. The dose is decayed to the time that the
pixel values refer to, which DecayCorrection gives.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.valuerep import DA, DT, TM

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import parse_optional_number, read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.frames import Frame
from nnunet_sunetpp.imaging.modality import PetUnit

# Values outside these ranges are in another unit, such as g or MBq, or were anonymised.
_VALID_RANGES = {
    "PatientWeight": (0.001, 700, "kg"),
    "RadionuclideTotalDose": (1e5, 1e11, "Bq"),
    "RadionuclideHalfLife": (60, 1e7, "s"),
}
_MAX_UPTAKE_HALF_LIVES = 8
# A dynamic acquisition starts shortly before the injection.
_MIN_UPTAKE = timedelta(minutes=-10)
# With a longer half-life, the scan can be days after the injection.
_MAX_SAME_DAY_HALF_LIFE_S = 6 * 3600
_DAY = timedelta(days=1)
_PHILIPS_SUV_FACTOR, _PHILIPS_BQML_FACTOR = 0x70531000, 0x70531009
_GE_SCAN_DATETIME = (0x0009, 0x0D, "GEMS_PETD_01")


class _TagError(SunetppError):
    def __init__(self, keyword: str, problem: str) -> None:
        super().__init__(f"{keyword} {Tag(keyword)} {problem}")


def compute_unit_factors(frames: Sequence[Frame], target_unit: PetUnit) -> np.ndarray:
    """For each frame, the factor from its rescaled values to ``target_unit``."""
    if target_unit == "stored":
        return np.ones(len(frames))
    path = frames[0].path
    try:
        with wrap_read_errors(path):
            headers = {file: read_dataset(file) for file in {frame.path for frame in frames}}
            first_header = min(
                headers.values(), key=lambda h: _read_time(h, "Acquisition") or datetime.max
            )
            return np.array(
                [_compute_factor(headers[f.path], first_header, target_unit) for f in frames]
            )
    except _TagError as error:
        raise SunetppError(
            f"The PET series in {path.parent} cannot be converted to {target_unit}: {error}. "
            f"Export it with that attribute, or supply it as a NIfTI file in {target_unit}."
        ) from error


def _compute_factor(header: Dataset, first_header: Dataset, target_unit: PetUnit) -> float:
    """``first_header`` is the header of the earliest acquisition in the series."""
    units = header.get("Units")
    if target_unit == "Bq/ml" and units != "GML":
        return 1.0  # Such a model was trained on the stored values, which may also be counts.
    if (corrections := header.get("CorrectedImage")) and "ATTN" not in corrections:
        raise _TagError("CorrectedImage", "lacks ATTN, so attenuation is not corrected")
    if units == "GML":
        if (suv_type := header.get("SUVType") or "BW") != "BW":
            raise _TagError("SUVType", f"is {suv_type}, expected BW")
        return 1.0 if target_unit == "SUV" else 1 / _compute_suv_per_bqml(header, first_header)
    if units == "BQML":
        return _compute_suv_per_bqml(header, first_header)
    if units == "CNTS" and (factor := _read_private_factor(header, _PHILIPS_SUV_FACTOR)):
        return factor
    if units == "CNTS" and (factor := _read_private_factor(header, _PHILIPS_BQML_FACTOR)):
        return factor * _compute_suv_per_bqml(header, first_header)
    raise _TagError("Units", f"is {units or 'missing'}, expected BQML or GML")


def _read_private_factor(header: Dataset, tag: int) -> float:
    """0 if the header has no positive value for ``tag``."""
    value = header[tag].value if tag in header else None
    return max(0.0, parse_optional_number(_decode_private_value(value), 0))


def _decode_private_value(value: Any) -> Any:
    """A private attribute of unknown VR is read as bytes."""
    return value.decode("ascii", "replace").strip("\0 ") if isinstance(value, bytes) else value


def _compute_suv_per_bqml(header: Dataset, first_header: Dataset) -> float:
    injections = header.get("RadiopharmaceuticalInformationSequence") or [Dataset()]
    if len(injections) > 1:
        raise _TagError("RadiopharmaceuticalInformationSequence", "lists several injections")
    (injection,) = injections
    weight_g = 1000 * _read_number(header, "PatientWeight")
    dose_bq = _read_number(injection, "RadionuclideTotalDose")
    if (correction := header.get("DecayCorrection")) == "ADMIN":
        return weight_g / dose_bq
    half_life_s = _read_number(injection, "RadionuclideHalfLife")
    if correction == "START":
        reference = _find_series_start(first_header, half_life_s)
    elif correction == "NONE":
        if (start := _read_time(header, "Acquisition")) is None:
            raise _TagError("AcquisitionTime", "is missing")
        reference = start + _compute_mean_activity_offset(header, half_life_s)
    else:
        problem = f"is {correction or 'missing'}, expected START, ADMIN or NONE"
        raise _TagError("DecayCorrection", problem)
    uptake_s = _compute_uptake(header, injection, reference, half_life_s).total_seconds()
    return weight_g / dose_bq * 2 ** (uptake_s / half_life_s)


def _read_number(dataset: Dataset, keyword: str) -> float:
    low, high, unit = _VALID_RANGES[keyword]
    if not low <= (value := parse_optional_number(dataset.get(keyword), math.nan)) <= high:
        actual = "missing" if math.isnan(value) else f"{value:g}"
        raise _TagError(keyword, f"is {actual}, expected {low:g} to {high:g} {unit}")
    return value


def _read_time(header: Dataset, prefix: str) -> datetime | None:
    """The attributes ``prefix``Date and ``prefix``Time. Without any date, the year is 2."""
    keywords = (f"{prefix}Date", "AcquisitionDate", "SeriesDate")
    day = next(filter(None, map(header.get, keywords)), None)
    with suppress(ValueError):
        if (time := TM(header.get(f"{prefix}Time") or "")) is not None:
            return datetime.combine(DA(day) if day else date(2, 1, 1), time)
    return None


def _find_series_start(first_header: Dataset, half_life_s: float) -> datetime:
    """Some software replaces SeriesTime with the later time of the reconstruction."""
    series, acquisition = (
        _read_time(first_header, "Series"),
        _read_time(first_header, "Acquisition"),
    )
    if series and (acquisition is None or series <= acquisition):
        return series
    with suppress(KeyError, ValueError):
        if text := _decode_private_value(first_header.get_private_item(*_GE_SCAN_DATETIME).value):
            return DT(text).replace(tzinfo=None)
    if acquisition is None:
        raise _TagError("SeriesTime", "is missing, and so is AcquisitionTime")
    reference_ms = parse_optional_number(first_header.get("FrameReferenceTime"), 0)
    if reference_ms > 0 and first_header.get("ActualFrameDuration"):
        offset = _compute_mean_activity_offset(first_header, half_life_s)
        return acquisition + offset - timedelta(milliseconds=reference_ms)
    return acquisition


def _compute_mean_activity_offset(header: Dataset, half_life_s: float) -> timedelta:
    """The time after the frame's start at which the decaying activity equals its mean."""
    rate = math.log(2) / half_life_s
    decay = rate * parse_optional_number(header.get("ActualFrameDuration"), 0) / 1000
    return timedelta(seconds=math.log(decay / -math.expm1(-decay)) / rate if decay > 0 else 0)


def _compute_uptake(
    header: Dataset, injection: Dataset, reference: datetime, half_life_s: float
) -> timedelta:
    """The time from the injection to ``reference``."""
    datetime_keyword = "RadiopharmaceuticalStartDateTime"
    has_datetime = len(str(injection.get(datetime_keyword) or "")) >= len("YYYYMMDDHHMM")
    keyword = datetime_keyword if has_datetime else "RadiopharmaceuticalStartTime"
    if not (text := str(injection.get(keyword) or "")):
        raise _TagError(keyword, "is missing")
    try:
        start: datetime = DT(text) if has_datetime else datetime.combine(reference, TM(text))
        if start.tzinfo and (offset := header.get("TimezoneOffsetFromUTC")):
            start = start.astimezone(datetime.strptime(offset, "%z").tzinfo)
    except ValueError as error:
        raise _TagError(keyword, f"is {text}, which cannot be read ({error})") from error
    uptake = reference - start.replace(tzinfo=None)
    if not has_datetime or reference.year == 2:
        if half_life_s > _MAX_SAME_DAY_HALF_LIFE_S:
            problem = "or SeriesDate is missing, but this radionuclide can be injected days earlier"
            raise _TagError(datetime_keyword, problem)
        uptake = (uptake - _MIN_UPTAKE) % _DAY + _MIN_UPTAKE  # Midnight may lie in between.
    if not _MIN_UPTAKE <= uptake <= timedelta(seconds=_MAX_UPTAKE_HALF_LIVES * half_life_s):
        hours = uptake.total_seconds() / 3600
        raise _TagError(keyword, f"is {text}, which gives an uptake time of {hours:.1f} hours")
    return uptake
