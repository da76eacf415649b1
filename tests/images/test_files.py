import io

import numpy as np
import pytest
import torch
from PIL import Image

from cmbrl import InputError
from cmbrl.inputs.images.decode import UnreadableImage, decode
from cmbrl.inputs.images.folders import folder_dataset
from tests.support import write_images

GREYS = np.repeat([[0, 51], [153, 255]], 8, 0).repeat(8, 1).astype("uint8")
GREY = Image.fromarray(GREYS)


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(GREY.rotate(90), "JPEG", exif=exif, quality=100)


SAME = {
    "grey": encoded(GREY, "PNG"),
    "palette": encoded(GREY.convert("P"), "GIF"),
    "rgba": encoded(GREY.convert("RGBA"), "PNG"),
    "transparent is white": encoded(Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "PNG"),
    "cmyk": encoded(GREY.convert("CMYK"), "JPEG", quality=100),
    "16-bit png": encoded(Image.fromarray(GREYS.astype("uint16") * 257), "PNG"),
    "16-bit tiff": encoded(Image.fromarray(GREYS.astype("uint16") * 257), "TIFF"),
    "exif rotation": turned(),
}


@pytest.mark.parametrize("name", SAME)
def test_every_kind_of_file_gives_the_same_pixels(name):
    wanted = torch.tensor(GREYS / 255, dtype=torch.float32).expand(3, -1, -1)
    torch.testing.assert_close(decode(SAME[name], (16, 16)), wanted, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "content", [b"", b"text", SAME["cmyk"][:-30]], ids=["empty", "text", "cut"]
)
def test_a_damaged_image_gives_a_reason(content):
    with pytest.raises(UnreadableImage, match=r"not an image|(?i:truncated)"):
        decode(content, (8, 8))


def test_an_image_past_the_limit_is_not_decoded():
    with pytest.raises(UnreadableImage, match="exceeds limit"):
        decode(encoded(Image.new("1", (14_000, 14_000)), "PNG"), (8, 8))


def test_stray_files_are_ignored_and_upper_case_is_not(tmp_path):
    write_images(tmp_path, each=2)
    for name in (
        "__MACOSX/day/a.png",
        "day/dark/._0.png",
        "day/.cache/a.png",
        "day/dark/notes.txt",
        "day/dark/B.PNG",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(SAME["grey"])
    (tmp_path / "night" / "dark").rename(tmp_path / "night" / "Dark")
    dataset = folder_dataset(tmp_path)
    assert len(dataset.y) == 13
    assert (set(dataset.y), set(dataset.domain)) == ({"dark", "light"}, {"day", "dusk", "night"})


def test_a_folder_too_high_or_too_low_is_named(tmp_path):
    write_images(tmp_path / "photos", each=1)
    with pytest.raises(InputError, match=r"Did you mean .*photos"):
        folder_dataset(tmp_path)
    with pytest.raises(InputError, match="domain/class/image"):
        folder_dataset(tmp_path / "photos" / "day")
