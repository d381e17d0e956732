"""Uploads through HTTP against eager PyTorch with a plain decode, and scoring while uploads run."""

import io
import json
import subprocess
import sys
from functools import partial
from statistics import median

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
from benchmarks.uploader import BANNER, photo, unseen
from sightrank.client import Client
from sightrank.encoders.runtime import open_encoder
from sightrank.registry.model_card import model_card
from sightrank_training.codebook.backbones import PictureBackbone
from sightrank_training.ctr.checkpoint import stored_spec

SHAPES = {"banner, 1200 × 628": BANNER, "phone photo, 12 megapixels": (4000, 3000)}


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
    encoder = open_encoder(workspace, card.encoders.codebook)
    torch.set_num_threads(1)
    model = PictureBackbone(stored_spec(card).codebook.image_model)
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
            ours, theirs = times["ours"], times["eager"]
            ratio = f"{ours:.1f} ms against {theirs:.1f} ms, {theirs / ours:.2f}×"
            yield f"{title} ({len(picture) / 1e6:.1f} MB)", f"{ratio}; {times['again']:.1f} ms if seen before"
    yield from _interference(deployment)


def _interference(deployment):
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
            rounds = [_idle_and_busy(scoring.port, requests, uploading.url, deployment.key) for _ in range(3)]
            idle, busy, uploads = zip(*rounds, strict=True)
            latencies = f"p99 {median(busy):.2f} ms against {median(idle):.2f} ms idle"
            yield f"scoring during uploads, {title}", f"{latencies}, at {uploads[-1]}"


def _idle_and_busy(port, requests, url, key):
    idle, command = (
        at_rate(port, requests, 1_000, 3),
        [sys.executable, "-m", "benchmarks.uploader", url, key, "4"],
    )
    with pinned(DRIVER_CORE), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        return idle.p99(), at_rate(port, requests, 1_000, 3).p99(), process.stdout.readline().strip()
