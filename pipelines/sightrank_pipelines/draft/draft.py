"""Decides the use of every column of a log and a file of ads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sightrank.arrays import Array
from sightrank.errors import Invalid
from sightrank.tables.sources import spelling
from sightrank.tables.table import Table
from sightrank_pipelines.draft import features, hindsight, predictions, reports, roles, times
from sightrank_pipelines.draft.columns import Column, Scan, named, sample
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.leaks import leak
from sightrank_pipelines.draft.outcomes import Outcomes

_AS_FLOATS = r"^\d+\.(0|\d+E\+\d+)$"
_SERVING_RECORDS = "(served)?(requestid|model|pctr|pctratposition|bid|bidtype|charge|newad|imagesha256)"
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
    scan = Scan.of(log_table)
    log, ads = sample(log_table, scan), sample(ads_table, Scan.of(ads_table)) if ads_table else []
    guesses, chosen = _log_roles(log, ads, given)
    doubts = {guess.column: guess.reason for guess in guesses if not guess.role}
    guesses = [guess for guess in guesses if guess.role]
    ad_id, user_id = chosen["ad_id"], chosen.get("user_id")
    reports.check(chosen["label"], chosen.get("impressions"), chosen.get("weight"))
    outcomes = Outcomes(scan, chosen["label"], chosen.get("impressions"), chosen.get("weight"))
    shown_at = np.full(len(ad_id.codes), np.nan)
    if (time := chosen.get("time")) and times.are_real(time):
        shown_at = time.times
        guesses.append(Guess(time.name, "it gives the hour and the weekday", side="request", type="time"))
    listed = {spelling(column.name): column for column in ads}
    free, ad_ids = [column for column in log if column not in chosen.values()], set(ad_id.values)
    if ads_table:
        listed_id = listed[spelling(ad_id.name)]
        if not ad_ids & set(listed_id.values):
            raise Invalid(f"{ads_location} lists none of the log's ads, such as {ad_id.values[:3]}")
        ad_ids |= set(listed_id.values)
        taken = {spelling(column.name) for column in chosen.values()}
        ads = [listed_id, *(column for column in ads if spelling(column.name) not in taken)]
    computed = hindsight.leaks(free, [ad_id, user_id] if user_id else [ad_id], ads, outcomes)
    if ads_table:
        guesses += _ads_file_guesses(ads[1:], ads_table, times.first_shown(ads[0], ad_id, shown_at), computed)
    keys = features.Keys(ad_id, user_id, named(log, ["(request|auction|pageview)id"]))
    for column in free:
        if log_table.is_built and column.is_called(_SERVING_RECORDS):
            guess = Guess(column.name, "a record of how the row was served")
        elif (
            unfit := leak(column, outcomes, ad_id)
            or computed.get(column)
            or predictions.prediction(column, outcomes)
        ):
            guess = unfit
        elif spelling(column.name) in listed:
            continue
        else:
            guess = features.of_row(column, keys, ad_ids, bool(ads), shown_at)
        if doubt := doubts.get(column.name):
            guess = guess._replace(reason=f"{guess.reason}; {doubt}", sure=False)
        # Rows' values win over the ads file's, so a column that is unfit here is unfit there too.
        guesses = [g for g in guesses if g.role or spelling(g.column) != spelling(column.name)] + [guess]
    return Draft(log_location, ads_location, len(ad_id.codes), outcomes.rate, guesses)


def _log_roles(
    log: list[Column], ads: list[Column], given: Mapping[str, str]
) -> tuple[list[Guess], dict[str, Column]]:
    """Gives the roles' guesses and columns. A guess without a role is a doubt about a feature."""
    finders: dict[str, Callable[[Sequence[Column]], Guess | None]] = {
        "label": roles.label,
        "user_id": roles.user_id,
        "position": roles.position,
        "ad_id": lambda free: roles.ad_id(free, ads),
        "time": lambda free: roles.time(free, chosen["ad_id"]),
        "impressions": lambda free: reports.impressions(
            free, chosen["label"], [chosen[role] for role in ("ad_id", "user_id") if role in chosen]
        ),
        "weight": lambda free: reports.weight(
            free, chosen["label"], chosen["ad_id"], chosen.get("user_id"), ads
        ),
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
            if guess.role:
                chosen[role] = by_name[spelling(guess.column)]
        if role in ("ad_id", "user_id") and role in chosen and chosen[role].share_matching(_AS_FLOATS) > 0.1:
            reason = f"IDs such as {chosen[role].values[0]} were saved as floats; requests must spell them so"
            guesses[-1] = guesses[-1]._replace(reason=reason, sure=False)
    if "impressions" in chosen and "label" not in given and guesses[0].sure:
        guesses[0] = guesses[0]._replace(reason="by its name, each row's count of clicks")
    return guesses, chosen


def _ads_file_guesses(
    free: list[Column], table: Table, shown_at: Array, leaks: Mapping[Column, Guess]
) -> list[Guess]:
    guesses = []
    if image := roles.image(free, table.sources[0].path.parent):
        free = [column for column in free if column.name != image.column]
        guesses.append(image)
        if image.role and (description := roles.description(free)):
            guesses.append(description)
    return guesses + [
        leaks.get(column) or predictions.by_name(column) or features.of_ad(column, shown_at)
        for column in free
    ]
