"""Random valid series must convert exactly. With one corrupt field, they may raise instead.

SUNETPP_FUZZ_CASES=3000 pytest tests/dataset_conversion/test_series_fuzz.py -s

SUNETPP_FUZZ_CASES=3000:4000 runs those seeds only.
"""

import os
import shutil
import time
import tracemalloc
from collections import Counter
from copy import deepcopy

import numpy as np
import pydicom
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.imaging.regularization import GridRegularization
from nnunet_sunetpp.inference.series_choice import find_series
from tests.dataset_conversion import sources
from tests.dataset_conversion.stacks import Stack

SEEDS = range(*map(int, os.environ.get("SUNETPP_FUZZ_CASES", "25").split(":")))
# In each, a damaged tag can move one slice out of its volume without leaving a clear gap.
REGRESSION_SEEDS = (608, 996, 1011, 1240)
MAX_SECONDS, MAX_BYTES = 10, 50e6
PHASE_TAGS = {
    "AcquisitionNumber": (1, 2, 3),
    "AcquisitionTime": ("095958", "100031", "100140"),
    "EchoTime": (2.3, 4.6, 6.9),
    "FlipAngle": (2, 9, 15),
    "RepetitionTime": (400, 800, 1600),
}
FIELDS = (
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
    *("InstanceNumber", "SeriesNumber", "SeriesInstanceUID", "SOPInstanceUID", "NumberOfFrames"),
    *("Rows", "Columns", "BitsAllocated", "SamplesPerPixel", "PhotometricInterpretation"),
    *("ImageType", "Modality", "PixelData", *PHASE_TAGS),
)
INVALID_VALUES = ("", "0", "-1", "nan", "inf", "1e308", "99999", "x", "1\\2", "0.00001")


class Case:
    """One to three phases under one series UID. The first has a box, and an annotation of it."""

    def __init__(self, rng):
        slice_count, rows, columns = rng.integers(8, 14), *rng.integers(6, 12, 2)
        step_mm = rng.uniform(0.6, 6)
        gaps_mm = np.full(slice_count - 1, step_mm)
        if rng.random() < 0.4:
            gaps_mm[rng.integers(3, slice_count - 3) :] *= rng.choice(
                [0.5, 2, rng.uniform(1.3, 2.5)]
            )
        rotation = Rotation.random(random_state=rng).as_matrix()
        shear = rng.uniform(-0.4, 0.4, 2) * rng.choice([0, 0.05, 1], 2)
        slice_direction = np.array([*shear, rng.choice([-1, 1])]) @ rotation
        origins_mm = rng.uniform(-300, 300, 3) + np.outer(np.cumsum([0, *gaps_mm]), slice_direction)
        self.stack = Stack(origins_mm, rotation[:2] * rng.uniform(0.4, 2, (2, 1)))
        shape = (slice_count, rows, columns)
        starts = [rng.integers(n - 2) for n in shape]
        box = tuple(
            slice(s, rng.integers(s + 2, n + 1)) for s, n in zip(starts, shape, strict=True)
        )
        self.mask = np.zeros(shape, np.uint8)
        self.mask[box] = 1
        self.image = rng.integers(0, 100, shape) + 1000 * self.mask.astype(int)
        keyword = rng.choice(list(PHASE_TAGS))
        values = [PHASE_TAGS[keyword][n] for n in rng.permutation(3)]
        shared = {"SeriesInstanceUID": "1.2.9", "SliceThickness": f"{gaps_mm.max():.4f}"}
        self.first_phase = self.stack.make_slices(self.image, **shared, **{keyword: values[0]})
        other_phases = []
        for value in values[1 : rng.integers(1, 4)]:
            first = rng.integers(slice_count - 4)
            part = slice(first, rng.integers(first + 2, slice_count + 1))
            shift_mm = slice_direction * step_mm * rng.choice([0, 0.5, rng.uniform(-1, 1)])
            phase = Stack(origins_mm[part] + shift_mm, self.stack.steps_mm)
            other_phases += phase.make_slices(
                rng.integers(0, 100, shape)[part], **shared, **{keyword: value}
            )
        self.files = [*self.first_phase, *other_phases]
        if rng.random() < 0.5:
            for number, index in enumerate(rng.permutation(len(self.files)), 1):
                self.files[index].InstanceNumber = number
        if rng.random() < 0.2:
            self.files.append(deepcopy(self.first_phase[rng.integers(slice_count)]))
            self.files[-1].SOPInstanceUID = uid.generate_uid()
        as_seg = rng.random() < 0.5
        self.annotation = (
            self.stack.make_seg(self.first_phase, self.mask)
            if as_seg
            else self.stack.make_structure_set(self.first_phase, box)
        )

    def check(self, directory):
        """Reads the first phase, and compares its voxels, positions and mask with the truth."""
        (path,) = sources.save_dicom([self.annotation], directory / "annotation")
        scans, uids = find_series(directory / "scan"), {d.SOPInstanceUID for d in self.first_phase}
        series = max(scans, key=lambda s: sum(f.sop_uid in uids for f in s.frames))
        volume = series.read_slices([])
        read = read_seg if self.annotation.Modality == "SEG" else read_rtstruct
        mask = read(path, pydicom.dcmread(path), scans).structures[0].draw(volume.grid, [])
        heights_mm = self.stack.origins_mm @ np.cross(*self.stack.steps_mm)
        order = np.argsort(heights_mm)
        np.testing.assert_array_equal(volume.array, self.image[order])
        np.testing.assert_array_equal(mask, self.mask[order])
        expected = volume.grid.to_indices(self.stack.compute_positions_mm(mask.shape)[order])
        np.testing.assert_allclose(expected, np.stack(np.indices(mask.shape)[::-1], -1), atol=0.51)
        straightening = GridRegularization(volume.grid)
        image, labels = (
            straightening.resample_image(volume.array, []),
            straightening.resample_labels(mask),
        )
        assert image.grid.is_regular
        assert image.array[labels.array > 0].min() >= 120
        assert image.array[labels.array == 0].max(initial=0) <= 1000
        np.testing.assert_array_equal(straightening.resample_to_source(labels.array).array, mask)


def corrupt_field(dataset, keyword, rng):
    """Corrupt ``keyword`` and return the change. Implicit VR permits unvalidated text."""
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    if rng.random() < 0.15:
        dataset.pop(keyword, None)
        return "removed"
    old_value = dataset.get(keyword)
    if keyword == "PixelData":
        dataset.PixelData = old_value[: 2 * rng.integers(len(old_value) // 2)]
        return "cut short"
    if keyword in dataset and dataset[keyword].VR == "US":
        setattr(
            dataset, keyword, int(rng.choice([0, 1, 3, 8, old_value - 1, old_value + 1, 65535]))
        )
        return dataset.get(keyword)
    parts = (
        list(map(str, old_value)) if isinstance(old_value, pydicom.multival.MultiValue) else [""]
    )
    parts[rng.integers(len(parts))] = str(rng.choice(INVALID_VALUES))
    dataset.add_new(keyword, "UT", "\\".join(parts))
    return parts


def test_series_read_with_random_geometry_aligns_mask_with_image(tmp_path):
    failures = {}
    for seed in SEEDS:
        case = Case(np.random.default_rng(seed))
        sources.save_dicom(case.files, tmp_path / "case/scan")
        try:
            case.check(tmp_path / "case")
        except (AssertionError, SunetppError) as error:
            failures[seed] = " ".join(str(error).split())[:300]
        shutil.rmtree(tmp_path / "case")
    assert not failures, "\n".join(map(str, failures.items()))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_series_read_with_corrupt_field_is_correct_or_raises(tmp_path):
    outcomes, failures, peaks = Counter(), {}, []
    for seed in (*SEEDS, *REGRESSION_SEEDS):
        rng = np.random.default_rng([1, seed])
        case, keyword = Case(rng), str(rng.choice(FIELDS))
        z = rng.choice([0, -1, rng.integers(len(case.first_phase))])
        case.first_phase[z] = deepcopy(corrupted_slice := case.first_phase[z])
        change = corrupt_field(corrupted_slice, keyword, rng)
        corrupted_slice.file_meta.MediaStorageSOPInstanceUID = "1.2"
        paths = [tmp_path / f"case/scan/IM{number}" for number in range(len(case.files))]
        paths[0].parent.mkdir(parents=True)
        for dataset, path in zip(case.files, paths, strict=True):
            dataset.save_as(path, enforce_file_format=True)
        tracemalloc.start()
        start_time = time.process_time()
        try:
            case.check(tmp_path / "case")
            outcomes["right"] += 1
        except SunetppError as error:
            outcomes["refused"] += 1
            assert str(tmp_path) in str(error) or "IM" in str(error)
        except Exception as error:
            failures[seed] = (keyword, int(z), change, " ".join(repr(error).split())[:160])
        finally:
            peaks.append((time.process_time() - start_time, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        shutil.rmtree(tmp_path / "case")
    print(dict(outcomes), "most seconds and bytes:", np.max(peaks, axis=0))
    assert not failures, "\n".join(map(str, failures.items()))
    assert (np.max(peaks, axis=0) < (MAX_SECONDS, MAX_BYTES)).all()
    assert outcomes.keys() == {"right", "refused"}
