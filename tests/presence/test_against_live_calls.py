"""The check, cell by cell, against what `resolve` does."""

import json
import random

import pytest

from kernel_meta.analysis import subtables
from kernel_meta.analysis.presence import walk
from kernel_meta.analysis.presence.verdicts import Verdict
from kernel_meta.errors import AmbiguousRequest, KernelNotFound
from kernel_meta.model import Row
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table
from tests.support.random_tables import (
    COLUMNS,
    DEVICES,
    Q_LENS,
    VALUES,
    answer,
    cross,
    random_rows,
)
from tests.support.tables import make_draft, make_row, make_table


@pytest.fixture(params=["whole", "in parts"], autouse=True)
def either_way(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr(walk, "_MANY_ROWS", 8)
        monkeypatch.setattr(walk, "_MANY_CELLS", 1)
        monkeypatch.setattr(subtables, "_SUBTABLE_ROWS", 6)


def block(axes, exclusions=()):
    def pairs(table):
        return [f"{name} = {json.dumps(values)}" for name, values in table.items()]

    excluded = ", ".join(f"{{ {', '.join(pairs(one))} }}" for one in exclusions)
    return "\n".join(['[[require]]\nfamily = "fmha"', *pairs(axes), f"exclude = [{excluded}]"])


def cells_with(outcome, *verdicts):
    cells = [c for verdict in verdicts for box in outcome.boxes(verdict) for c in cross(**box)]
    assert len(cells) == sum(outcome.counts[verdict] for verdict in verdicts)
    return sorted(tuple(cell.values()) for cell in cells)


@pytest.mark.parametrize("seed", range(40))
def test_each_cell_gets_the_verdict_of_a_live_call(check, seed):
    rng = random.Random(seed)
    table = make_table(random_rows(rng, rng.choice([20, 200])), columns=COLUMNS)
    axes = {"arch": DEVICES, "q_len": Q_LENS, "dtype": VALUES["dtype"], "head_dim": [64, 96, 128]}
    axes |= {name: VALUES[name] for name in ("tile", "causal", "kv_dtype") if rng.random() < 0.4}
    axes = dict(rng.sample(sorted(axes.items()), len(axes)))
    exclusions = [
        {name: rng.sample(axes[name], 1) for name in rng.sample(sorted(axes), rng.randint(2, 3))}
        for _ in range(rng.randint(0, 3))
    ]
    (outcome,) = check(table, block(axes, exclusions)).check.outcomes

    resolver, expected = Resolver(table), {}
    for cell in cross(**axes):
        excluded = any(all(cell[name] in one[name] for name in one) for one in exclusions)
        found = None if excluded else answer(resolver, **cell)
        expected.setdefault(Row if isinstance(found, Row) else found, []).append((*cell.values(),))
    for found, verdicts in {
        None: [Verdict.EXCLUDED],
        Row: [Verdict.PASSED],
        KernelNotFound: [Verdict.MISSING, Verdict.NOT_BY_DEFAULT],
        AmbiguousRequest: [Verdict.AMBIGUOUS, Verdict.UNRANKED],
    }.items():
        assert cells_with(outcome, *verdicts) == sorted(expected.get(found, []))


DAMAGES = [
    lambda row: None,
    lambda row: row._replace(arch="sm_120"),
    lambda row: row._replace(values={**row.values, "head_dim": 65}),
    lambda row: row._replace(guard="q_len <= 3"),
    lambda row: row._replace(min_driver=13000),
    lambda row: row._replace(kernels=(row.kernels[0]._replace(shared_bytes=200 * 1024),)),
    lambda row: row._replace(kernels=(row.kernels[0]._replace(sha256="f" * 64),)),
]


def test_every_damage_that_costs_a_cell_its_kernel_is_caught_and_no_other(check):
    columns = {"dtype": VALUES["dtype"], "head_dim": [64, 128]}
    rows = [
        make_row(arch, guard, 12000, tile=tile, **cell)
        for arch in ("sm_80", "sm_100f", "sm_103a")
        for tile, guard in ((16, "q_len <= 8"), (128, ""))
        for cell in cross(**columns)
    ]
    contents = make_draft(rows).contents
    axes = {"arch": ["sm_80", "sm_86", "sm_100", "sm_103"], **columns, "q_len": [1, 4, 8, 9]}
    outcomes = []
    for seed in range(150):
        rng, damaged = random.Random(seed), list(rows)
        for at in rng.sample(range(len(rows)), rng.randint(1, 3)):
            damaged[at] = rng.choice(DAMAGES)(rows[at])
        kept = {(r.arch, r.guard, *r.values.values()): r for r in damaged if r}.values()
        table = Table(encode_table(contents._replace(rows=list(kept))))
        resolver = Resolver(table)
        answers = [answer(resolver, driver=12080, **cell) for cell in cross(**axes)]
        lost = sum(not (isinstance(row, Row) and table.blob(row.sha256)) for row in answers)
        result = check(table, block({**axes, "min_driver": "12.8"}))
        assert (result.check.outcomes[0].failed_cells, result.passed) == (lost, not lost), seed
        outcomes.append(result.passed)
    assert 30 < sum(outcomes) < 120


@pytest.mark.parametrize("seed", range(2))
def test_unreachable_entries_are_those_that_no_request_gets(check, seed):
    table = make_table(random_rows(random.Random(seed), 500), columns=COLUMNS)
    resolver, reached = Resolver(table), set()
    devices = [*DEVICES, "sm_110", "sm_120"]
    for row in table.rows:
        for asked in cross(arch=devices, driver=[None, 12000], q_len=Q_LENS):
            reached.add(getattr(answer(resolver, **asked, **row.values), "symbol", None))
    audit = check(table, block({})).check.audits["fmha"]
    flagged = {table.row(number).symbol for number in [*audit.unreachable, *audit.oversized]}
    assert flagged == {row.symbol for row in table.rows} - reached
    assert audit.ambiguous
    for device, request in audit.ambiguous:
        assert answer(resolver, device.arch, device.driver, **request) is AmbiguousRequest
