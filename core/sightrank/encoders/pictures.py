"""Picture files to pixels. Training and serving share `prepare`, so both see the same numbers."""

import io
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from sightrank.arrays import Array
from sightrank.encoders.decoding_budget import HEADER_BYTES, cost, reserved
from sightrank.errors import SightrankError, TooLarge, Unreadable, UnsupportedPicture
from sightrank.limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS

# Raise this whenever `prepare` gives other pixels: cached features and codebooks depend on it.
PREPARATION_VERSION = 1

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP")
# The further frames of other formats are pages, depth maps or previews.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_MAX_FRAMES = 100
# Each scan of a progressive JPEG is a pass over all its pixels. Encoders write about ten.
_MAX_SCANNED_PIXELS = 50 * MAX_PICTURE_PIXELS
# A JPEG decoded straight to the final size would miss the filter that smooths every other format.
_DRAFT_MARGIN = 1.2
_REDUCING_GAP = 3
_STRIP_PIXELS = 1 << 20

Size = tuple[int, int]

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()
warnings.filterwarnings("ignore", module=r"PIL\.")


def prepare(data: bytes, size: int) -> Array:
    """The whole picture, upright, in sRGB on white, squashed to uint8 [size, size, 3]."""
    return np.asarray(_render(data, lambda _: (size, size)))


def thumbnail(data: bytes, size: int) -> bytes:
    """A JPEG of the picture's own shape, with no side longer than `size`."""

    def fit(original: Size) -> Size:
        scale = min(1, size / max(original))
        return max(1, round(original[0] * scale)), max(1, round(original[1] * scale))

    _render(data, fit).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()


def _render(data: bytes, fit: Callable[[Size], Size]) -> Image.Image:
    if len(data) > MAX_PICTURE_BYTES:
        raise TooLarge(f"the picture is larger than {MAX_PICTURE_BYTES >> 20} MiB", "image")
    with reserved(HEADER_BYTES), _explained(data):
        needs = _needs(data, fit)
    with reserved(*needs), _explained(data):
        return _decode(data, fit)


def _open(data: bytes, fit: Callable[[Size], Size]) -> tuple[Image.Image, Size]:
    """Reads the header. Gives the picture, which may be set to decode smaller, and its full size."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    full_size = image.size
    if image.format in ("JPEG", "MPO"):
        width, height = fit(full_size)
        image.draft(None, (round(width * _DRAFT_MARGIN), round(height * _DRAFT_MARGIN)))
    return image, full_size


def _needs(data: bytes, fit: Callable[[Size], Size]) -> tuple[int, int]:
    image, full_size = _open(data, fit)
    if image.info.get("progressive") and data.count(b"\xff\xda") * math.prod(full_size) > _MAX_SCANNED_PIXELS:
        raise TooLarge("the JPEG has too many scans for its size; save it again", "image")
    return cost(image, full_size, _is_animated(image))


def _decode(data: bytes, fit: Callable[[Size], Size]) -> Image.Image:
    image, _ = _open(data, fit)
    return _representative_frame(image, fit) if _is_animated(image) else _still(image, fit)


def _is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decoder reports damage with exceptions of its own
        traceback.clear_frames(error.__traceback__)  # they would keep the pixels past their reservation
        if isinstance(error, SightrankError):
            raise
        if isinstance(error, UnidentifiedImageError):
            raise _refusal(data) from None
        cause = str(error).strip().partition("\n")[0]
        raise Unreadable(f"the picture is truncated or corrupt: {cause}", "image") from error


def _refusal(data: bytes) -> SightrankError:
    if not data:
        return Unreadable("the picture is an empty file", "image")
    for name in _FORMATS:
        if name in Image.OPEN and (recognises := Image.OPEN[name][1]) and recognises(data[:16]):
            return Unreadable(f"the picture is a truncated or corrupt {name} file", "image")
    return UnsupportedPicture(f"the file is not in an accepted format: {', '.join(_FORMATS)}", "image")


def _representative_frame(image: Image.Image, fit: Callable[[Size], Size]) -> Image.Image:
    """Banners often open blank or fade in, so this takes the first frame that is nearly the fullest."""
    count = min(_MAX_FRAMES, MAX_PICTURE_PIXELS // (image.width * image.height))
    frames = [_still(frame, fit) for frame in islice(ImageSequence.Iterator(image), count)]
    details = np.array([_detail(frame) for frame in frames])
    return frames[int(np.argmax(details >= 0.8 * details.max()))]


def _detail(frame: Image.Image) -> float:
    # Measured this small, a GIF's dithering does not count.
    pixels = np.asarray(frame.resize((32, 32), Image.Resampling.BOX), np.float32)
    return float(sum(np.abs(np.diff(pixels, axis=axis)).mean() for axis in (0, 1)))


def _still(image: Image.Image, fit: Callable[[Size], Size]) -> Image.Image:
    """Shrinks first, so that colour, transparency and rotation cost the same for any original."""
    image.load()
    small = _resized(image, fit(image.size))
    if small.mode == "RGBa":
        small = small.convert("RGBA")
    picture = _srgb(small, image.info.get("icc_profile"))
    if small.mode == "RGBA":
        picture = Image.composite(picture, Image.new("RGB", small.size, "white"), small.getchannel("A"))
    picture.info.clear()
    with suppress(Exception):  # there is no orientation, or the metadata is damaged
        picture.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        return ImageOps.exif_transpose(picture)
    return picture


def _resized(image: Image.Image, size: Size) -> Image.Image:
    """Pillow's `resize` with a `reducing_gap`, done in strips, so that no second full copy is made."""
    width, height = image.size
    across, down = (
        side // (wanted * _REDUCING_GAP) or 1 for side, wanted in zip(image.size, size, strict=True)
    )
    rows, reduced = down * (_STRIP_PIXELS // (width * down) or 1), None
    for top in range(0, height, rows):
        strip = _eight_bit(image.crop((0, top, width, min(top + rows, height)))).reduce((across, down))
        reduced = reduced or Image.new(strip.mode, (strip.width, math.ceil(height / down)))
        reduced.paste(strip, (0, top // down))
    assert reduced
    return reduced.resize(size, Image.Resampling.BILINEAR, (0, 0, width / across, height / down))


def _eight_bit(image: Image.Image) -> Image.Image:
    """L, RGB, CMYK, or RGBa, whose premultiplied colours cannot bleed out from under transparency."""
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    if image.has_transparency_data:
        return (image if image.mode == "RGBA" else image.convert("RGBA")).convert("RGBa")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit mid-grey white."""
    levels = np.asarray(image)
    scaled = np.nan_to_num(levels) * 255 if image.mode == "F" else levels >> 8
    grey = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode == "RGBA":
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB")


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a damaged or mismatched profile, which browsers ignore too."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
