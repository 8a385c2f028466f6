import pytest

from kernel_meta.analysis.presence import read_requirements, run_check
from kernel_meta.analysis.presence.findings import all_findings
from kernel_meta.analysis.presence.formats import Result
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.table import Table
from tests.support.tables import make_table


@pytest.fixture
def check(tmp_path):
    """Checks rows, or a table, against the text of a requirements file."""

    def run(rows, text, **options):
        path = tmp_path / "requirements.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        resolver = Resolver(rows if isinstance(rows, Table) else make_table(rows, **options))
        done = run_check(read_requirements(path), lambda name: resolver)
        return Result(done, all_findings(done))

    return run
