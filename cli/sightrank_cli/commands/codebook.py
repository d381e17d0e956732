"""`codebook`."""

import typer

from sightrank_cli.options import JsonOption, SetOption, SpecArgument, WorkspaceOption, open_workspace
from sightrank_cli.output import show

app = typer.Typer(name="codebook", help="Train a new visual-ID codebook, and encode creatives with it.")


@app.command()
def train(
    spec: SpecArgument,
    overrides: SetOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a new codebook. The next `sightrank train` with these settings uses it.

    Example: sightrank codebook train spec.toml --set codebook.codewords=64
    """
    from sightrank.spec import load_spec

    loaded = load_spec(spec, overrides or [])
    from sightrank_pipelines.codebook import train_new_codebook

    if bundle := train_new_codebook(open_workspace(workspace), loaded):
        result = {"codebook": bundle.id} | {key: bundle.details[key] for key in ("sizes", "metrics")}
        show(as_json, result, f"{bundle.id} has {bundle.details['sizes']} codewords")


@app.command()
def encode(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """Encode stored creatives that lack the newest codebook's IDs, or a deployed model's. It resumes."""
    from sightrank_pipelines.encode_creatives import encode_creatives

    codebook = encode_creatives(open_workspace(workspace))
    show(as_json, {"codebook": codebook}, f"Every creative has visual IDs from {codebook}")
