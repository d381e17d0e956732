"""Sightrank in Python: `train`, `load`, `predict` and `evaluate`. The HTTP client is `sightrank.client`.

The rest of this package is what training and serving must agree on.
"""

import os
from typing import TYPE_CHECKING

# ONNX Runtime reports usage to Microsoft unless this is set before its first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["Model", "evaluate", "load", "predict", "train"]

if TYPE_CHECKING:
    from sightrank_pipelines.python_api import Model, evaluate, load, predict, train
else:

    def __getattr__(name: str) -> object:
        """Loads the API on first use, so that importing the client stays quick."""
        if name not in __all__:
            raise AttributeError(f"module 'sightrank' has no attribute {name!r}")
        import sightrank_pipelines.python_api as api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
