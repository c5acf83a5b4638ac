"""Lesion confidence records, compared with the probabilities that they summarise."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine.assembly import assemble_segmentation
from nnunet_sunetpp.inference.engine.runner import ProbabilityChunk
from nnunet_sunetpp.inference.nnunet_outputs import PeakFinder
from nnunet_sunetpp.storage.peaks import PeakRecord, Peaks


@pytest.mark.parametrize(
    "reader", [SimpleITKIO, SimpleITKIOWithReorient, NibabelIO, NibabelIOWithReorient]
)
def test_compute_peaks_returns_file_order_indices_for_every_reader(reader, tmp_path):
    stored = np.zeros((5, 6, 7), np.float32)
    stored[1, 2, 1:4], stored[3, 4, 5] = (0.625, 0.875, 0.25), 0.375
    image = sitk.GetImageFromArray(stored)
    image.SetDirection((0, 0, 1, -1, 0, 0, 0, -1, 0))
    sitk.WriteImage(image, tmp_path / "a.nii.gz")
    (array,), properties = reader().read_images([str(tmp_path / "a.nii.gz")])
    labels = LabelManager({"background": 0, "lesion": 1}, None)
    probabilities, finder = np.stack([1 - array, array]), PeakFinder(labels)
    windows = [(slice(z, z + 1), slice(1, 9), slice(0, 9)) for z in range(len(array))]
    chunks = finder.observe_chunks(
        ProbabilityChunk(window, probabilities[:, *window]) for window in windows
    )
    peaks = finder.compute_peaks(
        assemble_segmentation(chunks, array.shape, labels).labels, properties
    )[1,]
    assert peaks.voxels.tolist() == [[1, 2, 2], [3, 4, 5]]
    assert peaks.confidence.tolist() == [0.875, 0.375]


def test_peak_record_load_ignores_changed_files_and_rejects_newer_format(tmp_path):
    record = PeakRecord(tmp_path / "a.nii.gz", "a")
    record.mask.write_text("first")
    record.probabilities.write_text("first")
    record.save({(1, 2): Peaks(np.array([[1, 2, 3]]), np.array([0.5]))}, from_file=True)
    assert record.load()[1, 2].voxels.tolist() == [[1, 2, 3]]
    for changed in (record.mask, record.probabilities):
        changed.write_text("second")
        assert record.load() is None
        changed.write_text("first")
    record.path.write_text(json.dumps(json.loads(record.path.read_text()) | {"format": 2}))
    with pytest.raises(SunetppError, match="newer release"):
        record.load()
