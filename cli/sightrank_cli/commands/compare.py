"""`compare`."""


def compare() -> None:
    """Train variants of a spec, and compare them."""
