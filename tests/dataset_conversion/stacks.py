"""Writes synthetic DICOM slices at any positions, and annotations, without the package's code."""

from dataclasses import dataclass

import numpy as np
from pydicom import uid
from skimage.measure import grid_points_in_poly

from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import format_decimals, make_dicom_item


@dataclass
class Stack:
    """``steps_mm`` holds one step along a row, then one step down a column."""

    origins_mm: np.ndarray
    steps_mm: np.ndarray

    @classmethod
    def from_tilt(cls, degrees, table_mm, pixel_mm=(0.8, 1.1)):
        angle = np.radians(degrees)
        directions = np.array([(1, 0, 0), (0, np.cos(angle), -np.sin(angle))])
        origins_mm = np.outer(table_mm, (0, 0, 1)) + np.array([-31.5, 12.25, 100])
        return cls(origins_mm, directions * np.array(pixel_mm)[:, None])

    def compute_positions_mm(self, shape):
        rows, columns = np.indices(shape[1:])
        return self.origins_mm[:, None, None] + np.stack([columns, rows], -1) @ self.steps_mm

    def _compute_voxel_volumes(self, mask):
        return mask * np.gradient(self.origins_mm @ np.cross(*self.steps_mm))[:, None, None]

    def compute_volume_mm3(self, mask):
        return self._compute_voxel_volumes(mask).sum()

    def compute_centre_mm(self, mask):
        weights = self._compute_voxel_volumes(mask).ravel()
        return np.average(self.compute_positions_mm(mask.shape).reshape(-1, 3), 0, weights)

    def make_slices(self, array, **attributes):
        pixel_mm = np.linalg.norm(self.steps_mm, axis=1)
        series = sources.make_dicom_slices(
            sources.make_itk_image(array.astype(np.int16)),
            ImageOrientationPatient=format_decimals(self.steps_mm / pixel_mm[:, None]),
            PixelSpacing=format_decimals(pixel_mm[::-1]),
            **attributes,
        )
        for dataset, origin_mm in zip(series, self.origins_mm, strict=True):
            dataset.ImagePositionPatient = format_decimals(origin_mm.round(4))
        return series

    def make_structure_set(self, series, box):
        structures = sources.make_rtstruct(
            sources.make_random_scan(), series, {"cyst": sources.make_box_contours(box)}
        )
        contours = structures.ROIContourSequence[0].ContourSequence
        for contour, outline in zip(
            contours, np.array(sources.make_box_contours(box)), strict=True
        ):
            z = int(outline[0, 2])
            contour.ContourData = format_decimals(
                self.origins_mm[z] + outline[:, :2] @ self.steps_mm
            )
            contour.ContourImageSequence = [
                make_dicom_item(ReferencedSOPInstanceUID=series[z].SOPInstanceUID)
            ]
        return structures

    def make_seg(self, series, mask):
        filled = np.flatnonzero(mask.any(axis=(1, 2)))
        (seg,) = Stack(self.origins_mm[:1], self.steps_mm).make_slices(mask[:1], Modality="SEG")
        seg.SOPClassUID, seg.SegmentationType = uid.SegmentationStorage, "BINARY"
        seg.SegmentSequence = [make_dicom_item(SegmentNumber=1, SegmentLabel="cyst")]
        seg.ReferencedSeriesSequence = [
            make_dicom_item(SeriesInstanceUID=series[0].SeriesInstanceUID)
        ]
        seg.PerFrameFunctionalGroupsSequence = [
            make_dicom_item(
                PlanePositionSequence=[
                    make_dicom_item(ImagePositionPatient=series[z].ImagePositionPatient)
                ],
                DerivationImageSequence=[
                    make_dicom_item(
                        SourceImageSequence=[
                            make_dicom_item(ReferencedSOPInstanceUID=series[z].SOPInstanceUID)
                        ]
                    )
                ],
            )
            for z in filled
        ]
        seg.set_pixel_data(mask[filled].astype(np.uint8).squeeze(), "MONOCHROME2", 8)
        return seg

    def decode_exported_mask(self, exported, series):
        """Return the mask in ``exported``. Each frame or contour must lie on its source slice."""
        uids = [dataset.SOPInstanceUID for dataset in series]
        mask = np.zeros((len(series), series[0].Rows, series[0].Columns), np.uint8)
        if exported.Modality == "SEG":
            frames = exported.pixel_array.reshape(-1, *mask.shape[1:])
            for groups, frame in zip(
                exported.PerFrameFunctionalGroupsSequence, frames, strict=True
            ):
                source = groups.DerivationImageSequence[0].SourceImageSequence[0]
                z = uids.index(source.ReferencedSOPInstanceUID)
                position = np.array(groups.PlanePositionSequence[0].ImagePositionPatient, float)
                np.testing.assert_allclose(position, self.origins_mm[z], atol=1e-3)
                mask[z] |= frame
            return mask
        for roi in exported.ROIContourSequence:
            for contour in roi.get("ContourSequence", ()):
                z = uids.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID)
                offsets_mm = (
                    np.array(contour.ContourData, float).reshape(-1, 3) - self.origins_mm[z]
                )
                points = offsets_mm @ np.linalg.pinv(self.steps_mm)
                np.testing.assert_allclose(points @ self.steps_mm, offsets_mm, atol=1e-3)
                mask[z] ^= grid_points_in_poly(mask.shape[1:], points[:, ::-1])
        return mask
