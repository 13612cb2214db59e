"""Photos as people send them come out as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

from tests.support.images import file_of, noise
from utilities.media import decoding
from utilities.media.decoding import ImageFile
from utilities.media.sources import ImageError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
# Where the top left corner of the stored pixels is shown, for each of EXIF's orientations.
CORNERS = {1: (0, 0), 2: (0, -1), 3: (-1, -1), 4: (-1, 0), 5: (0, 0), 6: (0, -1), 7: (-1, -1), 8: (-1, 0)}


def shown(content):
    image = ImageFile(content, max_pixels=10**4).decode()
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def flag():
    """Blue, with a red top left corner."""
    image = Image.new("RGB", (48, 32), BLUE)
    image.paste(RED, (0, 0, 16, 16))
    return image


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_exif_says(file_format):
    for orientation, corner in CORNERS.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        pixels = shown(file_of(flag(), file_format, exif=exif))
        assert pixels.shape[:2] == ((48, 32) if orientation > 4 else (32, 48))
        assert pixels[corner] == pytest.approx(RED, abs=8)


def test_a_tag_of_the_wrong_type_does_not_stop_the_turn():
    orientation, resolution_as_text = "0112 0003 00000001 00060000", "011a 0002 00000003 37320000"
    exif = b"Exif\0\0" + bytes.fromhex(f"4d4d002a 00000008 0002 {orientation} {resolution_as_text} 00000000")
    assert shown(file_of(flag(), "JPEG", exif=exif, dpi=(72, 72))).shape == (48, 32, 3)


@pytest.mark.parametrize(
    "content",
    [
        file_of(flag().convert("CMYK"), "JPEG"),
        file_of(flag(), "JPEG", progressive=True),
        file_of(flag(), "MPO", save_all=True, append_images=[noise()]),
        file_of(flag().convert("P"), "PNG"),
        *(file_of(flag(), kind, save_all=True, append_images=[noise(48, 32)]) for kind in ("GIF", "WEBP", "PNG")),
        flag().convert("CMYK"),
    ],
    ids=["cmyk", "progressive", "a phone's pair", "palette", "gif", "webp", "animated png", "a caller's image"],
)
def test_the_first_frame_keeps_its_colours(content):
    pixels = shown(content)
    assert (pixels[0, 0], pixels[-1, -1]) == (pytest.approx(RED, abs=8), pytest.approx(BLUE, abs=8))


def test_what_is_transparent_is_white():
    black = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]], np.uint8))
    for content in (file_of(black), file_of(black.convert("LA")), file_of(black, "WEBP", lossless=True)):
        assert shown(content)[0, :, 0].tolist() == [255, 127, 0]
    palette = flag().convert("P")
    pixels = shown(file_of(palette, "GIF", transparency=palette.getpixel((0, 0))))
    assert (tuple(pixels[0, 0]), tuple(pixels[-1, -1])) == (WHITE, BLUE)


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = Image.fromarray(np.array([[0, 257, 100 * 257, 65535]], np.uint16))
    assert shown(file_of(grey))[0, :, 0].tolist() == [0, 1, 100, 255]


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_only_a_huge_photo_is_halved(monkeypatch, file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    for limit, shape in ((48 * 32, (48, 32)), (48 * 32 - 1, (24, 16))):
        monkeypatch.setattr(decoding, "MAX_DECODED_PIXELS", limit)
        pixels = shown(file_of(flag(), file_format, exif=exif))
        assert (pixels.shape[:2], pixels[CORNERS[6]]) == (shape, pytest.approx(RED, abs=8))


def test_a_jpeg_of_endless_scans_is_refused_before_it_is_decoded():
    body, end = (file := file_of(flag(), "JPEG", progressive=True))[:-2], file[-2:]
    last_scan = body[body.rindex(b"\xff\xda") :]
    with pytest.raises(ImageError, match="101 scans, and the limit is 100"):
        ImageFile(body + 91 * last_scan + end, max_pixels=10**4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (file_of(noise(), "TIFF"), "should be a JPEG, PNG, WebP or GIF"),
        (file_of(noise(), "EPS"), "should be a JPEG, PNG, WebP or GIF"),
        (b"", "should be a JPEG, PNG, WebP or GIF"),
        (file_of(noise(), "JPEG")[:-300], "cannot be decoded: image file is truncated"),
        (file_of(noise(101, 100))[:60], "101 x 100 pixels, and option.max_image_pixels is 10000"),  # it has no pixels
        (file_of(noise(201, 1)), "the limit on their ratio is 200"),
        (7, "got int"),
    ],
    ids=["tiff", "eps", "empty", "cut short", "too large", "too narrow", "a number"],
)
def test_a_refusal_names_its_cause(content, message):
    with pytest.raises(ImageError, match=message):
        shown(content)
