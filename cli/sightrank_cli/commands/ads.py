"""`ads`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sightrank.errors import Invalid
from sightrank_cli.options import JsonOption, WorkspaceOption, open_workspace
from sightrank_cli.output import show

app = typer.Typer(name="ads", help="Import and export the catalogue in bulk.")


@app.command("import")
def import_ads(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Ad IDs, with any columns of the live spec's data.ads.")
    ],
    advertiser: Annotated[str | None, typer.Option(metavar="NAME", help="Who owns these ads.")] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add or replace ads. Run again, it resumes where it stopped.

    Example: sightrank ads import new-ads.csv
    """
    from sightrank.progress import note
    from sightrank_pipelines.import_ads import import_ads

    done = import_ads(open_workspace(workspace), file, advertiser)
    for fault in done.faults:
        note(fault)
    show(as_json, asdict(done), f"Stored {done.stored:,} ads; {done.unchanged:,} were there already")
    if done.bad_rows:
        raise Invalid(f"{done.bad_rows:,} bad rows were not imported; fix them and import again")


@app.command("export")
def export_ads(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .csv or .csv.gz file.")],
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write every ad, with its picture, in a form that `import` reads.

    Example: sightrank ads export backup/ads.csv
    """
    from sightrank_pipelines.export_ads import export_ads

    count = export_ads(open_workspace(workspace), file)
    show(as_json, {"ads": count, "out": str(file)}, f"Wrote {count:,} ads to {file}")
