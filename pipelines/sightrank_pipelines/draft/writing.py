"""Writes a draft as commented TOML."""

import os
from pathlib import Path

import tomlkit

from sightrank.spec import DataSpec
from sightrank_pipelines.draft.draft import Draft

_SIDES = """\
"request" features come with each request, "ad" features from the catalogue, and "candidate"
features with each candidate. A log rarely shows whether a value differs between the ads of one
request: if a "request" feature does, make it "candidate"."""


def as_toml(draft: Draft, folder: Path) -> str:
    """Paths are written relative to `folder`, where the spec will be."""
    spec, data, features = tomlkit.document(), tomlkit.table(), tomlkit.table()
    title = f"Drafted by `sightrank init` from {draft.rows:,} rows. CHECK marks what it could not tell."
    spec.add(tomlkit.comment(title))
    paths = {"log": draft.log, "ads": draft.ads}
    data.update({key: _relative(path, folder) for key, path in paths.items() if path})
    roles = {guess.role: guess for guess in draft.guesses}
    for role in DataSpec.model_fields:
        if guess := roles.get(role):
            data.add(role, tomlkit.item(guess.column).comment(guess.remark))
        elif role in ("user_id", "time"):
            data.add(tomlkit.comment(f'{role} = ""  # none was found'))
    if "time" in roles:
        data.add(tomlkit.comment('split = "random"  # validate on random rows instead of the newest'))
    unless = ", and its weights do not make up for that" if "weight" in roles else ""
    rate = f"if the log kept only this share of non-clicks{unless}; its click rate is {draft.click_rate:.1%}"
    data.add(tomlkit.comment(f"negative_sampling_rate = 0.1  # {rate}"))
    for line in _SIDES.splitlines():
        features.add(tomlkit.comment(line))
    for guess in draft.guesses:
        if guess.type:
            (feature := tomlkit.inline_table()).update(side=guess.side, type=guess.type)
            features.add(guess.column, feature.comment(guess.remark))
    if left_out := [guess for guess in draft.guesses if not (guess.role or guess.type)]:
        features.add(tomlkit.nl()).add(tomlkit.comment("Left out:"))
        for guess in left_out:
            features.add(tomlkit.comment(f"  {tomlkit.key(guess.column).as_string()}: {guess.remark}"))
    return tomlkit.dumps(spec.add("data", data).add("features", features))


def _relative(location: str, folder: Path) -> str:
    """Resolves links to folders first, because `..` leaves the folder that a link points to."""
    path = Path(location)
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
