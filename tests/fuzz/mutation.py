"""Hypothesis strategies for input that is nearly right, which reaches further than noise does."""

from hypothesis import strategies as st

_TROUBLE = [
    b"",
    b"\0",
    b"\r\n",
    b"\n",
    b'"',
    b",",
    b"--",
    b"\xff\xff\xff\xff",
    b"\x7f\xff",
    b"-1",
    b"9" * 30,
    b"%",
    b"[",
]


@st.composite
def mutated(draw, *originals):
    """One of the originals, with a few short runs of bytes replaced."""
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 4))):
        start, new = draw(st.integers(0, len(data))), draw(st.sampled_from(_TROUBLE) | st.binary(max_size=4))
        data[start : start + draw(st.sampled_from([0, 1, len(new), 20]))] = new
    return bytes(data)


_TEXTS = st.sampled_from(
    ["", "ad1", "a|b", "nan", "1e999", "\0", "\ud800", "0001-01-01T00:00+23:00", "9999-12-31"]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12) | _TEXTS
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_TEXTS, inner, max_size=2),
    max_leaves=5,
)
