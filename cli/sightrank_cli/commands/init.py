"""`init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from sightrank.errors import Conflict
from sightrank_cli.options import JsonOption, LogArgument, WorkspaceOption
from sightrank_cli.output import show, table

ColumnOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Say which column this is.", show_default="guessed")
]


def init(
    log: LogArgument,
    ads: Annotated[str | None, typer.Option(metavar="FILE", help="The ads: IDs, pictures, features.")] = None,
    out: Annotated[Path, typer.Option(metavar="SPEC", help="The spec to create.")] = Path("spec.toml"),
    label: ColumnOption = None,
    ad_id: ColumnOption = None,
    user_id: ColumnOption = None,
    impressions: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="How many impressions each row sums up. The label then counts clicks.",
            show_default="guessed",
        ),
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="How much each row counts.", show_default="guessed")
    ] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draft a spec from your own files.

    Example: sightrank init clicks.csv --ads ads.csv
    """
    from sightrank_pipelines.draft.draft import draft
    from sightrank_pipelines.draft.writing import as_toml

    if out.exists():
        raise Conflict(f"{out} already exists; remove it, or choose another --out")
    roles = {"label": label, "ad_id": ad_id, "user_id": user_id, "impressions": impressions, "weight": weight}
    drafted = draft(log, ads, {role: column for role, column in roles.items() if column})
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(as_toml(drafted, out.parent))

    guesses = drafted.guesses
    rows = [(guess.column, guess.use, guess.remark) for guess in guesses]
    check = "" if all(guess.sure for guess in guesses) else " Read its lines marked CHECK."
    closing = f"Wrote {out}.{check} Next: sightrank train {shlex.quote(str(out))}"
    result = {"spec": str(out), "rows": drafted.rows, "columns": [guess._asdict() for guess in guesses]}
    show(as_json, result, f"{table(('column', 'use', 'why'), rows)}\n\n{closing}")
