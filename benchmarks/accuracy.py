"""Reproduces the figures in docs/models.md, on the movie data in $SIGHTRANK_TEST_DATA.

The data is MovieLens ratings, not ad clicks.
"""

import os
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.peers.movie_model import lightgbm_metrics
from sightrank.evaluation import Metrics, measure_groups
from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.codebook import described_pictures, try_codebook
from sightrank_pipelines.compare import with_pictures
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.predicting import score

TESTS = {
    "full": ("full.toml", [], False),
    "pictures": ("visual.toml", [], False),
    "pictures-as-uploads": ("visual.toml", [], True),
    "pictures-siglip": ("visual.toml", ["codebook.image_model=google/siglip-base-patch16-224"], False),
    "no-pictures": ("visual.toml", ["model.visual=false"], False),
}
SEEDS = 3
COLUMNS = {
    "new-ad AUC": ("new", "auc"),
    "old-ad AUC": ("old", "auc"),
    "log loss": ("all", "logloss"),
    "new: predicted / observed": ("new", "calibration"),
    "old: predicted / observed": ("old", "calibration"),
}


def tested(
    workspace: Workspace, spec: Path, overrides: list[str], as_uploads: bool, seed: int
) -> dict[str, Metrics]:
    """What `sightrank train` and then `sightrank evaluate` give, without the wait for an export.

    `as_uploads` keeps the ads that the training log lacks out of the codebook too.
    """
    overrides = [*overrides, f"train.seed={seed}"]
    training, test = load_spec(spec, overrides), load_spec(spec, [*overrides, "data.log=test.csv.gz"])
    with load_training_data(workspace, training) as past, load_training_data(workspace, test) as future:
        trainer, tester = past.trainer(training), future.trainer(test)
        if as_uploads:
            known, every = (described_pictures(training, ads) for ads in (past.dataset.ads, past.file_ads))
            encoded = try_codebook(workspace, training.codebook, known, every)
            trainer = with_pictures(trainer, past.dataset.ads, *encoded, shuffled=False)
            tester = with_pictures(tester, future.dataset.ads, *encoded, shuffled=False)
        learner, _ = trainer.final(trainer.trial(past.rows), past.rows)
        return measure_groups(score(learner, Batcher(learner, future.dataset, tester.ads), future.rows).rows)


def measure(workloads):
    if not (data := os.environ.get("SIGHTRANK_TEST_DATA")):
        yield "not measured", "SIGHTRANK_TEST_DATA must name the folder that holds movies/"
        return
    movies, workspace = Path(data) / "movies", Workspace(Settings(workspace=workloads.folder / "accuracy"))
    runs = {name: partial(tested, workspace, movies / spec, *rest) for name, (spec, *rest) in TESTS.items()}
    for name, run in (runs | {"LightGBM": partial(lightgbm_metrics, movies)}).items():
        seeds = [run(seed) for seed in range(SEEDS)]
        for title, (group, key) in COLUMNS.items():
            yield f"movies, {name}: {title}", f"{mean(metrics[group][key] for metrics in seeds):.4f}"
