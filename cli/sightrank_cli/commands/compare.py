"""`compare`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import typer

from sightrank_cli.options import JsonOption, SetOption, SpecArgument, WorkspaceOption, open_workspace
from sightrank_cli.output import show, table


def compare(
    spec: SpecArgument,
    study: Annotated[
        Literal["visual", "kinds", "ablations"],
        typer.Option(help="Without, with and with shuffled visual IDs; the model kinds; or the ablations."),
    ] = "visual",
    repeats: Annotated[int, typer.Option(min=1, help="Splits to pool, for narrower intervals.")] = 1,
    overrides: SetOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train variants of a spec, and compare them.

    Example: sightrank compare spec.toml --study kinds
    """
    from sightrank.spec import load_spec

    loaded = load_spec(spec, overrides or [])
    from sightrank_pipelines.compare import compare

    rows = compare(open_workspace(workspace), loaded, study, repeats)
    legend = f'Changes are relative to "{rows[0]["variant"]}", with 95% intervals from resampling ads.'
    show(as_json, {"variants": rows}, f"{comparison_table(rows)}\n\n{legend}")


def comparison_table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cells(row: Mapping[str, Any]) -> list[object]:
        metrics, changes = row["metrics"], row["changes"]
        return [
            row["variant"],
            *(metrics["new"]["auc"], _interval(changes["new_auc"])),
            *(metrics["old"]["auc"], _interval(changes["old_auc"])),
            *(metrics["all"]["logloss"], _interval(changes["logloss"])),
        ]

    columns = ("variant", "new-ad AUC", "change", "old-ad AUC", "change", "log loss", "change")
    return table(columns, map(cells, rows))


def _interval(change: Mapping[str, float] | None) -> str | None:
    return "{value:+.2%} [{low:+.2%}, {high:+.2%}]".format(**change) if change else None
