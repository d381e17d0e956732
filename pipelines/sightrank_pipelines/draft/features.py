"""Gives a column its type and side, or the reason to leave it out."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.features.types import Side
from sightrank.features.words import first_words
from sightrank_pipelines.draft import times
from sightrank_pipelines.draft.columns import MOSTLY, Column
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.leaks import PAST_WORDS
from sightrank_pipelines.draft.roles import REQUEST_ID, TIME_WORDS, holds_times

_CODE_WORDS = "id|code|type|category|cat|class|group|segment|zip|postcode|hash|key|hour|weekday|month|sku"
_AMOUNT_WORDS = (
    "age|price|cost|year|count|num|number|total|score|rating|amount|budget|bid|discount|"
    "days|hours|minutes|seconds|duration|length|width|height|size|distance|income|views|visits"
)
_PAIR_WORDS = "match|relevance|similarity|affinity|bid|candidate"
_FEW_VALUES = 30
_SENTENCE_WORDS = 8
_TEXTS_READ = 500


class Keys(NamedTuple):
    """The log's columns of IDs."""

    ad: Column
    user: Column | None
    request: Column | None


def typed(column: Column, ad_ids: Collection[str] = ()) -> Guess:
    """Guesses a column's type, but not its side. With `ad_ids` it can tell a history from other lists."""
    name, count = column.name, len(column.values)

    def of(kind: str, reason: str, sure: bool = True) -> Guess:
        return Guess(name, reason, sure, type=kind)

    if not count:
        return Guess(name, "it is empty in the rows sampled")
    if count == 1 and column.filled.all():
        return Guess(name, "it has one value in the rows sampled")
    if column.is_called(REQUEST_ID):
        return Guess(name, "it names a row or a request, which never comes again")
    if holds_times(column):
        return Guess(name, "it holds times, and only the row's own and the start of its ad are features")
    if column.mentions(TIME_WORDS) and column.share_matching(r"^\d+[-/.]\w+[-/.]\d+") >= MOSTLY:
        return Guess(name, f"write times such as {column.values[0]} as ISO 8601, like 2026-01-31", sure=False)
    if column.share_matching(r"^(-?\d\.\d{4,}(e-\d+)?\|){2}") > 0.5:
        return Guess(name, "it holds vectors, which no type reads; give each number a column of its own")
    if column.holds_lists or column.share_matching(r"\S\|\S") >= 0.02:
        items = {item.strip() for value in column.values[:: 1 + count // 5_000] for item in value.split("|")}
        if sum(item in ad_ids for item in items) < 0.5 * len(items):
            return of("tags", f"lists of {len(items):,} different items")
        # Small numbers may be ad IDs by accident.
        if column.mentions("ads|history|click.*|seen|viewed|recent") or len(items) > len(ad_ids) / 4:
            return of("ads", "lists of ad IDs")
        return of("tags", 'lists whose items are also ad IDs; if they are ads, use type "ads"', sure=False)
    if column.is_numeric and not column.share_matching(r"^0\d"):
        if number := _number(column):
            return number
    elif (length := _words_per_value(column)) >= 2 and (count > _FEW_VALUES or column.is_unique):
        return of("sentence" if length >= _SENTENCE_WORDS else "words", f"text of about {length:.0f} words")
    if column.is_unique and count > _FEW_VALUES:
        return Guess(name, "nearly every row has its own value, so there is nothing to learn from it")
    if column.is_whole and count > _FEW_VALUES and not column.mentions(_CODE_WORDS):
        return of("category", f'{count:,} whole numbers, taken for codes; amounts need type "number"', False)
    return of("category", f"{count:,} different values")


def _number(column: Column) -> Guess | None:
    """Guesses a number feature, or gives None for numbers that are only codes."""
    if column.is_whole and not (column.mentions(_AMOUNT_WORDS) and column.name_words[-1] != "id"):
        repeats = len(column.values) <= max(_FEW_VALUES, column.filled.sum() / 10)
        if column.mentions(_CODE_WORDS) or repeats or column.is_serial:
            return None
        reason = 'whole numbers, taken for amounts; codes need type "category"'
        return Guess(column.name, reason, sure=False, type="number")
    if column.not_numbers.any():
        odd = column.values[column.codes[column.not_numbers.argmax()]]
        reason = f"numbers, but cells such as {odd[:40]!r} are bad rows"
        return Guess(column.name, reason, sure=False, type="number")
    span = f"numbers from {np.nanmin(column.numbers):g} to {np.nanmax(column.numbers):g}"
    return Guess(column.name, span, type="number")


def _words_per_value(column: Column) -> float:
    """Codes such as `en-GB` split into words too, so text needs spaces, commas or a script without them."""
    if column.share_matching(r"[\s,;\u0e00-\u0eff\u3040-\u9fff]") < 0.3:
        return 1
    return float(np.mean([len(first_words(value[:1_000], 1_000)) for value in column.values[:_TEXTS_READ]]))


def of_ad(column: Column, shown_at: Array) -> Guess:
    """Guesses the use of a column of the ads file. `shown_at` is when each of its ads was first seen."""
    if len(column.values) > 1 and holds_times(column):
        return times.of_ad(column, shown_at)
    if not (guess := typed(column)).type:
        return guess
    is_total = column.is_numeric and column.mentions("clicks|ctr|conversions|cvr|spend|revenue")
    if is_total and not column.mentions(PAST_WORDS):
        reason = "a total over the log's own period would leak the label; add it if it is from before then"
        return Guess(column.name, reason, sure=False)
    return guess._replace(side="ad")


def of_row(column: Column, keys: Keys, ad_ids: Collection[str], has_ads_file: bool, shown_at: Array) -> Guess:
    """Guesses the use of a column that only the log has. `shown_at` is each row's time."""
    if holds_times(column) and column.is_fixed_by(keys.ad):
        if (guess := times.of_ad(column, shown_at)).type and has_ads_file:
            return Guess(column.name, "move it to the ads file, where it gives the ad's age", sure=False)
        return guess
    if not (guess := typed(column, ad_ids)).type:
        return guess
    if guess.type != "ads" and column.is_fixed_by(keys.ad):
        if not has_ads_file:
            return guess._replace(side="ad", reason=f"{guess.reason}; fixed for each ad")
        why = 'fixed for each ad: move it to the ads file, with side "ad", or send it'
        return _sided(guess, "candidate", why, sure=False)
    if guess.type == "ads" or (keys.user and column.is_fixed_by(keys.user)):
        return _sided(guess, "request", "about the user")
    if keys.ad.is_unique and not has_ads_file and guess.type in ("words", "sentence"):
        return guess._replace(side="ad", reason=f"{guess.reason}; each ad has one row")
    if keys.request and not keys.request.is_unique:
        if column.is_fixed_by(keys.request):
            return _sided(guess, "request", "fixed within a request")
        return _sided(guess, "candidate", "it differs within a request")
    if column.mentions(_PAIR_WORDS):
        return _sided(guess, "candidate", "by its name, it differs between a request's ads", sure=False)
    if keys.ad.is_unique and not has_ads_file:
        return _sided(
            guess, "request", 'each ad has one row; if it is about the ad, use side "ad"', sure=False
        )
    return _sided(guess, "request", "it varies for one ad")


def _sided(guess: Guess, side: Side, why: str, sure: bool = True) -> Guess:
    """Gives a guess its side. Only ads can have sentences, so other text becomes words."""
    kind = "words" if guess.type == "sentence" else guess.type
    return guess._replace(side=side, type=kind, reason=f"{guess.reason}; {why}", sure=guess.sure and sure)
