"""Lets a benchmark or a test move the clock of every Python process that has this folder on its path."""

import mmap
import os
import struct
import time
from pathlib import Path


def follow(path: str) -> None:
    """Makes `time.time` run ahead by the seconds that the file holds."""
    with Path(path).open("rb") as file:
        offset, real = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ), time.time
    time.time = lambda: real() + struct.unpack("d", offset)[0]


if "SIMULATED_CLOCK" in os.environ:
    follow(os.environ["SIMULATED_CLOCK"])
