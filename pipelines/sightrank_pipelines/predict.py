"""`predict`: scores a whole log with the graphs that serve, a batch at a time."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.storage.workspace import Workspace
from sightrank.tables.labels import position_column
from sightrank.tables.table import RAW
from sightrank.tables.writing import csv_writer
from sightrank_service.scoring.predictor import Predictor


def predict(workspace: Workspace, location: str, out: Path, model_id: str | None) -> dict[str, str | int]:
    predictor = Predictor(workspace, model_id)
    log = predictor.open(location)
    if out.suffix.lower() in (".parquet", ".jsonl", ".json", ".tsv"):
        raise Invalid(f"--out {out}: predictions are written as .csv or .csv.gz")
    added = ["pctr", "pctr_at_position"] if position_column(predictor.schema, log) else ["pctr"]
    columns, rows = [column for column in log.columns if column not in added], 0
    with csv_writer(out, [*columns, *added]) as append:
        for batch in predictor.score(log, labelled=False, raw=columns):
            rates = (pa.array(getattr(batch, name).astype(np.float32)) for name in added)
            append([*(batch.rows[RAW + column] for column in columns), *rates])
            rows += len(batch.rows)
        log.check_bad_rows(predictor.schema.data.skip_bad_rows, "Nothing was written.")
    return {"model": predictor.model.id, "rows": rows, "out": str(out)}
