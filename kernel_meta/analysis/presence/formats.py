"""A check's result as text, JSON, JUnit XML and GitHub annotations."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernel_meta.analysis.presence import Check
from kernel_meta.analysis.presence.findings import MAX_LISTED, MAX_SHOWN, Finding
from kernel_meta.formatting import counted, one_line, shortened

_LINE_CHARS = 1200


class Result(NamedTuple):
    check: Check
    findings: Sequence[Finding]
    strict: bool = False
    """If this is true, warnings fail too."""
    proved_blobs: int | None = None

    def fails(self, finding: Finding) -> bool:
        return self.strict or finding.level == "error"

    @property
    def passed(self) -> bool:
        return not any(map(self.fails, self.findings))


def as_text(result: Result) -> str:
    lines = []
    for finding in result.findings:
        where = f"{one_line(finding.requirement.where)}: " if finding.requirement else ""
        lines += [f"{where}{finding.level}: {_title(finding)}", *_details(finding)]
    return "\n".join([*lines, summary(result)])


def summary(result: Result) -> str:
    check = result.check
    cells = sum(outcome.cells for outcome in check.outcomes)
    parts = [f"{counted(cells, 'cell')} in {counted(len(check.outcomes), 'requirement')}"]
    if failed := sum(outcome.failed_cells for outcome in check.outcomes):
        parts.append(f"{failed:,} failing")
    if warnings := sum(finding.level == "warning" for finding in result.findings):
        parts.append(counted(warnings, "warning"))
    if result.proved_blobs is not None:
        parts.append(f"{counted(result.proved_blobs, 'blob')} proved")
    if alone := [name for name, one in check.resolvers.items() if not one.table.has_binaries]:
        parts.append(f"by the table alone for {', '.join(alone)}, which has no binaries")
    return one_line(f"{'passed' if result.passed else 'FAILED'}: {', '.join(parts)}")


def describe(finding: Finding) -> str:
    return "\n".join([_title(finding), *_details(finding)])


def as_json(result: Result) -> dict[str, Any]:
    outcomes = result.check.outcomes
    return {
        "passed": result.passed,
        "cells": sum(outcome.cells for outcome in outcomes),
        "failed_cells": sum(outcome.failed_cells for outcome in outcomes),
        "proved_blobs": result.proved_blobs,
        "requirements": [
            {
                "where": outcome.requirement.where,
                "kind": outcome.requirement.kind,
                "family": outcome.requirement.family,
                "cells": outcome.cells,
                "failed_cells": outcome.failed_cells,
            }
            for outcome in outcomes
        ],
        "findings": [
            {
                "level": finding.level,
                "kind": finding.kind,
                "family": finding.family,
                "where": finding.requirement.where if finding.requirement else None,
                "summary": finding.summary,
                "count": finding.total,
                "items": [{"what": item.data, "notes": item.notes} for item in finding.items],
            }
            for finding in result.findings
        ],
    }


def as_junit(result: Result) -> bytes:
    """A case for each requirement, and one for each family's table and binaries."""
    from xml.etree import ElementTree

    cases: dict[object, tuple[str, str, list[Finding]]] = {}
    for outcome in result.check.outcomes:
        one = outcome.requirement
        cases[id(one)] = one.family, f"{one.kind} at {one.where}", []
    for family in result.check.resolvers:
        cases[family] = family, "entries", []
    for finding in result.findings:
        key = id(finding.requirement) if finding.requirement else finding.family
        cases.setdefault(key, (finding.family, "entries", []))[2].append(finding)

    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="kernel presence", errors="0")
    for family, name, findings in cases.values():
        case = ElementTree.SubElement(suite, "testcase", classname=family, name=one_line(name))
        if failing := list(filter(result.fails, findings)):
            failure = ElementTree.SubElement(case, "failure", message=_title(failing[0]))
            failure.text = "\n".join(map(describe, failing))
        if others := [finding for finding in findings if not result.fails(finding)]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(describe, others))
    suite.set("tests", str(len(cases)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    ElementTree.indent(suites)
    xml: bytes = ElementTree.tostring(suites, "utf-8", xml_declaration=True)
    return xml


def as_annotations(result: Result, manifest_path: str) -> Iterator[str]:
    """Gives workflow commands, which GitHub shows at the requirement's line."""
    for finding in result.findings:
        source = finding.requirement
        yield annotation(
            "error" if result.fails(finding) else "warning",
            "\n".join(_details(finding)) or finding.summary,
            file=one_line(os.path.relpath(source.path if source else manifest_path)),
            line=str(source.line if source else 1),
            title=_title(finding),
        )


def annotation(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{name}={_escaped(text, ':,')}" for name, text in properties.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(char): f"%{ord(char):02X}" for char in "%\r\n" + also})


def _title(finding: Finding) -> str:
    return one_line(f"{finding.family}: {finding.summary}")


def _details(finding: Finding) -> list[str]:
    lines = []
    for item in finding.items[:MAX_SHOWN]:
        lines += [f"  {item.text}", *(f"    {note}" for note in item.notes)]
    if (rest := len(finding.items) - MAX_SHOWN) > 0:
        at_least = "at least " * (len(finding.items) == MAX_LISTED)
        lines.append(f"  ... and {at_least}{rest:,} more lines, which --json lists")
    return [one_line(shortened(line, _LINE_CHARS)) for line in lines]
