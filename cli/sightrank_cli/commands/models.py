"""`models`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sightrank_cli.options import JsonOption, WorkspaceOption, open_workspace
from sightrank_cli.output import date, show, table, with_margin

if TYPE_CHECKING:
    from sightrank.canary import Arm, CanaryReport

app = typer.Typer(name="models", help="See and choose which model is live.")

_VALIDATION_COLUMNS = ("AUC", "new-ad AUC", "log loss")
_COLUMNS = ("id", "state", "kind", *_VALIDATION_COLUMNS, "shown", "CTR", "charge", "live calibration")


@app.command("list")
def list_models(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """List models, newest first, with validation metrics and live results."""
    from sightrank_pipelines.list_models import list_models

    models = list_models(open_workspace(workspace))
    rows = [
        (
            model["id"],
            f"canary {model['share']:.0%}" if model["state"] == "canary" else model["state"],
            model["kind"],
            with_margin(model["metrics"]["all"], "auc"),
            with_margin(model["metrics"]["new"], "auc"),
            with_margin(model["metrics"]["all"], "logloss"),
            *model["online"].values(),
        )
        for model in models
    ]
    show(as_json, models, table(_COLUMNS, rows))


@app.command()
def report(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """Say whether the canary is winning. The intervals stay valid however often you look."""
    import msgspec

    from sightrank_pipelines.report_canary import report_canary

    found = report_canary(open_workspace(workspace))
    show(as_json, msgspec.to_builtins(found), _described(found))


def _described(found: "CanaryReport") -> str:
    def row(name: str, arm: "Arm") -> tuple[object, ...]:
        rates = (rate and rate.written(".4g") for rate in (arm.ctr, arm.revenue_per_request))
        counts = arm.users, arm.requests, f"{arm.fill_rate:.1%}", arm.impressions, arm.clicks
        return name, arm.model, f"{arm.share:.1%}", *counts, *rates

    arms = row("live", found.live), row("canary", found.canary)
    counts = ("arm", "model", "share", "users", "requests", "filled", "impressions", "clicks")
    changes = (
        ("CTR", found.ctr_change),
        ("Revenue per request", found.revenue_per_request_change),
    )
    lines = [f"Traffic since {date(found.since)}"] if found.since else []
    lines += [table((*counts, "CTR", "revenue per request"), arms), ""]
    lines += [f"{name}: {change.written('+.1%')}" for name, change in changes if change]
    return "\n".join([*lines, *found.notes, "", found.summary])


@app.command()
def promote(
    model: Annotated[str, typer.Argument(metavar="ID")],
    share: Annotated[float, typer.Option(help="Under 1, the share of users for a canary.")] = 1.0,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a model live, even one that the gate refused.

    Example: sightrank models promote model-20270102-093000-5f2a --share 0.05
    """
    from sightrank.registry.promotion import promote

    promote(open_workspace(workspace), model, share)
    state = "is live" if share == 1 else f"is the canary, for {share:.1%} of users"
    show(as_json, {"model": model, "share": share}, f"{model} {state}")


@app.command()
def rollback(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """End the canary or, if there is none, return to the previous model."""
    from sightrank.registry.promotion import rollback

    model = rollback(open_workspace(workspace))
    show(as_json, {"model": model}, f"{model} is live")
