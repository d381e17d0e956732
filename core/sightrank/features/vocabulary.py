"""Vocabularies, which map tokens to rows of a model's one embedding table."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

PADDING = 0
_TOKENS_PER_LINE = 1_000


def token(value: object) -> str:
    """The text that identifies a value. `7`, `7.0` and `" 7"` are one token, and a missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(int(value)) if value % 1 == 0 else str(value)
    raise ValueError("expected text or a number")


def _canonical(token: str) -> str:
    """Undoes how files spell values: `True` becomes `true`, and `7.0` becomes `7`. IDs are left as typed."""
    if token in ("True", "TRUE", "False", "FALSE"):
        return token.lower()
    return token[:-2] if token.endswith(".0") and token[:-2].removeprefix("-").isdecimal() else token


class Vocabulary:
    """One feature's tokens. Row `unknown` stands for every unseen value, and the known tokens follow it.

    In a list an empty token is padding. A missing category is a token like any other.
    """

    def __init__(self, unknown: int, is_list: bool, is_id: bool = False) -> None:
        self.unknown = unknown
        self.rows: dict[str, int] = {}
        self.is_list = is_list
        self._is_id = is_id

    def __len__(self) -> int:
        return len(self.rows) + 1

    def extend(self, tokens: Sequence[str]) -> None:
        first = self.unknown + len(self)
        self.rows.update(zip(tokens, range(first, first + len(tokens)), strict=True))

    def rows_of(self, values: Sequence[Any]) -> list[int]:
        try:
            rows: list[Any] = [*map(self.rows.get, values)]
            if all(rows):
                return rows
            return [row or self._row_of(token(value)) for row, value in zip(rows, values, strict=True)]
        except TypeError:
            raise ValueError("expected text or a number") from None

    def _row_of(self, token: str) -> int:
        token = token if self._is_id else _canonical(token)
        return PADDING if self.is_list and not token else self.rows.get(token) or self._unseen(token)

    def _unseen(self, token: str) -> int:
        return self.unknown


class GrowingVocabulary(Vocabulary):
    """Gives each unseen token a provisional row, so that training reads a log only once."""

    def __init__(self, numbers: Iterator[int], is_list: bool, is_id: bool) -> None:
        super().__init__(next(numbers), is_list, is_id)
        self._numbers = numbers

    def _unseen(self, token: str) -> int:
        self.rows[token] = row = next(self._numbers)
        return row


def write_vocabularies(path: Path, vocabularies: dict[str, Vocabulary]) -> None:
    """Writes JSON Lines of `[feature, tokens]`. Lines are short, so a busy scorer can pause between them."""
    with path.open("wb") as file:
        for name, vocabulary in vocabularies.items():
            tokens = list(vocabulary.rows)
            for start in range(0, len(tokens), _TOKENS_PER_LINE):
                file.write(msgspec.json.encode([name, tokens[start : start + _TOKENS_PER_LINE]]) + b"\n")


def read_vocabularies(path: Path, vocabularies: dict[str, Vocabulary], pause: Callable[[], None]) -> None:
    with path.open("rb") as file:
        for line in file:
            name, tokens = msgspec.json.decode(line)
            if name in vocabularies:
                vocabularies[name].extend(tokens)
                pause()
