"""Finds what says how much a row counts: a report's clicks and impressions, and a column of weights."""

from collections.abc import Sequence

import numpy as np

from sightrank.errors import Invalid
from sightrank.tables.sources import spelling
from sightrank_pipelines.draft.columns import MOSTLY, Column, named
from sightrank_pipelines.draft.guess import Guess

_SUM = "(metrics?|total|sum|count|n|nb|num|number)(of)?"
_SUFFIX = "(count|cnt|sum|total|all|served)"
CLICK_COUNTS = (
    f"({_SUM})?(ad)?clicks{_SUFFIX}?|{_SUM}(click|clk)|(click|clk){_SUFFIX}",
    "(inline)?linkclicks|taps",
)
_IMPRESSIONS = (
    f"({_SUM})?(ad)?(impressions?|imprs?|imps?){_SUFFIX}?",
    f"({_SUM})?(ad|times)?(views|shows|shown|displays|exposures|pv){_SUFFIX}?|(view|show|display){_SUFFIX}|show",
)
_ROW_WEIGHTS = "(sample|sampling|row|instance|example|importance|ip[sw]|train(ing)?)(weights?|wt)|ipw"
_WEIGHTS = "weights?|wt|wgt"
_CLEAR_LOG_ODDS = 5


def can_sum(impressions: Column, label: Column) -> bool:
    """Whether both columns hold counts, and rows have no more clicks than impressions."""
    is_possible = label.counts <= impressions.counts
    is_whole = (label.counts % 1 == 0) & (impressions.counts % 1 == 0)
    clicked = label.counts > 0
    return bool(
        (is_possible & is_whole).mean() >= MOSTLY and is_possible[clicked].sum() >= MOSTLY * clicked.sum()
    )


def impressions(log: Sequence[Column], label: Column, keys: Sequence[Column]) -> Guess | None:
    """Finds a report's impressions. A column that only resembles them gives a guess without a role."""
    counts = [column for column in log if can_sum(column, label) and (column.counts > 1).any()]
    reason = "by its name, each row sums up this many impressions"
    if not label.is_binary:
        if found := named(counts, _IMPRESSIONS):
            return Guess(found.name, reason, role="impressions")
        if found := next((column for column in counts if column.mentions("impr.*|imps?|views")), None):
            return Guess(found.name, "the nearest thing to a count of impressions", False, "impressions")
        return None
    counts = [column for column in counts if not (column.is_serial or any(map(column.is_fixed_by, keys)))]
    if not (found := named(counts, _IMPRESSIONS)):
        return None
    is_plural, grows = bool(named([label], CLICK_COUNTS)), _clicks_grow_with(found, label)
    if is_plural and grows:
        return Guess(found.name, reason, role="impressions")
    if is_plural or grows:
        doubt = (
            "each row seems to sum up this many impressions; if a row is one impression, make it a feature"
        )
        return Guess(found.name, doubt, sure=False, role="impressions")
    return Guess(found.name, "if each row sums up this many impressions, use --impressions", sure=False)


def _clicks_grow_with(impressions: Column, label: Column) -> bool:
    """Whether clicks in proportion to the column are clearly likelier than as many on every row."""
    shown = (impressions.counts > 0) & np.isfinite(label.counts)
    sizes = impressions.counts[shown]
    return (
        bool(label.counts[shown] @ np.log(sizes / sizes.mean()) > _CLEAR_LOG_ODDS) if shown.any() else False
    )


def weight(
    log: Sequence[Column], label: Column, ad: Column, user: Column | None, ads: Sequence[Column]
) -> Guess | None:
    """Finds the rows' weights. A column that may be the user's own gives a guess without a role."""
    log = [column for column in log if len(column.values) > 1 and column.is_numeric]
    if found := named(log, [_ROW_WEIGHTS]):
        if (found.numbers > 0).all():
            return Guess(found.name, "by its name, how much each row counts", role="weight")
        return Guess(found.name, "rows whose weight is not above 0 are bad rows", sure=False, role="weight")
    found = named([column for column in log if (column.numbers > 0).mean() >= MOSTLY], [_WEIGHTS])
    if not found or found.is_fixed_by(ad) or spelling(found.name) in {spelling(c.name) for c in ads}:
        return None
    if found.is_fixed_by(label):
        return Guess(found.name, "how much each row counts, which follows from its label", role="weight")
    if user and found.is_fixed_by(user):
        return Guess(found.name, "if it is how much each row counts, use --weight", sure=False)
    reason = "taken for how much each row counts; if it is the weight of a thing, make it a feature"
    return Guess(found.name, reason, sure=False, role="weight")


def check(label: Column, impressions: Column | None, weight: Column | None) -> None:
    """Refuses columns that training could not read in these roles."""
    if impressions and not can_sum(impressions, label):
        raise Invalid(
            f"the columns {label.name!r} and {impressions.name!r} should count each row's clicks and "
            f"impressions, with no more of the first, but hold {label.values[:4]} "
            f"and {impressions.values[:4]}"
        )
    if not (impressions or label.is_binary):
        raise Invalid(
            f"the column {label.name!r} holds {label.values[:4]}, but a label is 1/0, true/false or yes/no "
            "on every row; fix it, name another column with --label or, if it counts clicks, "
            "name the count of impressions with --impressions"
        )
    if weight and not (weight.numbers > 0).any():
        raise Invalid(f"the column {weight.name!r} holds {weight.values[:4]}, but a weight is above 0")
