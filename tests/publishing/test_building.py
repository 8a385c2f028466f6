"""`kernel-meta publish` and `query`, with the real NVRTC."""

import json
import shutil

import pytest

from artifact_loader import Registry
from artifact_loader.build import compiling
from artifact_loader.build.nvrtc import NvrtcBuilder
from artifact_loader.cli.main import kernel_meta

SOURCE = """
#include "factor.cuh"
extern "C" __global__ void __launch_bounds__(COLUMN_WIDTH) scale(float* x, int n) {
  if (threadIdx.x < n) x[threadIdx.x] *= FACTOR;
}
template <int N> __global__ void fill(float* x, int n) { x[n] = N; }
"""
BUILD = 'build = { cuda = "scale.cu", symbol = "scale" }'
SPEC = f"""
name = "scale"

[columns]
width = "int"

[call]
args = [{{ name = "x", dtype = "fp32", shape = ["n", "width"], inplace = true }}]

[[launch.main.kernels]]
{BUILD}
grid = [1]
params = ["x", {{ i32 = "n" }}]

[[variants]]
arch = ["sm_80", "sm_90a"]
matrix = {{ width = [32, 64] }}
"""


class Project:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.manifest = folder / "m.toml"
        folder.mkdir()
        (folder / "scale.cu").write_text(SOURCE)
        (folder / "factor.cuh").write_text("#define FACTOR 2\n")
        (folder / "family.toml").write_text(SPEC)

    def edit(self, old, new, name="family.toml"):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def run(self, *words, code=0):
        assert kernel_meta([*map(str, words), "-m", str(self.manifest)]) == code
        output = self._capsys.readouterr()
        return output.err if code else output.out

    def publish(self, code=0):
        return self.run("publish", self.folder, "--store", self.folder / "store", code=code)

    def refusal(self):
        message = self.publish(code=1)
        assert not self.manifest.exists() and not (self.folder / "store").exists()
        return message

    @property
    def family(self):
        return Registry(self.manifest)["scale"]


@pytest.fixture
def project(tmp_path, capsys):
    return Project(tmp_path / "project", capsys)


@pytest.fixture
def prebuilt(project):
    """The same family, from the files that NVRTC made."""
    project.publish()
    for entry in project.family:
        (project.folder / f"{entry.arch}_{entry['width']}.cubin").write_bytes(entry.read())
    project.pin = project.family.pin
    project.manifest.unlink()
    shutil.rmtree(project.folder / "store")
    project.edit('cuda = "scale.cu"', 'file = "{arch}_{width}.cubin"')
    return project


@pytest.fixture
def built(monkeypatch):
    jobs, call = [], compiling._Child.call

    def counted(self, function, task):
        if function is NvrtcBuilder.compile:
            jobs.append(task)
        return call(self, function, task)

    monkeypatch.setattr(compiling._Child, "call", counted)
    return jobs


def test_a_matrix_becomes_checked_entries(project):
    project.publish()
    entry = project.family.resolve(arch="sm_90", width=64)
    (kernel,) = entry.row.kernels
    assert (entry.arch, kernel.params, kernel.threads) == ("sm_90a", (8, 4), 64)
    assert entry.read().startswith(b"\x7fELF") and len(project.family) == 4


def test_only_what_changed_is_rebuilt(project, built, cache_folder):
    def builds():
        built.clear()
        project.publish()
        return len(built)

    assert (builds(), builds()) == (4, 0)
    project.edit("[32, 64]", "[32, 64, 128]")
    assert builds() == 2
    next((cache_folder / "v1/builds").iterdir()).write_bytes(b"damaged")
    assert builds() == 1
    pin = project.family.pin
    project.edit("2", "3", "factor.cuh")
    assert builds() == 6 and project.family.pin != pin


def test_the_pin_is_the_same_from_any_folder_and_editor(project, capsys, cache_folder):
    project.publish()
    pin = project.family.pin
    shutil.rmtree(cache_folder)
    other = Project(project.folder.with_name("elsewhere"), capsys)
    other.edit('["sm_80", "sm_90a"]', '["SM90a", 8.0]')
    for path in other.folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    other.publish()
    assert other.family.pin == pin


def test_prebuilt_files_give_the_same_pin(prebuilt):
    prebuilt.publish()
    assert prebuilt.family.pin == prebuilt.pin


def test_ptx_serves_later_devices(project):
    project.edit('["sm_80", "sm_90a"]', '"compute_80"')
    project.publish()
    assert b".entry scale" in project.family.resolve(arch="sm_120", width=32).read()


def test_a_template_is_named_as_in_source(project):
    project.edit('symbol = "scale"', 'symbol = "fill<{width}>"')
    project.edit("grid = [1]", "grid = [1]\nblock = [1]")
    project.publish()
    assert project.family.resolve(arch="sm_80", width=32).symbol == "_Z4fillILi32EEvPfi"


def test_cases_and_exclusions(project):
    cases = 'cases = [{}, { arch = "sm_100f", width = 96 }]\nexclude = [{ arch = 80, width = 64 }]'
    project.edit("matrix =", f"{cases}\nmatrix =")
    project.publish()
    found = {(entry.arch, entry["width"]) for entry in project.family}
    assert found == {("sm_80", 32), ("sm_90a", 32), ("sm_90a", 64), ("sm_100f", 96)}


def test_a_family_with_no_call_keeps_raw_kernels(project):
    start, end = SPEC.index("[call]"), SPEC.index("[[variants]]")
    project.edit(SPEC[start:end], f"[[launch.raw.kernels]]\n{BUILD}\nshared_bytes = 4096\n")
    project.publish()
    row = project.family.resolve(arch="sm_80", width=32).row
    assert (row.launch, row.shared_bytes) == (None, 4096)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good, other: other, "sm_90a"),
        (lambda good, other: good[: len(good) // 2], "truncated"),
        (lambda good, other: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_a_bad_binary_is_refused_by_name(prebuilt, damage, message):
    path = prebuilt.folder / "sm_80_32.cubin"
    path.write_bytes(damage(path.read_bytes(), path.with_name("sm_90a_32.cubin").read_bytes()))
    refusal = prebuilt.refusal()
    assert message in refusal and "sm_80_32.cubin" in refusal


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('symbol = "scale"', 'symbol = "scael"', "scael"),
        ("i32", "i64", "param"),
        ('"x", {', '"x", "x", {', "param"),
        ("[32, 64]", "[32, 32]", "no request can tell apart"),
        ("[32, 64]", "[32, 48]", "cannot read"),
        ("{width}", "{widht}", "did you mean 'width'"),
    ],
)
def test_a_declaration_that_differs_from_the_files(prebuilt, old, new, message):
    prebuilt.edit(old, new)
    assert message in prebuilt.refusal()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("matrix", "matrx", "did you mean 'matrix'"),
        ("{ width = [", "{ widht = [", "did you mean 'width'"),
        ('width = "int"', 'width = "integer"', "unknown type"),
        ('width = "int"', 'width = { type = "int", prefer = [32] }', "tuning = true"),
        ("[32, 64]", '["wide"]', "width takes int"),
        ("[32, 64]", "[]", "expands to no variant"),
        ("[32, 64]", "[32, 32]", "no request can tell apart"),
        ("matrix = { width = [32, 64] }", "", "no value for width"),
        ("sm_80", "ampere", "not an architecture"),
        ("matrix", 'guard = "m < 3"\nmatrix', "guard: 'm' is not known"),
        ("matrix", 'launch = "other"\nmatrix', "one of main"),
        ("cuda =", "cu =", "exactly one of cuda, file"),
        ("symbol", 'options = "-I/usr", symbol', "use `include`"),
        ("scale.cu", "none.cu", "cannot read"),
    ],
)
def test_a_bad_spec_is_refused_before_any_build(project, built, old, new, message):
    project.edit(old, new)
    assert message in project.refusal()
    assert built == []


def test_a_huge_matrix_is_refused(project):
    project.edit('["sm_80", "sm_90a"]', str([80] * 2000))
    project.edit("[32, 64]", str(list(range(2000))))
    assert "past the limit of 1000000" in project.refusal()


def test_a_value_never_becomes_code(project):
    project.edit('width = "int"', 'width = "int"\nmode = { type = "str", default = "a; b" }')
    assert "cannot be a macro" in project.refusal()


def test_a_compiler_error_names_the_variant_and_the_line(project):
    project.edit("FACTOR;", "MISSING;", "scale.cu")
    refusal = project.refusal()
    assert "scale sm_" in refusal and "scale.cu(4)" in refusal


def test_query(project):
    project.publish()
    assert "width: 32 64" in project.run("query")
    assert project.run("query", "scale", "width=32").endswith("2 entries\n")
    found = json.loads(project.run("query", "scale", "--arch", "8.6", "width=64", "--json"))
    assert [(e["arch"], e["values"]) for e in found["entries"]] == [("sm_80", {"width": 64})]
    assert "width is 64, not 48" in project.run("query", "scale", "width=48", code=1)
    assert "add width" in project.run("query", "scale", "--arch=90", "--resolve", code=1)
    with pytest.raises(SystemExit, match="2"):
        project.run("query", "scale", "width")


def test_cooperative_groups_can_be_included(project):
    project.edit('["sm_80", "sm_90a"]', '"sm_80"')
    project.edit("[32, 64]", "32")
    project.edit("#define", "#include <cooperative_groups/reduce.h>\n#define", "factor.cuh")
    project.publish()
    assert len(project.family) == 1


@pytest.mark.parametrize(
    ("old", "new", "name", "hint"),
    [
        ('"factor.cuh"', "<cstdint>", "scale.cu", "<cuda/std/cstdint>"),
        ('"sm_80"', '"sm_70"', "family.toml", "does not build for that arch"),
        ('symbol = "scale"', 'symbol = "scael"', "family.toml", "`symbol` must name a kernel"),
    ],
)
def test_a_refusal_by_nvrtc_says_what_to_do(project, old, new, name, hint):
    project.edit(old, new, name)
    assert hint in project.refusal().splitlines()[-1]


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("dtype != 'float32'", "write 'float32' as 'fp32'"),
        ("dtype != 'fp23'", "'fp23' is no dtype; did you mean 'fp32'"),
        ("n > 1 && n < 9", "bad expression"),
    ],
)
def test_a_wrong_guard_is_refused_with_its_place(project, guard, message):
    project.edit('width = "int"', 'width = "int"\ndtype = { type = "dtype", default = "fp32" }')
    project.edit("matrix =", f'guard = "{guard}"\nmatrix =')
    assert f"[[variants]] 1: guard: {message}" in project.refusal()


def test_a_wrong_parameter_names_its_variant(project):
    project.edit("i32 =", "i64 =")
    assert "scale sm_80 width=32: scale takes parameters" in project.refusal()


def test_a_long_query_tells_of_the_entries_that_it_leaves_out(project, monkeypatch):
    project.publish()
    monkeypatch.setattr("artifact_loader.cli.meta.query._MAX_SHOWN", 2)
    lines = project.run("query", "scale").splitlines()
    assert "arch=sm_80" not in lines[0]
    assert lines[-2:] == ["  arch: sm_80 sm_90a", "  width: 32 64"]


def test_a_list_of_families_is_for_the_device_that_is_named(project):
    project.publish()
    assert project.run("query", "--arch", "sm_86").startswith("scale: 2 entries  sm_80\n")
    assert project.run("query", "--arch", "sm_75") == "scale: 0 entries\n"
