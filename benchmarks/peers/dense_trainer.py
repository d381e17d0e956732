"""The usual recipe: the whole log in memory, a table for each field, and dense Adam over all of them."""

from itertools import pairwise

import numpy as np
import pyarrow.csv
import torch
from torch import nn

WIDTH, BATCH = 16, 4_096


def train_one_epoch(path):
    log = pyarrow.csv.read_csv(path)
    clicks = torch.from_numpy(log["click"].to_numpy().astype(np.float32))
    columns = [log[name].combine_chunks().dictionary_encode() for name in log.column_names if name != "click"]
    rows = torch.from_numpy(np.stack([column.indices.to_numpy() for column in columns], 1))
    deep = nn.ModuleList(nn.Embedding(len(column.dictionary), WIDTH) for column in columns)
    wide = nn.ModuleList(nn.Embedding(len(column.dictionary), 1) for column in columns)
    for table in (*deep, *wide):
        nn.init.normal_(table.weight, std=1e-4)
    sizes = [WIDTH * len(columns), 100, 75, 50, 25]
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    layers = nn.Sequential(*hidden, nn.Linear(sizes[-1], 1))
    optimizer = torch.optim.Adam(nn.ModuleList([deep, wide, layers]).parameters())
    for batch in torch.randperm(len(rows)).split(BATCH):
        fields = rows[batch].unbind(1)
        logits = layers(torch.cat([table(field) for table, field in zip(deep, fields, strict=True)], 1))
        logits = logits + sum(table(field) for table, field in zip(wide, fields, strict=True))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits[:, 0], clicks[batch]).backward()
        optimizer.step()
