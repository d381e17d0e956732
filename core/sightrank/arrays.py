"""Names for the NumPy arrays that cross module borders."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = dict[str, Array]


def sigmoid(logits: Array) -> Array:
    """In double precision: ONNX Runtime's sigmoid is an approximation that loses small rates."""
    result: Array = 1 / (1 + np.exp(np.minimum(-logits, 700), dtype=np.float64))
    return result
