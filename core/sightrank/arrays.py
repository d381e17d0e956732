"""Names for NumPy's arrays, and the one function of them that both training and serving need."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = dict[str, Array]


def sigmoid(logits: Array) -> Array:
    """Computed here in double precision, because ONNX Runtime's approximation loses small rates."""
    result: Array = 1 / (1 + np.exp(np.minimum(-logits, 700), dtype=np.float64))
    return result
