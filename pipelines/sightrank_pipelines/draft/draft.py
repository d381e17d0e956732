"""Decides the use of every column of a log and a file of ads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sightrank.errors import Invalid
from sightrank.tables.sources import spelling
from sightrank.tables.table import Table
from sightrank_pipelines.draft import features, roles
from sightrank_pipelines.draft.columns import Column, sample
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.leaks import leak

_AS_FLOATS = r"^\d+\.(0|\d+E\+\d+)$"
_SERVING_RECORDS = "(served)?(requestid|model|pctr|bid|bidtype|charge|newad|imagesha256)"
"""What `events build` writes beside the features."""


@dataclass(frozen=True)
class Draft:
    log: str
    ads: str | None
    rows: int
    click_rate: float
    guesses: list[Guess]


def draft(log_location: str, ads_location: str | None, given: Mapping[str, str]) -> Draft:
    """`given` maps the roles that the user has settled to their columns."""
    log_table = Table(log_location, given.values())
    ads_table = Table(ads_location, [given["ad_id"]] if "ad_id" in given else []) if ads_location else None
    log, ads = sample(log_table), sample(ads_table) if ads_table else []
    guesses, chosen = _log_roles(log, ads, given)
    label, ad_id = chosen["label"], chosen["ad_id"]
    if not np.isfinite(label.labels).any():
        raise Invalid(f"the column {label.name!r} holds no click labels, such as 1/0, true/false or yes/no")
    click, ad_ids = label.labels == 1, set(ad_id.values)
    listed = {spelling(column.name): column for column in ads}
    if ads_table:
        if not (known := set(listed[spelling(ad_id.name)].values)) & ad_ids:
            raise Invalid(f"{ads_location} lists none of the log's ads, such as {ad_id.values[:3]}")
        ad_ids |= known
        guesses += _ads_file_guesses(ads, guesses, ads_table)
    request = next((c for c in log if c.is_called("(request|auction|pageview)id")), None)
    keys = features.Keys(ad_id, chosen.get("user_id"), request)
    for column in log:
        if column in chosen.values():
            continue
        if log_table.is_built and column.is_called(_SERVING_RECORDS):
            guess = Guess(column.name, "a record of how the row was served")
        elif leaked := leak(column, click, ad_id):
            guess = leaked
        elif spelling(column.name) in listed:
            continue
        else:
            guess = features.of_row(column, keys, ad_ids, bool(ads))
        # Rows' values win over the ads file's, so a column that is unfit here is unfit there too.
        guesses = [g for g in guesses if g.role or spelling(g.column) != spelling(column.name)] + [guess]
    return Draft(log_location, ads_location, len(click), float(click.mean()), guesses)


def _log_roles(
    log: list[Column], ads: list[Column], given: Mapping[str, str]
) -> tuple[list[Guess], dict[str, Column]]:
    finders: dict[str, Callable[[Sequence[Column]], Guess | None]] = {
        "label": roles.label,
        "time": roles.time,
        "user_id": roles.user_id,
        "position": roles.position,
        "ad_id": lambda free: roles.ad_id(free, ads),
    }
    guesses, by_name = [], {spelling(column.name): column for column in log}
    chosen = {role: by_name[spelling(name)] for role, name in given.items()}
    if len(set(chosen.values())) < len(chosen):
        raise Invalid("one column cannot have two roles")
    for role, find in finders.items():
        if role in given:
            guesses.append(Guess(chosen[role].name, "as given", role=role))
        elif guess := find([column for column in log if column not in chosen.values()]):
            guesses.append(guess)
            chosen[role] = by_name[spelling(guess.column)]
        if role in ("ad_id", "user_id") and role in chosen and chosen[role].share_matching(_AS_FLOATS) > 0.1:
            reason = f"IDs such as {chosen[role].values[0]} were saved as floats; requests must spell them so"
            guesses[-1] = guesses[-1]._replace(reason=reason, sure=False)
    return guesses, chosen


def _ads_file_guesses(ads: list[Column], log_roles: list[Guess], table: Table) -> list[Guess]:
    taken = {spelling(guess.column) for guess in log_roles}
    free = [column for column in ads if spelling(column.name) not in taken]
    guesses = []
    if image := roles.image(free, table.sources[0].path.parent):
        free = [column for column in free if column.name != image.column]
        guesses.append(image)
        if image.role and (description := roles.description(free)):
            guesses.append(description)
    return guesses + [features.of_ad(column) for column in free]
