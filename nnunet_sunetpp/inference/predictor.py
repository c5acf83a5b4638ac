"""Predicts one scan at a time in memory, by the same steps as ``sunetpp predict``."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import UnevenGrid, Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.in_memory import (
    build_scan_from_arrays,
    build_scan_from_images,
    convert_raster_images,
)
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import Paths, to_paths
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from nnunet_sunetpp.settings import Precision
from nnunet_sunetpp.utils.reporting import Progress, log

ScanInput = sitk.Image | Sequence[sitk.Image] | Paths | np.ndarray | Sequence[np.ndarray]


class Predictor:
    """Loads trained models once, and then segments scans in memory.

    It gives the same masks as `sunetpp predict`, but it writes no file and prints nothing.
    Several threads can share one predictor.

    Args:
        models: A trained model's folder, such as `SUNetPPTrainer__nnUNetPlans__2d`, or a file from
            `pack`. With a list of them, the models' probabilities are averaged.
        folds: The folds to use. The default is all finished folds.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. The default is a CUDA GPU if there is one.
            A packed model runs on the CPU.
        mirroring: Whether to average over mirrored copies of the scan, where training allows it.
        fast: Whether to skip the slices in which a quick first pass finds nothing. This can miss
            a lesion.
        fastest: Whether to use only one fold without mirroring. This is less accurate.
        precision: `"auto"`, `"float32"` or `"bfloat16"`.
        threshold: If given, a voxel gets the most probable foreground label whose probability
            reaches this value. By default it gets the most probable label.
        postprocessing: The path of nnU-Net's `postprocessing.json` or `postprocessing.pkl`,
            whose rules are then applied.
        keep_largest: The names or values of labels that keep only their largest connected part.
        min_volume_ml: Connected parts that are smaller than this are removed. For this and
            `keep_largest`, `None` takes the value that a packed model stores.
        orientation: The orientation of the training scans, such as `"RAS"`, for a model that does
            not record it. With `"stored"`, scans are not reoriented.
        series: Which series of a DICOM folder to use, by its number or a part of its name.
        channels: For each channel's name, the word that identifies its file or series.
        trust_modality: Whether to accept a scan that seems to be of another modality.
        trust_positions: Whether to combine DICOM series with different frames of reference.

    Attributes:
        channel_names: The model's channels, in the order in which `predict` takes them.
        labels: Each foreground label's name, and its values in the label image. A region of
            nnU-Net has several values.

    Raises:
        SunetppError: If a model cannot be loaded, or an argument has a wrong value.

    Example:
        ```python
        import SimpleITK as sitk
        from nnunet_sunetpp import Predictor

        predictor = Predictor("SUNetPPTrainer__nnUNetPlans__2d")
        labels = predictor.predict(sitk.ReadImage("scan.nii.gz"))
        sitk.WriteImage(labels, "mask.nii.gz")
        ```
    """

    def __init__(
        self,
        models: Paths,
        *,
        folds: Sequence[int | str] | None = None,
        device: str | None = None,
        mirroring: bool = True,
        fast: bool = False,
        fastest: bool = False,
        precision: Precision = "auto",
        threshold: float | None = None,
        postprocessing: str | Path | None = None,
        keep_largest: Sequence[str | int] | None = None,
        min_volume_ml: float | None = None,
        orientation: str | None = None,
        series: str | None = None,
        channels: Mapping[str, str] | None = None,
        trust_modality: bool = False,
        trust_positions: bool = False,
    ) -> None:
        options = Options(
            folds=folds,
            device=device,
            mirroring=mirroring,
            fast=fast,
            fastest=fastest,
            precision=precision,
            threshold=threshold,
            postprocessing=postprocessing,
            keep_largest=keep_largest,
            min_volume_ml=min_volume_ml,
            orientation=orientation,
            series=series,
            channels=channels or {},
            trust_modality=trust_modality,
            trust_positions=trust_positions,
        )
        self._ensemble = Ensemble(to_paths(models), options)
        structures, self._postprocessor = self._ensemble.structures, self._ensemble.postprocessing
        self.channel_names: list[str] = list(self._ensemble.channel_names)
        self.labels: dict[str, tuple[int, ...]] = {
            structure.name: structure.values for structure in structures
        }
        raster = self._ensemble.raster_format
        self._takes_2d_images = raster is not None and not raster.is_3d
        _ = self._ensemble.runners  # Load the weights now, to avoid a race between threads.

    @overload
    def predict(
        self,
        image: ScanInput,
        spacing: Sequence[float] | None = None,
        *,
        probabilities: Literal[False] = False,
        progress: Progress | None = None,
    ) -> sitk.Image: ...

    @overload
    def predict(
        self,
        image: ScanInput,
        spacing: Sequence[float] | None = None,
        *,
        probabilities: Literal[True],
        progress: Progress | None = None,
    ) -> tuple[sitk.Image, dict[str, sitk.Image]]: ...

    def predict(
        self,
        image: ScanInput,
        spacing: Sequence[float] | None = None,
        *,
        probabilities: bool = False,
        progress: Progress | None = None,
    ) -> sitk.Image | tuple[sitk.Image, dict[str, sitk.Image]]:
        """Segment one scan.

        Anything that had to be repaired or could not be checked is logged as a warning, to the
        logger `nnunet_sunetpp`.

        Args:
            image: A SimpleITK image, or a list with one image for each channel. It can also be
                the path of a volume file or a DICOM folder, or a list of one scan's channel
                files, whose names then say which channel each is. Or it can be a NumPy array of
                shape `(z, y, x)` or `(channels, z, y, x)`. An array is not reoriented, so its
                axes must run as those of the training scans do. A model that was trained on 2D
                PNG, BMP or TIFF files also takes `(y, x)` or `(y, x, 3)`, without `spacing`.
            spacing: Only for an array: its voxel size in mm, in the order `(z, y, x)`.
            probabilities: Whether to return the probabilities too.
            progress: A function `progress(task, done, total)`. A 2D model calls it as it goes
                through the slices.

        Returns:
            The label image, on the grid of the input's first channel. With `probabilities`, a
            pair: the label image, and a dictionary that gives a float32 image on that grid
            for each name in `labels`. Post-processing does not change the probabilities.

        Raises:
            SunetppError: If the scan cannot be read, or does not suit the model.

        Example:
            ```python
            labels = predictor.predict("dicom/patient_01")
            labels = predictor.predict(array, spacing=(2.5, 0.8, 0.8))
            labels, probabilities = predictor.predict([t1, t2], probabilities=True)
            ```
        """
        inputs = list(image) if isinstance(image, list | tuple) else [image]
        scan = self._build_scan(inputs, spacing)
        prepared = self._ensemble.prepare(scan)
        for remark in prepared.remarks:
            log.warning("%s", remark)
        if isinstance(scan.source_grid, UnevenGrid):
            log.warning("The result has the scan's own slices, but states their mean spacing.")
        result = self._ensemble.segment(scan, prepared, probabilities, progress)
        regularization = scan.regularization

        def to_input_grid(array: np.ndarray) -> sitk.Image:
            volume = regularization.resample_to_source(array)
            if not isinstance(first := inputs[0], sitk.Image):
                is_2d = self._takes_2d_images and spacing is None
                return sitk.GetImageFromArray(volume.array[0]) if is_2d else volume.to_itk()
            output_image = sitk.GetImageFromArray(
                volume.array.reshape(first.GetSize()[::-1]), False
            )
            output_image.CopyInformation(first)
            return output_image

        labels = to_input_grid(self._postprocessor(Volume(result.labels, scan.grid)).array)
        if not probabilities:
            return labels
        maps = {
            name: result.probabilities[frozenset(values)] for name, values in self.labels.items()
        }
        return labels, {name: to_input_grid(np.asarray(array)) for name, array in maps.items()}

    def _build_scan(self, inputs: list[Any], spacing: Sequence[float] | None) -> Scan:
        def is_all(input_type: Any) -> bool:
            return bool(inputs) and all(isinstance(item, input_type) for item in inputs)

        channels, raster = self._ensemble.channels, self._ensemble.raster_format
        if self._takes_2d_images and spacing is None and (is_all(np.ndarray) or is_all(sitk.Image)):
            return convert_raster_images(inputs, channels)
        if is_all(np.ndarray):
            return build_scan_from_arrays(inputs, spacing, channels)
        if not (is_all(sitk.Image) or is_all(str | os.PathLike)):
            type_names = " and ".join(dict.fromkeys(type(item).__name__ for item in inputs))
            raise SunetppError(
                f"predict takes SimpleITK images, paths or NumPy arrays, and only one of these "
                f"kinds at a time. It was given {type_names or 'an empty list'}."
            )
        if spacing is not None:
            raise SunetppError("An image or a file has its own spacing, so leave out spacing.")
        if is_all(sitk.Image):
            return build_scan_from_images(inputs, channels)
        return read_single_scan(
            to_paths(inputs), channels, self._ensemble.options.trust_positions, raster
        )
