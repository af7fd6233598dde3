import numpy as np
import pytest
import torch
from PIL import Image

from bench.common.errors import DataError
from datamodules.discovery import Item
from datamodules.image_io import MAX_PIXEL_COUNT, read_image
from datamodules.predict import PredictDataModule
from datamodules.samples import load_samples
from tests.helpers import save_image


def create_palette_image():
    image = Image.new("P", (6, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("filename", "image", "color"),
    [
        ("gray.png", Image.new("L", (6, 4), 77), (77, 77, 77)),
        ("palette.png", create_palette_image(), (10, 200, 30)),
        ("transparent.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)), (255, 255, 255)),
        ("opaque.png", Image.new("RGBA", (6, 4), (9, 8, 7, 255)), (9, 8, 7)),
        ("cyan.tif", Image.new("CMYK", (6, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("16-bit.png", Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), (100, 100, 100)),
    ],
)
def test_read_image_converts_mode_to_rgb(tmp_path, filename, image, color):
    image.save(tmp_path / filename)
    expected = torch.tensor(color, dtype=torch.uint8).view(3, 1, 1).expand(3, 4, 6)
    assert torch.equal(read_image(tmp_path / filename), expected)


@pytest.mark.parametrize("maximum", [15, 255, 1020, 65535])
@pytest.mark.parametrize(("magic", "channel_count"), [("P2", 1), ("P5", 1), ("P3", 3), ("P6", 3)])
def test_read_image_scales_netpbm_by_maximum(tmp_path, magic, channel_count, maximum):
    values = np.repeat([0, maximum // 5, maximum], channel_count)
    body = values.astype(">u2" if maximum > 255 else "u1").tobytes()
    if magic in ("P2", "P3"):
        body = " ".join(map(str, values)).encode()
    (path := tmp_path / "a.pnm").write_bytes(f"{magic} 3 1 {maximum}\n".encode() + body)
    assert read_image(path).tolist() == [[[0, 51, 255]]] * 3


def test_read_image_scales_12_bit_tiff(tmp_path):
    Image.frombytes("I;16", (2, 1), bytes.fromhex("333fff00")).save(path := tmp_path / "a.tif")
    bits_per_sample = bytes.fromhex("0201 0300 01000000")
    path.write_bytes(
        path.read_bytes().replace(bits_per_sample + b"\x10", bits_per_sample + b"\x0c")
    )
    assert read_image(path).tolist() == [[[51, 255]]] * 3  # 0x333 and 0xfff.


@pytest.mark.parametrize("mode", ["I", "F"])
def test_read_image_rejects_32_bit_tiff(tmp_path, mode):
    Image.new(mode, (4, 4)).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=r"a\.tif.*no fixed range"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_read_image_applies_exif_rotation(tmp_path, suffix):
    pixels, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    pixels[:, :16], exif[0x0112] = 255, 6  # 90 degrees clockwise: the left becomes the top.
    Image.fromarray(pixels).save(path := tmp_path / f"rotated.{suffix}", exif=exif)
    upright = read_image(path)
    assert upright.shape[1:] == (32, 16)
    assert upright[:, :12].min() > 240 > 15 > upright[:, 20:].max()


@pytest.mark.parametrize("fraction", [0, 0.6])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_read_image_names_truncated_file(tmp_path, suffix, fraction):
    path = save_image(tmp_path / f"truncated.{suffix}", size=(64, 64))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(DataError, match=f"truncated.{suffix}"):
        read_image(path)


def test_read_image_rejects_oversized_image_from_header(tmp_path):
    (path := tmp_path / "huge.ppm").write_bytes(b"P6 9000 9000 255 ")
    with pytest.raises(DataError, match=f"{MAX_PIXEL_COUNT:,} pixels"):
        read_image(path)


@pytest.mark.parametrize(("count", "last_line"), [(10, "9.png"), (12, "... and 2 more.")])
def test_load_samples_reports_at_most_ten_corrupt_files(tmp_path, count, last_line):
    paths = [tmp_path / f"{index}.png" for index in range(count)]
    for path in paths:
        path.touch()
    with pytest.raises(DataError) as error:
        load_samples([Item(path.name, path, None) for path in paths])
    assert last_line in str(error.value).splitlines()[-1]


def test_predict_dataloader_batches_each_image_once_by_size(tmp_path):
    sizes = [(8, 8), (8, 12), (8, 8), (8, 8), (8, 12)]
    paths = [
        save_image(tmp_path / f"{index}.png", size=size, seed=index)
        for index, size in enumerate(sizes)
    ]
    samples = load_samples([Item(path.name, path, None) for path in paths])
    batches = list(PredictDataModule(samples, batch_size=2).predict_dataloader())
    assert [batch.indices for batch in batches] == [[0, 2], [3], [1, 4]]
    assert torch.equal(batches[2].images[1], read_image(paths[4]))
