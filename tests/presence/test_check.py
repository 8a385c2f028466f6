import json
from xml.etree import ElementTree

import pytest

from kernel_meta.analysis.presence import formats
from kernel_meta.columns import Column
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table
from tests.support.tables import COLUMNS, grid_rows, make_draft, make_row

REQUIRE = '[[require]]\nfamily = "fmha"\n'
FORBID = '[[forbid]]\nfamily = "fmha"\n'
ONE = REQUIRE + 'arch = "sm_90"\ndtype = "bf16"\nhead_dim = 128\n'
CALL = {"args": [{"name": "q", "dtype": "dtype", "shape": ["q_len", "head_dim"]}]}


def edited(rows, **changes):
    return Table(encode_table(make_draft(rows).contents._replace(**changes)))


def kinds(result):
    return [(finding.level, finding.kind, finding.total) for finding in result.findings]


def test_a_column_that_is_left_out_may_have_any_value(check):
    result = check([make_row(causal=True)], REQUIRE + 'arch = "sm_90"\nhead_dim = 128')
    assert formats.as_text(result) == "passed: 1 cell in 1 requirement"


def test_a_family_published_for_one_of_two_architectures(check):
    rows = [*grid_rows(["sm_90a"], [128, 256]), *grid_rows(["sm_120"], [128])]
    axes = 'arch = ["sm_90", "sm_120"]\ndtype = ["fp16", "bf16"]\nhead_dim = [128, 256]'
    result = check(rows, REQUIRE + axes)
    first, box, *nearest, last = formats.as_text(result).split("\n")
    assert first.endswith("requirements.toml:1: error: fmha: 2 of 8 cells: no kernel")
    assert box == "  arch=sm_120 dtype=fp16,bf16 head_dim=256  (2 cells)"
    assert any("head_dim is 128, not 256" in line for line in nearest)
    assert any("arch is sm_90a, which sm_120 cannot run" in line for line in nearest)
    assert last == "FAILED: 8 cells in 1 requirement, 2 failing"


def test_a_hole_between_guards(check):
    rows = [make_row(tile=16, guard="q_len <= 4"), make_row(guard="q_len > 8")]
    text = formats.as_text(check(rows, ONE + 'q_len = "1..100000"'))
    assert "head_dim=128 q_len=5..8  (4 cells)" in text
    assert "nearest: needs q_len <= 4, but q_len=5" in text
    assert check(rows, ONE + 'q_len = "1..64"\nexclude = { q_len = "5..8" }').passed


def test_two_sizes_cost_their_sum_where_guards_take_them_apart(check):
    table = edited([make_row(guard="q_len <= 4000 or kv_len % 2")], sizes=("q_len", "kv_len"))
    result = check(table, ONE + 'q_len = "1..4096"\nkv_len = "1..4096"')
    assert kinds(result) == [("error", "missing", 96 * 2048)]


def test_independent_holes_take_a_line_each(check):
    axes = 'arch = ["sm_80", "sm_90"]\ndtype = ["fp16", "bf16", "e4m3"]\nhead_dim = [64, 96, 128]'
    (finding,) = check(grid_rows(), REQUIRE + axes).findings
    assert [item.text for item in finding.items] == [
        "arch=sm_80,sm_90 dtype=e4m3 head_dim=64,96,128  (6 cells)",
        "arch=sm_80,sm_90 dtype=fp16,bf16 head_dim=96  (4 cells)",
    ]


def test_the_nearest_number_comes_first(check):
    result = check(grid_rows(["sm_90"], [64, 96, 512]), ONE)
    assert "head_dim is 96, not 128" in result.findings[0].items[0].notes[0]


def test_forbid(check):
    assert check(grid_rows(), FORBID + 'arch = "sm_100"').passed
    result = check(grid_rows(), FORBID + 'arch = "sm_86"\nhead_dim = [64, 96]')
    assert kinds(result) == [("error", "forbidden", 1)]
    assert "entry: sm_80 " in formats.as_text(result)


def test_a_driver_that_is_too_old(check):
    rows = [make_row(min_driver=13000)]
    assert check(rows, ONE + 'min_driver = "13.0"').passed
    assert "needs a driver for CUDA 13.0" in formats.as_text(check(rows, ONE + "min_driver = 12.8"))


def test_an_entry_without_its_binary_serves_nothing_and_hides_its_fallback(check):
    rows = [make_row("sm_103a"), make_row("sm_100f")]
    table = edited(rows, blobs=make_draft(rows[1:]).contents.blobs)
    for cell in ("", 'dtype = "bf16"\nhead_dim = 128'):
        (finding,) = check(table, f'{REQUIRE}arch = ["sm_100", "sm_103"]\n{cell}').findings
        assert (finding.kind, finding.items[0].data["arch"]) == ("no_binary", ["sm_103"])
    alone = check(edited(rows, blobs=[]), REQUIRE + 'arch = "sm_103"')
    assert alone.passed
    assert "by the table alone" in formats.summary(alone)


def test_ambiguity_fails_only_where_the_caller_cannot_settle_it(check):
    tiles = [make_row(tile=8), make_row(tile=32)]
    result = check(tiles, ONE)
    assert kinds(result) == [("error", "unranked", 1), ("warning", "tie", 1)]
    imported = check(tiles, ONE, columns=[column._replace(prefer=()) for column in COLUMNS])
    assert kinds(imported) == [("warning", "unranked", 1)]
    assert imported.passed
    assert not imported._replace(strict=True).passed
    assert "add tile (8, 32)" in formats.as_text(result)
    assert kinds(check(edited(tiles, call=CALL), ONE))[0] == ("error", "ambiguous", 1)
    overlapping = [make_row(guard="q_len <= 8"), make_row(guard="q_len >= 8")]
    (failure, tie) = check(overlapping, ONE + 'q_len = "1..16"').findings
    assert (failure.kind, failure.items[0].data["q_len"]) == ("ambiguous", [8])
    assert tie.items[0].data["q_len"] == 8


def test_a_kernel_that_the_defaults_do_not_reach(check):
    assert kinds(check([make_row(causal=True)], ONE)) == [("error", "not_by_default", 1)]


def test_entries_that_no_request_reaches_or_no_device_fits(check):
    rows = [
        make_row(),
        make_row(head_dim=1, guard="q_len < 4 and q_len > 8", symbol="never_true"),
        make_row(head_dim=2, symbol="always_beaten"),
        make_row(head_dim=2, guard="q_len >= 0"),
        make_row(head_dim=3, shared_bytes=227 * 1024 + 1, symbol="too_big"),
        make_row(head_dim=4, shared_bytes=227 * 1024),
        make_row(head_dim=5, min_driver=12000),
        make_row(head_dim=5, min_driver=13000),
        *(make_row(arch, head_dim=6) for arch in ("sm_100f", "sm_103a")),
    ]
    result = check(rows, ONE)
    found = {f.kind: {item.data["symbol"] for item in f.items} for f in result.findings}
    assert found == {"oversized": {"too_big"}, "unreachable": {"never_true", "always_beaten"}}
    assert "needs 232,449 bytes, and sm_90 has 232,448" in formats.as_text(result)


def test_selected_rows_are_those_of_required_cells(check):
    text = REQUIRE + 'arch = "sm_90"\nhead_dim = [64, 128]\nexclude = { head_dim = 128 }\n' + FORBID
    done = check(grid_rows(), text).check
    rows = [done.resolvers["fmha"].table.row(n) for n in done.selected_rows()["fmha"]]
    assert [(row.arch, row.values["head_dim"]) for row in rows] == [("sm_90a", 64)] * 4


@pytest.fixture
def hostile(check):
    text = "x\n::error::</failure>\x1b[2J 100%"
    row = make_row(symbol=text, layout=text)
    requirement = ONE + 'layout = "other"\n' + FORBID + "head_dim = 96"
    return check([row], requirement, columns=(*COLUMNS, Column("layout", "str")))


def test_junit(hostile):
    suite = ElementTree.fromstring(formats.as_junit(hostile)).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert "x\\n::error::</failure>\\x1b" in suite.find("testcase/failure").text


def test_annotations_and_text_keep_names_on_their_line(hostile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (annotation,) = formats.as_annotations(hostile, "manifest.toml")
    head = "::error file=requirements.toml,line=1,title=fmha%3A 1 of 1 cell%3A no kernel::"
    assert annotation.startswith(head)
    assert annotation.isprintable()
    assert "%0A" in annotation
    assert "100%25" in annotation
    assert not any(line.strip().startswith("::") for line in formats.as_text(hostile).split("\n"))


def test_json(hostile):
    data = json.loads(json.dumps(formats.as_json(hostile)))
    assert (data["passed"], data["cells"], data["failed_cells"]) == (False, 2, 1)
    assert data["findings"][0]["items"][0]["what"]["layout"] == ["other"]
