"""Sightrank's defaults beside tuned rivals, on the real click logs in $SIGHTRANK_TEST_DATA.

A time runs from the files to a fitted model, on one core. Sightrank's includes its export and its report.
Every side uses the same text encoder, whose time is left out.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import SERVER_CORE, pinned
from benchmarks.peers.click_models import (
    criteo_lightgbm,
    headlines_lightgbm,
    headlines_ridge,
    news_lightgbm,
    read_headlines,
)
from sightrank import evaluation
from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.train import train

T = TypeVar("T")

RIVALS = {
    "news": {"LightGBM": news_lightgbm},
    "criteo": {"LightGBM": criteo_lightgbm},
    "headlines": {"LightGBM": headlines_lightgbm, "ridge": headlines_ridge},
}
TITLES = {"news": "news (non-clicks sampled)"}
SEEDS = 3


class Result(NamedTuple):
    auc: float
    logloss: float
    calibration: float
    cpu_seconds: float
    wall_seconds: float


def ours(workspace: Workspace, log: str, seed: int) -> Result:
    """Trains afresh, and measures on the test file."""
    folder = _folder(log)
    spec = load_spec(folder / "spec.toml", [f"train.seed={seed}"])
    _, *seconds = _timed(lambda: train(workspace, spec, warm_start=False, promote=True))
    return _result(evaluate(workspace, str(folder / "test.parquet"), None, None)["all"], *seconds)


def rival(log: str, seed: int, name: str) -> Result:
    """Fits one of the log's `RIVALS`, and measures it on the test file."""
    folder = _folder(log)
    predict, *seconds = _timed(lambda: RIVALS[log][name](folder, seed))
    data, test = load_spec(folder / "spec.toml", []).data, pq.read_table(folder / "test.parquet")
    shown = test[data.impressions].to_numpy() if data.impressions else np.ones(len(test))
    click, unknown = test[data.label].to_numpy() / shown, np.full(len(test), -1)
    rows = evaluation.Predictions(predict(), click, shown, unknown, unknown, np.zeros(len(test), bool))
    return _result(evaluation.measure(rows), *seconds)


def measure(workloads):
    if not os.environ.get("SIGHTRANK_TEST_DATA"):
        yield "not measured", "SIGHTRANK_TEST_DATA must name the folder with news/, criteo/ and headlines/"
        return
    for log, rivals in RIVALS.items():
        workspace = Workspace(Settings(workspace=workloads.folder / log, device="cpu"))
        if log == "headlines":  # once untimed, so that both sides have their sentence vectors
            ours(workspace, log, seed=0)
            read_headlines(_folder(log))
        # The sides take turns, since the machine's speed drifts.
        runs = [
            [ours(workspace, log, seed), *(rival(log, seed, name) for name in rivals)]
            for seed in range(SEEDS)
        ]
        means = [Result(*map(mean, zip(*seeds, strict=True))) for seeds in zip(*runs, strict=True)]
        for name, result in zip(["Sightrank", *rivals], means, strict=True):
            title = f"{TITLES.get(log, log)}, {name}"
            yield f"{title}: AUC", f"{result.auc:.4f}"
            yield f"{title}: log loss", f"{result.logloss:.5f}"
            yield f"{title}: predicted / observed", f"{result.calibration:.3f}"
            yield f"{title}: training", f"{result.cpu_seconds:.1f} s CPU, {result.wall_seconds:.1f} s wall"
            if name in rivals:
                cpu, wall = (
                    means[0].cpu_seconds / result.cpu_seconds,
                    means[0].wall_seconds / result.wall_seconds,
                )
                yield f"{title}: our time / its time", f"{cpu:.2f}× CPU, {wall:.2f}× wall"


def _folder(log: str) -> Path:
    return Path(os.environ["SIGHTRANK_TEST_DATA"]) / log


def _timed(work: Callable[[], T]) -> tuple[T, float, float]:
    """Runs `work` on one core, and returns its result, the process's CPU seconds and the wall seconds."""
    torch.set_num_threads(1)
    with pinned(SERVER_CORE):
        cpu, wall = time.process_time(), time.perf_counter()
        return work(), time.process_time() - cpu, time.perf_counter() - wall


def _result(metrics: evaluation.Metrics, cpu_seconds: float, wall_seconds: float) -> Result:
    return Result(metrics["auc"], metrics["logloss"], metrics["calibration"], cpu_seconds, wall_seconds)
