"""A clock that can be set ahead, for the processes that are started with its `variables`."""

import os
import struct
import time
from pathlib import Path

_real_time = time.time


class Clock:
    def __init__(self, folder: Path) -> None:
        self._path, self._offset = folder / "clock", 0.0
        self._path.write_bytes(bytes(8))
        paths = filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH")))
        self.variables = {"SIMULATED_CLOCK": str(self._path), "PYTHONPATH": os.pathsep.join(paths)}

    def now(self) -> float:
        return _real_time() + self._offset

    def advance(self, seconds: float) -> None:
        self._offset += seconds
        with self._path.open("r+b") as file:
            file.write(struct.pack("d", self._offset))
