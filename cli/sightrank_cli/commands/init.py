"""`init`."""


def init() -> None:
    """Draft a spec from your own files."""
