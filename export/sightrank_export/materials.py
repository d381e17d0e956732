"""Gathers what training needs from a spec: the log, the ads as serving will see them, and their encodings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from sightrank.catalogue_file import CatalogueFile
from sightrank.coverage import cover
from sightrank.errors import Invalid
from sightrank.features.ads import Pins, sentence
from sightrank.promotion import merged_catalogue
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.bundles import Bundle
from sightrank.tables.logs import open_log
from sightrank.tables.table import Table
from sightrank.workspace import Workspace
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.selection import Selection
from sightrank_training.ctr.learner import read_codebook
from sightrank_training.ctr.trainer import MIN_ROWS, Trainer
from sightrank_training.distributed import from_first, training_device


@dataclass(frozen=True)
class Materials:
    workspace: Workspace
    dataset: Dataset
    file_ads: list[Ad]
    ad_columns: list[str]
    catalogue: dict[str, Ad]

    @property
    def rows(self) -> Selection:
        return Selection(self.dataset)

    def trainer(self, spec: Spec) -> Trainer:
        """For this spec or a variant of it with the same data. It makes or reuses the encoders."""
        workspace, pins = self.workspace, self._pins(spec)
        from_first(lambda: cover(workspace, spec, pins, chain(self.dataset.ads, self.catalogue.values())))
        ads = self.dataset.encoded_ads(pins, workspace.encodings)
        return Trainer(spec, pins, read_codebook(workspace, pins), ads, training_device(workspace.settings))

    def _pins(self, spec: Spec) -> Pins:
        codebook, text = None, None
        if spec.model.visual and any(ad.image_sha256 for ad in self.dataset.ads):
            codebook = codebook_for(
                self.workspace, spec, [*self.dataset.ads, *self.catalogue.values()], reuse=True
            )
        if spec.names(type="sentence"):
            from sightrank_export.encoders import ensure_text_encoder

            text = ensure_text_encoder(self.workspace, spec.model.sentence_model or spec.codebook.text_model)
        return Pins(
            codebook=codebook.id if codebook else None,
            visual_ids=len(codebook.details["sizes"]) if codebook else 0,
            picture_width=codebook.details["width"] if codebook else 0,
            text_encoder=text.id if text else None,
            sentence_width=text.details["width"] if text else 0,
        )


def codebook_for(workspace: Workspace, spec: Spec, ads: list[Ad], reuse: bool) -> Bundle:
    # transformers takes seconds to import, which a log without pictures or sentences is spared.
    from sightrank_export.encoders import ensure_codebook

    if not (pictures := described_pictures(spec, ads)):
        raise Invalid(
            "no ad has a picture; data.ads and data.image must name a file of ads and its column of paths"
        )
    return ensure_codebook(workspace, spec.codebook, pictures, reuse)


def described_pictures(spec: Spec, ads: list[Ad]) -> dict[str, str | None]:
    """A description for each picture's hash, if any ad with that picture has one."""
    pictures: dict[str, str | None] = {}
    for ad in ads:
        if sha256 := ad.image_sha256:
            pictures[sha256] = sentence(ad, spec.data.description or "") or pictures.get(sha256)
    return pictures


def read_ads(workspace: Workspace, spec: Spec, log: Table | None) -> tuple[list[Ad], list[str]]:
    """The ads of the spec's file, and its columns. An ad feature may be missing there if the log has it."""
    data = spec.data
    if data.ads is None:
        return [], [data.ad_id, *filter(None, (data.image, data.description)), *spec.names("ad")]
    needed = [
        data.image,
        data.description,
        *(name for name in spec.names("ad") if not (log and log.has(name))),
    ]
    file = CatalogueFile(workspace, spec, data.ads, [name for name in needed if name])
    ads = list(chain.from_iterable(file.read(strict_pictures=spec.model.visual)))
    file.table.settle(data.skip_bad_rows)
    return ads, file.columns


@contextmanager
def gathered(workspace: Workspace, spec: Spec) -> Iterator[Materials]:
    data = spec.data
    log = open_log(
        spec, data.log, data.label, data.time, data.position, *(() if data.ads else spec.names("ad"))
    )
    with workspace.scratch() as folder:
        dataset = Dataset(spec, log, folder, workspace.users.erased())
        if dataset.rows < MIN_ROWS:
            raise Invalid(f"{data.log} has {dataset.rows} rows; training needs at least {MIN_ROWS}")
        file_ads, columns = from_first(lambda: read_ads(workspace, spec, log))
        if data.ads is None:
            file_ads = dataset.latest_ads(merged_catalogue(workspace, []))
        catalogue = from_first(lambda: merged_catalogue(workspace, file_ads))
        dataset.resolve(catalogue)
        yield Materials(workspace, dataset, file_ads, list(dict.fromkeys(columns)), catalogue)
