"""Uploads through HTTP against eager PyTorch with a plain decode, and scoring while uploads run."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context

import numpy as np
import torch
from PIL import Image

from benchmarks.arrivals import at_rate
from benchmarks.harness import (
    DRIVER_CORE,
    SERVER_CORE,
    http_requests,
    interleaved,
    pinned,
    seconds_each,
    sightrank,
)
from sightrank.client import Client
from sightrank.encoders import open_encoder
from sightrank.model_card import model_card
from sightrank_training.codebook.backbones import PictureBackbone

SHAPES = {"banner, 1200 × 628": (1200, 628), "phone photo, 12 megapixels": (4000, 3000)}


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


@torch.inference_mode()
def eager(model, picture):
    pixels = Image.open(io.BytesIO(picture)).convert("RGB").resize((model.image_size,) * 2, Image.BICUBIC)
    # Channels first in memory, as the usual transforms leave them.
    tensor = torch.from_numpy(np.array(pixels).transpose(2, 0, 1).copy())[None].permute(0, 2, 3, 1)
    return model({"pixels": tensor})[0].numpy()


def measure(workloads):
    deployment = workloads.deployment("pictures")
    workspace = deployment.workspace()
    card = model_card(workspace)
    encoder = open_encoder(workspace, card.pins.codebook)
    torch.set_num_threads(1)
    model = PictureBackbone(card.spec.codebook.image_model)
    with sightrank(deployment) as server, Client(server.url, deployment.key) as client:
        for title, size in SHAPES.items():
            picture = photo(size)
            ours, theirs = encoder.extract([encoder.prepare(picture)])[0], eager(model, picture)
            assert ours @ theirs > 0.97 * np.linalg.norm(ours) * np.linalg.norm(theirs)
            fresh = unseen(picture)

            def timed(core, work):
                with pinned(core):
                    return 1e3 * seconds_each(work, 10)

            times = interleaved(
                {
                    "ours": partial(
                        timed, DRIVER_CORE, lambda fresh=fresh: client.put_ad("timed", next(fresh))
                    ),
                    "again": partial(timed, DRIVER_CORE, partial(client.put_ad, "timed", picture)),
                    "eager": partial(timed, SERVER_CORE, partial(eager, model, picture)),
                },
                rounds=5,
            )
            ratio = f"{times['ours']:.1f} ms against {times['eager']:.1f} ms, {times['eager'] / times['ours']:.2f}×"
            yield f"{title} ({len(picture) / 1e6:.1f} MB)", f"{ratio}; {times['again']:.1f} ms if seen before"
    yield from _interference(deployment)


def _keep_uploading(url, key, seconds, done):
    pictures, deadline = unseen(photo((1200, 628))).__next__, time.monotonic() + seconds

    def work(number):
        with Client(url, key) as client:
            while time.monotonic() < deadline:
                client.put_ad(f"busy{number}", pictures())
                done.value += 1

    with pinned(DRIVER_CORE), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def _interference(deployment):
    """With two cores the load generator has to share one with the uploads, and its delays count against us."""
    offers = [{"ad_id": f"ad{number}", "bid": 0.5} for number in range(100)]
    requests = http_requests(
        deployment.key, [json.dumps({"user_id": f"u{n}", "candidates": offers}).encode() for n in range(200)]
    )
    with (
        sightrank(deployment, cores=(SERVER_CORE, DRIVER_CORE)) as both,
        sightrank(deployment, "--role", "score") as scorer,
        sightrank(deployment, "--role", "upload", cores=(DRIVER_CORE,)) as uploader,
    ):
        for title, scoring, uploading in (("separate roles", scorer, uploader), ("one process", both, both)):
            idle = at_rate(scoring.port, requests, 1_000, 8)
            context = get_context("fork")
            done = context.Value("i")
            process = context.Process(target=_keep_uploading, args=(uploading.url, deployment.key, 9, done))
            process.start()
            busy = at_rate(scoring.port, requests, 1_000, 8)
            process.join()
            yield (
                f"scoring during uploads, {title}",
                f"p99 {busy.p99():.2f} ms against {idle.p99():.2f} ms idle, at {done.value / 9:.0f} uploads/s",
            )
