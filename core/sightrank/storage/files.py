"""The file store: a folder, or an S3 bucket. A write is whole and durable once it returns."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Protocol

from obstore.exceptions import BaseError
from obstore.store import S3Store

from sightrank.errors import Invalid, NotFound, Unavailable


class StoredFile(NamedTuple):
    key: str
    size: int
    modified: float


class Files(Protocol):
    def write(self, key: str, content: bytes | Path) -> None: ...
    def read(self, key: str) -> bytes: ...
    def exists(self, key: str) -> bool: ...
    def local(self, key: str) -> Path:
        """A path on this machine for a file that never changes."""

    def fetch(self, key: str, scratch: Path) -> Path:
        """A path on this machine for a file as it is now. Any copy is made under `scratch`."""

    def evict(self, prefix: str) -> None:
        """Drops whatever copies `local` made under a prefix."""

    def list(self, prefix: str) -> Iterator[StoredFile]: ...
    def delete(self, *keys: str) -> None: ...
    def delete_all(self, prefix: str) -> None: ...
    def free_bytes(self) -> float: ...


def open_files(url: str | None, workspace: Path) -> Files:
    if url is None:
        return Folder(workspace)
    if url.startswith("s3://"):
        return Bucket(url, workspace / "cache")
    if url.startswith(("file://", "/")):
        return Folder(Path(url.removeprefix("file://")))
    raise Invalid("SIGHTRANK_STORAGE_URL must start with s3:// or file://")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path`, durably, only if the block finishes."""
    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        scratch = Path(folder, "content")
        yield scratch
        _sync(scratch)
        scratch.replace(path)
    for entry in (path, *new_folders):
        _sync(entry.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(action: str, key: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        if action == "read":
            raise NotFound(f"the file store has no {key}") from None
        raise Unavailable(f"the file store could not {action} {key}: its bucket or folder is gone") from None
    except OSError as error:
        raise Unavailable(f"the file store could not {action} {key}: {error.strerror or error}") from error
    except BaseError as error:
        raise Unavailable(
            f"the file store is unreachable, or refused to {action} {key} with these AWS_* settings"
        ) from error


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, key: str, content: bytes | Path) -> None:
        with _reporting("write", key), replacing(self._root / key) as scratch:
            if isinstance(content, Path):
                shutil.copyfile(content, scratch)
            else:
                scratch.write_bytes(content)

    def read(self, key: str) -> bytes:
        with _reporting("read", key):
            return (self._root / key).read_bytes()

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def local(self, key: str) -> Path:
        with _reporting("read", key):
            return (self._root / key).resolve(strict=True)

    def fetch(self, key: str, scratch: Path) -> Path:
        return self.local(key)

    def evict(self, prefix: str) -> None:
        """A folder is read in place, so there are no copies."""

    def list(self, prefix: str) -> Iterator[StoredFile]:
        """Avoids pathlib, which is ten times slower and would delay a scorer's requests."""
        start = len(f"{self._root}/")
        for folder, _, names in os.walk(self._root / prefix):
            for name in names:
                with suppress(FileNotFoundError):  # another process deleted it meanwhile
                    status = os.stat(path := f"{folder}/{name}")  # noqa: PTH116
                    yield StoredFile(path[start:], status.st_size, status.st_mtime)

    def delete(self, *keys: str) -> None:
        for key in keys:
            with _reporting("delete", key):
                (self._root / key).unlink(missing_ok=True)

    def delete_all(self, prefix: str) -> None:
        with _reporting("delete", prefix), suppress(FileNotFoundError):
            shutil.rmtree(self._root / prefix)

    def free_bytes(self) -> float:
        return shutil.disk_usage(self._root).free


class Bucket:
    """Credentials, region and endpoint come from the usual `AWS_*` variables."""

    def __init__(self, url: str, cache: Path) -> None:
        self._cache = cache
        with _reporting("open", url):
            self._store = S3Store.from_url(
                url,
                client_options={
                    "allow_http": True,  # used only if AWS_ENDPOINT_URL itself says http://
                    "connect_timeout": "2s",
                    "read_timeout": "15s",
                    "timeout": "1h",
                },
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )

    def write(self, key: str, content: bytes | Path) -> None:
        with _reporting("write", key):
            self._store.put(key, content, max_concurrency=4)

    def read(self, key: str) -> bytes:
        with _reporting("read", key):
            return bytes(self._store.get(key).bytes())

    def exists(self, key: str) -> bool:
        with suppress(NotFound), _reporting("read", key):
            return bool(self._store.head(key))
        return False

    def local(self, key: str) -> Path:
        return path if (path := self._cache / key).exists() else self.fetch(key, self._cache)

    def fetch(self, key: str, scratch: Path) -> Path:
        with _reporting("read", key), replacing(scratch / key) as partial, partial.open("wb") as copy:
            copy.writelines(self._store.get(key).stream())
        return scratch / key

    def evict(self, prefix: str) -> None:
        shutil.rmtree(self._cache / prefix, ignore_errors=True)

    def list(self, prefix: str) -> Iterator[StoredFile]:
        with _reporting("list", prefix):
            for page in self._store.list(prefix):
                yield from (StoredFile(f["path"], f["size"], f["last_modified"].timestamp()) for f in page)

    def delete(self, *keys: str) -> None:
        """One call to S3 deletes a thousand files."""
        if keys:
            with _reporting("delete", keys[0]):
                self._store.delete(keys)

    def delete_all(self, prefix: str) -> None:
        self.delete(*(file.key for file in self.list(prefix)))
        self.evict(prefix)

    def free_bytes(self) -> float:
        return math.inf
