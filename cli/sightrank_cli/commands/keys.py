"""`keys`."""

from typing import Annotated, Literal

import typer

from sightrank_cli.options import JsonOption, WorkspaceOption, open_workspace
from sightrank_cli.output import date, show, table

app = typer.Typer(name="keys", help="Create, list and revoke API keys.")


@app.command()
def create(
    scope: Annotated[Literal["score", "upload", "admin"], typer.Option(help="What the key may do.")],
    advertiser: Annotated[
        str | None, typer.Option(metavar="NAME", help="Confine it to this one's ads.")
    ] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a new key, once: only its hash is stored.

    Example: KEY=$(sightrank keys create --scope upload --advertiser acme)
    """
    key, secret = open_workspace(workspace).keys.create(scope, advertiser)
    show(as_json, {"key": secret, "id": key.id, "scope": scope, "advertiser": advertiser}, secret)


@app.command("list")
def list_keys(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """List the keys' IDs and scopes."""
    import msgspec

    keys = list(open_workspace(workspace).keys.by_hash().values())
    rows = [
        (k.id, k.scope, k.advertiser, date(k.created), "revoked" if k.revoked else "active") for k in keys
    ]
    show(as_json, msgspec.to_builtins(keys), table(("id", "scope", "advertiser", "created", "state"), rows))


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(metavar="ID", help="The key's ID, or the key itself.")],
    workspace: WorkspaceOption = None,
) -> None:
    """Revoke a key. Every server refuses it within a second."""
    open_workspace(workspace).keys.revoke(key)
    print("Revoked")
