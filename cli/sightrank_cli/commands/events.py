"""`events build` and `prune`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from sightrank.clock import DAY, HOUR
from sightrank.errors import Conflict, Invalid
from sightrank_cli.options import JsonOption, WorkspaceOption, open_workspace
from sightrank_cli.output import show, table

app = typer.Typer(name="events", help="Turn impressions and clicks into a training log.")

_SECONDS = {"": 1, "s": 1, "m": 60, "h": HOUR, "d": DAY}
_FEW_LOST = 10


@app.command()
def build(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder of Parquet files to bring up to date.")
    ],
    window: Annotated[str, typer.Option(help="How long after an impression a click counts.")] = "30m",
    max_lost: Annotated[
        float,
        typer.Option(min=0, max=1, help="Exit 1 if over this share of the latest impressions was lost."),
    ] = 0.01,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the joined impressions as a training log. It is safe to run again.

    Example: sightrank events build --out logs && sightrank train spec.toml --warm-start --set data.log=logs
    """
    if not (duration := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", window)):
        raise Invalid(f"--window {window}: expected a duration such as 90s, 30m, 2h or 1d")
    from sightrank_pipelines.build_log import build_log

    counts, impressions, lost = build_log(
        open_workspace(workspace), out, float(duration[1]) * _SECONDS[duration[2]]
    )
    show(as_json, counts, table([name.replace("_", " ") for name in counts], [list(counts.values())]))
    if lost >= _FEW_LOST and lost > max_lost * impressions:
        raise Conflict(
            f"{lost:,} of the latest {impressions:,} impressions are missing from the log. For `unrecorded`, "
            "check the events' IDs, or raise SIGHTRANK_RECORD_MAX_BYTES; for `dropped`, build more often, or "
            "raise SIGHTRANK_EVENT_MAX_BYTES. The rest were built, and --max-lost 1 accepts the loss."
        )


def prune(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """Remove old events, requests, models and creatives."""
    from sightrank_pipelines.prune import prune

    removed = prune(open_workspace(workspace))
    rows = [(name.replace("_", " "), count) for name, count in removed.items()]
    show(as_json, removed, table(("removed", "count"), rows))
