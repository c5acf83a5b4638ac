"""Writes synthetic scans and annotations in the supported formats, without the package's code."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

SHAPE = (8, 20, 24)
ORGANS = {
    "Anal Canal": np.s_[0:2, 14:17, 10:14],
    "Bladder": np.s_[3:7, 2:8, 9:15],
    "Rectum": np.s_[2:6, 13:18, 10:14],
    "Femur_Head_L": np.s_[2:5, 7:12, 18:23],
    "Femur_Head_R": np.s_[2:5, 7:12, 1:6],
}


def make_itk_image(array, spacing=(0.8, 1.1, 3.0), origin=(-31.5, 12.25, 100.0), direction=None):
    result = sitk.GetImageFromArray(array)
    result.SetSpacing(spacing)
    result.SetOrigin(origin)
    result.SetDirection(np.ravel(np.eye(3) if direction is None else direction).tolist())
    return result


def make_image_like(array, reference):
    result = sitk.GetImageFromArray(array)
    result.CopyInformation(reference)
    return result


def make_random_scan(seed=0, shape=SHAPE, **geometry):
    return make_itk_image(
        np.random.default_rng(seed).integers(1, 900, shape).astype(np.int16), **geometry
    )


def make_box_mask(region=np.s_[2:5, 4:9, 6:13], value=1):
    array = np.zeros(SHAPE, np.uint8)
    array[region] = value
    return array


def make_organ_map():
    return sum(make_box_mask(region, value) for value, region in enumerate(ORGANS.values(), 1))


def save_itk_image(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(volume, path)
    return path


def read_lps_voxels(volume):
    """The array in LPS order, whatever order the volume has."""
    volume = sitk.ReadImage(volume) if isinstance(volume, Path) else volume
    return sitk.GetArrayFromImage(sitk.DICOMOrient(volume, "LPS"))


def assert_same_volume(path, expected, atol=0.0):
    actual, expected = (sitk.DICOMOrient(v, "LPS") for v in (sitk.ReadImage(path), expected))
    np.testing.assert_allclose(
        read_lps_voxels(actual), read_lps_voxels(expected), rtol=0, atol=atol
    )
    np.testing.assert_allclose(actual.GetOrigin(), expected.GetOrigin(), atol=0.02)
    np.testing.assert_allclose(actual.GetSpacing(), expected.GetSpacing(), atol=1e-3)
    np.testing.assert_allclose(actual.GetDirection(), expected.GetDirection(), atol=1e-4)


def make_dicom_object(sop_class, modality, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.update({"SOPClassUID": sop_class, "SOPInstanceUID": uid.generate_uid()})
    dataset.update({"Modality": modality, **attributes})
    return dataset


def make_dicom_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def format_decimals(values):
    return [f"{value:.10g}" for value in np.ravel(values)]


def make_dicom_slices(volume, **attributes):
    """One MR image for each slice. No type 2 attribute is there unless it is given."""
    direction = np.reshape(volume.GetDirection(), (3, 3))
    series_attributes = {
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": "1.2.3.4",
        "ImageOrientationPatient": format_decimals(direction.T[:2]),
        "PixelSpacing": format_decimals(volume.GetSpacing()[1::-1]),
    }
    datasets = []
    for z, plane in enumerate(sitk.GetArrayFromImage(volume)):
        position = format_decimals(volume.TransformIndexToPhysicalPoint((0, 0, z)))
        slice_attributes = {"ImagePositionPatient": position, "InstanceNumber": z + 1}
        dataset = make_dicom_object(
            uid.MRImageStorage, "MR", **series_attributes | slice_attributes | attributes
        )
        dataset.set_pixel_data(plane, "MONOCHROME2", 16, generate_instance_uid=False)
        datasets.append(dataset)
    return datasets


def save_dicom(datasets, directory, prefix="IM"):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{prefix}{number:03}" for number in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def make_rectangle(z, rows, columns):
    """The outline of these pixels, as (x, y, z) indices."""
    (top, bottom), (left, right) = ((s.start - 0.5, s.stop - 0.5) for s in (rows, columns))
    return [(left, top, z), (right, top, z), (right, bottom, z), (left, bottom, z)]


def make_box_contours(region):
    return [make_rectangle(z, *region[1:]) for z in range(region[0].start, region[0].stop)]


def make_rtstruct(volume, series, rois, kinds=None, **attributes):
    """``rois`` pairs each name with its contours, or with ``None`` to leave its entry out."""
    rois = list(rois.items() if isinstance(rois, dict) else rois)
    referenced = make_dicom_item(SeriesInstanceUID=series[0].SeriesInstanceUID)
    frame = make_dicom_item(
        FrameOfReferenceUID=series[0].FrameOfReferenceUID,
        RTReferencedStudySequence=[make_dicom_item(RTReferencedSeriesSequence=[referenced])],
    )

    def make_contour(name, indices):
        points = [
            volume.TransformContinuousIndexToPhysicalPoint(i) for i in np.array(indices, float)
        ]
        kind = (kinds or {}).get(name, "CLOSED_PLANAR")
        return make_dicom_item(ContourGeometricType=kind, ContourData=format_decimals(points))

    numbered = [(10 + 3 * index, *roi) for index, roi in enumerate(rois)]
    return make_dicom_object(
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[
            make_dicom_item(ROINumber=n, ROIName=name) for n, name, _ in numbered
        ],
        ROIContourSequence=[
            make_dicom_item(
                ReferencedROINumber=n, ContourSequence=[make_contour(name, c) for c in contours]
            )
            for n, name, contours in reversed(numbered)
            if contours is not None
        ],
        **attributes,
    )


def write_dicom_patient(directory, rois=None, volume=None, **attributes):
    volume = make_random_scan() if volume is None else volume
    rois = (
        {name: make_box_contours(region) for name, region in ORGANS.items()}
        if rois is None
        else rois
    )
    series = make_dicom_slices(volume, **attributes)
    save_dicom(series, directory / "series")
    save_dicom([make_rtstruct(volume, series, rois)], directory, "RS")
    return series


def write_volume_patient(directory, mask=None, volume=None, file_extension=".nii.gz"):
    volume = make_random_scan() if volume is None else volume
    mask = make_box_mask() if mask is None else mask
    save_itk_image(volume, directory / f"image{file_extension}")
    save_itk_image(
        make_image_like(mask, volume) if isinstance(mask, np.ndarray) else mask,
        directory / f"mask{file_extension}",
    )


def write_slicer_file(path, volume, layers, segments):
    """``segments`` gives each name its layer and value, or ``None`` as before Slicer 4.11."""
    is_layered = len(layers) > 1
    mask = sitk.GetImageFromArray(np.stack(layers, -1) if is_layered else layers[0], is_layered)
    mask.CopyInformation(volume)
    for number, (name, layer_and_value) in enumerate(segments.items()):
        mask.SetMetaData(f"Segment{number}_Name", name)
        for key, value in zip(("Layer", "LabelValue"), layer_and_value or (), strict=False):
            mask.SetMetaData(f"Segment{number}_{key}", str(value))
    save_itk_image(mask, path)
    path.write_bytes(path.read_bytes().replace(b"kinds: vector", b"kinds: list", 1))
    return path
