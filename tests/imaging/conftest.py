import pytest

from nnunet_sunetpp.inference.export import export
from tests.dataset_conversion.sources import (
    make_dicom_slices,
    make_image_like,
    make_random_scan,
    save_dicom,
    save_itk_image,
)


@pytest.fixture(params=["rtstruct", "seg"])
def kind(request):
    return request.param


@pytest.fixture
def exported(tmp_path):
    """Saves a series and a mask, which is an image or an array on the scan, and exports them."""

    def run_export(kind, mask, volume=None, datasets=None, **options):
        volume = make_random_scan(shape=mask.shape) if volume is None else volume
        save_dicom(make_dicom_slices(volume) if datasets is None else datasets, tmp_path / "series")
        path = save_itk_image(
            make_image_like(mask, volume) if hasattr(mask, "shape") else mask, tmp_path / "mask.nii"
        )
        run_export.result = export(path, tmp_path / "series", kind, tmp_path / "out.dcm", **options)
        return tmp_path / "out.dcm"

    return run_export
