"""`sightrank.train`, `load`, `predict` and `evaluate`: the commands' pipelines, on paths and data frames."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sightrank.errors import Conflict, Invalid, NotFound
from sightrank.evaluation import Metrics
from sightrank.registry.model_card import REPORT, model_card
from sightrank.settings import load_settings
from sightrank.spec import Spec, load_spec, parse_spec
from sightrank.storage.workspace import Workspace
from sightrank.tables.frames import Data, is_path, located
from sightrank.tables.table import PLACE
from sightrank.verdicts import Evaluation
from sightrank_pipelines.evaluate import evaluate as evaluate_log
from sightrank_service.scoring.predictor import Predictor

Folder = str | os.PathLike[str] | None
"""A workspace. None stands for `SIGHTRANK_WORKSPACE`, or else `./workspace`."""

_FRAME = "the frame"


class Model:
    """One trained model, from `train` or `load`. It stays the same model whatever is promoted later."""

    def __init__(self, workspace: Workspace, model_id: str | None) -> None:
        self._workspace, card = workspace, model_card(workspace, model_id)
        self.id: str = card.id
        self.metrics: dict[str, Metrics] = card.details.metrics
        """On its validation rows, for `all`, `old` and `new` ads."""

    def __repr__(self) -> str:
        return f"<sightrank.Model {self.id}>"

    @property
    def report(self) -> Path:
        """Its training report, an HTML file."""
        return self._workspace.bundles.open(self.id).path(REPORT)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._workspace, self.id)

    def predict(self, data: Data, *, at_position: bool = False) -> NDArray[np.float64]:
        """One pCTR for each row, in order: for the average slot, or for the row's logged position.

        A frame's row that is wholly empty, or is passed over under `data.skip_bad_rows`, gets NaN.
        """
        predictor = self._predictor.renewed()
        with self._workspace.scratch() as folder, located(data, folder, _FRAME) as location:
            log = predictor.open(location, predictor.schema.data.position if at_position else None)
            places, rates = [np.zeros(0, np.int64)], [np.zeros(0)]
            for batch in predictor.score(log, labelled=False):
                places.append(batch.rows[PLACE].to_numpy())
                rates.append(batch.pctr_at_position if at_position else batch.pctr)
            log.check_bad_rows(predictor.schema.data.skip_bad_rows, "Nothing was predicted.")
            if is_path(data):
                return np.concatenate(rates)
            aligned = np.full(log.expected_rows(), np.nan)
            aligned[np.concatenate(places)] = np.concatenate(rates)
            return aligned

    def evaluate(
        self,
        data: Data,
        *,
        baseline: str | None = None,
        by: str | None = None,
        negative_sampling_rate: float | None = None,
    ) -> Evaluation:
        """Measures the model on labelled rows, and returns what `sightrank evaluate --json` prints.

        `baseline` names a column of another model's pCTRs to compare with, and `by` one to group the rows by.
        """
        with self._workspace.scratch() as folder, located(data, folder, _FRAME) as location:
            return evaluate_log(self._workspace, location, self.id, negative_sampling_rate, baseline, by)


def train(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    workspace: Folder = None,
    *,
    warm_start: bool = False,
    promote: bool = True,
) -> Model:
    """Trains a model and makes it live. It raises `Conflict` if the gate refuses a warm start.

    The spec is a TOML file, or a dictionary of its sections, where `data.log` and `data.ads` may be frames.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise Invalid("under torchrun, use the command `sightrank train`")
    opened = _open(workspace, create=not warm_start)
    with _read_spec(spec, opened) as parsed:
        from sightrank_pipelines.train import train

        done = train(opened, parsed, warm_start, promote)
    assert done
    if done.refusals:
        raise Conflict(f"the gate refused {done.model}: {'; '.join(done.refusals)}")
    return Model(opened, done.model)


def load(workspace: Folder = None, model: str | None = None) -> Model:
    """The live model, or the one with that ID. It needs no torch and no server."""
    return Model(_open(workspace, create=False), model)


def predict(
    data: Data, workspace: Folder = None, model: str | None = None, *, at_position: bool = False
) -> NDArray[np.float64]:
    """Loads a model, and calls `Model.predict`."""
    return load(workspace, model).predict(data, at_position=at_position)


def evaluate(
    data: Data,
    workspace: Folder = None,
    model: str | None = None,
    *,
    baseline: str | None = None,
    by: str | None = None,
    negative_sampling_rate: float | None = None,
) -> Evaluation:
    """Loads a model, and calls `Model.evaluate`."""
    loaded = load(workspace, model)
    return loaded.evaluate(data, baseline=baseline, by=by, negative_sampling_rate=negative_sampling_rate)


def _open(folder: Folder, create: bool) -> Workspace:
    settings = load_settings()
    if folder is not None:
        settings = settings.model_copy(update={"workspace": Path(folder)})
    if not (create or settings.database_url or settings.workspace.is_dir()):
        raise NotFound(f"there is no workspace at {settings.workspace.absolute()}; train a model first")
    return Workspace(settings)


@contextmanager
def _read_spec(spec: str | os.PathLike[str] | Mapping[str, Any], workspace: Workspace) -> Iterator[Spec]:
    """A dictionary's paths start at the working directory. Its frames are files until the block ends."""
    if not isinstance(spec, Mapping):
        if not is_path(spec):
            raise Invalid("the spec must be a TOML file's path or a dictionary; a frame goes in its data.log")
        yield load_spec(Path(spec))
        return
    with workspace.scratch() as folder, ExitStack() as frames:
        if isinstance(data := spec.get("data"), Mapping):
            paths = {
                key: frames.enter_context(located(data[key], folder, f"data.{key}", pictures))
                for key, pictures in (("log", None), ("ads", data.get("image")))
                if data.get(key) is not None
            }
            spec = {**spec, "data": {**data, **paths}}
        yield parse_spec(dict(spec), Path.cwd(), "the spec")
