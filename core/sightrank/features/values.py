"""What one value means, whatever JSON type it arrived as. A wrong one raises `ValueError`."""

import math
import unicodedata

import regex

from sightrank.limits import MAX_LIST_LENGTH, MAX_TEXT_LENGTH

MAX_NUMBER = 1e38

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.VERSION1)


def token(value: object) -> str:
    """The text that identifies a value: `7`, `7.0` and `" 7"` are one token, and missing is empty."""
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(int(value)) if value % 1 == 0 else str(value)
    raise ValueError("expected text or a number")


def folded(token: str) -> str:
    """Files spell `true` as `True`, and `7` as `7.0`. An ID is never folded: it stays as it was typed."""
    if token in ("True", "TRUE", "False", "FALSE"):
        return token.lower()
    return token[:-2] if token.endswith(".0") and token[:-2].removeprefix("-").isdecimal() else token


def text(value: object) -> str:
    if len(result := token(value)) > MAX_TEXT_LENGTH:
        raise ValueError(f"text may have at most {MAX_TEXT_LENGTH} characters")
    return result


def items(value: object) -> list[object]:
    """A list as it is, or text split at `|`."""
    found: list[object] = value if isinstance(value, list) else [*token(value).split("|")]
    if len(found) > MAX_LIST_LENGTH:
        raise ValueError(f"a list may have at most {MAX_LIST_LENGTH} items")
    return found


def words(value: object) -> list[str]:
    """Case-folded words, and single characters in scripts that have no spaces."""
    found: list[str] = _WORD.findall(unicodedata.normalize("NFKC", text(value)).casefold())
    return found


def number(value: object) -> float:
    """NaN stands for missing."""
    if value is None or value == "":
        return math.nan
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("expected a number") from None
    if not abs(result) <= MAX_NUMBER:
        raise ValueError("expected a finite number")
    return result
