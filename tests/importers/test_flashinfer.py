import json
import re

import pytest

from kernel_meta.arch import Device
from kernel_meta.errors import AmbiguousRequest, BinaryError, InputError, IntegrityError
from kernel_meta.importers.flashinfer.pins import load_pins, read_pins
from kernel_meta.resolve.resolver import Resolver
from tests.support import foreign
from tests.support.elf import cubin
from tests.support.foreign import DEEP_GEMM, FMHA, FMHA_HEADER, fmha_folder, gemm_folder, sha256

CUBIN = "fmhaSm100fKernel_BF16H64Q8.cubin"
CHECKSUMS = f"{FMHA}/checksums.txt"


def resolve(table, arch, **request):
    return table.row(Resolver(table).resolve(Device(arch), request))


def test_every_file_is_a_blob_at_its_path(imported):
    files = foreign.flashinfer_release()
    found = imported(files)
    assert {name: len(table) for name, table in found.items()} == {
        "fmha": 6,
        "gemm": 2,
        "batched_gemm": 2,
        "deep_gemm": 2,
        "fmha_cute_dsl_x86_64_sm_100a": 0,
    }
    rebuilt = {
        path: found.drafts[name].read(digest)
        for name, table in found.items()
        for path, digest in table.files.items()
        if table.blob(digest)
    }
    assert rebuilt == files
    libraries = found["fmha_cute_dsl_x86_64_sm_100a"]
    assert found.drafts[libraries.name].absent == [f"{foreign.CUTE_DSL}/gone.so"]
    assert sorted(blob.arch for blob in libraries.blobs) == ["", "sm_100a"]
    assert found.notes == []


def test_attention_rows(imported):
    table = imported(fmha_folder())["fmha"]
    row = resolve(table, "sm_103", data_type_q="bfloat16", head_dim_qk=128)
    assert (row.arch, row.symbol, row.min_driver) == (
        "sm_103a",
        "fmhaSm103aKernel_BF16H128Q8",
        12000,
    )
    assert row.values == {
        "data_type_q": "bf16",
        "tile_size_q": 8,
        "head_dim_qk": 128,
        "2_cta_mma": False,
        "sparse_attn": 0,
    }
    assert row.kernels[0][3:6] == ((1280,), 512, 65536)
    assert resolve(table, "sm_100", data_type_q="bf16", head_dim_qk=128).arch == "sm_100f"
    assert resolve(table, "sm_100", data_type_q="int8", head_dim_qk=64).arch == "sm_100a"
    with pytest.raises(AmbiguousRequest, match="tile_size_q"):
        resolve(table, "sm_100", data_type_q="bf16", head_dim_qk=64)


def test_a_column_that_we_do_not_know_must_be_given(imported):
    files = fmha_folder(edit=lambda text: text.replace("mSparseAttn", "mNewFeature"))
    with pytest.raises(AmbiguousRequest, match="new_feature"):
        resolve(imported(files)["fmha"], "sm_100", data_type_q="fp16", head_dim_qk=64)


def test_the_pin_does_not_depend_on_how_the_tree_is_given(imported, tmp_path):
    files = foreign.flashinfer_release()
    pins = imported(files).pins
    assert imported(foreign.write_wheel(tmp_path / "a.whl", files)).pins == pins
    installed = {f"flashinfer_cubin/cubins/{path}": data for path, data in files.items()}
    assert imported(installed).pins == imported(installed, "flashinfer_cubin").pins == pins
    assert imported(files, FMHA).pins == {"fmha": pins["fmha"]}
    litter = {f"{FMHA}/{CUBIN}.lock": b"", f"{FMHA}/a.1f.tmp": b"", f"{FMHA}/.DS_Store": b""}
    assert imported(files | litter).pins == pins


def test_checksums_as_saved(imported, as_saved):
    files = fmha_folder()
    saved = as_saved(files[CHECKSUMS].decode()).encode()
    assert imported(files | {CHECKSUMS: saved}).pins == imported(files).pins


@pytest.mark.parametrize("form", ["{0} *{1}", "{2}  {1}", "{0}\t./{1}", "# a remark\n{0} {1}"])
def test_checksums_as_tools_write_them(imported, form):
    files = fmha_folder()
    pairs = map(str.split, files[CHECKSUMS].decode().splitlines())
    text = "\n".join(form.format(digest, name, digest.upper()) for digest, name in pairs)
    assert imported(files | {CHECKSUMS: text.encode()}).pins == imported(files).pins


def test_header_as_saved(imported, as_saved):
    clean = imported(fmha_folder() | gemm_folder())
    saved = imported(fmha_folder(edit=as_saved) | gemm_folder(edit=as_saved))
    for name, table in clean.items():
        assert list(saved[name].rows) == list(table.rows)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{'0' * 64}  ../outside", "not a plain relative path"),
        (f"{'0' * 64}  /etc/hostname", "not a plain relative path"),
        (f"{'0' * 64}  {CUBIN}", "listed twice"),
        (f"{'0' * 63}  a.cubin", "not a sha256"),
        ("0" * 64, "expected a sha256 and a path"),
    ],
)
def test_bad_checksum_lines(imported, line, cause):
    files = fmha_folder()
    files[CHECKSUMS] += line.encode()
    with pytest.raises(InputError, match=f"checksums.txt:8: .*{cause}"):
        imported(files)


@pytest.mark.parametrize("name", [CUBIN, FMHA_HEADER])
def test_a_file_must_have_its_listed_hash(imported, name):
    files = fmha_folder()
    with pytest.raises(IntegrityError, match=f"{name} should have the sha256"):
        imported(files | {f"{FMHA}/{name}": files[f"{FMHA}/{name}"] + b" "})
    with pytest.raises(IntegrityError, match="it is a git LFS pointer"):
        imported(files | {f"{FMHA}/{name}": foreign.LFS_POINTER})


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        ('"[0-9a-f]{64}"', f'"{"0" * 64}"', IntegrityError, "also listed as"),
        ("kSM_100f", "kSM_90", BinaryError, "built for sm_100f, not for sm_90a"),
        ('Q8", 65536', 'Q9", 65536', BinaryError, "has no kernel"),
        (" 512,", " 1024,", BinaryError, "takes 512 threads, not 1024"),
        ("kSM_100f", "kSM_Next", InputError, "kSM_Next is not an architecture"),
        (" false,", "", InputError, "has 11 values, but TllmGenFmhaKernelMetaInfo has 12 fields"),
        ("65536", "SOME_MACRO", InputError, "SOME_MACRO is not a count"),
    ],
)
def test_a_row_must_agree_with_its_cubin(imported, old, new, error, cause):
    with pytest.raises(error, match=f"flashInferMetaInfo.h:20\\b.*{cause}"):
        imported(fmha_folder(edit=lambda text: re.sub(old, new, text, count=1)))


def test_a_row_whose_cubin_is_absent_stays_and_is_reported(imported):
    found = imported(fmha_folder(absent=[CUBIN]))
    row = resolve(found["fmha"], "sm_100", data_type_q="bf16", head_dim_qk=64, tile_size_q=8)
    assert row.sha256 and found["fmha"].blob(row.sha256) is None
    assert found.drafts["fmha"].absent == [f"{FMHA}/{CUBIN}"]
    with pytest.raises(InputError, match="is listed but absent; it has the table"):
        imported(fmha_folder(absent=[FMHA_HEADER]))


def test_an_unlisted_file_is_kept_and_noted(imported):
    extra = cubin("extra", arch="sm_103a")
    found = imported(fmha_folder() | {f"{FMHA}/extra.cubin": extra})
    assert found["fmha"].blob(sha256(extra)).arch == "sm_103a"
    assert len(found.notes) == 1 and "extra.cubin is not in checksums.txt" in found.notes[0]


def test_a_release_with_no_checksums_is_checked_against_its_table(imported):
    release = fmha_folder() | foreign.deep_gemm_folder()
    files = {path: data for path, data in release.items() if "checksums" not in path}
    assert {name: len(table) for name, table in imported(files).items()} == {
        "fmha": 6,
        "deep_gemm": 2,
    }
    with pytest.raises(IntegrityError, match=CUBIN):
        imported(files | {f"{FMHA}/{CUBIN}": cubin(CUBIN.removesuffix(".cubin"))})


def test_a_second_table_is_a_second_family(imported):
    def twice(text):
        return text + re.sub(r"(MetaInfos?)\b", r"\1Vx", text).replace("mSparseAttn", "mSage")

    found = imported(fmha_folder(edit=twice))
    assert len(found["fmha"]) == len(found["fmha_vx"]) == 6
    assert "sage" in found["fmha_vx"].columns and "sage" not in found["fmha"].columns
    assert found["fmha"].blobs and found["fmha_vx"].file(f"{FMHA}/{CUBIN}")


def test_two_releases_in_one_tree_are_kept_apart(imported):
    newer = fmha_folder(folder=f"{'9' * 40}/fmha/trtllm-gen", salt="new")
    assert sorted(imported(fmha_folder() | newer)) == ["fmha-9999999", "fmha-a1a1a1a"]


def test_gemm_options_are_readable(imported):
    table = imported(gemm_folder(dtypes=(1052672, 1050629, 7 << 8 | 40, 12345)))["gemm"]
    row = resolve(table, "sm_103", dtype_a="torch.bfloat16", layout_a="block_major_k", block_k=-1)
    assert row.values == {
        "bias_type": "none",
        "dtype_a": "bf16",
        "block_k": -1,
        "layout_a": "block_major_k",
        "tile_m": 128,
    }
    assert row.kernels[0][3:6] == ((960,), 256, 4096)
    assert {r.values["dtype_a"] for r in table.rows} == {"bf16", "e4m3", "novel7", "dtype(12345)"}


@pytest.mark.parametrize("enums", ["", "enum class MatrixLayout { A = 1 << 1, B, C };"])
def test_gemm_enums_stay_numbers_where_no_header_names_them(imported, enums):
    table = imported(gemm_folder(enums=enums))["gemm"]
    assert (
        resolve(table, "sm_100", dtype_a="e4m3", layout_a=2, block_k=-1, bias_type=1).values[
            "tile_m"
        ]
        == 128
    )


def test_dtypes_are_not_guessed_where_their_numbers_have_moved(imported):
    table = imported(gemm_folder(enums="", dtypes=(0x102009, 0x100806)))["gemm"]
    assert {row.values["dtype_a"] for row in table.rows} == {0x102009, 0x100806}


def test_gemm_options_of_a_base_class(imported):
    def nested(text):
        return text.replace("{ /* mBiasType", "{ { /* mBiasType").replace("*/ -1", "*/ -1 }")

    plain = imported(gemm_folder())["gemm"]
    assert list(imported(gemm_folder(edit=nested))["gemm"].rows) == list(plain.rows)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("ListLen = 2", "ListLen = 3", "has 2 rows, but says that it has 3"),
        ("/* mBlockK */", "", ":4: a GEMM row must end with its options"),
        ("mTileM", "mTileN", ":11: its options differ from the first row's in mTileM, mTileN"),
    ],
)
def test_bad_gemm_tables(imported, old, new, cause):
    with pytest.raises(InputError, match=cause):
        imported(gemm_folder(edit=lambda text: text.replace(old, new, 1)))


def test_deep_gemm_is_the_same_with_and_without_its_map(imported):
    bare = imported(foreign.deep_gemm_folder())["deep_gemm"]
    files = foreign.deep_gemm_folder(with_map=True)
    mapped = imported(files)["deep_gemm"]
    assert list(mapped.rows) == list(bare.rows)
    assert resolve(bare, "sm_100", name="kernel.grouped.000000000001").symbol.endswith("Li1EE")
    path = f"{DEEP_GEMM}/kernel_map.json"
    assert mapped.file(path) == sha256(files[path])
    with pytest.raises(BinaryError, match=r"kernel_map\.json.* has no kernel"):
        imported(files | {path: files[path].replace(b"Li1", b"Li7")})
    with pytest.raises(InputError, match="must map names to a symbol and a sha256"):
        imported(files | {path: json.dumps({"a": 1}).encode()})


def test_a_table_alone(imported):
    files = fmha_folder()
    whole, alone = imported(files)["fmha"], imported(files, f"{FMHA}/{FMHA_HEADER}")["fmha"]
    assert alone.blobs == []
    assert [(r.arch, r.values, r.sha256) for r in alone.rows] == [
        (r.arch, r.values, r.sha256) for r in whole.rows
    ]
    assert sorted(imported(foreign.flashinfer_release(), table_only=True)) == [
        "batched_gemm",
        "fmha",
        "gemm",
    ]


def test_families_can_be_chosen_and_renamed(imported):
    files = foreign.flashinfer_release()
    assert list(imported(files, families=["gemm"], prefix="fi_")) == ["fi_gemm"]
    with pytest.raises(InputError, match="did you mean 'fmha'"):
        imported(files, families=["fhma"])


class TestPins:
    @pytest.fixture
    def release(self):
        return foreign.flashinfer_release()

    @pytest.fixture
    def pins(self, release, tmp_path):
        (tmp_path / "artifacts.py").write_text(foreign.artifacts_py(release))
        return load_pins(tmp_path / "artifacts.py")

    def test_only_what_they_vouch_for_is_taken(self, imported, release, pins):
        strays = fmha_folder(folder=f"{'9' * 40}/fmha/trtllm-gen") | {
            f"{FMHA}/extra.cubin": cubin("extra"),
            f"{foreign.GEMM}/include/Relabel.h": b"enum class BiasType { M, None };",
        }
        found = imported(release | strays, pins=pins)
        assert found.pins == imported(release).pins
        assert len(found.notes) == 1 and "aarch64/sm_100a is pinned but absent" in found.notes[0]

    def test_another_list_is_refused(self, imported, release, pins):
        with pytest.raises(IntegrityError, match=r"checksums\.txt should have the sha256"):
            imported(release | fmha_folder(salt="other"), pins=pins)
        with pytest.raises(InputError, match=r"TRTLLM_GEN_GEMM pins .* which the source lacks"):
            imported(fmha_folder(), pins=pins)

    def test_the_pinned_form_of_the_list_is_the_one_published(
        self, imported, release, pins, tmp_path
    ):
        crlf = release | {CHECKSUMS: release[CHECKSUMS].replace(b"\n", b"\r\n")}
        assert imported(crlf, pins=pins)["fmha"].file(CHECKSUMS) == sha256(release[CHECKSUMS])
        (tmp_path / "artifacts.py").write_text(foreign.artifacts_py(crlf))
        found = imported(crlf, pins=load_pins(tmp_path / "artifacts.py"))
        assert found["fmha"].file(CHECKSUMS) == sha256(crlf[CHECKSUMS])

    def test_the_kernel_map_is_pinned_beside_them(self, imported, release, pins, tmp_path):
        release |= foreign.deep_gemm_folder(with_map=True)
        path = f"{DEEP_GEMM}/kernel_map.json"
        assert imported(release, pins=pins)["deep_gemm"].file(path) is None
        source = f"class KernelMap:\n    KERNEL_MAP_HASH = '{sha256(release[path])}'"
        (tmp_path / "deep_gemm.py").write_text(source)
        pins = load_pins(tmp_path / "artifacts.py")
        assert imported(release, pins=pins)["deep_gemm"].file(path) == sha256(release[path])
        with pytest.raises(IntegrityError, match=r"kernel_map\.json"):
            imported(release | {path: b"{}"}, pins=pins)

    @pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
    def test_positions_are_of_the_very_bytes(self, release, start, newline):
        text = foreign.artifacts_py(release).replace("DEEPGEMM: str", "DEEPGEMM: 'é'")
        source = (start + text.replace("\n", newline)).encode()
        pins = read_pins(source, "artifacts.py")
        assert [pin.family for pin in pins][:4] == ["fmha", "gemm", "batched_gemm", "deep_gemm"]
        for literal in [at for pin in pins for at in (pin.path_literal, pin.sha256_literal)]:
            assert source[literal.start + 1 : literal.end - 1].decode() == literal.value

    @pytest.mark.parametrize(
        ("path", "pin", "cause"),
        [
            ("'../up/'", repr("0" * 64), ":2: '../up' is not a plain relative path"),
            ("'a/' + b", repr("0" * 64), ":2: a pin must be a plain string"),
            ("'a/'", "'abc'", ":4: 'abc' is not a sha256"),
            ("'a/", "''", "is not valid Python"),
        ],
    )
    def test_bad_pins(self, path, pin, cause):
        source = f"class ArtifactPath:\n  A = {path}\nclass CheckSumHash:\n  A = {pin}\n"
        with pytest.raises(InputError, match=cause):
            read_pins(source.encode(), "artifacts.py")
