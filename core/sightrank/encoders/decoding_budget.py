"""The memory that a process may spend on decoding pictures, over all its threads.

A file of a few bytes can describe a picture of gigabytes, so the cost is taken from its header first.
"""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Condition

from PIL import Image, TiffImagePlugin

from sightrank.errors import TooLarge, Unavailable
from sightrank.limits import MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE

HEADER_BYTES = 128 << 20
"""The most that opening a file takes, for a PNG's compressed text or a GIF's first background."""

_BUDGET_BYTES = 1 << 30
_KEPT_FOR_SMALL_PICTURES = 256 << 20
_WAIT_SECONDS = 120
# The decoders' measured peaks. A JPEG is decoded small, but may first hold 2 bytes for every sample.
_BYTES_PER_PIXEL = {"PNG": 5, "GIF": 5, "BMP": 5, "TIFF": 12, "WEBP": 16, "AVIF": 16, "HEIF": 16}
_BYTES_PER_ANIMATED_PIXEL = 32
_MIN_PIXELS = 1 << 20

_free_bytes, _returned = _BUDGET_BYTES, Condition()
# glibc keeps what a thread frees for that thread, until it is told to give it back.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_allowed_pixels = ContextVar("allowed_pixels", default=MAX_PICTURE_PIXELS)


def cost(image: Image.Image, full_size: tuple[int, int], is_animated: bool) -> tuple[int, int]:
    """The bytes to reserve for a picture that is open but not decoded, and the pixels that they allow."""
    if max(full_size) > MAX_PICTURE_SIDE:
        raise TooLarge(f"a side of the picture is over {MAX_PICTURE_SIDE} pixels", "image")
    pixels = max(math.prod(full_size), _tile_pixels(image), _MIN_PIXELS)
    if is_animated:
        needed = _BYTES_PER_ANIMATED_PIXEL * pixels
    elif image.format in _BYTES_PER_PIXEL:
        needed = _BYTES_PER_PIXEL[image.format] * pixels
    else:
        needed = 2 * len(image.getbands()) * pixels + 4 * math.prod(image.size)
    if needed > (most := _BUDGET_BYTES - _KEPT_FOR_SMALL_PICTURES):
        kind, megapixels = "animation" if is_animated else "format", pixels * most // needed // 10**6
        raise TooLarge(f"the picture is over {megapixels} megapixels, the most for this {kind}", "image")
    return needed, pixels


@contextmanager
def reserved(needed_bytes: int, pixels: int = MAX_PICTURE_PIXELS) -> Iterator[None]:
    """Waits until the memory is free. Within the block, Pillow refuses a frame of more pixels."""
    global _free_bytes
    is_large = needed_bytes > HEADER_BYTES
    left_over = _KEPT_FOR_SMALL_PICTURES if is_large else 0
    with _returned:
        if not _returned.wait_for(lambda: _free_bytes - needed_bytes >= left_over, _WAIT_SECONDS):
            raise Unavailable("too many large pictures are being decoded; try again")
        _free_bytes -= needed_bytes
    allowance = _allowed_pixels.set(pixels)
    try:
        yield
    finally:
        _allowed_pixels.reset(allowance)
        if is_large and _trim:
            _trim(0)
        with _returned:
            _free_bytes += needed_bytes
            _returned.notify_all()


def _tile_pixels(image: Image.Image) -> int:
    """A TIFF's tile may be far larger than its picture."""
    tags = getattr(image, "tag_v2", {})
    return int(tags.get(TiffImagePlugin.TILEWIDTH, 0)) * int(tags.get(TiffImagePlugin.TILELENGTH, 0))


def _check_size(size: tuple[int, int], *, error_only: bool = False) -> None:
    if math.prod(size) > MAX_PICTURE_PIXELS:
        raise TooLarge(f"the picture is over {MAX_PICTURE_PIXELS // 10**6} megapixels", "image")
    if math.prod(size) > _allowed_pixels.get():
        raise TooLarge("a frame of the picture is far larger than its header says", "image")


# Pillow calls this before it allocates a frame. Its own setting is one number for all threads.
Image._decompression_bomb_check = _check_size
