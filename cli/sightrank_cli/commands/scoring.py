"""`predict`, `evaluate` and `serve`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from sightrank_cli.options import JsonOption, LogArgument, ModelOption, WorkspaceOption, open_workspace
from sightrank_cli.output import metrics_table, show


def predict(
    log: LogArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE.csv", help="Where to write the rows, with a pctr column.")
    ],
    model: ModelOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a log with the serving engine.

    Example: sightrank predict today.csv --out scored.csv
    """
    from sightrank_pipelines.predict import predict

    result = predict(open_workspace(workspace), log, out, model)
    show(as_json, result, f"Wrote {result['rows']:,} rows to {out}")


def evaluate(
    log: LogArgument,
    model: ModelOption = None,
    negative_sampling_rate: Annotated[
        float | None,
        typer.Option(metavar="R", help="The share of non-clicks that LOG kept.", show_default="1"),
    ] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model on a labelled log, for all, old and new ads.

    Example: sightrank evaluate test.csv.gz --json
    """
    from sightrank_pipelines.evaluate import evaluate

    metrics = evaluate(open_workspace(workspace), log, model, negative_sampling_rate)
    show(as_json, metrics, metrics_table(metrics))


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes; each uses one core for scoring.")] = 1,
    role: Annotated[
        Literal["all", "score", "upload"] | None,
        typer.Option(help="What this server does.", show_default="all"),
    ] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Run the service.

    Example: sightrank serve --port 8000 --workers 2
    """
    from sightrank_service.http.server import serve
    from sightrank_service.runtime.joiner_process import start_joiner

    if role:
        os.environ["SIGHTRANK_ROLE"] = role
    if (opened := open_workspace(workspace)).settings.join:
        start_joiner()
    serve(opened, host, port, workers)
