"""Strategies for input that is nearly right, which gets further into a parser than noise does."""

import copy
import re

from hypothesis import strategies as st

_ODD_NUMBERS = ("0", "-1", "²", "٣", "N/A", "1e999", str(2**31), str(2**63), "9" * 400, "9" * 5000)
_ODD_BYTES = (b"\0" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x0f\xff\xff\xff", b"\x80")

_odd_words = st.sampled_from([*_ODD_NUMBERS, *"[](){}<>,:;|-+*/%.'\"&\n\0 ", ""]) | st.text(
    max_size=4
)
json_values = st.recursive(
    st.sampled_from([None, True, False, "", "\x1b[2J", "\ud800", 10**400, -(10**30), 1e308])
    | st.integers()
    | st.floats()
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@st.composite
def _edited(draw, pieces, replacements):
    pieces = list(pieces)
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(pieces)))
        stop = start + draw(st.sampled_from([1, 1, 1, 0, 4, len(pieces)]))
        pieces[start:stop] = [draw(replacements)]
    return pieces


@st.composite
def _with_an_odd_number(draw, text):
    pieces = re.split(r"(\d+)", text)
    if places := range(1, len(pieces), 2):
        pieces[draw(st.sampled_from(places))] = draw(st.sampled_from(_ODD_NUMBERS))
    return "".join(pieces)


def texts(*valid):
    """One of these with a few words changed, or any text."""
    edits = (_edited(re.findall(r"\d+|[^\W\d]+|\W", text), _odd_words) for text in valid)
    numbers = st.sampled_from(valid).flatmap(_with_an_odd_number)
    return st.one_of(st.one_of(*edits).map("".join), numbers, st.text())


def binaries(*valid):
    replacements = st.sampled_from(_ODD_BYTES) | st.binary(max_size=4)
    edits = (_edited([bytes([byte]) for byte in data], replacements) for data in valid)
    return st.one_of(*edits).map(b"".join) | st.binary()


@st.composite
def records(draw, *valid):
    """One of these with a few values, at any depth, replaced or taken out."""
    record = copy.deepcopy(draw(st.sampled_from(valid)))
    for _ in range(draw(st.integers(0, 2))):
        holder, key = draw(st.sampled_from(list(_places(record))))
        if draw(st.integers(0, 7)):
            holder[key] = draw(json_values)
        else:
            del holder[key]
    return record


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
