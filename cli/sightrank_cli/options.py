"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sightrank.storage.workspace import Workspace

WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        "--workspace",
        metavar="DIR",
        help="Where the database and files live.",
        show_default="$SIGHTRANK_WORKSPACE, or ./workspace",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
ModelOption = Annotated[str | None, typer.Option(metavar="ID", help="A model other than the live one.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the spec; repeatable."),
]
SpecArgument = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec, a TOML file.")]
LogArgument = Annotated[str, typer.Argument(metavar="LOG", help="A file, a folder or a glob.")]


def use_workspace(folder: Path | None) -> None:
    """Sets the workspace in the environment, so that worker processes see it too."""
    if folder is not None:
        os.environ["SIGHTRANK_WORKSPACE"] = str(folder)


def open_workspace(folder: Path | None) -> "Workspace":
    from sightrank.settings import load_settings
    from sightrank.storage.workspace import Workspace

    use_workspace(folder)
    return Workspace(load_settings())
