"""`diff` and `report` on a recorded family, whose values are whole phrases and hashes."""

import hashlib

import pytest

from artifact_loader.publish.publisher import publish
from kernel_meta.columns import Column
from tests.review.browser import CHROMIUM, browser
from tests.support.tables import make_draft, make_row

COLUMNS = [Column(name, "str") for name in ("function", "constants", "config", "key")]
SHARED = " ".join(f"FLAG_{number}=false" for number in range(30))


def pin(manifest, functions, block=64):
    def row(function, heads):
        key = hashlib.sha256(f"{function} {heads}".encode()).hexdigest()[:32]
        values = {"function": function, "constants": f"H={heads} {SHARED} BT={block}"}
        made = make_row("sm_90a", symbol=function, head_dim=heads)
        return made._replace(values=values | {"config": "", "key": key})

    rows = [row(function, heads) for function in functions for heads in range(5)]
    draft = make_draft(rows, "triton.mine", columns=COLUMNS)
    files = {f"recipes/{one.values['key']}.json": rows[0].sha256[::-1] for one in rows}
    publish([draft._replace(contents=draft.contents._replace(files=files))], "store", manifest)


def test_entries_are_counted_by_kernel_and_files_by_folder(command):
    pin("old.toml", ["norm", "scan"])
    pin("new.toml", ["norm", "rope", "conv"])
    lines = command("diff", "old.toml", "new.toml")[1].splitlines()
    added = lines.index("  10 entries added")
    assert sorted(lines[added + 2 : added + 4]) == ["    conv (5)", "    rope (5)"]
    assert lines[1:4] == [
        "  BREAKING: 5 requests: no kernel any more",
        "    arch: sm_90 (5)",
        "    scan (5)",
    ]
    assert "    added recipes/*.json (10)" in lines and max(map(len, lines)) < 140


def test_a_changed_phrase_shows_the_words_that_changed(command):
    pin("old.toml", ["norm"])
    pin("new.toml", ["norm"], block=32)
    said = command("diff", "old.toml", "new.toml")[1]
    assert "5 entries: constants went from BT=64 to BT=32\n" in said


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_the_report_lists_kernels_and_fits_the_window(command, tmp_path):
    pin("kernels.toml", ["norm", "scan"])
    assert command("report", "-m", "kernels.toml")[0] == 0
    with browser(tmp_path / "profile") as page:
        page.open((tmp_path / "kernel-report.html").as_uri())
        assert page.texts(".grid th[scope=row]") == ["norm", "scan"] and not page.texts("td.hole")
        page.click("td.served button")
        assert page.read("document.querySelector('.entries table').offsetWidth") <= 1200
