"""ONNX graphs, loaded with the settings that are safe inside a shared container."""

from pathlib import Path

import onnxruntime

from sightrank.arrays import Array, Arrays
from sightrank.errors import Conflict
from sightrank.settings import Device

_CUDA = "CUDAExecutionProvider"
# TF32 can flip a nearest codeword, and the exhaustive search stalls on every new batch size.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
NO_CUDA = (
    'SIGHTRANK_DEVICE is "cuda", but CUDA did not load. '
    'Check the driver and install the "cuda" extra, or use "auto".'
)


class Graph:
    def __init__(self, path: Path, device: Device = "cpu", threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 3
        providers: list[object] = ["CPUExecutionProvider"]
        if device != "cpu" and has_cuda_driver():
            onnxruntime.preload_dlls()
            providers.insert(0, (_CUDA, _CUDA_OPTIONS))
        self._session = onnxruntime.InferenceSession(path, options, providers)
        self._session.disable_fallback()
        # The GPU wheel lists CUDA on any machine; only the loaded session tells the truth.
        self.device = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise Conflict(NO_CUDA)
        self.outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> list[Array]:
        outputs: list[Array] = self._session.run(self.outputs, inputs)
        return outputs


def has_cuda_driver() -> bool:
    """Spares machines without a GPU the pages of errors that a failed CUDA load prints."""
    driver = any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))
    return driver and _CUDA in onnxruntime.get_available_providers()
