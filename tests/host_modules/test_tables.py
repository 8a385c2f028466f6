"""Host modules in tables: what they need, who is told of them, and how they are mapped."""

import os
import re
import subprocess
import sys

import pytest

from artifact_loader import Registry
from artifact_loader.cli.main import artifact_sync
from artifact_loader.publish.publisher import publish
from artifact_loader.runtime import modules
from kernel_meta.arch import Device
from kernel_meta.binaries import find_image, read_module
from kernel_meta.errors import BinaryError, InputError, KernelNotFound, LaunchError, RequestError
from kernel_meta.hosts import parse_host, unmet_needs
from kernel_meta.table_writer import encode_table
from tests.binaries.test_inspection import offload_bundle
from tests.support.elf import code_object
from tests.support.host_modules import publish_modules
from tests.support.launching import compiled
from tests.support.stand_in import compile_cpp
from tests.support.tables import make_draft, make_row

CPU = os.uname().machine
OLD, NEW, ARM = "x86_64 glibc=2.17", "x86_64 glibc=2.34 cudart=13", "aarch64 glibc=2.28"


def test_needs_agree_with_readelf(image, tmp_path):
    (tmp_path / "m.so").write_bytes(image)
    listed = subprocess.check_output(["readelf", "-V", tmp_path / "m.so"], text=True)
    module = read_module(image, "m.so")
    cpu, versions = parse_host(module.needs)

    def newest(series):
        found = re.findall(rf"Name: {series}_([\d.]+)", listed)
        return max(tuple(map(int, one.split("."))) for one in found)

    assert (cpu, versions["glibc"]) == (CPU, (newest("GLIBC"),))
    assert versions["libstdc++"] >= (newest("GLIBCXX"),) and "cudart" not in versions
    assert (module.functions, module.targets) == (["note", "recall", "scale", "version"], [])


def test_the_cuda_runtime_and_tvm_ffi_follow_from_what_it_calls(tmp_path):
    (tmp_path / "rt.cpp").write_text("void rt() {}")
    (tmp_path / "m.cpp").write_text(
        'void rt(); extern "C" { void TVMFFITensorCreateUnsafeView();'
        "void __tvm_ffi_f() { rt(); TVMFFITensorCreateUnsafeView(); } }"
    )
    shared, runtime = ["-shared", "-fPIC", "-o"], tmp_path / "rt.so"
    compile_cpp(*shared, runtime, tmp_path / "rt.cpp", "-Wl,-soname,libcudart.so.12")
    compile_cpp(*shared, tmp_path / "m.so", tmp_path / "m.cpp", runtime)
    module = read_module((tmp_path / "m.so").read_bytes(), "m.so")
    assert module.needs.endswith("cudart=12 tvm-ffi=0.1.6") and module.min_driver == 12000
    with pytest.raises(BinaryError, match="exports no function named __tvm_ffi_NAME"):
        read_module(runtime.read_bytes(), "rt.so")


def test_a_damaged_module_is_refused_or_read(image):
    refused = 0
    for at in [*range(0, 6000, 7), *range(len(image) - 2000, len(image), 3)]:
        try:
            read_module(image[:at] + b"\xff" + image[at + 1 :], "m.so")
        except BinaryError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("needs", "host", "suits"),
    [
        ("x86_64 glibc=2.9", "AMD64  glibc = 2.17", True),
        ("x86_64 glibc=2.17", "glibc=2.9", False),
        ("x86_64 cudart=12", "cudart=13", False),
        ("x86_64 cudart=12", "cudart=12, 13", True),
        ("x86_64 cudart=12", "cudart=12.8", True),
        ("x86_64 tvm-ffi=0.1.0", "tvm-ffi=0.1", True),
        ("x86_64 tvm-ffi=0.1.5", "tvm-ffi=0.2.0", False),
        ("x86_64 tvm-ffi=0.1.5", "tvm-ffi=none", False),
        ("x86_64 libstdc++=3.4.30", "x86_64", True),
        ("x86_64", "arm64", False),
    ],
)
def test_which_host_suits(needs, host, suits):
    assert (not unmet_needs(needs, host)) == suits


def test_a_misspelt_host_is_refused():
    with pytest.raises(RequestError, match="did you mean 'glibc'"):
        parse_host("x86_64 glib=2.3")


def test_only_marked_modules_change_the_format():
    row = make_row()
    module = row._replace(kernels=(row.kernels[0]._replace(kind="host"),), host=OLD)
    assert encode_table(make_draft([row]).contents).startswith(b"kernel-table 1\n")
    assert encode_table(make_draft([module]).contents).startswith(b"kernel-table 3\n")
    for half_marked in (module._replace(host=""), row._replace(host=OLD)):
        with pytest.raises(InputError, match="be marked"):
            encode_table(make_draft([half_marked]).contents)
    with pytest.raises(LaunchError, match="not marked"):
        modules.load_module(module._replace(host=""), bytes)


def test_a_host_gets_the_newest_build_that_it_runs(image, tmp_path):
    family = Registry(publish_modules(tmp_path, image, OLD, NEW, ARM))["ops"]

    def chosen(host):
        return family.resolve(arch=Device("sm_90", host=host), op="a").row.host

    assert chosen(None) == chosen("x86_64 glibc=2.39 cudart=12,13") == NEW
    assert chosen("x86_64 glibc=2.39 cudart=12") == chosen("x86_64 glibc=2.28") == OLD
    assert chosen("aarch64") == ARM
    with pytest.raises(KernelNotFound, match=r"needs glibc 2.28, but the host has 2.26"):
        chosen("aarch64 glibc=2.26")


def test_this_host_counts_in_a_live_request(gpu, image, tmp_path):
    family = Registry(publish_modules(tmp_path, image, f"{CPU} glibc=9.0", None))["ops"]
    assert family.resolve(op="a").load().version() == "2"
    assert family.preload(op="a") == [family.resolve(op="a")]
    other = Registry(publish_modules(tmp_path, image, f"{CPU} cudart=99"))["ops"]
    assert "needs cudart 99, but the host has none" in other.supports(op="a").reason


def test_each_module_is_its_own_sealed_bytes_from_a_read_only_bundle(image, tmp_path):
    manifest = publish_modules(tmp_path, image, None, f"{CPU} glibc=2.0", CPU)
    assert artifact_sync(["export", "-m", str(manifest), str(tmp_path / "b.zip")]) == 0
    (tmp_path / "b.zip").chmod(0o444)
    program = """if True:
        import sys, artifact_loader
        print(sorted(e.load().version() for e in artifact_loader.Registry(sys.argv[1])["ops"]))
        print(len({line.split()[5] for line in open("/proc/self/maps") if "memfd:" in line}))
    """
    env = os.environ | {"ARTIFACT_LOADER_CACHE": str(tmp_path / "b.zip" / "cache")}
    command = [sys.executable, "-c", program, tmp_path / "b.zip"]
    assert subprocess.check_output(command, env=env, text=True) == "['1', '2', '3']\n3\n"


def test_a_module_that_the_linker_refuses_is_a_launch_error(image, tmp_path):
    broken = image.replace(b"libgcc_s.so.1", b"libabsent.so\0")
    (entry,) = Registry(publish_modules(tmp_path, broken, None))["ops"]
    with pytest.raises(LaunchError, match=r"host module of version: libabsent.so: cannot open"):
        entry.load()


def test_query_and_doctor_show_host_code(command, capsys, image, tmp_path):
    manifest = publish_modules(tmp_path, image, f"{CPU} glibc=9.0")
    for words in ([], ["ops"]):
        assert f"runs host code, for {CPU} glibc=9.0" in command("query", "-m", manifest, *words)[1]
    artifact_sync(["doctor", "-m", str(manifest)])
    assert re.search("runs host code.*a module needs glibc 9.0", capsys.readouterr().out)


def test_check_asks_on_a_host(command, image, tmp_path):
    manifest = publish_modules(tmp_path, image, OLD, NEW, ARM)

    def check(host):
        text = f'[[require]]\nfamily = "ops"\narch = "sm_90"\nop = "a"\non_host = "{host}"\n'
        (tmp_path / "needs.toml").write_text(text)
        return command("check", "-m", manifest, "needs.toml", "--strict")

    assert check("x86_64 glibc=2.28")[0] == check("x86_64")[0] == 0
    code, text = check("aarch64 glibc=2.17")
    assert code == 1 and "needs glibc 2.28, but the host has 2.17" in text
    assert "needs.toml:1: on_host" in check("sparc")[1]


def test_the_host_filter(capsys, image, tmp_path):
    manifest = publish_modules(tmp_path, image, OLD, NEW, ARM)

    def exported(host):
        out = tmp_path / f"{len(host)}.zip"
        words = ["export", "-m", str(manifest), "--host", host, str(out)]
        return artifact_sync(words) or {e.row.host for e in Registry(out)["ops"] if e.is_local}

    assert exported("x86_64 cudart=12") == {OLD}
    assert exported("glibc=2.12") == 1 and "runs none of the host" in capsys.readouterr().err


def test_the_first_host_code_of_a_manifest_is_breaking(command, image, tmp_path):
    manifest = tmp_path / "kernels.toml"
    publish([make_draft([make_row()])], str(tmp_path / "store"), str(manifest))

    def breaking_after(*hosts, name="ops"):
        (tmp_path / "old.toml").write_text(manifest.read_text())
        publish_modules(tmp_path, image, *hosts, name=name)
        (family,) = command("diff", "old.toml", manifest, "--json")[1]["families"]
        return [change["kind"] for change in family["changes"] if change["breaking"]]

    assert breaking_after(OLD) == ["host_code"]
    assert breaking_after(OLD, name="more") == []
    assert breaking_after(OLD, NEW) == []
    assert breaking_after(NEW) == ["lost"]


@pytest.mark.parametrize(("stated", "code"), [(None, 0), (f"{CPU} glibc=2.0", 1)])
def test_a_proof_compares_the_stated_needs_with_the_binary(command, image, tmp_path, stated, code):
    manifest = publish_modules(tmp_path, image, stated)
    (tmp_path / "needs.toml").write_text('[[require]]\nfamily = "ops"\n')
    found, text = command("check", "-m", manifest, "needs.toml", "--store", "store")
    assert found == code and ("needs glibc" in text) == bool(code)


@pytest.mark.parametrize(("section", "target"), [(".rodata", "sm_90a"), (".hip_fatbin", "gfx942")])
def test_the_targets_are_those_of_the_code_inside(tmp_path, section, target):
    if target == "gfx942":
        code = offload_bundle(code_object("k"))
    else:
        code = compiled(b"__global__ void k() {}", target)
    (tmp_path / "code").write_bytes(code)
    assembly = rf".pushsection {section}, \"a\"\n.incbin \"{tmp_path}/code\"\n.popsection"
    (tmp_path / "m.cpp").write_text(f'asm("{assembly}"); extern "C" void __tvm_ffi_f() {{}}')
    compile_cpp("-shared", "-fPIC", tmp_path / "m.cpp", "-o", tmp_path / "m.so")
    module = read_module((tmp_path / "m.so").read_bytes(), "m.so")
    assert module.targets == [target]
    with pytest.raises(BinaryError, match=f"built for {target}, not for sm_80"):
        find_image(module.images("sm_80"), "f", "sm_80", "m.so")
