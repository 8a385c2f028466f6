import subprocess
import sys

import platformdirs
import pytest

from artifact_loader import (
    ArtifactError,
    FormatError,
    InputError,
    KernelNotFound,
    Registry,
    RequestError,
    StoreUnavailable,
)
from artifact_loader.publish.publisher import publish
from artifact_loader.settings import read_settings
from tests.support.tables import grid_rows, image_of, make_draft


def test_the_public_surface(manifest):
    registry = Registry(manifest)
    fmha = registry["fmha"]
    entry = fmha.resolve(arch="sm_90", dtype="bf16", head_dim=128, causal=True)
    assert (list(registry), len(list(fmha))) == (["fmha"], 16)
    assert (entry.arch, entry["head_dim"], entry["causal"]) == ("sm_90a", 128, True)
    assert entry.read() == registry.read(entry.sha256.upper()) == image_of(entry.symbol)
    assert fmha.resolve(head_dim="128", causal=1, dtype="BF16", arch="9.0") is entry
    assert len(fmha.select(arch="sm_86", dtype="fp16")) == 4


def test_unknown_names_are_typed_errors(manifest):
    registry = Registry(manifest)
    with pytest.raises(KernelNotFound, match="did you mean 'fmha'"):
        registry["fhma"]
    assert "fhma" not in registry
    with pytest.raises(KernelNotFound, match="has a blob"):
        registry.read("0" * 64)
    with pytest.raises(RequestError, match="head_dim takes int"):
        registry["fmha"].resolve(arch="sm_90", dtype="bf16", head_dim=[64])


def test_support_is_answered_without_a_request(manifest, server):
    fmha = Registry(manifest)["fmha"]
    fmha.resolve(arch="sm_90", dtype="bf16", head_dim=64).read()
    server.requests.clear()
    answers = {
        arch: fmha.supports(arch=arch, dtype="fp16", head_dim=64)
        for arch in ("sm_90", "sm_80", "sm_120")
    }
    assert [(bool(s), s.local, s.availability) for s in answers.values()] == [
        (True, True, "local"),
        (True, False, "remote"),
        (False, False, "absent"),
    ]
    assert "built for sm_80, sm_90a only" in answers["sm_120"].reason
    assert server.requests == []


def test_an_entry_published_without_its_file(tmp_path):
    draft = make_draft(grid_rows())
    draft = draft._replace(contents=draft.contents._replace(blobs=[]))
    publish([draft], tmp_path, tmp_path / "m.toml")
    support = Registry(tmp_path / "m.toml")["fmha"].supports(arch=80, dtype="fp16", head_dim=64)
    assert not support
    with pytest.raises(StoreUnavailable, match="published without its file"):
        support.entry.read()


def test_a_warm_start_imports_nothing_heavy(manifest, server, entry):
    entry().read()
    program = f"""
import sys
from artifact_loader import Registry
Registry({str(manifest)!r})["fmha"].resolve(arch="sm_90", dtype="bf16", head_dim=128).read()
print(*sys.modules)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    heavy = {"requests", "zstandard", "numpy", "torch", "cuda", "socket", "artifact_loader.runtime"}
    heavy |= {"cryptography", "zipfile", "artifact_loader.store.search", "platformdirs"}
    assert heavy.isdisjoint(done.stdout.decode().split())


def test_opening_touches_neither_store_nor_cache(manifest, server, cache_folder):
    Registry(manifest)["fmha"]
    assert server.requests == []
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.rstrip()[:-65] + text.rstrip()[-65:].upper(),
        lambda text: text.replace('["store"]', '" ./store/ "'),
    ],
)
def test_manifests_as_people_save_them(manifest, entry, save):
    manifest.write_bytes(save(manifest.read_text()).encode())
    assert entry().read() == image_of(entry().symbol)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("format = 1", "format = 2", FormatError, "format 2.*upgrade"),
        ("stores", "store", InputError, "did you mean 'stores'"),
        ('fmha = "', 'fmha = "00', InputError, "pin of fmha.*not a sha256"),
        ("[families]", "[families", InputError, "line 4"),
        ('"store"', '"ftp://me:secret@127.0.0.1/"', InputError, r"ftp://127\.0\.0\.1/ is not"),
        ("fmha", "gemm", FormatError, "pins the table of fmha as gemm"),
    ],
)
def test_bad_manifests(manifest, old, new, error, message):
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(error, match=message):
        [len(family) for family in Registry(manifest).values()]


@pytest.mark.parametrize(("text", "on"), [("0", False), ("False", False), ("", False), ("1", True)])
def test_switches(text, on):
    assert read_settings({"ARTIFACT_LOADER_OFFLINE": text}).offline is on


@pytest.mark.parametrize("base", ["", "/elsewhere"])
def test_the_default_cache_is_the_platforms(monkeypatch, base):
    monkeypatch.delenv("ARTIFACT_LOADER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", base)
    assert read_settings().cache == platformdirs.user_cache_dir("artifact-loader")


@pytest.mark.parametrize("name", ["OFFLINE", "TIMEOUT", "TOKENS"])
def test_bad_settings_are_named(name):
    with pytest.raises(ArtifactError, match=f"ARTIFACT_LOADER_{name}"):
        read_settings({f"ARTIFACT_LOADER_{name}": "maybe"})


def test_with_no_home_the_cache_is_a_private_temporary_folder(monkeypatch, tmp_path):
    def no_such_user(uid):
        raise KeyError(uid)

    for name in ("ARTIFACT_LOADER_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cache = read_settings().cache
    (made,) = tmp_path.iterdir()
    assert (cache, made.stat().st_mode & 0o777) == (str(made), 0o700)
    with pytest.raises(InputError, match="cannot find the home folder in ~/kernels"):
        read_settings({"ARTIFACT_LOADER_CACHE": "~/kernels"})


@pytest.mark.parametrize(
    "stores",
    [
        ["http://u:p@q,r@h/s"],
        ["http://u:a/b,c@h"],
        ["http://a", "http://u:p@b"],
        ["http://a/s", "/data/k@2"],
        ["http://u:a,.b,~c,/d@h/s", "/data/k@2", "seed"],
        ["http://u:a,,b@h/s", "http://u:,@h"],
        ["http://a:80", "/data/k@2"],
        ["http://[::1]:80", "./k@2"],
        ["https://a/s?spr=https,http&sig=x,y", "https://b?sig=z", "./seed", "other"],
    ],
)
def test_a_comma_in_a_password_or_query_splits_no_store(stores):
    assert read_settings({"ARTIFACT_LOADER_STORES": ",".join(stores)}).stores == tuple(stores)
