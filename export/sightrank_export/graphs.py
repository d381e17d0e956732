"""Torch modules to ONNX graphs, and the check that the two agree."""

import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sightrank.errors import SightrankError
from sightrank.graphs import Graph

_OPSET = 20


class ExportFailed(SightrankError):
    pass


def export_graph(
    module: nn.Module,
    inputs: dict[str, Tensor],
    dynamic: dict[str, dict[int, str]],
    outputs: list[str],
    path: Path,
) -> None:
    """Exports a module that takes one dict of tensors, and leaves it in evaluation mode.

    `dynamic` names the axes that may vary, by input; each needs a length of 2 or more in `inputs`.
    The weights go beside the graph, as `NAME.onnx.data`.
    """
    # The tracer takes one tensor under two names for a single input.
    example = {name: tensor.clone() for name, tensor in inputs.items()}
    try:
        with _silence(), _without_collection(), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (example, {}),  # a last dict is taken for keyword arguments
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=({name: dynamic.get(name, {}) for name in inputs},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportFailed(f"{path.name} cannot be exported to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=True)


def check_graph(module: nn.Module, path: Path, inputs: dict[str, Tensor], tolerance: float) -> None:
    """Raises unless every output is finite and within `tolerance` of torch's (relative, above 1)."""
    with torch.no_grad():
        result = module.eval()(inputs)
    if isinstance(result, dict):
        result = list(result.values())
    expected = [tensor.numpy() for tensor in ([result] if isinstance(result, Tensor) else result)]
    found = Graph(path).run({name: tensor.numpy() for name, tensor in inputs.items()})
    for ours, theirs in zip(expected, found, strict=True):
        if ours.shape != theirs.shape:
            raise ExportFailed(f"{path.name} gives shape {theirs.shape}, and torch {ours.shape}")
        scale = np.maximum(1, np.abs(ours)) if ours.dtype.kind == "f" else 1
        gap = (np.abs(ours.astype(np.float64) - theirs) / scale).max(initial=0)
        if not gap <= tolerance:
            raise ExportFailed(
                f"{path.name} differs from torch by {gap:.2g}, more than {tolerance:g}; nothing was published"
            )


@contextmanager
def _without_collection() -> Iterator[None]:
    """Tracing makes so many objects that the garbage collector would take much of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _silence() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
