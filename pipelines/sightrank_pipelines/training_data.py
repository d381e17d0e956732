"""Loads what a spec trains on: the log, the ads as serving will see them, and their encodings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sightrank.errors import Invalid
from sightrank.features.ads import EncoderVersions
from sightrank.features.schema import Schema
from sightrank.registry.backfill import backfill
from sightrank.registry.model_card import ModelCard
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank.tables.built_logs import built_metadata, column_for, ends_before
from sightrank.tables.formats import find_files
from sightrank.tables.logs import open_log
from sightrank.tables.table import Table
from sightrank_pipelines.ads_file import read_ads
from sightrank_pipelines.codebook_reuse import with_live_text_model
from sightrank_pipelines.demo_data import training_catalogue
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.learner import read_codebook
from sightrank_training.ctr.trainer import MIN_ROWS, Trainer
from sightrank_training.distributed import from_first, training_device

_SENTENCE_COMPONENTS = 384


@dataclass(frozen=True)
class TrainingData:
    workspace: Workspace
    dataset: Dataset
    file_ads: list[Ad]
    ad_columns: list[str]
    catalogue: dict[str, Ad]
    source: tuple[Table, Path]
    """The log, and the folder of its encoded blocks."""
    unread_rows: int
    """The rows of the built files that the live model has seen."""

    @cached_property
    def rows(self) -> Selection:
        return Selection(self.dataset)

    def rows_until(self, moment: float) -> int:
        return self.unread_rows + sum(int((block["time"] <= moment).sum()) for block in self.rows)

    def as_read_by(self, schema: Schema) -> Dataset:
        """The same rows, with another model's features. Those that the log lacks are missing."""
        spec, (log, folder) = self.dataset.spec.model_copy(update={"features": schema.features}), self.source
        paths = [source.path for source in log.sources]
        (folder / "other").mkdir()
        other = Dataset(
            spec,
            Table(log.location, (), log.columns, paths),
            folder / "other",
            self.workspace.users.erasures(),
        )
        if other.rows != self.dataset.rows:
            raise Invalid(
                f"{log.location} has bad values in a feature that is added or dropped; mend them first"
            )
        other.resolve(self.catalogue)
        return other

    def all_ads(self) -> list[Ad]:
        """The log's versions of its ads, and the catalogue's."""
        return [*self.dataset.ads, *self.catalogue.values()]

    def trainer(self, spec: Spec, live: ModelCard | None = None) -> Trainer:
        """A trainer for this spec, or for a variant with the same data. It makes or reuses the encoders."""
        workspace, encoders = (
            self.workspace,
            self._encoder_versions(spec, live.encoders.codebook if live else None),
        )
        from_first(lambda: backfill(workspace, spec, encoders, self.all_ads()))
        ads = self.dataset.encoded_ads(encoders, workspace.encodings)
        codebook, device = read_codebook(workspace, encoders), training_device(workspace.settings)
        return Trainer(spec, encoders, codebook, ads, device)

    def _encoder_versions(self, spec: Spec, kept: str | None) -> EncoderVersions:
        codebook, text = None, None
        if spec.model.visual and any(ad.image_sha256 for ad in self.dataset.ads):
            # Imported late: transformers takes seconds to load, and most logs do not need it.
            from sightrank_pipelines.codebook import codebook_for

            codebook = codebook_for(self.workspace, spec, self.all_ads(), reuse=True, kept=kept)
        if spec.names(type="sentence"):
            from sightrank_pipelines.codebook import ensure_text_encoder

            text = ensure_text_encoder(self.workspace, spec.model.sentence_model or spec.codebook.text_model)
        return EncoderVersions(
            codebook=codebook.id if codebook else None,
            visual_ids=len(codebook.details["sizes"]) if codebook else 0,
            picture_width=codebook.details["width"] if codebook else 0,
            text_encoder=text.id if text else None,
            sentence_width=text.details["width"] if text else 0,
            sentence_components=_SENTENCE_COMPONENTS,
        )


@contextmanager
def load_training_data(
    workspace: Workspace, spec: Spec, live: ModelCard | None = None
) -> Iterator[TrainingData]:
    """`live` is the model that a warm start continues. The dataset's own spec is the one to train by."""
    spec, paths, unread_rows = _unseen_files(with_live_text_model(workspace, spec), live)
    data = spec.data
    roles, added = (data.label, data.time, data.position), live.added_by(spec) if live else ()
    log = open_log(spec, data.log, *roles, added=added, with_ads=not data.ads, paths=paths)
    for column in filter(None, (data.impressions, data.weight) if not live and not log.is_built else ()):
        if not log.has(column):
            raise Invalid(f"{data.log} has no column {column!r}; its columns are {log.columns[:30]}")
    with workspace.scratch() as folder:
        dataset = Dataset(spec, log, folder, workspace.users.erasures())
        if dataset.rows < MIN_ROWS and not live:
            raise Invalid(f"{data.log} has {dataset.rows} rows; training needs at least {MIN_ROWS}")
        file_ads, columns = from_first(lambda: read_ads(workspace, spec, log))
        if data.ads is None:
            file_ads = dataset.latest_ads(training_catalogue(workspace, spec, []))
        catalogue = from_first(lambda: training_catalogue(workspace, spec, file_ads))
        dataset.resolve(catalogue)
        yield TrainingData(
            workspace, dataset, file_ads, list(dict.fromkeys(columns)), catalogue, (log, folder), unread_rows
        )


def _unseen_files(spec: Spec, live: ModelCard | None) -> tuple[Spec, list[Path], int]:
    """Passes over the built files that the live model has seen. They have times, whatever the spec says."""
    built = {path: built_metadata(path) for path in find_files(spec.data.log)}
    if not spec.data.time and all(built.values()):
        timed = spec.data.model_copy(update={"time": column_for("time", spec.features)})
        spec = spec.model_copy(update={"data": timed})
    if not (spec.data.time and live and (until := live.details.training.until)):
        return spec, list(built), 0
    unseen = [
        path for path, found in built.items() if not (found and ends_before(found, spec.data.time, until))
    ]
    unseen = unseen or list(built)[-1:]
    return spec, unseen, sum(found.num_rows for path, found in built.items() if found and path not in unseen)
