"""Random annotations are read exactly. A corrupt one is too, or raises an error naming the file.

SUNETPP_FUZZ_CASES sets how many seeds each test tries.
"""

import gzip
import io
import os
import time
import tracemalloc
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.pixels import pack_bits
from pydicom.tag import Tag
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation
from skimage.measure import find_contours

from nnunet_sunetpp.dataset_conversion.mask_files import read_segment_rois
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.index import index_dicom
from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import format_decimals, make_dicom_item
from tests.markers import mark_slow_except

SEEDS = range(int(os.environ.get("SUNETPP_FUZZ_CASES", 8)))
CORRUPTIONS_PER_FILE = 6
MAX_SECONDS, MAX_BYTES = 5, 100e6
MARGIN = 3
# Without these a file is still valid, but describes another annotation.
CONTENT_KEYWORDS = {
    "ROIName",
    "SegmentLabel",
    "ContourData",
    "ContourSequence",
    "ROIContourSequence",
}
CONTENT_KEYWORDS |= {"StructureSetROISequence"}
INVALID_VALUES = ["", "x", "nan", "inf", "-7", "1e30", "60000"]


@dataclass
class Scene:
    """``padded_blob`` is the blob, with a margin that lies outside the image."""

    rng: np.random.Generator
    padded_blob: np.ndarray
    origins_mm: np.ndarray
    steps_mm: np.ndarray
    images: list
    series: list

    @property
    def blob(self):
        return self.padded_blob[:, MARGIN:-MARGIN, MARGIN:-MARGIN]

    @property
    def grid(self):
        return self.series[0].compute_grid([])


def make_scene(seed, directory, is_regular=False):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers((5, 14, 14), (9, 30, 30)))
    noise = gaussian_filter(rng.normal(size=np.add(shape, (0, 2 * MARGIN, 2 * MARGIN))), (0, 2, 2))
    padded_blob = noise > rng.uniform(-0.05, 0.1)
    padded_blob[rng.integers(shape[0])] = False
    rotation = Rotation.random(rng=rng).as_matrix() if rng.random() < 0.7 else np.eye(3)
    spacing_mm = rng.uniform((0.5, 0.5, 1), (1.5, 1.5, 5))
    gaps = np.ones(shape[0])
    tilt = 0 if is_regular else rng.choice([0, rng.uniform(-0.5, 0.5)])
    if not is_regular and rng.random() < 0.3:
        gaps[3:] = 1.4
    step_mm = rotation @ (0, tilt, 1) * spacing_mm[2]
    origins_mm = rng.uniform(-300, 300, 3) + np.outer(gaps.cumsum(), step_mm)
    volume = sources.make_random_scan(shape=shape, spacing=spacing_mm.tolist(), direction=rotation)
    images = sources.make_dicom_slices(volume)
    for image, origin_mm in zip(images, origins_mm, strict=True):
        image.ImagePositionPatient = format_decimals(origin_mm)
    series = index_dicom(sources.save_dicom(images, directory)).series
    return Scene(rng, padded_blob, origins_mm, (rotation * spacing_mm).T[:2], images, series)


def make_image_reference(image):
    return [make_dicom_item(ReferencedSOPInstanceUID=image.SOPInstanceUID)]


def set_text(dataset, keyword, parts):
    """As bytes, since pydicom is slow with many numbers, and rejects invalid values."""
    text = "\\".join(parts).encode()
    text += b" " * (len(text) % 2)
    vr = dictionary_VR(keyword)
    dataset[keyword] = RawDataElement(Tag(keyword), vr, len(text), text, 0, False, True)
    dataset.set_original_encoding(False, True, dataset.original_character_set or "iso8859")


def make_structure_set(fuzz_scene):
    rng, contours = fuzz_scene.rng, []
    # Just under 1, the outlines run through the centres of the edge pixels.
    level, digits = rng.choice([0.5, 0.9999]), rng.choice([2, 3, 6])
    kind = rng.choice(["CLOSED_PLANAR", "INTERPOLATED_PLANAR", "CLOSEDPLANAR_XOR"])
    has_references = rng.random() < 0.5
    normal = np.cross(*fuzz_scene.steps_mm) / np.linalg.norm(np.cross(*fuzz_scene.steps_mm))
    normal_offset_mm = normal * rng.choice([0, rng.uniform(-0.4, 0.4)])
    for z, plane in enumerate(fuzz_scene.padded_blob):
        for closed in find_contours(np.pad(plane, 1).astype(float), level):
            for _ in range(rng.choice([1, 1, 2])):
                ring = np.roll(closed[:-1], rng.integers(9), axis=0)[:: rng.choice([1, -1])]
                points_mm = (
                    fuzz_scene.origins_mm[z]
                    + normal_offset_mm
                    + (ring[:, ::-1] - 1 - MARGIN) @ fuzz_scene.steps_mm
                )
                contour = make_dicom_item(
                    ContourGeometricType=str(kind), NumberOfContourPoints=len(ring)
                )
                set_text(contour, "ContourData", format_decimals(points_mm.round(digits)))
                if has_references:
                    contour.ContourImageSequence = make_image_reference(fuzz_scene.images[z])
                contours.append(contour)
    dataset = sources.make_rtstruct(sources.make_random_scan(), fuzz_scene.images, {"cyst": []})
    shuffled = [contours[n] for n in rng.permutation(len(contours))]
    dataset.ROIContourSequence[0].ContourSequence = shuffled
    return dataset


def make_segmentation(fuzz_scene):
    rng, frames, groups = fuzz_scene.rng, [], []
    kind, foreground_value = [
        ("BINARY", 1),
        ("FRACTIONAL", 1),
        ("FRACTIONAL", 200),
        ("LABELMAP", 2),
    ][rng.integers(4)]
    has_positions, is_flipped = rng.random() < 0.6, rng.random() < 0.5
    is_flipped &= has_positions
    steps_mm = fuzz_scene.steps_mm * [[1], [-1 if is_flipped else 1]]
    for z in rng.permutation(len(fuzz_scene.blob)):
        if fuzz_scene.blob[z].any() or rng.random() < 0.5:
            frames.append(
                (fuzz_scene.blob[z][::-1] if is_flipped else fuzz_scene.blob[z]).astype("u1")
                * foreground_value
            )
            source = make_dicom_item(SourceImageSequence=make_image_reference(fuzz_scene.images[z]))
            groups.append(group := make_dicom_item(DerivationImageSequence=[source]))
            if kind != "LABELMAP":
                group.SegmentIdentificationSequence = [make_dicom_item(ReferencedSegmentNumber=2)]
            if has_positions:
                corner_mm = (
                    fuzz_scene.origins_mm[z]
                    + is_flipped * (fuzz_scene.blob.shape[1] - 1) * fuzz_scene.steps_mm[1]
                )
                group.PlanePositionSequence = [
                    make_dicom_item(ImagePositionPatient=format_decimals(corner_mm))
                ]
    spacing_mm = np.linalg.norm(steps_mm, axis=1)
    shared = make_dicom_item(
        PlaneOrientationSequence=[
            make_dicom_item(ImageOrientationPatient=format_decimals(steps_mm / spacing_mm[:, None]))
        ],
        PixelMeasuresSequence=[
            make_dicom_item(PixelSpacing=format_decimals(spacing_mm[::-1]), SliceThickness=1)
        ],
    )
    dataset = sources.make_dicom_object(uid.SegmentationStorage, "SEG", SegmentationType=kind)
    dataset.set_pixel_data(np.array(frames), "MONOCHROME2", 8)
    if kind == "BINARY":
        dataset.PixelData = pack_bits(np.array(frames))
        dataset.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0})
    if kind == "FRACTIONAL":
        dataset.MaximumFractionalValue = 255
    dataset.SegmentSequence = [make_dicom_item(SegmentNumber=2, SegmentLabel="cyst")]
    dataset.SharedFunctionalGroupsSequence = [shared]
    dataset.PerFrameFunctionalGroupsSequence = groups
    return dataset


def iter_fields(dataset):
    for keyword in dataset.dir():
        yield keyword, dataset
        for nested in dataset.get(keyword) if dictionary_VR(keyword) == "SQ" else ():
            yield from iter_fields(nested)


def corrupt_one_field(dataset, rng):
    """Remove a random field of ``dataset`` or give it an invalid value. Return a description."""
    fields = list(iter_fields(dataset))
    keyword = str(rng.choice(sorted({keyword for keyword, _ in fields} - {"SOPClassUID"})))
    parents = [parent for name, parent in fields if name == keyword]
    parent, vr = parents[rng.integers(len(parents))], dictionary_VR(keyword)
    invalid_value = str(rng.choice(INVALID_VALUES))
    if keyword not in CONTENT_KEYWORDS and (vr == "SQ" or rng.random() < 0.25):
        del parent[keyword]
        return f"{keyword} removed"
    if keyword == "PixelData":
        parent.PixelData = parent.PixelData[:-6]
    elif vr == "US":
        invalid_value = parent[keyword].value = int(rng.choice([0, 3, 60000]))
    elif vr in ("DS", "IS", "CS", "UI"):
        parts = parent.get_item(keyword).value.decode().split("\\")
        invalid_value = (
            "x" if (vr, invalid_value) == ("IS", "inf") else invalid_value
        )  # pydicom cannot save it.
        # A coordinate that is merely different describes another valid annotation.
        parts[rng.integers(len(parts))] = (
            "x" if len(parts) > 1 and invalid_value == "-7" else invalid_value
        )
        set_text(parent, keyword, parts)
    return f"{keyword} has {invalid_value!r}"


def make_slicer_header(fuzz_scene):
    """The header's fields and the voxels, with another segment that overlaps the cyst."""
    rng, grid = fuzz_scene.rng, fuzz_scene.grid
    layer_count, value = rng.integers(2, 4), rng.integers(1, 9)
    cyst_layer, liver_layer = rng.permutation(layer_count)[:2]
    layers = np.zeros((*fuzz_scene.blob.shape, layer_count), "u1")
    layers[..., cyst_layer], layers[:, 3:, :-3, liver_layer] = fuzz_scene.blob * value, 1
    signs = rng.choice([1, -1]) ** np.array([1, 1, 0])

    def format_vector(values):
        return f"({','.join(format_decimals(values * signs))})"

    fields = {
        "type: ": "unsigned char",
        "dimension: ": 4,
        "space: ": "left-posterior-superior" if signs[0] > 0 else "right-anterior-superior",
        "sizes: ": " ".join(map(str, layers.shape[::-1])),
        "space directions: ": " ".join(["none", *map(format_vector, grid.axes_mm.T)]),
        "kinds: ": "list domain domain domain",
        "encoding: ": (encoding := rng.choice(["raw", "gzip"])),
        "space origin: ": format_vector(grid.origin_mm),
    }
    segments = [("cyst", cyst_layer, value), ("liver", liver_layer, 1)]
    for n, (name, layer, number) in zip(rng.permutation(12), segments, strict=False):
        fields |= {f"Segment{n}_Name:=": name, f"Segment{n}_Layer:=": layer}
        fields[f"Segment{n}_LabelValue:="] = number
    return fields, (bytes if encoding == "raw" else gzip.compress)(layers.tobytes())


def corrupt_header(fields, rng):
    key = rng.choice([key for key in fields if "Name" not in key])
    parts = str(fields[key]).split()
    parts[rng.integers(len(parts))] = invalid_value = str(
        rng.choice([*INVALID_VALUES, "0", "(nan,0,0)"])
    )
    if rng.random() < 0.25:
        return {k: v for k, v in fields.items() if k != key}, f"{key} removed"
    return fields | {key: " ".join(parts)}, f"{key} has {invalid_value!r}"


def rasterize_cyst(structures, grid):
    """As in conversion, raise if one of ``structures`` matches no label."""
    nonempty_rois = {structure.name: structure for structure in structures if structure.draw}
    for name in nonempty_rois.keys() - {"cyst", "liver"}:
        raise SunetppError(f"No label takes {name} in {nonempty_rois[name].path}")
    return nonempty_rois["cyst"].draw(grid, []) if "cyst" in nonempty_rois else None


def assert_correct_or_rejected(read_mask, fuzz_scene, path, corruption):
    start_time = time.process_time()
    tracemalloc.start()
    try:
        assert np.array_equal(read_mask(), fuzz_scene.blob), corruption
    except SunetppError as error:
        assert path.name in str(error), corruption
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < MAX_BYTES, corruption
    assert time.process_time() - start_time < MAX_SECONDS, corruption


@pytest.mark.parametrize("seed", mark_slow_except(SEEDS, *SEEDS[:2]))
@pytest.mark.parametrize(
    ("write", "reader"), [(make_structure_set, read_rtstruct), (make_segmentation, read_seg)]
)
def test_read_dicom_annotation_with_corrupt_field_is_correct_or_raises(
    tmp_path, seed, write, reader
):
    warnings.filterwarnings("ignore", module="pydicom")
    fuzz_scene, path = make_scene(seed, tmp_path), tmp_path / "annotation.dcm"

    def read_mask():
        with wrap_read_errors(path):
            header = read_dataset(path)
        return rasterize_cyst(reader(path, header, fuzz_scene.series).structures, fuzz_scene.grid)

    write(fuzz_scene).save_as(path, enforce_file_format=True)
    valid = path.read_bytes()
    assert np.array_equal(read_mask(), fuzz_scene.blob)
    for _ in range(CORRUPTIONS_PER_FILE):
        corrupted = dcmread(io.BytesIO(valid))
        corruption = corrupt_one_field(corrupted, fuzz_scene.rng)
        corrupted.save_as(path)
        assert_correct_or_rejected(read_mask, fuzz_scene, path, corruption)


@pytest.mark.parametrize("seed", mark_slow_except(SEEDS, *SEEDS[:2]))
def test_read_slicer_file_with_corrupt_header_is_correct_or_raises(tmp_path, seed):
    fuzz_scene, path = make_scene(seed, tmp_path, is_regular=True), tmp_path / "a.seg.nrrd"
    fields, voxels = make_slicer_header(fuzz_scene)

    def read_mask(fields):
        lines = ["NRRD0004", *(f"{key}{value}" for key, value in fields.items()), "", ""]
        path.write_bytes("\n".join(lines).encode() + voxels)
        return rasterize_cyst(read_segment_rois(path, []), fuzz_scene.grid)

    assert np.array_equal(read_mask(fields), fuzz_scene.blob)
    for _ in range(CORRUPTIONS_PER_FILE):
        corrupted, corruption = corrupt_header(fields, fuzz_scene.rng)
        assert_correct_or_rejected(
            lambda corrupted=corrupted: read_mask(corrupted), fuzz_scene, path, corruption
        )
