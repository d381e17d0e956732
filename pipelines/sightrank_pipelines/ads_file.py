"""Reads a file of ads, and stores the pictures that it names."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from sightrank.encoders import pictures
from sightrank.errors import Invalid, SightrankError, Unavailable
from sightrank.features.schema import Schema
from sightrank.limits import MAX_PICTURE_BYTES
from sightrank.parallel import usable_cores
from sightrank.progress import progress
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace
from sightrank.tables.cells import Kind
from sightrank.tables.logs import is_empty
from sightrank.tables.sources import spelling
from sightrank.tables.table import PLACE, Table

_CHECK_SIZE = 32


class AdsFile:
    def __init__(self, workspace: Workspace, schema: Schema, location: str, required: list[str]) -> None:
        self._workspace = workspace
        self._data = data = schema.data
        self.table = Table(location, [data.ad_id, *required])
        named = [data.ad_id, *filter(None, (data.image, data.description)), *schema.names("ad")]
        spelled = {spelling(name): name for name in named}
        self.columns = [spelled.get(spelling(column), column) for column in self.table.columns]
        declared = {name: schema.features[name].kind.cell for name in schema.names("ad")}
        self._kinds: dict[str, Kind] = {column: declared.get(column, "text") for column in self.columns}
        self._kinds[data.ad_id] = "id"

    def read(self, strict_pictures: bool = True) -> Iterator[list[Ad]]:
        """Yields the good rows. A bad picture makes its row bad or, if not strict, is left out."""
        seen: set[str] = set()
        with (
            ThreadPoolExecutor(2 * usable_cores()) as pool,
            progress("Reading ads", self.table.expected_rows()) as advance,
        ):
            for batch in self.table.read(
                self._kinds, size=500 if self._data.image in self._kinds else 10_000
            ):
                rows = batch.to_pylist()
                with_pictures = [row for row in rows if (row.get(self._data.image) or "").strip()]
                results = pool.map(self._store, with_pictures)
                stored = {row[PLACE]: result for row, result in zip(with_pictures, results, strict=True)}
                ads = []
                for row in rows:
                    place, ad_id = row.pop(PLACE), row.pop(self._data.ad_id)
                    row.pop(self._data.image, None)
                    picture = stored.get(place)
                    if ad_id in seen:
                        self.table.reject(place, f"ad {ad_id!r} is listed twice")
                    elif isinstance(picture, SightrankError) and strict_pictures:
                        self.table.reject(place, f"ad {ad_id!r}: {picture}")
                    else:
                        features = {name: value for name, value in row.items() if not is_empty(value)}
                        ads.append(Ad(ad_id, features, picture if isinstance(picture, str) else None))
                    seen.add(ad_id)
                advance(len(rows))
                yield ads

    def _store(self, row: dict[Any, Any]) -> str | SightrankError:
        """The picture's hash, or why it cannot be used."""
        name = row[self._data.image].strip()
        path = self.table.source_of(row[PLACE]).path.parent / name.replace("\\", "/")
        try:
            picture = _read(path)
            if not self._workspace.creatives.has(sha256 := content_hash(picture)):
                pictures.prepare(picture, _CHECK_SIZE)
                self._workspace.creatives.put(picture)
        except Unavailable:
            raise
        except SightrankError as error:
            return Invalid(f"picture {name}: {error}")
        return sha256


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_PICTURE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Invalid(getattr(error, "strerror", None) or str(error)) from None


def read_ads(workspace: Workspace, spec: Spec, log: Table | None) -> tuple[list[Ad], list[str]]:
    """The ads of the spec's file, and its columns. An ad feature may be missing there if the log has it."""
    data = spec.data
    if data.ads is None:
        return [], [data.ad_id, *filter(None, (data.image, data.description)), *spec.names("ad")]
    unlogged = [name for name in spec.names("ad") if not (log and log.has(name))]
    needed = [data.image, data.description, *unlogged]
    file = AdsFile(workspace, spec, data.ads, [name for name in needed if name])
    ads = list(chain.from_iterable(file.read(strict_pictures=spec.model.visual)))
    file.table.check_bad_rows(data.skip_bad_rows)
    return ads, file.columns
