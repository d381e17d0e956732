"""Moves a model's weights to one with other features, so that a warm start can add and drop them."""

from typing import NamedTuple

import torch
from torch import nn

from sightrank_training.tensors import Tensors


class FeatureAxis(NamedTuple):
    """Says which feature each equal run of a tensor, or each module of a list, belongs to.

    A module lists its own in `feature_axes`. A new run starts at zero, and so changes no pCTR, unless
    `is_fixed`.
    """

    labels: list[str]
    dimension: int = 1
    is_fixed: bool = False


def axes_of(root: nn.Module) -> dict[str, FeatureAxis]:
    return {
        f"{path}.{name}": axis
        for path, module in root.named_modules()
        for name, axis in getattr(module, "feature_axes", {}).items()
    }


def rearranged_state(parent: nn.Module, child: nn.Module) -> Tensors:
    """The parent's state, under the names and in the shapes that the child has for the same features."""
    theirs, ours, own, state = axes_of(parent), axes_of(child), child.state_dict(), {}
    for name, tensor in parent.state_dict().items():
        owner = next((each for each in theirs if f"{name}.".startswith(f"{each}.")), None)
        if owner is None or theirs[owner] == ours.get(owner):
            state[name] = tensor
        elif (axis := ours.get(owner)) and name == owner:
            known = dict(
                zip(theirs[name].labels, tensor.chunk(len(theirs[name].labels), axis.dimension), strict=True)
            )
            fresh = (own[name] * axis.is_fixed).chunk(len(axis.labels), axis.dimension)
            state[name] = torch.cat(
                [known.get(label, run) for label, run in zip(axis.labels, fresh, strict=True)], axis.dimension
            )
        elif axis:
            index, _, rest = name.removeprefix(f"{owner}.").partition(".")
            if (label := theirs[owner].labels[int(index)]) in axis.labels:
                state[f"{owner}.{axis.labels.index(label)}.{rest}"] = tensor
    return state


def unchanged_parameters(parent: nn.Module, child: nn.Module) -> set[str]:
    theirs, ours = axes_of(parent), axes_of(child)
    return {name for name, _ in child.named_parameters() if theirs.get(name) == ours.get(name)}
