"""The `sightrank` command."""

import gc
import sys
from collections.abc import Callable

import typer

from sightrank.errors import SightrankError
from sightrank_cli.commands import ads, codebook, compare, events, init, keys, models, scoring, training
from sightrank_cli.options import WorkspaceOption, use_workspace

_TRAINING_EXTRA = {"torch", "transformers", "onnx", "sklearn", "scipy", "matplotlib", "jinja2"}

app = typer.Typer(
    name="sightrank",
    help="Click-through rates and eCPM ranks, above all for new ads.",
    epilog="Start with `sightrank demo`, or with `sightrank init clicks.csv --ads ads.csv` on your own data.",
    no_args_is_help=True,
    rich_markup_mode=None,  # importing Rich would double the wait for --help
    context_settings={"max_content_width": 110},
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Callable[..., None]] = [training.demo, init.init, training.train, compare.compare]
_COMMANDS += [scoring.predict, scoring.evaluate, scoring.serve, events.prune]
for command in _COMMANDS:
    app.command()(command)
for group in (keys, ads, models, codebook, events):
    app.add_typer(group.app, no_args_is_help=True)


@app.callback()
def _before_any_command(workspace: WorkspaceOption = None) -> None:
    use_workspace(workspace)


def main() -> None:
    gc.set_threshold(50_000)  # commands make millions of short-lived objects, and hardly any cycles
    try:
        app()
    except SightrankError as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except OSError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_EXTRA:
            raise
        sys.exit(f'error: this command needs {error.name}; install it with: pip install ".[train]"')
