"""Small files that describe huge pictures."""

import io
import re
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from sightrank.storage.creatives import creative_key
from sightrank_pipelines.prune import prune
from tests.support.shop import shop_world


def transparent_png(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((1 + 4 * width) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


def two_frame_gif(canvas, second_frame):
    def frame(side):
        return b"!\xf9\x04\x09\0\0\0\0," + struct.pack("<4H", 0, 0, side, side) + b"\0\x02\x02D\x01\0"

    return (
        b"GIF89a"
        + struct.pack("<2H", canvas, canvas)
        + b"\x80\0\0"
        + bytes(6)
        + frame(1)
        + frame(second_frame)
        + b";"
    )


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_many_huge_pictures_at_once_share_one_budget(shop, serve):
    server, png = serve(shop), transparent_png(10_900, 11_000)
    at_rest = peak_bytes(server)
    pictures = [png + bytes(extra) for extra in range(3)] + [png[:-9_000]] * 3
    pictures += [two_frame_gif(10_900, 1), two_frame_gif(1, 10_900)] * 3
    with ThreadPoolExecutor(len(pictures)) as threads:
        answers = threads.map(server.upload, range(len(pictures)), pictures)
    assert [answer.status_code for answer in answers] == [200] * 3 + [400] * 3 + [413] * 6
    assert peak_bytes(server) - at_rest < 1 << 30


def test_a_thumbnail_is_drawn_once_and_goes_with_its_picture(shop, serve):
    server, picture = serve(shop), shop_world().add_ad("red").picture()
    sha256 = server.upload("shown", picture).json()["image_sha256"]
    first = server.http.get("/v1/ads/shown/thumbnail").content
    assert Image.open(io.BytesIO(first)).size == Image.open(io.BytesIO(picture)).size

    workspace = shop.workspace(creative_retention_days=0, record_retention_days=1e-9)
    prune(workspace)
    (shop.folder / creative_key(sha256)).unlink()
    assert server.http.get("/v1/ads/shown/thumbnail").content == first

    server.http.delete("/v1/ads/shown")
    prune(workspace)
    assert list(shop.folder.rglob(sha256)) == []
