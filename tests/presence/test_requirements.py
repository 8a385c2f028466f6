from contextlib import suppress

import pytest

from kernel_meta import limits
from kernel_meta.analysis.presence import formats
from kernel_meta.columns import Column
from kernel_meta.errors import ArtifactError, FormatError, InputError
from tests.support.fuzz import mutations
from tests.support.tables import COLUMNS, grid_rows, make_row, make_table

REQUIRE = '[[require]]\nfamily = "fmha"\n'
CLEAN = f"""\
# A comment.
{REQUIRE}arch = ["sm_80", "sm_90"]
dtype = ["bf16", "e4m3"]
head_dim = [64, {{ from = 96, to = 128, step = 32 }}]
q_len = "1..3"
exclude = [{{ arch = "sm_80", dtype = "e4m3" }}]

[[forbid]]
family = "fmha"
causal = true
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.rstrip(),
        CLEAN.replace('"sm_80", "sm_90"', '"SM80", 9.0, 90, "sm_90a"'),
        CLEAN.replace('"bf16"', '"torch.bfloat16", " BF16 "').replace("64", '"64"'),
        CLEAN.replace("1..3", " 1 .. 3 ").replace("true", '"True"').replace("[[f", " [[ f"),
    ],
)
def test_files_as_people_save_them(check, saved):
    expected = formats.as_text(check(grid_rows(), CLEAN))
    assert "28 cells in 2 requirements, 16 failing" in expected
    assert "requirements.toml:10: error" in expected
    assert formats.as_text(check(grid_rows(), saved)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "would check nothing"),
        ("[[requires]]", "did you mean 'require'"),
        ("require = 3", "must be a table"),
        ("[[require]]\narch = 90", "needs the key 'family'"),
        (
            f"\n{REQUIRE}headdim = 64",
            r"toml:2: fmha has no column 'headdim'; did you mean 'head_dim'",
        ),
        (REQUIRE + "head_dim = []", "expands to no cell"),
        (REQUIRE + 'q_len = "8..1"', "expands to no cell"),
        (REQUIRE + "q_len = { from = 1, to = 4, step = 0 }", "expands to no cell"),
        (REQUIRE + "q_len = { from = 1, too = 4 }", "did you mean 'to'"),
        (REQUIRE + 'q_len = "1-4"', "takes int values"),
        (REQUIRE + "head_dim = 64\nexclude = { head_dim = [64, 128] }", "leave no cell"),
        (REQUIRE + "head_dim = 64\nexclude = {}", "leaves no cell"),
        (REQUIRE + "head_dim = 64\nexclude = { arch = 90 }", "which the block does not list"),
        (REQUIRE + "head_dim = [[64]]", "takes int values"),
        (REQUIRE + "head_dim = 1.5", "takes int values"),
        (REQUIRE + "head_dim = true", "takes int values"),
        (REQUIRE + 'arch = "hopper"', "not an architecture"),
        (REQUIRE + 'arch = 90\nmin_driver = "580.65"', "give a CUDA version"),
        (REQUIRE + 'min_driver = "12.8"', "needs arch"),
        ('[[forbid]]\nfamily = "fmha"\ndtype = "bf61"', "is no dtype; did you mean 'bf16'"),
        ('[[forbid]]\nfamily = "fmha"\nlayout = "Paged"', "is spelt 'paged'"),
        (REQUIRE + "".join(f"c{n} = 1\n" for n in range(257)), "limit of 256 names"),
        (REQUIRE + 'q_len = "1..999999999999999999"', "over the limit of 2,000,000 values"),
        (REQUIRE + 'q_len = "1..20000"\nhead_dim = "1..20000"', "limit of 100,000,000 cells"),
        ((REQUIRE + 'q_len = "1..900000"\n') * 3, "limit of 2,000,000 values"),
        (f"{REQUIRE}tile = 1\nexclude = [{'{ tile = 2 },' * 1025}]", "limit of 1024 exclusions"),
    ],
    ids=lambda value: value[-40:],
)
def test_what_cannot_be_checked_is_an_error_and_never_a_pass(check, text, message):
    rows = [make_row(layout="paged", guard="8 // q_len")]
    with pytest.raises(InputError, match=message):
        check(rows, text, columns=(*COLUMNS, Column("layout", "str")))


def test_a_newer_format(check):
    with pytest.raises(FormatError, match="upgrade"):
        check(grid_rows(), "format = 2\n" + REQUIRE)


def test_too_many_sets_of_sizes(check, monkeypatch):
    monkeypatch.setattr(limits, "GUARD_TESTS", 99)
    with pytest.raises(InputError, match="give the ranges a step"):
        check([make_row(guard="q_len")], REQUIRE + 'q_len = "1..100"')


def test_damaged_files_raise_only_our_errors(check):
    table = make_table([*grid_rows(), make_row(tile=16, guard="q_len <= 2")])
    words = [
        b"[",
        b"]",
        b"{}",
        b'"',
        b"..",
        b"-",
        b"99",
        b"1e9",
        b"nan",
        b"\n",
        b"1979-05-27",
        b".",
    ]
    for damaged in mutations(CLEAN.encode(), 600, words):
        with suppress(ArtifactError):
            result = check(table, damaged)
            assert formats.as_text(result).split("\n")[-1].startswith(("passed", "FAILED"))
