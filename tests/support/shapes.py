"""Small pictures of coloured shapes, with descriptions that match them."""

import io
import random

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "black", "cyan")


def shapes(count: int) -> list[tuple[bytes, str]]:
    """Seeded PNG files, all different."""
    generator = random.Random(0)
    pairs = []
    for index in range(count):
        colour, ground = generator.sample(COLOURS, 2)
        picture = Image.new("RGB", (48, 40), ground)
        x, y = generator.randrange(20), generator.randrange(14)
        ImageDraw.Draw(picture).ellipse((x, y, x + 26, y + 24), colour)
        picture.putpixel((0, 0), (index % 256, index // 256, 0))
        file = io.BytesIO()
        picture.save(file, "PNG")
        pairs.append((file.getvalue(), f"{colour} circle on {ground} {ground}"))
    return pairs
