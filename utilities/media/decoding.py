"""Turn an image's file into the RGB pixels that a viewer would show."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from utilities.errors import one_line
from utilities.media.sources import ImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # Pillow's other decoders are less well tried, and one runs Ghostscript
MAX_ASPECT_RATIO = 200  # some processors scale an image up until its shorter side is long enough
MAX_DECODED_PIXELS = 1 << 24  # the most that any processor keeps by default. They copy an image often before scaling it
MAX_JPEG_SCANS = 100  # each is a pass over all of the pixels, however short it is. A progressive photo has about 10
JPEG_START, SCAN_START = b"\xff\xd8", b"\xff\xda\x00"
SIXTEEN_BIT_MODES = ("I", "I;16")  # Pillow itself takes 16-bit colour down to 8 bits, but clips 16-bit grey


class ImageFile:
    """An image whose size and digest are known, and whose pixels are not yet decoded."""

    def __init__(self, content: bytes | Image.Image, max_pixels: int) -> None:
        if not isinstance(content, bytes | Image.Image):
            raise ImageError(f"should be a URL, base64, bytes, a Path or a Pillow image, got {type(content).__name__}")
        with _as_image_errors():
            width, height = (_open(content) if isinstance(content, bytes) else content).size
        self.pixels = width * height
        if self.pixels > max_pixels:
            raise ImageError(f"has {width} x {height} pixels, and option.max_image_pixels is {max_pixels}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ImageError(f"has {width} x {height} pixels, and the limit on their ratio is {MAX_ASPECT_RATIO}")
        self._content = content if isinstance(content, bytes) else _as_file(content)
        if self._content.startswith(JPEG_START) and (scans := self._content.count(SCAN_START)) > MAX_JPEG_SCANS:
            raise ImageError(f"is a JPEG of {scans} scans, and the limit is {MAX_JPEG_SCANS}")
        self.digest = sha256(self._content).digest()

    def decode(self) -> Image.Image:
        """Return the first frame, upright, in 8-bit RGB, on white where it is transparent, and not huge."""
        with _as_image_errors():
            image = _open(self._content)
            if (factor := _reduction(image)) > 1:  # a JPEG can be decoded at a fraction of its size
                image.draft(None, (image.width // factor, image.height // factor))
            image = _as_shown(image)
            return image.reduce(factor) if (factor := _reduction(image)) > 1 else image


def _reduction(image: Image.Image) -> int:
    """Return the whole number by which an image's sides must be divided for it to fit `MAX_DECODED_PIXELS`."""
    return math.ceil(math.sqrt(image.width * image.height / MAX_DECODED_PIXELS))


def _open(content: bytes) -> Image.Image:
    return Image.open(BytesIO(content), formats=FORMATS)


def _as_file(image: Image.Image) -> bytes:
    """Return a caller's image as a lossless file, which the caller cannot change while its request runs."""
    file = BytesIO()
    with _as_image_errors():
        _as_shown(image.copy()).save(file, "PNG", compress_level=0, icc_profile=None)
    return file.getvalue()


def _as_shown(image: Image.Image) -> Image.Image:
    exif = image.getexif()
    for tag in set(exif) - {ExifTags.Base.Orientation}:  # Pillow writes them again, and fails on a camera's odd ones
        del exif[tag]
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in SIXTEEN_BIT_MODES:
        image = image.point(lambda level: level / 257 + 0.5)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")  # which would copy it
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("should be a JPEG, PNG, WebP or GIF file. Convert any other, such as HEIC or PDF") from None
    except Exception as error:  # a decoder can raise anything
        raise ImageError(f"cannot be decoded: {one_line(error)}") from None
