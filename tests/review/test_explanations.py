"""What `check`, `diff` and `query` tell a reviewer, through the command line."""

import subprocess
from pathlib import Path

import pytest

from artifact_loader.publish.publisher import publish
from kernel_meta import limits
from kernel_meta.columns import Column
from tests.support.tables import COLUMNS, grid_rows, make_draft, make_row

REQUIRE = '[[require]]\nfamily = "fmha"\narch = "sm_90"\ndtype = "bf16"\nhead_dim = 128\n'
TENSOR = {"name": "q", "dtype": "dtype", "shape": ["q_len", "heads", "head_dim"]}
IMPORTED = (*COLUMNS[:3], Column("tile", "int", tuning=True), Column("regs", "int", tuning=True))


def pin(manifest, rows, name="fmha", **changes):
    draft = make_draft(rows, name)
    publish([draft._replace(contents=draft.contents._replace(**changes))], "store", manifest)


def pin_call(manifest, guards=("",), call=(), kernel=(), columns=COLUMNS, **launch):
    launch["kernels"] = [{"grid": ["q_len"], "block": [32], "params": ["q"], **dict(kernel)}]
    rows = [make_row(guard=guard)._replace(launch=launch) for guard in guards]
    call = {"args": [TENSOR], **dict(call)}
    sizes = sorted({"q_len", "heads", *call.get("let", ())} - {one.name for one in columns})
    pin(manifest, rows, call=call, sizes=sizes, columns=columns)


def passing(**param):
    return {"kernel": {"params": [param]}}


@pytest.mark.parametrize(
    ("family", "listed", "kind", "said"),
    [
        ({"guards": ["q_len <= 4"]}, "", "missing", "such as q_len=5"),
        ({"guards": ["8 // q_len", "q_len > 8"]}, "", "missing", "such as q_len=0"),
        ({"guards": ["q_len <= 4", "q_len >= 4"]}, "", "ambiguous", "such as q_len=4"),
        (
            {"guards": ["n < 9"], "call": {"let": {"n": "2 * q_len"}}},
            "q_len = 5",
            "missing",
            "n=10",
        ),
        ({"call": {"checks": ["q_len <= 4"]}}, "", "refused", "needs q_len <= 4, but q_len=5"),
        ({"call": {"checks": ["heads > 9 + q_len"]}}, "heads = 9", "refused", "heads > 9 + q_len"),
        ({"call": {"let": {"causal": "q_len > 64"}}}, "", "missing", "such as q_len=65"),
        ({"checks": ["q_len <= heads * 99"]}, "", "refused", "needs q_len <= heads * 99"),
        ({"checks": ["sm_count > 99"]}, "", "refused", "sm_count=1"),
        ({"kernel": {"grid": [1, "q_len"]}}, "", "refused", "65,535, but q_len=65536"),
        ({"kernel": {"block": ["heads"]}}, "heads = [8, 2048]", "refused", "at most 1024 threads"),
        ({"kernel": {"block": [1, 1, "heads"]}}, "heads = [8, 65]", "refused", "at most 64"),
        ({"kernel": {"cluster": ["q_len"]}}, "q_len = 17", "refused", "16 blocks in a cluster"),
        (passing(pointer="q", offset="512 * heads"), "q_len = 1", "refused", "to lie within q"),
        (passing(pointer="q", offset="8 % (q_len - 1)"), "heads = 1", "refused", "q_len=1"),
        (passing(pointer="q", offset="q_len", align=4), "heads = 1", "refused", "multiple of 4"),
        (passing(tensor_map="q", box=[1, 1, 8], swizzle="heads"), "heads = 48", "refused", "swiz"),
        (
            passing(tensor_map="q", box=[1, 8], shape=[2, "q_len"]),
            "heads = 1",
            "refused",
            "a layout that suits",
        ),
        ({"kernel": {"shared_bytes": "1024 * heads"}}, "", "refused", "heads=228"),
        ({"kernel": {"params": [{"i32": "q_len * 4096"}]}}, "", "refused", "q_len=524288"),
    ],
)
def test_check_names_a_call_that_fails(command, family, listed, kind, said):
    pin_call("m.toml", **family)
    Path("requirements.toml").write_text(REQUIRE + listed)
    code, data = command("check", "-m", "m.toml", "--json")
    assert (code, data["findings"][0]["kind"], data["findings"][0]["level"]) == (1, kind, "error")
    assert said in command("check", "-m", "m.toml")[1]


@pytest.mark.parametrize(
    ("family", "listed"),
    [
        ({"guards": ["q_len * heads * head_dim <= 1000000", "q_len * heads > 7812"]}, ""),
        ({"guards": ["q_len % 8 == 0", "q_len % 8"]}, 'q_len = "1..100000"'),
        (
            {"guards": ["q_len <= 4"], "call": {"checks": ["q_len <= heads"]}},
            "heads = 4\nq_len = 3",
        ),
        ({"guards": ["q_len < 2 * heads + 1"], "call": {"checks": ["q_len <= heads"]}}, ""),
        ({"guards": ["n < 9"], "call": {"let": {"n": "2 * q_len"}}}, 'q_len = "0..4"'),
        ({"kernel": {"params": [{"i32": "q_len * head_dim"}, {"i32": "q.stride[0]"}]}}, ""),
    ],
)
def test_check_proves_what_holds(command, family, listed):
    pin_call("m.toml", **family)
    Path("requirements.toml").write_text(REQUIRE + listed)
    assert command("check", "-m", "m.toml", "--strict")[0] == 0


def test_what_is_not_proved_fails(command, monkeypatch):
    monkeypatch.setattr(limits, "SOLVER_STEPS", 3000)
    pin_call("old.toml")
    pin_call(
        "new.toml",
        let={"root": "min(q_len, 999999)", "other": "min(heads + 1, 999999)"},
        checks=["root * root != 2 * other * other"],
    )
    Path("requirements.toml").write_text(REQUIRE)
    for words in (
        ("check", "-m", "new.toml"),
        ("diff", "old.toml", "new.toml", "--fail-on-breaking"),
    ):
        code, text = command(*words)
        assert (code, "not proved" in text) == (1, True)


def test_a_new_tensor_map_is_not_proved_to_suit_old_calls(command):
    pin_call("old.toml")
    pin_call("new.toml", kernel={"params": [{"tensor_map": "q", "box": [1, 1, 64]}]})
    assert "not proved to work" in command("diff", "old.toml", "new.toml")[1]


def test_a_tuning_argument_may_be_given_or_left_out(command):
    for manifest, tiles in ("one.toml", [8]), ("tie.toml", [8, 32]), ("best.toml", [8, 16]):
        pin(manifest, [make_row(tile=n) for n in tiles], call={"args": [TENSOR, {"name": "tile"}]})
    Path("requirements.toml").write_text(REQUIRE)
    assert [command("check", "-m", name)[0] for name in ("one.toml", "tie.toml")] == [0, 1]
    pairs = ("one.toml", "best.toml"), ("one.toml", "tie.toml"), ("best.toml", "one.toml")
    assert [command("diff", *pair, "--fail-on-breaking")[0] for pair in pairs] == [0, 1, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"columns": [column._replace(prefer=()) for column in COLUMNS]},
        {"columns": [c._replace(tuning=c.tuning or c.name == "causal") for c in COLUMNS]},
        {"rows": [make_row(guard="n < 4"), make_row(guard="n >= 4")], "sizes": ["q_len", "n"]},
    ],
)
def test_a_request_that_must_say_more_is_broken(command, changes):
    rows = [make_row(), make_row(tile=16)]
    pin("old.toml", rows)
    pin("new.toml", **{"rows": rows, **changes})
    assert command("diff", "old.toml", "new.toml", "--fail-on-breaking")[0] == 1


def test_shared_memory_is_judged_for_each_device(command):
    for manifest, kib in ("old.toml", 1), ("new.toml", 120):
        kernel = {"grid": [1], "params": [], "shared_bytes": f"{kib} * 1024 * (q_len > 9)"}
        row = make_row("sm_80")._replace(launch={"kernels": [kernel]})
        pin(manifest, [row], call={"args": [TENSOR]}, sizes=["q_len", "heads"])
    lost = command("diff", "old.toml", "new.toml", "--json")[1]["families"][0]["changes"][0]
    assert [item["request"]["arch"] for item in lost["items"]] == ["sm_86", "sm_89"]


def test_a_newer_driver_must_have_its_binary_too(command):
    rows = [make_row(min_driver=12000), make_row(min_driver=13000)]
    pin("m.toml", rows, blobs=make_draft(rows[:1]).contents.blobs)
    Path("requirements.toml").write_text(REQUIRE + 'min_driver = "12.8"')
    assert command("check", "-m", "m.toml", "--json")[1]["findings"][0]["kind"] == "no_binary"


def test_diff_keeps_retuning_and_changed_columns_apart_from_loss(command):
    def rows(sizes, **values):
        return [make_row(head_dim=size, **{"regs": 0, **values}) for size in sizes]

    kept, masked, tuned, lost = range(40), range(100, 130), range(200, 220), range(300, 305)
    pin(
        "old.toml",
        rows(kept) + rows(masked, causal=True) + rows(tuned) + rows(lost, dtype="fp16"),
        columns=IMPORTED,
    )
    pin("new.toml", rows(kept) + rows(masked) + rows(tuned, regs=48), columns=IMPORTED)
    for number in range(12):
        pin("old.toml", grid_rows(), f"a{number}")
        pin("new.toml", grid_rows(head_dims=(64, 128, 256, 512)), f"a{number}")
    lines = command("diff", "old.toml", "new.toml")[1].splitlines()
    assert len(lines) <= 100
    assert [line for line in lines if line[:3] != "   "][1:5] == [
        "  BREAKING: 5 requests: no kernel any more",
        "  BREAKING: 30 entries: causal went from true to false",
        "  20 entries retuned: regs went from 0 to 48",
        "  5 entries removed",
    ]
    pin("tuned.toml", rows(tuned, regs=48), columns=IMPORTED)
    pin("untuned.toml", rows(tuned), columns=IMPORTED)
    assert command("diff", "untuned.toml", "tuned.toml", "--fail-on-breaking")[0] == 0


def test_diff_names_a_few_rebuilt_entries_and_says_when_it_cannot_see_them(command):
    rows = grid_rows()
    pin("old.toml", rows)
    pin(
        "new.toml",
        [make_row(r.arch, symbol=f"again{n}", **r.values) for n, r in enumerate(rows[:6])]
        + rows[6:],
    )
    assert command("diff", "old.toml", "new.toml")[1].count("again") == 6
    bare = [row._replace(kernels=(row.kernels[0]._replace(sha256=""),)) for row in rows]
    pin("bare.toml", bare, blobs=[])
    for old in "old.toml", "bare.toml":
        text = command("diff", old, "bare.toml")[1]
        assert ("rebuilds cannot be seen for 16 entries" in text, "rebuilt" in text) == (
            True,
            False,
        )


@pytest.mark.parametrize("moved", ["link", "folder", "file"])
def test_diff_reads_what_the_path_led_to_at_the_revision(command, moved):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], check=True)

    def point(version):
        Path("now").unlink(missing_ok=True)
        Path("now").symlink_to(f"{version}/m.toml" if moved == "link" else version)

    git("init", "-q")
    pin("v1/m.toml", grid_rows())
    point("v1")
    git("add", "v1", "now")
    git("commit", "-qm", "one")
    pin("v2/m.toml", grid_rows()[1:])
    point("v2")
    if moved == "file":
        git("rm", "-rq", "v1")
        git("add", "v2")
    path = {"link": "now", "folder": "now/m.toml", "file": "v2/m.toml"}[moved]
    code, text = command("diff", "--rev", "HEAD", path, "--fail-on-breaking")
    assert (code, "no kernel any more" in text) == (1, True)


def test_query_finds_a_blob_by_hash_and_shows_its_source(command):
    rows, source = grid_rows(), {"package": "kernels", "version": "1.2", "compilers": ["a", "b"]}
    pin("m.toml", rows, about={"provenance": source}, files={"x/k.cubin": rows[3].sha256})
    for asked in rows[3].sha256, rows[3].sha256[:12].upper(), f"sha256:{rows[3].sha256}":
        text = command("query", "-m", "m.toml", asked)[1]
        for part in f"entry: {rows[3].symbol}", "x/k.cubin", "in fmha", "package kernels":
            assert part in text
    (blob,) = command("query", "-m", "m.toml", rows[3].sha256, "--json")[1]["blobs"]
    assert (blob["provenance"], len(blob["entries"])) == (source, 1)
    assert (
        "from: compilers a, b; package kernels; version 1.2" in command("query", "-m", "m.toml")[1]
    )
    assert command("query", "-m", "m.toml", "0" * 64)[0] == 1


def test_no_command_prints_control_characters(command):
    text = "\x1b[2J\x9b\u202e\r\n::error::x"
    columns = (*COLUMNS, Column("layout", "str"))
    rows = [make_row(symbol=f"{text}{n}", layout=f"{text}{n}", tile=n) for n in range(2)]
    pin("m.toml", rows, columns=columns, about={"provenance": {"license": text}})
    pin("old.toml", [make_row(layout="plain", tile=0)], columns=columns)
    Path("requirements.toml").write_text(REQUIRE + 'layout = "plain"')
    query = ("query", "-m", "m.toml")
    resolve = (*query, "fmha", "--resolve", "--arch", "sm_90", "dtype=bf16", "head_dim=128")
    for words in (
        *(query, (*query, "fmha"), (*query, "fmha", "tile=1"), (*query, rows[0].sha256)),
        *(resolve, (*resolve, "layout=other"), ("check", "-m", "m.toml")),
        *(("diff", "old.toml", "m.toml"), ("diff", "old.toml", "m.toml", "--markdown")),
    ):
        output = command(*words)[1]
        assert "\\x1b" in output, words
        assert all(line.isprintable() and line[:2] != "::" for line in output.split("\n")), words


@pytest.mark.parametrize("words", [("report", "-o"), ("check", "--junit")])
def test_an_output_replaces_only_its_own_kind(command, words):
    pin("m.toml", grid_rows())
    Path("requirements.toml").write_text(REQUIRE)
    Path("notes").write_text("mine")
    assert [command(*words, name, "-m", "m.toml")[0] for name in ("out", "out", "notes")] == [
        0,
        0,
        1,
    ]
    assert Path("notes").read_text() == "mine"


def test_registers_limit_a_block(command):
    def pin_using(manifest, registers):
        launch = {"kernels": [{"grid": [1], "block": ["heads"], "params": ["q"]}]}
        row = make_row()
        kernels = (row.kernels[0]._replace(registers=registers, threads=0),)
        rows = [row._replace(launch=launch, kernels=kernels)]
        pin(manifest, rows, call={"args": [TENSOR]}, sizes=["heads", "q_len"])

    pin_using("old.toml", 64)
    pin_using("new.toml", 65)
    Path("requirements.toml").write_text(REQUIRE + "heads = 1024")
    assert [command("check", "-m", f"{one}.toml")[0] for one in ("old", "new")] == [0, 1]
    code, said = command("diff", "old.toml", "new.toml", "--fail-on-breaking")[:2]
    assert code == 1 and "at most 896 threads in a block" in said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"cooperative": True}, "a cooperative grid that fits the GPU"),
        ({"grid": [2], "cluster": [2]}, "arch=sm_89: the launch needs a chip that has clusters"),
    ],
)
def test_a_launch_that_asks_more_of_the_device_is_breaking(command, change, said):
    for manifest, more in ("old.toml", {}), ("new.toml", change):
        launch = {"kernels": [{"grid": ["q_len"], "block": [32], "params": ["q"], **more}]}
        rows = [make_row("compute_86")._replace(launch=launch)]
        pin(manifest, rows, call={"args": [TENSOR]}, sizes=["heads", "q_len"])
    code, text = command("diff", "old.toml", "new.toml", "--fail-on-breaking")[:2]
    assert code == 1 and said in text
