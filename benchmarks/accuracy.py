"""Reproduces the figures in docs/models.md, on the movie data in $SIGHTRANK_TEST_DATA.

The data is MovieLens ratings, not ad clicks. `python -m benchmarks.accuracy --help` lists the parts.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

from sightrank.evaluation import Metrics, measure_groups
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_cli.commands.compare import comparison_table
from sightrank_cli.options import open_workspace
from sightrank_cli.output import table
from sightrank_pipelines.codebook import described_pictures, try_codebook
from sightrank_pipelines.compare import compare, with_pictures
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.predicting import score

TESTS = {
    "full": ("full.toml", [], False),
    "full-as-uploads": ("full.toml", [], True),
    "pictures": ("visual.toml", [], False),
    "pictures-as-uploads": ("visual.toml", [], True),
    "no-pictures": ("visual.toml", ["model.visual=false"], False),
}
STUDIES = {"visual": "visual.toml", "ablations": "visual.toml", "kinds": "full.toml"}
PARTS = [*TESTS, "lightgbm", *STUDIES]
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


def seeds_table(name: str, run: Callable[[int], dict[str, Metrics]], seeds: int) -> str:
    rows = [[metrics[group][key] for group, key in COLUMNS.values()] for metrics in map(run, range(seeds))]
    means = [mean(column) for column in zip(*rows, strict=True)]
    return table([name, *COLUMNS], [*([f"seed {n}", *row] for n, row in enumerate(rows)), ["mean", *means]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workspace", type=Path, default=Path("workspace/accuracy"))
    arguments = parser.parse_args()
    if not (data := os.environ.get("SIGHTRANK_TEST_DATA")):
        parser.error("SIGHTRANK_TEST_DATA must name the folder that holds movies/")
    movies, workspace = Path(data) / "movies", open_workspace(arguments.workspace)
    for part in arguments.parts:
        if part in STUDIES:
            found = comparison_table(
                compare(workspace, load_spec(movies / STUDIES[part]), part, arguments.seeds)
            )
        elif part in TESTS:
            spec, *settings = TESTS[part]
            found = seeds_table(part, partial(tested, workspace, movies / spec, *settings), arguments.seeds)
        else:
            from benchmarks.lightgbm_peer import lightgbm_metrics

            found = seeds_table(part, partial(lightgbm_metrics, movies), arguments.seeds)
        print(found, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
