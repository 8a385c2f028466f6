import pytest

from kernel_meta.arch import Device
from kernel_meta.errors import AmbiguousRequest, BinaryError, InputError, KernelNotFound
from kernel_meta.resolve.resolver import Resolver
from tests.support.elf import code_object
from tests.support.foreign import AITER_TABLE, aiter_tree, sha256, write_wheel


def resolve(table, arch, **request):
    return table.row(Resolver(table).resolve(Device(arch), request))


def test_tables_of_one_name_are_one_family(imported):
    files = aiter_tree()
    found = imported(files)
    assert {name: len(table) for name, table in found.items()} == {"attn_fwd": 4, "norm": 0}
    assert [blob.arch for blob in found["norm"].blobs] == ["gfx950"]
    row = resolve(found["attn_fwd"], "gfx950", q_type="BF16", hdim_q=64)
    assert row.values == {"hdim_q": 64, "q_type": "bf16", "tile_m": 0}
    assert row.kernels[0][:5] == (
        "_Z1c",
        sha256(files["hsa/gfx950/attn/c.co"]),
        "hsaco",
        (8, 4),
        256,
    )


def test_chip_folders_are_targets(imported):
    files = aiter_tree()
    table = imported(files)["attn_fwd"]
    for chip in ("MI300", "MI308"):
        row = resolve(table, f"gfx942-{chip.lower()}", q_type="fp8", hdim_q=128)
        assert row.sha256 == sha256(files[f"hsa/gfx942/attn/{chip}/fwd_b.co"])
    assert resolve(table, "gfx942-mi308", q_type="bf16", hdim_q=128).arch == "gfx942"
    with pytest.raises(KernelNotFound):
        resolve(table, "gfx942", q_type="fp8", hdim_q=128)


def test_the_pin_does_not_depend_on_how_the_tree_is_given(imported, tmp_path):
    pins = imported(aiter_tree()).pins
    checkout = aiter_tree() | {"aiter/configs/gfx942/tuned.csv": b"m,n,k\n1,2,3\n"}
    assert imported(write_wheel(tmp_path / "a.whl", checkout, "aiter_meta/")).pins == pins
    assert imported(checkout).pins == imported(checkout, "hsa").pins == pins
    assert imported(checkout, "hsa/gfx950/norm").pins == {"norm": pins["norm"]}


def test_table_as_saved(imported, as_saved):
    assert imported(aiter_tree(as_saved(AITER_TABLE))).pins == imported(aiter_tree()).pins


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("co_name", "knl_file"),
        ("qType", "# a\n// b, c\n; d\n/* e\n f */qType"),
        ("fwd_a.co", "fwd_a.co  # the usual one"),
        ("bf16,", '"bfloat16",'),
        ("128,32", "1.28E+02,32.0"),
        (".co\n", ".co,,\n,,,,\n"),
        ("co_name\n", "co_name,,\n"),
    ],
)
def test_other_spellings(imported, old, new):
    assert imported(aiter_tree(AITER_TABLE.replace(old, new))).pins == imported(aiter_tree()).pins


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        ("co_name", "file", InputError, ":1: the first row must name the columns"),
        ("hdim_q", "q_type", InputError, ":1 has the column 'q_type' twice"),
        ("fp8,128,", "fp8,", InputError, ":3: the row has 4 cells for 5 columns"),
        ("fwd_b.co", "fwd_b.co,7", InputError, ":3: the row has 6 cells"),
        ("fwd_b.co", "", InputError, ":3: the row needs both"),
        ("fwd_b.co", "../fwd_b.co", InputError, ":3: .* not a plain relative path"),
        ("fwd_b.co", "/fwd_b.co", InputError, ":3: .* not a plain relative path"),
        ("_Z3fwdA", "_Z3fwdC", BinaryError, ":2: .* has no kernel '_Z3fwdC'; it has _Z3fwdA"),
        ("bf16", "/* bf16", InputError, ":2: the comment never ends"),
    ],
)
def test_bad_tables(imported, old, new, error, cause):
    with pytest.raises(error, match=f"attn_fwd.csv{cause}"):
        imported(aiter_tree(AITER_TABLE.replace(old, new)))


def test_a_code_object_in_the_wrong_folder(imported):
    with pytest.raises(BinaryError, match=r"in_no_table\.co is built for gfx942, not for gfx950"):
        imported(aiter_tree() | {"hsa/gfx950/norm/in_no_table.co": code_object("k")})


def test_a_row_whose_file_is_absent_stays_and_is_reported(imported):
    found = imported(aiter_tree(AITER_TABLE + "fp16,64,32,_Z4gone,gone.co\n"))
    assert resolve(found["attn_fwd"], "gfx942", q_type="fp16", hdim_q=64).sha256 == ""
    assert found.drafts["attn_fwd"].absent == ["gfx942/attn/gone.co"]


def test_rows_that_only_their_kernel_tells_apart(imported):
    table = imported(aiter_tree(AITER_TABLE + "bf16,128,32,_Z1e,e.co\n"))["attn_fwd"]
    with pytest.raises(AmbiguousRequest, match="kernel"):
        resolve(table, "gfx942", q_type="bf16", hdim_q=128)
    assert resolve(table, "gfx942", q_type="bf16", hdim_q=128, kernel="fwd_a").symbol == "_Z3fwdA"


def test_odd_cells_are_pointed_out(imported):
    found = imported(aiter_tree(AITER_TABLE.replace("fp8,128", "fp8,n/a")))
    assert {row.values["hdim_q"] for row in found["attn_fwd"].rows} == {"64", "128", "n/a"}
    assert "attn_fwd.csv:3: 'n/a' is not a number" in found.notes[0]
    assert "gfx950/attn/attn_fwd.csv:2 has no tile_m; it is 0" in found.notes[1]


def test_a_table_alone(imported):
    table = imported(aiter_tree(), "hsa/gfx942/attn/attn_fwd.csv")["attn_fwd"]
    assert (len(table), table.blobs) == (3, [])
    with pytest.raises(InputError, match="below a folder that names its chip"):
        imported({"attn_fwd.csv": AITER_TABLE.encode()}, "attn_fwd.csv")
