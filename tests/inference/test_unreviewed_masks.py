"""A predicted NIfTI mask is recognised as unedited under any name, in export and convert."""

import shutil

import nibabel
import numpy as np
import pytest

from nnunet_sunetpp import SunetppError, dataset_conversion, predict
from nnunet_sunetpp.imaging.volumes.mask_checksum import format_mask_checksum
from nnunet_sunetpp.inference.export import export
from nnunet_sunetpp.inference.options import Options
from tests.dataset_conversion import sources
from tests.inference.phantom import make_phantom


def test_convert_with_copied_prediction_refuses_until_it_is_edited(model, tmp_path, monkeypatch):
    patient, drafts = tmp_path / "scans/P1", tmp_path / "drafts"
    sources.save_dicom(sources.make_dicom_slices(make_phantom()[0]), patient)
    predict(model, patient, drafts, Options(folds=[0], mirroring=False))
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))

    def convert(**options):
        labels = {"lesion": ["Label *", *range(1, 9)]}
        options = dataset_conversion.Options(labels=labels, **options)
        return dataset_conversion.convert("lesions", patient.parent, 999, options)

    def export_mask(mask):
        return export(mask, patient, "rtstruct", tmp_path / "out.dcm").algorithm_type

    mask = shutil.copyfile(drafts / "P1.nii.gz", patient / "mask.nii.gz")
    assert export_mask(mask) == "AUTOMATIC"
    with pytest.raises(SunetppError, match=r"mask\.nii\.gz holds automatic contours"):
        convert()
    assert not convert(accept_unreviewed=True, dry_run=True).refused

    image = nibabel.load(mask)
    array = np.asarray(image.dataobj, np.float32)
    image.set_data_dtype(np.float32)
    nibabel.save(nibabel.Nifti1Image(array, None, image.header), mask)
    assert export_mask(mask) == "AUTOMATIC"
    array[0, 0, 0] = not array[0, 0, 0]
    nibabel.save(nibabel.Nifti1Image(array, None, image.header), mask)
    assert export_mask(mask) == "SEMIAUTOMATIC"
    assert not convert(dry_run=True).refused


def test_format_mask_checksum_matches_stored_masks():
    expected = "nnunet-sunetpp mask checksum d319dd7c"
    assert format_mask_checksum(np.arange(24).reshape(2, 3, 4)) == expected
