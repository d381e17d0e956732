"""Pictures that no server has seen, and a process that uploads them as fast as it can."""

import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
from PIL import Image

from sightrank.client import Client

BANNER = (1200, 628)


def photo(size):
    """Simulated, with detail at every scale so that it compresses as a photograph does."""
    random = np.random.default_rng(0)
    layers = [
        Image.fromarray(random.integers(256, size=(size[1] // cell, size[0] // cell, 3), dtype=np.uint8))
        for cell in (200, 24, 3)
    ]
    mixed = sum(
        share * np.asarray(layer.resize(size, Image.BICUBIC), np.float32)
        for share, layer in zip((0.72, 0.2, 0.08), layers, strict=True)
    )
    Image.fromarray(mixed.astype(np.uint8)).save(content := io.BytesIO(), "JPEG", quality=88)
    return content.getvalue()


def unseen(picture):
    """Bytes after a JPEG's end change its hash and nothing else."""
    return (picture + b"%d" % number for number in count(time.time_ns()))


def _keep_uploading(url, key, seconds):
    picture = photo(BANNER)
    print("started", flush=True)
    deadline = time.monotonic() + seconds

    def work(number):
        pictures, done = unseen(picture), 0
        with Client(url, key) as client:
            while time.monotonic() < deadline:
                client.put_ad(f"busy{number}", next(pictures))
                done += 1
        return done

    with ThreadPoolExecutor(3) as pool:
        print(f"{sum(pool.map(work, range(3))) / seconds:.0f} uploads/s")


if __name__ == "__main__":
    _keep_uploading(sys.argv[1], sys.argv[2], float(sys.argv[3]))
