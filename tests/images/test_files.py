import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ExifTags import Base

from cmbrl import CMBRLClassifier, InputError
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


def turned_with_a_bad_tag():
    """Its resolution is text, where a fraction belongs."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    return encoded(GREY.rotate(90), "JPEG", exif=exif, quality=100)


def tiff(content, bits, **tags):
    """A grey TIFF of 16 by 16 pixels, written by hand, since Pillow cannot write these."""
    fields = {256: 16, 257: 16, 258: bits, 259: 1, 262: 1, 273: 8, 278: 16, 279: len(content)}
    fields |= {Base[name].value: value for name, value in tags.items()}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, fields[tag]) for tag in sorted(fields))
    directory = struct.pack("<H", len(fields)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory


TWELVE = (GREYS / 255 * 4_095).round().astype("<u2")
SIXTEEN = GREYS.astype("<u2") * 257
SAME = {
    "grey": encoded(GREY, "PNG"),
    "palette": encoded(GREY.convert("P"), "GIF"),
    "rgba": encoded(GREY.convert("RGBA"), "PNG"),
    "transparent is white": encoded(Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "PNG"),
    "cmyk": encoded(GREY.convert("CMYK"), "JPEG", quality=100),
    "16-bit png": encoded(Image.fromarray(GREYS.astype("uint16") * 257), "PNG"),
    "16-bit tiff": encoded(Image.fromarray(GREYS.astype("uint16") * 257), "TIFF"),
    "exif rotation": turned(),
    "a malformed exif tag": turned_with_a_bad_tag(),
    "12-bit tiff": tiff(bytes.fromhex("".join(f"{value:03x}" for value in TWELVE.flat)), 12),
    "12 bits in 16": tiff(TWELVE.tobytes(), 16, MaxSampleValue=4_095),
    "white is zero": tiff((~SIXTEEN).tobytes(), 16, PhotometricInterpretation=0),
    "8-bit white is zero": tiff((~GREYS).tobytes(), 8, PhotometricInterpretation=0),
    "turned tiff": tiff(np.rot90(SIXTEEN).tobytes(), 16, Orientation=6),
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


def test_a_model_of_the_first_format_keeps_the_pixels_that_it_was_trained_on():
    assert decode(SAME["12-bit tiff"], (16, 16), tiff_tags=False).max() == pytest.approx(
        1 / 16, abs=1e-3
    )


@pytest.mark.parametrize("cached", [False, True])
def test_a_stack_of_pages_gets_a_note_every_time(cached, backbone_file, tmp_path):
    GREY.save(write_images(tmp_path) / "day/dark/stack.tif", save_all=True, append_images=[GREY])
    paths = sorted(tmp_path.glob("*/*/*"))
    backbone = backbone_file if cached else "none"
    model = CMBRLClassifier("linear", backbone=backbone, params={"images.side": 16})
    with pytest.warns(UserWarning, match=r"first page .*stack\.tif"):
        model.fit(paths, [path.parent.name for path in paths])
    with pytest.warns(UserWarning, match=r"first page .*stack\.tif"):
        model.predict(paths)
