"""Picture files to pixels. Training and serving share `prepare`, so both see the same numbers."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import islice

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from sightrank.arrays import Array
from sightrank.errors import SightrankError, TooLarge, Unreadable, UnsupportedPicture
from sightrank.limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS

# Raise this whenever `prepare` gives other pixels: cached features and codebooks depend on it.
PREPARATION_VERSION = 1

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP")
# The further frames of other formats are pages, depth maps or previews.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_MAX_FRAMES = 100
# A JPEG decoded straight to the final size would miss the filter that smooths every other format.
_DRAFT_MARGIN = 1.2

Size = tuple[int, int]

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()
# Pillow checks every header and frame before it allocates, and refuses at twice this setting.
Image.MAX_IMAGE_PIXELS = MAX_PICTURE_PIXELS // 2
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
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
                return _representative_frame(image, fit)
            if image.format in ("JPEG", "MPO"):
                width, height = fit(image.size)
                image.draft(None, (round(width * _DRAFT_MARGIN), round(height * _DRAFT_MARGIN)))
            return _still(image, fit)
    except Image.DecompressionBombError:
        raise TooLarge(f"the picture is over {MAX_PICTURE_PIXELS // 10**6} megapixels", "image") from None
    except UnidentifiedImageError:
        raise _refusal(data) from None
    except Exception as error:  # each decoder reports damage with exceptions of its own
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
    small = _eight_bit(image).resize(fit(image.size), Image.Resampling.BILINEAR, reducing_gap=3)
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
