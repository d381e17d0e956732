"""A hash that is the same in every process and version, which Python's own is not."""

from hashlib import blake2b


def key_of(text: str) -> int:
    """A signed 64-bit number, as databases store them."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)
