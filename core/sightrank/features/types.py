"""The feature types. Each class parses one type's values and encodes them, for files and requests alike.

To add a type, write its class and list it in `TYPES`. A value of the wrong kind raises `ValueError`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np
import regex

from sightrank.arrays import Array
from sightrank.clock import epoch_seconds
from sightrank.errors import Invalid
from sightrank.features.vocabulary import Vocabulary, token
from sightrank.features.words import first_words
from sightrank.limits import MAX_DAY_NUMBER, MAX_LIST_LENGTH, MAX_NUMBER, MAX_TEXT_LENGTH

if TYPE_CHECKING:  # a server never loads Arrow
    import pyarrow as pa

Side = Literal["request", "ad", "candidate"]
SIDES: tuple[Side, ...] = get_args(Side)
Value = str | float | list[str] | None

_PLAIN_NUMBER = regex.compile(r"-?\d+(\.\d*)?")


class Lookups(NamedTuple):
    """What some types need from their caller: ad IDs' rows (0 if unknown), and texts' vectors."""

    ad_rows: Callable[[list[str]], Array] = lambda ad_ids: np.zeros(len(ad_ids), np.int32)
    text_vectors: Callable[[list[str]], Array] = lambda texts: np.zeros((len(texts), 0), np.float32)
    spend: Callable[[int], None] = lambda items: None
    """Is told of the words and list items that are read, and may refuse to go on."""


@dataclass(frozen=True)
class Feature:
    """One feature of a model. Its class is its type."""

    name: str
    max_length: int
    vocabulary: Vocabulary

    group: ClassVar[str]
    """A side's features of one group share a tensor, and the torch module that embeds it."""
    cell: ClassVar[Literal["text", "list", "number", "moment"]] = "text"
    """How a file's cell is read, and how a built log stores it."""
    sides: ClassVar[tuple[Side, ...]] = SIDES
    dtype: ClassVar[type] = np.int32
    is_scalar: ClassVar[bool] = True
    has_tokens: ClassVar[bool] = True
    min_ads: ClassVar[int] = 2
    """How many ads must share a token for it to be learnt. A rarer one would only repeat its ad's ID."""
    copies_count_once: ClassVar[bool] = False
    """Whether ads with one value count as one. A copied text's rare words would come to stand for it."""

    @staticmethod
    def parse(value: object) -> Value:
        """The value in its type's own form, or None if it is missing."""
        return _text(value) or None

    @classmethod
    def check(cls, value: object, field: str) -> None:
        """Refuses a wrong value, by the name of the field that holds it."""
        try:
            cls.parse(value)
        except ValueError as error:
            raise Invalid(f"{field}: {error}", field) from None

    @classmethod
    def parse_stored(cls, value: object) -> Value:
        """Like `parse`, but a wrong value is missing: it may have been stored under another model's type."""
        try:
            return cls.parse(value)
        except ValueError:
            return None

    def encode(self, values: Sequence[Any], lookups: Lookups) -> Array | list[Any]:
        """Encodes one value for each row, as `[B]` if the type is scalar and otherwise as `[B, L]`."""
        raise NotImplementedError

    def encode_column(self, column: "pa.Array", lookups: Lookups) -> Array:
        """Gives what `encode` would for a file's column, encoding each distinct value once."""
        values, indices = distinct(column)
        return np.asarray(self.encode(values, lookups), self.dtype).take(indices, axis=0)


class Category(Feature):
    group = "categories"

    def encode(self, values: Sequence[Any], lookups: Lookups) -> list[int]:
        return self.vocabulary.rows_of(values)


class Number(Feature):
    """A missing number is encoded as NaN."""

    group, cell, dtype, has_tokens = "numbers", "number", np.float32, False

    @staticmethod
    def parse(value: Any) -> float | None:
        if value is None or value == "":
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("expected a number") from None
        if not abs(number) <= MAX_NUMBER:
            raise ValueError("expected a finite number")
        return number

    def encode(self, values: Sequence[Any], lookups: Lookups) -> list[float]:
        return [math.nan if number is None else number for number in map(self.parse, values)]

    def encode_column(self, column: "pa.Array", lookups: Lookups) -> Array:
        return np.asarray(column.to_numpy(zero_copy_only=False))


class Time(Feature):
    """A moment, encoded as whole epoch seconds, or 0 if it is missing."""

    group, cell, dtype, has_tokens = "times", "moment", np.int64, False

    @staticmethod
    def parse(value: Any) -> float | None:
        if not (text := token(value)):
            return None
        try:
            seconds = epoch_seconds(float(text) if _PLAIN_NUMBER.fullmatch(text) else text)
        except ValueError:
            seconds = None
        if seconds is None or 1 <= seconds <= MAX_DAY_NUMBER:
            raise ValueError("expected an ISO time, or epoch seconds or milliseconds")
        return seconds

    def encode(self, values: Sequence[Any], lookups: Lookups) -> list[int]:
        return [int(self.parse(value) or 0) for value in values]

    def encode_column(self, column: "pa.Array", lookups: Lookups) -> Array:
        return np.asarray(np.nan_to_num(column.to_numpy(zero_copy_only=False)), np.int64)


class Tags(Feature):
    """A list, or text split at `|`. Its last `max_length` items count."""

    group, cell, is_scalar = "lists", "list", False

    @staticmethod
    def parse(value: object) -> list[str] | None:
        return None if value in (None, "") else [*map(_text, _items(value))]

    def encode(self, values: Sequence[Any], lookups: Lookups) -> Array:
        lists = [_items(value)[-self.max_length :] for value in values]
        items = [*chain.from_iterable(lists)]
        lookups.spend(2 * len(items) - [*map(type, items)].count(str))  # a number must be spelt first
        return _padded(self._rows(items, lookups), [*map(len, lists)])

    def encode_column(self, column: "pa.Array", lookups: Lookups) -> Array:
        items, indices = distinct(column.flatten())
        rows = np.asarray(self._rows(items, lookups), np.int32).take(indices)
        lengths = column.value_lengths().fill_null(0).to_numpy()
        if lengths.max(initial=0) > self.max_length:
            from_end = np.repeat(lengths.cumsum(), lengths) - np.arange(len(rows))
            rows, lengths = rows[from_end <= self.max_length], np.minimum(lengths, self.max_length)
        return _padded(rows, lengths)

    def _rows(self, items: list[Any], lookups: Lookups) -> Array | list[int]:
        return self.vocabulary.rows_of(items)


class AdHistory(Tags):
    """A list of ad IDs, encoded as those ads' rows in the caller's ad tables."""

    group, sides, has_tokens = "histories", ("request",), False

    def _rows(self, items: list[Any], lookups: Lookups) -> Array:
        return lookups.ad_rows([*map(token, items)])


class Words(Feature):
    """Text as a list of words, of which the first `max_length` count."""

    group, is_scalar, min_ads, copies_count_once = "lists", False, 3, True

    def encode(self, values: Sequence[Any], lookups: Lookups) -> Array:
        lists = [first_words(_text(value), self.max_length, lookups.spend) for value in values]
        lookups.spend(len(words := [*chain.from_iterable(lists)]))
        return _padded(self.vocabulary.rows_of(words), [*map(len, lists)])

    def encode_column(self, column: "pa.Array", lookups: Lookups) -> Array:
        texts, indices = distinct(column)
        return self.encode([text and text[:MAX_TEXT_LENGTH] for text in texts], lookups).take(indices, axis=0)


class Sentence(Feature):
    """Text as the vector that the model's text encoder gives it, or zeros if there is none."""

    group, sides, dtype, is_scalar, has_tokens = "sentences", ("ad",), np.float32, False, False

    def encode(self, values: Sequence[Any], lookups: Lookups) -> Array:
        return lookups.text_vectors([*map(_text, values)])


TYPES: dict[str, type[Feature]] = {
    "category": Category,
    "number": Number,
    "tags": Tags,
    "words": Words,
    "ads": AdHistory,
    "sentence": Sentence,
    "time": Time,
}


def distinct(column: "pa.Array") -> tuple[list[Any], Array]:
    """A column's distinct values, and each row's index among them."""
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()


def _text(value: object) -> str:
    if len(text := token(value)) > MAX_TEXT_LENGTH:
        raise ValueError(f"text may have at most {MAX_TEXT_LENGTH} characters")
    return text


def _items(value: object) -> list[Any]:
    if len(items := value if isinstance(value, list) else token(value).split("|")) > MAX_LIST_LENGTH:
        raise ValueError(f"a list may have at most {MAX_LIST_LENGTH} items")
    return items


def _padded(rows: Array | list[int], lengths: Array | list[int]) -> Array:
    """Cuts a flat run of rows into lists of the given lengths, padded with 0: `[B, L]`."""
    width = int(max(lengths, default=0) if isinstance(lengths, list) else lengths.max(initial=0)) or 1
    if len(rows) == width * len(lengths):
        return np.asarray(rows, np.int32).reshape(-1, width)
    padded = np.zeros((len(lengths), width), np.int32)
    padded[np.arange(width) < np.asarray(lengths)[:, None]] = rows
    return padded
