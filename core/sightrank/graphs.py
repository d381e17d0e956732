"""ONNX graphs, loaded with the settings that are safe inside a shared container."""

from pathlib import Path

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
        providers: list[object] = ["CPUExecutionProvider"]
        if device != "cpu" and has_cuda_driver():
            onnxruntime.preload_dlls()
            providers.insert(0, (_CUDA, _CUDA_OPTIONS))
        self._session = onnxruntime.InferenceSession(path, options, providers)
        self._session.disable_fallback()
        # The GPU wheel lists CUDA on any machine; only a loaded session shows whether it works.
        self.device = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise Conflict(_NO_CUDA)

    def run(self, inputs: Arrays, outputs: list[str] | None = None) -> list[Array]:
        return list(self._session.run(outputs, inputs))

    def tensors(self) -> list[list[tuple[str, str, list[int | str]]]]:
        """The inputs and the outputs, each with its name, ONNX element type and shape."""
        sides = self._session.get_inputs(), self._session.get_outputs()
        return [[(each.name, each.type[len("tensor(") : -1], each.shape) for each in side] for side in sides]


def has_cuda_driver() -> bool:
    """Checked before loading CUDA, because a failed load prints pages of errors."""
    driver = any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))
    return driver and _CUDA in onnxruntime.get_available_providers()


def check_device(device: Device) -> None:
    if device == "cuda" and not has_cuda_driver():
        raise Conflict(_NO_CUDA)
