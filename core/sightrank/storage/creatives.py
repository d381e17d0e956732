"""Original pictures and their thumbnails, stored by content hash. An ad's ID is never part of a path."""

from sightrank.storage.encodings import content_hash
from sightrank.storage.files import Files


def creative_key(sha256: str) -> str:
    return f"creatives/{sha256[:2]}/{sha256}"


def _thumbnail_key(sha256: str) -> str:
    """It ends in its picture's hash, so `prune` keeps it for as long as an ad uses that picture."""
    return f"creatives/thumbnails/{sha256[:2]}/{sha256}"


class Creatives:
    def __init__(self, files: Files) -> None:
        self._files = files

    def put(self, picture: bytes) -> str:
        sha256 = content_hash(picture)
        self._files.write(creative_key(sha256), picture)
        return sha256

    def has(self, sha256: str) -> bool:
        return self._files.exists(creative_key(sha256))

    def read(self, sha256: str) -> bytes:
        return self._files.read(creative_key(sha256))

    def put_thumbnail(self, sha256: str, jpeg: bytes) -> None:
        self._files.write(_thumbnail_key(sha256), jpeg)

    def read_thumbnail(self, sha256: str) -> bytes:
        return self._files.read(_thumbnail_key(sha256))
