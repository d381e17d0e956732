import copy

import pytest
import torch
from torch import nn

from sightrank.errors import SightrankError
from sightrank_export.graphs import check_graph, export_graph


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.linspace(-1, 1, 8000).view(1000, 8))

    def forward(self, inputs):
        return self.table[inputs["ids"]].sum(1) + inputs["shift"]


def inputs(rows, length):
    return {"ids": torch.arange(rows * length).view(rows, length), "shift": torch.ones(8)}


def test_an_exported_graph_is_quiet_takes_other_shapes_and_is_checked(tmp_path, capfd):
    module, path = Lookup(), tmp_path / "lookup.onnx"
    export_graph(module, inputs(2, 3), {"ids": {0: "B", 1: "length"}}, ["sums"], path)
    assert capfd.readouterr() == ("", "")
    assert (tmp_path / "lookup.onnx.data").stat().st_size >= 32_000
    check_graph(module, path, inputs(1, 1), 1e-5)
    check_graph(module, path, inputs(9, 7), 1e-5)

    for damage in (1e-2, torch.nan):
        other = copy.deepcopy(module)
        other.table.data[0, 0] += damage
        with pytest.raises(SightrankError, match=r"lookup\.onnx differs from torch"):
            check_graph(other, path, inputs(2, 3), 1e-5)
