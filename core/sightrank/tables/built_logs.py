"""The logs that `events build` writes: how to know one, and what its columns are called."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

BUILT_MARK = "sightrank_log_format"


def built_metadata(path: Path) -> pq.FileMetaData | None:
    """None for any other file, and for one that cannot be read, whose reader will say why."""
    with suppress(pa.ArrowException, OSError):
        if path.suffix == ".parquet" and BUILT_MARK.encode() in (
            (found := pq.read_metadata(path)).metadata or {}
        ):
            return found
    return None


def column_for(fact: str, taken: Collection[str]) -> str:
    """A column such as `bid` gains `served_` in front if the spec uses its name for something else."""
    return f"served_{fact}" if fact in taken else fact


def ends_before(metadata: pq.FileMetaData, time_column: str, moment: float) -> bool:
    """Whether every row is older than the moment, going by the file's statistics alone."""
    columns = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    if time_column not in columns:
        return False
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    statistics = [group.column(columns.index(time_column)).statistics for group in groups]
    return all(each and each.has_min_max and each.max < moment for each in statistics)
