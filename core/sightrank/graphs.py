"""ONNX graphs, loaded with the settings that are safe inside a shared container."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from sightrank.arrays import Array, Arrays
from sightrank.errors import Conflict
from sightrank.settings import Device

_CUDA = "CUDAExecutionProvider"
# TF32 can flip a nearest codeword, and the exhaustive search stalls on every new batch size.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
_NO_CUDA = (
    'SIGHTRANK_DEVICE is "cuda", but CUDA did not load. '
    'Check the driver and install the "cuda" extra, or use "auto".'
)


class Graph:
    def __init__(self, path: Path, device: Device = "cpu", threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 3
        on_gpu = _try_cuda(path, options, device)
        self._session = on_gpu or _session(path, options, [])
        self.device = "cuda" if on_gpu else "cpu"

    def run(self, inputs: Arrays, outputs: list[str] | None = None) -> list[Array]:
        return list(self._session.run(outputs, inputs))

    def tensors(self) -> list[list[tuple[str, str, list[int | str]]]]:
        """The inputs and the outputs, each with its name, ONNX element type and shape."""
        sides = self._session.get_inputs(), self._session.get_outputs()
        return [[(each.name, each.type[len("tensor(") : -1], each.shape) for each in side] for side in sides]


def _session(path: Path, options: Any, providers: list[object]) -> Any:
    session = onnxruntime.InferenceSession(path, options, [*providers, "CPUExecutionProvider"])
    session.disable_fallback()
    return session


def _try_cuda(path: Path, options: Any, device: Device) -> Any:
    """A session that has run once on the GPU, or None for the CPU.

    The GPU wheel lists CUDA on any machine, and a graph can load on a card that it has no kernels for.
    """
    check_device(device)
    if device == "cpu" or not has_cuda_driver():
        return None
    try:
        with redirect_stdout(sys.stderr):  # ONNX Runtime prints its troubles, where `--json` has its answer
            onnxruntime.preload_dlls()
            session = _session(path, options, [(_CUDA, _CUDA_OPTIONS)])
        if _CUDA not in session.get_providers():
            raise RuntimeError("its libraries are missing, or do not suit the driver")
        session.run(None, {each.name: _ones(each.shape, each.type) for each in session.get_inputs()})
    except Exception as error:  # ONNX Runtime's exceptions share no base
        cause = str(error).strip().partition("\n")[0]
        if device == "cuda":
            raise Conflict(f"{_NO_CUDA} The cause: {cause}") from error
        logging.getLogger(__name__).warning("Encoding on the CPU, since CUDA does not work: %s", cause)
        return None
    return session


def _ones(shape: list[int | str], onnx_type: str) -> Array:
    """An input of one row. ONNX calls float32 `float`."""
    element = onnx_type[len("tensor(") : -1]
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    return np.ones(sizes, "float32" if element == "float" else element)


def has_cuda_driver() -> bool:
    """Checked before loading CUDA, because a failed load prints pages of errors."""
    driver = any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))
    return driver and _CUDA in onnxruntime.get_available_providers()


def check_device(device: Device) -> None:
    if device == "cuda" and not has_cuda_driver():
        raise Conflict(_NO_CUDA)
