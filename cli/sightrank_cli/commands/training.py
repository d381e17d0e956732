"""`demo` and `train`."""

from typing import Annotated

import typer

from sightrank.errors import Conflict
from sightrank_cli.options import JsonOption, SetOption, SpecArgument, WorkspaceOption, open_workspace
from sightrank_cli.output import metrics_table, show


def demo(overrides: SetOption = None, workspace: WorkspaceOption = None) -> None:
    """Train, serve and rank a new ad, on simulated clicks."""
    from sightrank_cli.demo.tour import run_demo

    run_demo(open_workspace(workspace), overrides or [])


def train(
    spec: SpecArgument,
    overrides: SetOption = None,
    warm_start: Annotated[
        bool, typer.Option("--warm-start", help="Continue from the live model on newer rows, behind a gate.")
    ] = False,
    promote: Annotated[bool, typer.Option(help="Make the new model live.")] = True,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model, export it and make it live.

    Example: sightrank train spec.toml --set model.kind=wide_deep_usm
    """
    from sightrank.spec import load_spec

    loaded = load_spec(spec, overrides or [])
    from sightrank_pipelines.train import train

    if not (done := train(open_workspace(workspace), loaded, warm_start, promote)):
        return  # another process of this torchrun job reports
    state = "is live" if done.promoted else f"is not live until `sightrank models promote {done.model}`"
    summary = f"On validation rows:\n{metrics_table(done.metrics)}\n\nReport: {done.report}"
    show(as_json, done._asdict(), f"{summary}\n{done.model} {state}")
    if done.refusals:
        raise Conflict(f"the gate refused {done.model}: {'; '.join(done.refusals)}")
