"""PNG, BMP and TIFF files are read as nnU-Net's readers read them."""

import numpy as np
import pytest
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from PIL import Image

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.volumes.files import read_channels, read_volume

RGB = np.random.default_rng(0).integers(0, 255, (6, 7, 3), np.uint8)


def assert_reads_like(reader, path, is_3d=None):
    channels = read_channels(path, [], is_3d)
    expected, properties = reader().read_images([str(path)])
    np.testing.assert_array_equal([channel.array for channel in channels], expected)
    return channels[0].grid.spacing_mm[::-1].tolist(), list(properties["spacing"])


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_read_channels_with_2d_image_matches_nnunet(tmp_path, extension, mode):
    Image.fromarray(RGB).convert(mode).save(path := tmp_path / f"case_0000{extension}")
    assert assert_reads_like(NaturalImage2DIO, path)[0] == [1, 1, 1]


def test_read_channels_with_16_bit_png_and_planar_tiff_matches_nnunet(tmp_path):
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 200).save(tmp_path / "deep.png")
    planar = np.moveaxis(RGB, -1, 0)
    tifffile.imwrite(tmp_path / "planar.tif", planar, photometric="rgb", planarconfig="separate")
    for name in ("deep.png", "planar.tif"):
        assert_reads_like(NaturalImage2DIO, tmp_path / name, is_3d=False)


@pytest.mark.parametrize("depth", [1, 3, 5])
def test_read_channels_with_3d_tiff_uses_the_spacing_file(tmp_path, depth):
    array = np.stack([RGB[..., 0]] * depth)
    tifffile.imwrite(path := tmp_path / "case_0000.tif", array, photometric="minisblack")
    (tmp_path / "case.json").write_text('{"spacing": [3, 0.5, 0.25]}')
    actual, expected = assert_reads_like(Tiff3DIO, path)
    assert actual == expected == [3, 0.5, 0.25]
    (tmp_path / "case.json").write_text('{"spacing": [3, 0.5]}')
    with pytest.raises(SunetppError, match=r"case\.json must hold three"):
        read_volume(path, [])


def test_read_volume_with_colour_or_truncated_png_raises(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "case.png")
    with pytest.raises(SunetppError, match="in colour"):
        read_volume(path, [])
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(SunetppError, match="truncated"):
        read_volume(path, [])
