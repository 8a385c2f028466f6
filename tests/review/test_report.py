"""The report in headless Chromium."""

import html
import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from artifact_loader.cli.main import kernel_meta
from artifact_loader.publish.publisher import publish
from kernel_meta.columns import Column
from tests.presence.test_solver import passes, random_guard
from tests.review.browser import CHROMIUM, browser, flags
from tests.support.tables import COLUMNS, image_of, make_draft, make_row

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data &amp;'

# Uses the page in a frame as a person would, and writes down what it shows after each step.
VISITOR = """<iframe src="kernel-report.html"></iframe><pre></pre><script>
onload = async () => {
  const page = frames[0].document, seen = {};
  const texts = (within, what) => [...within.querySelectorAll(what)].map(one => one.textContent);
  const lines = table => [...table.rows].map(row => texts(row, "th, td"));
  const grids = () => Object.fromEntries([...page.querySelectorAll("section")].map(
      one => [one.firstChild.textContent, lines(one.querySelector(".grid"))]));
  const choose = (name, value) => new Promise(done => {
    const select = page.getElementsByName(name)[0];
    frames[0].addEventListener("hashchange", done, {once: true});
    select.value = value;
    select.dispatchEvent(new Event("change"));
  });
  seen.first = grids();
  seen.holes = page.querySelectorAll("td.hole").length;
  page.querySelector("td.served button").click();
  seen.entries = lines(page.querySelector(".entries table"));
  await choose("sizes", "q_len=5");
  seen.sized = grids();
  await choose("columns", "layout");
  await choose("where.head_dim", "128");
  seen.filtered = grids();
  await choose("family", "wide");
  seen.wide = page.querySelector("section p").textContent;
  seen.images = page.images.length;
  seen.fetched = frames[0].performance.getEntriesByType("resource").length;
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def visit(page, profile):
    options = ["--allow-file-access-from-files", "--virtual-time-budget=10000", "--dump-dom"]
    command = [CHROMIUM, *flags(profile), *options, page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.+?)</pre>", dom)[1]))


def test_the_page(command, tmp_path):
    rows = [
        make_row("sm_100f", head_dim=64, layout="plain", symbol="a"),
        make_row("sm_100f", head_dim=64, layout="plain", causal=True, symbol="b"),
        make_row("sm_100f", head_dim=128, layout=HOSTILE, symbol="c"),
        make_row("sm_100f", "q_len <= 4", dtype="fp16", head_dim=128, layout="plain", symbol="d"),
        make_row("sm_103a", dtype="fp16", head_dim=256, layout="plain", symbol="e"),
    ]
    wide = make_draft([make_row(head_dim=n) for n in range(300)], name="wide")
    columns = (*COLUMNS, Column("layout", "str"))
    publish([make_draft(rows, columns=columns), wide], "store", "<m>.toml")
    assert command("report", "-m", "<m>.toml")[0] == 0
    page = Path("kernel-report.html").read_text()
    assert "<img" not in page
    assert "<m>" not in page
    (tmp_path / "visitor.html").write_text(VISITOR.replace('.html"', '.html#family=fmha"'))
    seen = visit(tmp_path / "visitor.html", tmp_path / "profile")

    size = len(image_of("a")) / 1000
    one, two = f"1{size:.1f} kB", f"2{2 * size:.1f} kB"
    assert seen["first"]["sm_100, sm_107"] == [
        ["dtype ↓  head_dim →", "64", "128", "256"],
        ["bf16", two, one, "none"],
        ["fp16", "none", one, "none"],
    ]
    assert (seen["first"]["sm_103"][2], seen["holes"]) == (["fp16", "none", one, one], 5)
    assert [line[:2] for line in seen["entries"]] == [
        ["target", "causal"],
        ["sm_100f", "false"],
        ["sm_100f", "true"],
    ]
    assert seen["sized"]["sm_100, sm_107"][2] == ["fp16", "none", "none", "none"]
    assert seen["filtered"]["sm_103"][:2] == [
        ["dtype ↓  layout →", HOSTILE, "plain"],
        ["bf16", one, "none"],
    ]
    assert seen["wide"].startswith("300 entries")
    assert (seen["images"], seen["fetched"]) == (0, 0)


GUARDS = list(dict.fromkeys(random_guard(random.Random(seed)) for seed in range(48)))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Opens the report at a link. Its first cell has 120 entries, and only the last are causal."""
    folder = tmp_path_factory.mktemp("report")
    rows = [
        make_row("sm_90a", head_dim=64, tile=n, causal=n >= 110, symbol=f"k{n}") for n in range(120)
    ]
    rows += [make_row("sm_90a", head_dim=n) for n in (128, 256, 512, *range(600, 616))]
    rows += [make_row("sm_80", "q_len * 64 <= 6400", dtype="fp16", head_dim=64)]
    guarded = make_draft(
        [make_row(guard=g, symbol=f"g{n}") for n, g in enumerate(GUARDS)], "guarded"
    )
    guarded = guarded._replace(contents=guarded.contents._replace(sizes=("a", "b")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARTIFACT_LOADER_CACHE", str(folder / "cache"))
        publish([make_draft(rows), guarded], folder / "store", folder / "m.toml")
        assert not kernel_meta(["report", "-m", f"{folder}/m.toml", "-o", f"{folder}/r.html"])
    with browser(folder / "profile") as tab:

        def visit(link="", **window):
            tab.open(f"{(folder / 'r.html').as_uri()}#{link}", **window)
            return tab

        yield visit


SM_90 = "section:last-of-type"


def test_a_list_names_its_kernels_shows_every_column_and_has_pages(page):
    tab = page()
    tab.click(f"{SM_90} td.served button")
    assert tab.texts(".entries th") == ["target", "causal", "tile", "size", "kernel"]
    assert tab.texts(".shared") == ["All have: dtype=bf16 head_dim=64"]
    names = []
    for _ in range(3):
        names += tab.texts(".entries td:last-child")
        tab.click("#Next")
    assert names == [f"k{n}" for n in range(120)]


def test_an_opened_list_is_on_screen_and_in_the_link(page):
    on_screen = "Math.abs(document.querySelector('.entries').getBoundingClientRect().top) < 300"
    tab = page(height=300)
    tab.click(f"{SM_90} td.served button")
    assert tab.read(on_screen)
    tab.click("#Next")
    tab = page(tab.read("location.hash")[1:], height=300)
    assert (tab.texts(".entries td:last-child")[0], tab.read(on_screen)) == ("k50", True)


def test_a_device_with_no_kernels_and_a_hole_each_give_a_reason(page):
    tab = page("sizes=101")
    (unserved,) = tab.texts(".unserved")
    assert "sm_100" in unserved
    assert "built for sm_80, sm_90a only" in unserved
    assert set(
        tab.read("[...document.querySelectorAll('section:first-of-type .hole')].map(e => e.title)")
    ) == {
        "Its entries are built for sm_90a only.",
        "Its entries need q_len * 64 <= 6400.",
        "No entry has these values, for any device.",
    }
    tab = page("where.causal=true")
    tab.click(f"{SM_90} td.hole button")
    assert "have causal=false, not true" in tab.texts(".entries")[0]


def test_a_typed_size_is_judged_as_the_resolver_judges_it(page):
    tab = page("family=guarded")
    for a, b in (0, 0), (-7, 3), (5, -2), (9, 4), (1, 1 << 61):
        tab.type("sizes", f"a={a} b={b}\r")
        tab.click("td.served button")
        wanted = {f"g{n}" for n, guard in enumerate(GUARDS) if passes(guard, {"a": a, "b": b})}
        assert set(tab.texts(".entries td:last-child")) == wanted


@pytest.mark.parametrize(
    ("link", "word"),
    [
        ("where.head_dim=96", "96"),
        ("where.nope=1", "nope"),
        ("family=gone", "gone"),
        ("sizes=n=1", "n=1"),
    ],
)
def test_a_link_with_something_unknown_says_so_and_shows_no_counts(page, link, word):
    tab = page(link)
    assert (word in tab.texts("#problems p")[0], tab.texts(".grid")) == (True, [])
    tab.click("#problems button")
    assert (tab.texts("#problems p"), len(tab.texts(".grid"))) == ([], 2)


def test_typing_in_a_filter_picks_what_was_typed(page):
    tab = page()
    tab.type("where.head_dim", "256")
    assert tab.texts("#filtering") == ["Filters: head_dim=256"]


def test_row_labels_stay_in_a_narrow_window(page):
    tab = page(width=400)
    assert tab.read("document.querySelector('.scroll').scrollLeft = 500")
    left = tab.read("document.querySelector('th[scope=row]').getBoundingClientRect().left")
    assert (tab.read("document.querySelector('.scroll').scrollLeft"), 0 <= left < 50) == (500, True)
