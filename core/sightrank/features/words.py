"""Splits text into case-folded words, or into single characters in scripts that have no spaces."""

import unicodedata
from collections.abc import Callable

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.VERSION1)
_ASCII_WORDS = bytes(ord(chr(code).lower() if chr(code).isalnum() else " ") for code in range(256))
# Normalising sorts a run of combining marks in quadratic time. No language needs more than 30 in a row.
_EXCESS_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{30}\K[\p{M}\uff9e\uff9f]+")
_CHARACTERS_PER_ITEM = 3


def first_words(text: str, count: int, spend: Callable[[int], None] = lambda items: None) -> list[str]:
    """Reads only as far as it must. Text that is not ASCII is slow to read, so `spend` is told of it."""
    if text.isascii():
        return text.encode().translate(_ASCII_WORDS).decode().split(None, count)[:count]
    end = 8 * count
    while True:
        folded = unicodedata.normalize("NFKC", _EXCESS_MARKS.sub("", text[:end])).casefold()
        spend(max(len(folded), min(end, len(text))) // _CHARACTERS_PER_ITEM)
        words: list[str] = _WORD.findall(folded)
        if end >= len(text) or len(words) > count + 1:  # the cut may have changed the last two
            return words[:count]
        end *= 4
