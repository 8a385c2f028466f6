import json
import random
import re
import subprocess

import pytest

from artifact_loader.publish.publisher import publish
from kernel_meta.analysis import subtables
from kernel_meta.analysis.diff import compare_tables, formats
from kernel_meta.analysis.requests import request_columns
from kernel_meta.columns import Column
from kernel_meta.model import Row
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table
from tests.support import random_tables
from tests.support.random_tables import answer, cross
from tests.support.tables import COLUMNS, grid_rows, make_draft, make_row

CALL = {"args": [{"name": "q", "dtype": "dtype", "shape": ["q_len", "head_dim"]}]}


def table(rows, **changes):
    return Table(encode_table(make_draft(rows).contents._replace(**changes)))


def diff(old, new):
    old, new = (side if isinstance(side, Table) else table(side) for side in (old, new))
    return compare_tables("fmha", ("0" * 64, old), ("1" * 64, new))


def counts(family):
    return {kind: count for kind, count in family.counts.items() if count}


def breaking(family):
    return [change.kind for change in family.changes if change.breaking]


def built(row, **facts):
    return row._replace(kernels=(row.kernels[0]._replace(**facts),))


def with_column(rows, **values):
    return [row._replace(values={**row.values, **values}) for row in rows]


def test_added_entries_fold_by_column():
    family = diff(grid_rows(), grid_rows(head_dims=(64, 128, 256)))
    assert (counts(family), family.breaking, len(family.new_blobs)) == ({"added": 8}, False, 8)
    assert family.changes[0].lines == ["arch: sm_80 (4), sm_90a (4)", "head_dim: 256 (8)"]


def test_a_removed_entry_breaks_only_if_nothing_takes_its_place():
    general, special = make_row("sm_100f"), make_row("sm_103a")
    family = diff([general, special], [general])
    assert (counts(family), family.breaking) == ({"removed": 1, "moved": 1}, False)
    assert "arch=sm_103 now gets arch=sm_100f" in formats.as_text([family])
    family = diff([general, special], [special])
    assert (counts(family), breaking(family)) == ({"removed": 1, "lost": 2}, ["lost"])
    assert family.changes[0].items()[0]["request"]["arch"] == "sm_100"


@pytest.mark.parametrize(
    ("new", "shown"),
    [
        ([make_row(min_driver=12000, guard="q_len <= 64")], "q_len=65"),
        ([make_row(min_driver=13000)], "min_driver=12.0"),
        ([make_row(min_driver=12000, shared_bytes=300_000)], "0 -> 300000"),
        ([make_row(tile=8), make_row(tile=32)], "arch=sm_90"),
    ],
)
def test_other_ways_to_lose_a_request(new, shown):
    family = diff([make_row(min_driver=12000)], new)
    assert breaking(family) == ["lost"]
    assert shown in formats.as_text([family])


def test_tiles_that_callers_must_name_are_requests_of_their_own():
    rows = [make_row(tile=8), make_row(tile=32)]
    assert [item["request"]["tile"] for item in diff(rows, rows[:1]).changes[0].items()] == [32]
    assert counts(diff(rows, [*rows, make_row(tile=4)])) == {"added": 1}


def test_a_binary_that_went_missing():
    rows = grid_rows(["sm_90"])
    lacking = table(rows, blobs=make_draft(rows[1:]).contents.blobs)
    assert counts(diff(rows, lacking)) == {"lost": 1}
    assert not diff(lacking, rows).breaking
    assert breaking(diff(rows, table(rows, blobs=[]))) == ["binaries"]


def test_parameters_break_only_a_host_that_lays_them_out_itself():
    old = [built(make_row(), params=(272,), registers=96, threads=128)]
    new = [built(make_row(symbol="new"), params=(320,), registers=128, threads=256)]
    family = diff(old, new)
    assert (counts(family), breaking(family)) == ({"rebuilt": 1}, ["params"])
    for step in ("[272] -> [320]", "96 -> 128", "128 -> 256"):
        assert step in formats.as_text([family])
    old, new = (
        table([rows[0]._replace(launch={"kernels": [{"grid": [grid], "params": []}]})], call=CALL)
        for rows, grid in ((old, "q_len"), (new, "2 * q_len"))
    )
    assert not diff(old, new).breaking
    assert 'launch.kernels[0].grid: ["q_len"] -> ["2 * q_len"]' in formats.as_text([diff(old, new)])


def test_a_changed_signature_is_breaking():
    call = {"args": [{**CALL["args"][0], "align": 16}, {"name": "scale", "type": "float"}]}
    family = diff(table(grid_rows(), call=CALL), table(grid_rows(), call=call))
    assert breaking(family) == ["call"]
    assert family.changes[0].lines == ["call.args: q -> q, scale", "call.args[q].align: null -> 16"]


def test_tables_whose_columns_differ():
    rows = grid_rows()
    both = [*with_column(rows, sparse=False), *with_column(rows[:3], sparse=True)]
    optional = table(both, columns=(*COLUMNS, Column("sparse", "bool", default=False)))
    assert (counts(diff(rows, optional)), breaking(diff(rows, optional))) == ({"added": 3}, [])
    assert (diff(optional, rows).counts["removed"], breaking(diff(optional, rows))) == (
        3,
        ["columns"],
    )
    needed = table(with_column(rows, sparse=False), columns=(*COLUMNS, Column("sparse", "bool")))
    assert (counts(diff(rows, needed)), breaking(diff(rows, needed))) == ({}, ["columns"])
    no_default = table(with_column(rows, sparse=True), columns=optional.columns.values())
    assert breaking(diff(rows, no_default)) == ["lost"]

    retyped = [c._replace(type="str") if c.name == "head_dim" else c for c in COLUMNS]
    texts = [with_column([row], head_dim=str(row.values["head_dim"]))[0] for row in rows]
    assert counts(diff(rows, table(texts, columns=retyped))) == {}
    flipped = [c._replace(default=True) if c.name == "causal" else c for c in COLUMNS]
    assert breaking(diff(rows, table(rows, columns=flipped))) == ["columns"]


def test_a_new_preference_moves_requests():
    rows = [make_row(tile=16), make_row(tile=128)]
    columns = [c._replace(prefer=(128, 16)) if c.tuning else c for c in COLUMNS]
    family = diff(rows, table(rows, columns=columns))
    assert (counts(family), family.breaking) == ({"moved": 1}, False)


@pytest.mark.parametrize("seed", range(25))
def test_lost_and_moved_requests_are_those_of_live_calls(seed, monkeypatch):
    monkeypatch.setattr(subtables, "_SUBTABLE_ROWS", 20)
    rng = random.Random(seed)
    rows = [row._replace(min_driver=0) for row in random_tables.random_rows(rng)]
    rows = list({(r.arch, r.guard, *r.values.values()): r for r in rows}.values())
    old, new = (table(part, columns=random_tables.COLUMNS) for part in (rows[:-6], rows[12:]))
    found = {"lost": set(), "moved": set()}
    for change in diff(old, new).changes:
        for item in change.items() if change.kind in found else ():
            asked = item["request"]
            before, after = (answer(Resolver(side), **asked) for side in (old, new))
            assert (before.symbol, getattr(after, "symbol", None)) == (item["old"], item["new"])
            found[change.kind].add((asked["arch"], item["old"], item["new"]))

    columns = {name: values for name, values in random_tables.VALUES.items() if name != "tile"}
    resolvers = Resolver(old), Resolver(new)
    for asked in cross(arch=random_tables.DEVICES, q_len=random_tables.Q_LENS, **columns):
        before, after = (answer(resolver, **asked) for resolver in resolvers)
        if isinstance(before, Row) and not isinstance(after, Row):
            assert (asked["arch"], before.symbol, None) in found["lost"]
        elif isinstance(before, Row) and (before.arch, before.values) != (after.arch, after.values):
            assert (asked["arch"], before.symbol, after.symbol) in found["moved"]


def test_markdown_fits_a_pull_request_and_keeps_names_as_text():
    hostile = "``````\n# [x](y) <img src=z> @all " + "漢" * 2000
    columns = (*COLUMNS, Column("layout", "str"))
    old = [
        make_row(head_dim=n, layout=f"{hostile[: n % 9 * 250]}{n % 9}", symbol=f"o{n}")
        for n in range(13000)
    ]
    new = [
        built(row, symbol=hostile, sha256="f" * 64, shared_bytes=at) for at, row in enumerate(old)
    ]
    contents = make_draft(old[:1]).contents._replace(columns=columns, blobs=[])
    family = diff(*(Table(encode_table(contents._replace(rows=rows))) for rows in (old, new[2:])))
    assert counts(family) == {"removed": 2, "rebuilt": 12998, "lost": 2}
    harmless = family._replace(changes=family.changes[1:])
    for families in ([family], [harmless] * 30 + [family], [harmless] * 3000 + [family]):
        text = formats.as_markdown(families)
        assert len(text.encode()) < 65536
        assert "**Breaking:** 2 requests" in text
        assert len(formats.title(families)) < 256
        outside = re.sub(r"(?ms)^(`{3,})text\n.*?\n\1`*$", "", text)
        assert not re.search("<img|@all|```", outside)
    assert "@all" in formats.as_markdown([family])


def test_the_command_against_a_revision(command, tmp_path):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], check=True)

    manifest = tmp_path / "pins/m.toml"
    git("init", "-q")
    git("commit", "-qm", "empty", "--allow-empty")
    publish([make_draft(grid_rows()), make_draft(grid_rows(), name="gone")], "store", manifest)
    git("add", "pins")
    git("commit", "-qm", "pins")
    assert command("diff", "--rev", "HEAD", manifest) == (0, "No pin changed.\n")
    assert "the family was added" in command("diff", "--rev", "HEAD^1", manifest)[1]

    manifest.write_text(re.sub("gone = .*", "", manifest.read_text()))
    (done,) = publish([make_draft(grid_rows(head_dims=(64, 128, 256)))], "store", manifest)
    code, data = command("diff", "--rev", "HEAD", manifest, "--json")
    fmha, gone = data["families"]
    assert (code, fmha["added"], fmha["breaking"], gone["breaking"]) == (0, 8, False, True)
    assert fmha["download_bytes"] == done.new_bytes < done.stored_bytes
    assert command("diff", "--rev", "HEAD", manifest, "--fail-on-breaking")[0] == 1
    for revision in ("nowhere", "--output=x"):
        code, text = command("diff", f"--rev={revision}", manifest)
        assert (code, "cannot read" in text) == (1, True)
    assert command("diff", manifest)[0] == 2


def random_table(rng):
    """Any few of some names, as any type and in any role."""
    pools = {"int": [0, 1, 2], "bool": [False, True], "str": ["1", "x"], "dtype": ["bf16", "1"]}
    columns = []
    for name in rng.sample("abc", rng.randint(0, 3)):
        kind, tuning = rng.choice(list(pools)), rng.random() < 0.4
        value = rng.choice([None, *pools[kind]])
        prefer = (value,) if tuning and value is not None else ()
        columns.append(Column(name, kind, tuning, None if tuning else value, prefer))
    if columns and not columns[0].tuning and rng.random() < 0.3:
        columns.append(Column("d", columns[0].type, default_from=columns[0].name))
    rows = {}
    for _ in range(rng.choice([0, 1, 12])):
        values = {column.name: rng.choice(pools[column.type]) for column in columns}
        row = make_row(rng.choice(["sm_80", "sm_86", "gfx942"]), rng.choice(["", "", "q_len > 4"]))
        rows[row.arch, row.guard, *values.values()] = row._replace(values=values)
    return table(list(rows.values()), columns=columns)


def test_any_two_tables_compare_and_a_harmless_diff_loses_no_request():
    harmless = 0
    for seed in range(600):
        rng = random.Random(seed)
        old, new = random_table(rng), random_table(rng)
        family = diff(old, new)
        assert formats.as_markdown([family])
        assert json.dumps(formats.as_json([family]))
        assert family.counts["added"] - family.counts["removed"] == len(new) - len(old)
        assert diff(old, old).changes == []
        for row in () if family.breaking else old.rows:
            request = {name: row.values[name] for name in request_columns(old)}
            if isinstance(answer(Resolver(old), row.arch, q_len=9, **request), Row):
                assert isinstance(answer(Resolver(new), row.arch, q_len=9, **request), Row), seed
                harmless += 1
    assert harmless


def test_what_a_table_alone_does_not_know_is_no_change():
    whole = table([make_row(min_driver=12000, symbol="k")], files={"a/b.h": "1" * 64})
    family = diff(table([make_row(symbol="k")], blobs=[]), whole)
    assert family.changes == [] and counts(family) == {}


def test_a_release_that_changes_only_the_notes_says_just_that():
    old, new = (table(grid_rows(), about={"provenance": {"version": one}}) for one in "12")
    family = diff(old, new)
    assert ([change.kind for change in family.changes], counts(family)) == (["about"], {})
    assert not old.differs_only_in_notes(table(grid_rows()[1:], about=old.about))
