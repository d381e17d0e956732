"""`predict`, `evaluate` and `serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sightrank_cli.options import JsonOption, LogArgument, ModelOption, WorkspaceOption, open_workspace
from sightrank_cli.output import metrics_table, show

if TYPE_CHECKING:
    from sightrank.verdicts import Evaluation

_SHOWN_VALUES = 30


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
    baseline: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Compare with another model's pCTRs in this column.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Measure each value of this column, or ad feature.")
    ] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model on a labelled log, for all, old and new ads.

    Example: sightrank evaluate test.csv.gz --baseline old_pctr --by device
    """
    from sightrank_pipelines.evaluate import evaluate

    found = evaluate(open_workspace(workspace), log, model, negative_sampling_rate, baseline, by)
    show(as_json, found, _described(found))


def _described(found: "Evaluation") -> str:
    parts = [metrics_table({"all": found["all"], "old": found["old"], "new": found["new"]})]
    if by := found.get("by"):
        shown = sorted(by["values"].items(), key=lambda each: not each[1]["miscalibrated"])[:_SHOWN_VALUES]
        rows = {
            value + (f" ({off})" if (off := metrics["miscalibrated"]) else ""): metrics
            for value, metrics in shown
        }
        hidden = len(by["values"]) - len(shown)
        more = f"\n--json has {hidden:,} more." if hidden else ""
        parts += [metrics_table(rows, by["column"]) + more, by["summary"]]
    if baseline := found.get("baseline"):
        models = {
            "this model": baseline["model_metrics"],
            f"{baseline['column']} (baseline)": baseline["metrics"],
        }
        parts += [metrics_table(models, "pCTR"), baseline["summary"]]
    return "\n\n".join(parts)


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
