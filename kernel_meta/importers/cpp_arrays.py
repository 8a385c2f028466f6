"""Finds the arrays of structs in a C++ header and splits their rows into values, as written."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kernel_meta import limits
from kernel_meta.errors import InputError

_LABEL = r"/\*\s*+(m[A-Z0-9]\w*+)\s*+\*/"
"""Comments such as `/* mTileM */` stay, for nothing else names a GEMM option."""

_STRING_OR_COMMENT = re.compile(
    rf'"(?:[^"\\\n]|\\.)*+"?|//.*|(?!{_LABEL})/\*(?s:.*?)(?:\*/|\Z)',
)
_DIRECTIVE = re.compile(r"^[ \t]*+#[ \t]*+(\w*+)((?:\\\n|.)*+)", re.MULTILINE)
_DEFINITION = re.compile(r"(\w++)\s++(\S.{0,127})")
_EXCLUDED = re.compile(r"(!?)defined\(?EXCLUDE_\w+\)?")
_PLAIN_BRANCHES = (("else", True), ("else", False), ("elif", True))
_TOO_LONG = f"is over {limits.HEADER_VALUE_CHARS} characters"
_STRUCT = re.compile(r"\bstruct\s++(\w++)\s*+\{")
_ARRAY = re.compile(r"(\}|\b\w++)\s*+(?:const\s++)?\b(\w++)\s*+\[\s*+(\w*+)\s*+\]\s*+=\s*+\{")
_STRUCT_OR_ARRAY = re.compile(f"{_STRUCT.pattern}|{_ARRAY.pattern}")
_MEMBER_PART = re.compile(r'"[^"\n]*+"|[{};]|[^{};"]++')
_FIELD = re.compile(r"[^(=]*?[\s*&](\w++)\s*+(?:=.*)?|[^(=]*+\(\s*\*\s*(\w+)\s*\).*", re.DOTALL)
_ITEM = re.compile(
    rf'\s*+(?:{_LABEL}\s*+)?(?:(\{{)|(\}})\s*+,?|((?:"(?:[^"\\\n]|\\.)*+"|[^{{}},"#;]++)++),?|(.|\Z))'
)


class Braces(NamedTuple):
    """A braced list is a row, or a list inside one."""

    line: int
    """This is the line of the row that it belongs to."""
    values: list[str | Braces]
    labels: list[str | None]


class Array(NamedTuple):
    name: str
    type: str
    fields: list[str]
    """They are empty if the struct is declared in another header."""
    rows: list[Braces]


def read_arrays(text: str, where: str, structs: dict[str, list[str]]) -> Iterator[Array]:
    """Adds the fields of each struct to `structs`, which may hold those of another file."""
    code, macros = preprocess(text, where)
    reader = _Reader(code, macros, where)
    lengths = dict(re.findall(r"\b(\w++(?<=Len))\s*+=\s*+(\d{1,9})\s*+;", code))
    last_struct, at = "", 0
    while found := _STRUCT_OR_ARRAY.search(code, at):
        struct, type_, name, length = found.groups()
        if struct:
            structs[struct], at = reader.fields(found.end())
            last_struct = struct
            continue
        type_ = last_struct if type_ == "}" else type_
        rows, at = reader.rows(found.end())
        stated = str(lengths.get(f"{name}Len", length))
        if re.fullmatch(r"[0-9]{1,9}", stated) and rows and int(stated) != len(rows):
            raise InputError(f"{where}: {name} has {len(rows)} rows, but says that it has {stated}")
        yield Array(name, type_, structs.get(type_, []), rows)


class _Reader:
    def __init__(self, code: str, macros: dict[str, str], where: str) -> None:
        self._code, self._macros, self._where = code, macros, where
        self._counted_to, self._line = 0, 1
        self._cells = self._lists = 0

    def fields(self, start: int) -> tuple[list[str], int]:
        """Returns the data members of the struct whose body starts here, and where its `}` is."""
        fields: list[str] = []
        depth, declaration = 0, ""
        for part in _MEMBER_PART.finditer(self._code, start):
            if part[0] in "{}":
                depth += 1 if part[0] == "{" else -1
                if depth < 0:
                    return fields, part.start()
                if "(" in declaration:  # A method's body ends it with no semicolon.
                    declaration = ""
            elif depth == 0 and part[0] == ";":
                declaration = re.sub(_LABEL, " ", declaration).strip()
                field = _FIELD.fullmatch(declaration)
                if field and not re.match(r"(static|using|typedef|enum|struct)\b", declaration):
                    fields.append(field[1] or field[2])
                declaration = ""
            elif depth == 0:
                declaration += " ".join(part[0].split()) + " "
                if len(declaration) > limits.HEADER_VALUE_CHARS:
                    raise self._error(part.start(), f"a member {_TOO_LONG}")
        raise self._error(start, "the struct never ends; the file may be cut short")

    def rows(self, start: int) -> tuple[list[Braces], int]:
        """Returns the braced rows of the array whose body starts here, and where it ends."""
        array = Braces(0, [], [])
        current, outer = array, list[Braces]()
        for item in _ITEM.finditer(self._code, start):
            label, opens, closes, value, stray = item.groups()
            self._cells += 1
            if self._cells > limits.TABLE_CELLS:
                raise self._over(item, "the tables are", f"{limits.TABLE_CELLS} cells")
            if value:
                value = value.rstrip()
                if len(value) > limits.HEADER_VALUE_CHARS:
                    raise self._error(item.end(), f"a value {_TOO_LONG}")
                if len(outer) == 1:
                    value = self._macros.get(value, value)
                # Most cells repeat, and a table has half a million.
                current.values.append(sys.intern(value))
                current.labels.append(label and sys.intern(label))
            elif opens:
                if len(outer) >= limits.HEADER_NESTING:
                    raise self._over(item, "braces nest", limits.HEADER_NESTING)
                self._lists += 1
                if self._lists > limits.ENTRIES:
                    raise self._over(item, "the tables are", f"{limits.ENTRIES} rows or lists")
                inner = Braces(current.line or self._line_at(item.end()), [], [])
                current.values.append(inner)
                current.labels.append(label)
                outer.append(current)
                current = inner
            elif closes and outer:
                current = outer.pop()
            elif closes:
                return self._only_rows(array, start), item.end()
            elif stray == "#":
                raise self._error(
                    item.end(),
                    "rows that come from an #include, or from one of several branches, depend on "
                    "the build; import the output of `g++ -E -C` instead",
                )
            elif stray:
                raise self._error(item.end(), f"{stray!r} is out of place in a table")
        raise self._error(len(self._code), "the table never ends; the file may be cut short")

    def _only_rows(self, array: Braces, start: int) -> list[Braces]:
        rows = [value for value in array.values if isinstance(value, Braces)]
        if rows and len(rows) != len(array.values):
            stray = next(value for value in array.values if isinstance(value, str))
            raise self._error(self._code.find(stray, start), f"{stray[:60]!r} is not a braced row")
        return rows

    def _line_at(self, at: int) -> int:
        self._line += self._code.count("\n", self._counted_to, at)
        self._counted_to = at
        return self._line

    def _over(self, item: re.Match[str], subject: str, limit: object) -> InputError:
        return self._error(item.end(), f"{subject} over the limit of {limit}")

    def _error(self, at: int, cause: str) -> InputError:
        line = self._code.count("\n", 0, at) + 1
        return InputError(f"{self._where}:{line}: {cause}")


class _Conditional(NamedTuple):
    outer_active: bool
    holds: bool | None
    """It is None if it depends on the build."""


def preprocess(text: str, where: str) -> tuple[str, dict[str, str]]:
    """Returns the code and macros as a build for every architecture sees them, line for line.

    A directive that we cannot follow stays, for the table reader to refuse.
    """
    text = _without_comments(text)
    pieces: list[str] = []
    macros: dict[str, str] = {}
    opened: list[_Conditional] = []
    active, at = True, 0
    for directive in _DIRECTIVE.finditer(text):
        before, at = text[at : directive.start()], directive.end()
        pieces.append(before if active else _blank(before))
        word, rest = directive[1], directive[2].replace("\\\n", " ").strip()
        understood = word != "include" or not active
        if word in ("if", "ifdef", "ifndef"):
            if len(opened) >= limits.HEADER_NESTING:
                raise InputError(f"{where} nests #if over the limit of {limits.HEADER_NESTING}")
            opened.append(_Conditional(active, _holds(word, rest)))
            active = active and opened[-1].holds is not False
        elif word in ("elif", "else", "endif"):
            if not opened:
                line = text.count("\n", 0, at) + 1
                raise InputError(f"{where}:{line}: #{word} has no #if")
            outer_active, holds = opened.pop() if word == "endif" else opened[-1]
            active = outer_active and (word == "endif" or holds is False)
            understood = word == "endif" or not outer_active or (word, holds) in _PLAIN_BRANCHES
        elif word == "define" and active and (definition := _DEFINITION.fullmatch(rest)):
            macros[definition[1]] = definition[2]
        pieces.append(("" if understood else f"#{word}") + _blank(directive[0]))
    if opened:
        raise InputError(f"{where} ends inside an #if; it may be cut short")
    return "".join([*pieces, text[at:]]), macros


def _without_comments(text: str) -> str:
    bare, at = io.StringIO(), 0
    for found in _STRING_OR_COMMENT.finditer(text):
        if not found[0].startswith('"'):
            bare.write(text[at : found.start()] + _blank(found[0]))
            at = found.end()
    return bare.getvalue() + text[at:]


def _holds(word: str, condition: str) -> bool | None:
    test = {"if": "", "ifdef": "defined", "ifndef": "!defined"}[word] + "".join(condition.split())
    if excluded := _EXCLUDED.fullmatch(test):
        return bool(excluded[1])
    return {"0": False, "1": True}.get(test)


def _blank(text: str) -> str:
    return "\n" * text.count("\n") or " "
