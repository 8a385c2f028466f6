"""Reading tables that people wrote into typed records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pytest

from kernel_meta.errors import InputError
from kernel_meta.userfiles import parse_record


class Span(NamedTuple):
    from_: int
    step: float = 1


class Sample(NamedTuple):
    name: str
    size: int | str | None = None
    mode: bool | Literal["any"] = False
    tags: tuple[str, ...] = ()
    shape: list[int] | None = None
    spans: Mapping[str, str | Span] | None = None
    free: Any = None


def test_a_table_becomes_a_record():
    table = {"name": "x", "size": "n", "mode": "any", "tags": "one", "shape": [1], "free": [{}]}
    table["spans"] = {"a": "all", "b": {"from": 2, "step": 3}}
    spans = {"a": "all", "b": Span(2, 3)}
    assert parse_record(Sample, table, "f") == Sample("x", "n", "any", ("one",), [1], spans, [{}])
    assert parse_record(Sample, {"name": "x"}, "f") == Sample("x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nmae": 1}, "f has an unknown key 'nmae'; did you mean 'name'?"),
        ({"name": 1}, "f: name must be a string, not 1"),
        ({"size": True}, "f: size must be an integer or a string, not True"),
        ({"size": None}, "f: size must be an integer or a string, not None"),
        ({"mode": "Any"}, "f: mode must be a boolean or \"any\", not 'Any'; did you mean 'any'?"),
        ({"mode": 1}, 'f: mode must be a boolean or "any", not 1'),
        ({"tags": ["a", 2]}, "f: tags[1] must be a string, not 2"),
        ({"shape": 1}, "f: shape must be a list, not 1"),
        ({"spans": {"a": {}}}, "f: spans.a needs the key 'from'"),
        ({"spans": {"a": {"from": 1.5}}}, "f: spans.a.from must be an integer, not 1.5"),
    ],
)
def test_a_mistake_is_named_with_its_place(change, message):
    with pytest.raises(InputError) as caught:
        parse_record(Sample, {"name": "x", **change}, "f")
    assert str(caught.value) == message
