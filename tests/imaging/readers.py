"""Reads exported objects back, with this package's readers and with third-party tools."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.inference.series_choice import choose_series


def read_exported_masks(path, series=None):
    """Each structure's mask on the series' grid."""
    grid = (series or choose_series(path.parent / "series", [])[0]).compute_grid([])
    dataset = pydicom.dcmread(path)
    annotation = (read_seg if dataset.Modality == "SEG" else read_rtstruct)(path, dataset)
    return {
        s.name: s.draw(grid, []) > 0 if s.draw else np.zeros(grid.shape, bool)
        for s in annotation.structures
    }


def assert_export_equals(path, labels, series=None):
    masks = read_exported_masks(path, series)
    assert list(masks) == [f"Label {value}" for value in np.unique(labels[labels > 0])]
    for name, mask in masks.items():
        assert np.array_equal(mask, labels == int(name.split()[1])), name


def read_contours(path):
    rois = pydicom.dcmread(path).ROIContourSequence
    return [contour for roi in rois for contour in roi.get("ContourSequence", ())]


def compute_signed_area(polygon):
    x, y = polygon[:, 0], polygon[:, 1]
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def run_tool(name, *arguments, **options):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([name, *arguments], capture_output=True, errors="replace", **options)


def get_validation_errors(path):
    lines = run_tool("dciodvfy", path).stderr.splitlines()
    # dciodvfy prints the object's type once it has parsed the file.
    assert any(line.endswith(("Image", "RTStructureSet", "Segmentation")) for line in lines)
    return {line for line in lines if line.startswith("Error")}


def read_with_plastimatch(path, image, *flags):
    """plastimatch fills only axial contours, so others are rotated into the image's axes first."""
    directory, rotation = path.parent, np.reshape(image.GetDirection(), (3, 3))
    fixed = sitk.Image(image)
    if not np.allclose(rotation, np.eye(3)):
        dataset, path = pydicom.dcmread(path), directory / "axial.dcm"
        for contour in (c for roi in dataset.ROIContourSequence for c in roi.ContourSequence):
            points = (np.reshape(contour.ContourData, (-1, 3)) - image.GetOrigin()) @ rotation
            contour.ContourData = points.round(4).ravel().tolist()
        dataset.save_as(path)
        fixed.SetOrigin((0, 0, 0))
        fixed.SetDirection(np.eye(3).ravel().tolist())
    sitk.WriteImage(fixed, directory / "fixed.mha")
    options = ["--input", path, "--fixed", "fixed.mha", "--output-prefix", "rois", *flags]
    run_tool("plastimatch", "convert", *options, cwd=directory, check=True)
    return {
        roi.stem: sitk.GetArrayFromImage(sitk.ReadImage(roi)) > 0
        for roi in (directory / "rois").iterdir()
    }


def make_edge_case_labels(shape=(8, 20, 24)):
    labels = np.zeros(shape, np.uint8)
    labels[0, 0, 0] = labels[-1, -1, -1] = labels[0, 5, 7] = 1  # Single voxels
    labels[1, 2:17, 3:20] = 1
    labels[1, 4:15, 5:18] = 2  # A hole
    labels[1, 6:13, 7:16] = 1  # An island in it
    labels[1, 8, 9] = labels[1, 8, 12] = labels[1, 9, 13] = 0  # Holes in the island
    labels[2] = 1 + np.indices(shape[1:]).sum(axis=0) % 2  # Diagonal touches
    labels[4] = 3  # Up to every edge
    labels[5] = np.random.default_rng(0).choice(4, shape[1:], p=(0.1, 0.1, 0.1, 0.7))
    return labels
