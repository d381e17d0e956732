"""Writes a draft as commented TOML."""

import json
import os
import re
from pathlib import Path

from sightrank.spec import DataSpec
from sightrank_pipelines.draft.draft import Draft

_SIDES = """\
# "request" features come with each request, "ad" features from the catalogue, and "candidate"
# features with each candidate. A log rarely shows whether a value differs between the ads of one
# request: if a "request" feature does, make it "candidate"."""


def as_toml(draft: Draft, folder: Path) -> str:
    """With paths relative to `folder`, where the spec will lie."""
    lines = [
        f"# Drafted by `sightrank init` from {draft.rows:,} rows. CHECK marks what it could not tell.",
        "",
        "[data]",
        f"log = {_path(draft.log, folder)}",
        *([f"ads = {_path(draft.ads, folder)}"] if draft.ads else []),
    ]
    roles = {guess.role: guess for guess in draft.guesses}
    for role in DataSpec.model_fields:
        if guess := roles.get(role):
            lines.append(f"{role} = {_string(guess.column)}  # {guess.remark}")
        elif role in ("user_id", "time"):
            lines.append(f'# {role} = ""  # none was found')
    if "time" in roles:
        lines.append('# split = "random"  # validate on random rows instead of the newest')
    lines += [
        f"# negative_sampling_rate = 0.1  # if the log kept only this share of non-clicks; "
        f"{draft.click_rate:.1%} of its rows are clicks",
        "",
        _SIDES,
        "[features]",
    ]
    for guess in draft.guesses:
        if guess.type:
            feature = f'{{ side = "{guess.side}", type = "{guess.type}" }}'
            lines.append(f"{_key(guess.column)} = {feature}  # {guess.remark}")
    if left_out := [guess for guess in draft.guesses if not (guess.role or guess.type)]:
        lines += ["", "# Left out:", *(f"#   {_key(guess.column)}: {guess.remark}" for guess in left_out)]
    return "\n".join(lines) + "\n"


def _string(text: str) -> str:
    """JSON's escapes are TOML's, which forbids one more character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _path(location: str, folder: Path) -> str:
    """`..` leaves the folder that a link points to, so links to folders are followed first."""
    path = Path(location)
    return _string(Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix())
