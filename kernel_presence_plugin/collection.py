"""A requirements file as test cases, one for each block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kernel_meta.analysis.presence import Requirement, read_requirements
from kernel_meta.errors import ArtifactError
from kernel_presence_plugin.presence import presence_for


class RequirementsFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            requirements = read_requirements(self.path)
        except ArtifactError as error:
            raise self.CollectError(str(error)) from None
        seen = Counter[str]()
        for requirement in requirements:
            # Counted, so that a name does not change when a line is added above it.
            seen[name := f"{requirement.kind}-{requirement.family}"] += 1
            yield Case.from_parent(self, name=f"{name}-{seen[name]}", requirement=requirement)


class Case(pytest.Item):
    def __init__(self, *, requirement: Requirement, **options: Any) -> None:
        super().__init__(**options)
        self._requirement = requirement

    def runtest(self) -> None:
        try:
            presence_for(self.config).check(self._requirement)
        except ArtifactError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._requirement.line - 1, self.name
