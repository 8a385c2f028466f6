import re
import shlex
import shutil

import pytest

from artifact_loader import InputError, Registry, StoreUnavailable
from artifact_loader.publish.publisher import publish
from artifact_loader.transports.bundle import BundleStore
from kernel_meta.arch import Device
from kernel_meta.model import Blob
from tests.support.syncing import HEADER, LIBRARY, all_read_right, blobs_in, entries
from tests.support.tables import image_of, make_draft, make_row, sha256


@pytest.fixture
def exported(manifest, sync):
    def export(*filters):
        sync("export", "-m", manifest, "bundle", *filters)
        return blobs_in(BundleStore("bundle"))

    return export


def hashes(manifest, test):
    return {entry.sha256 for entry in entries(manifest) if test(entry)}


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        ("sm_100", "sm_100a sm_100f"),
        ("10.3", "sm_103a sm_100f"),
        ("SM86", "sm_80"),
        ("sm_90a, sm_89", "sm_90a sm_80"),
    ],
)
def test_a_device_brings_every_target_that_it_runs_and_no_other(manifest, exported, names, targets):
    files = {sha256(HEADER), *[sha256(LIBRARY)] * ("sm_103a" in targets)}
    expected = hashes(manifest, lambda entry: entry.arch in targets.split()) | files
    assert exported("--arch", names) == expected


def test_auto_asks_the_gpus(manifest, exported, monkeypatch):
    gpus = [Device("sm_90", 12080), Device("sm_90", 12080), Device("sm_86", 12080)]
    monkeypatch.setattr("artifact_loader.runtime.devices", lambda: gpus)
    assert exported("--arch=auto") == exported("--arch=sm_90,sm_80")


def test_doctor_says_what_each_gpu_can_run(manifest, server, sync, monkeypatch):
    gpus = [Device("sm_103", 13000), Device("sm_90", 13000)]
    monkeypatch.setattr("artifact_loader.runtime.devices", lambda: gpus)
    monkeypatch.setenv("ARTIFACT_LOADER_TOKENS", f"{server.url}=s3cret")
    monkeypatch.setenv("ARTIFACT_LOADER_STORES", server.url.replace("//", "//me:s3cret@"))
    told = sync("doctor", "-m", manifest).out
    assert "0: sm_103, driver 13.0" in told and f"{server.url}: has 2 of the 2 tables" in told
    assert re.search("gemm: 6 entries .*sm_103 runs none; sm_90 runs 3", told)
    assert "s3cret" not in told
    shutil.rmtree("store")
    assert sync("doctor", "-m", manifest, "--json", code=1).data["problems"] == ["fmha", "gemm"]


def test_column_values(manifest, exported):
    found = exported("--where=dtype=bfloat16", "--where", "head_dim = 64,128", "--arch=sm_90")
    wanted = {"arch": "sm_90", "dtype": "bf16"}
    assert found == {entry.sha256 for entry in Registry(manifest)["fmha"].select(**wanted)}
    assert len(exported("--where=n=1", "--where=n=3")) == 4


def test_a_requirements_file(manifest, exported, tmp_path):
    (tmp_path / "r.toml").write_text('[[require]]\nfamily = "gemm"\narch = ["sm_90"]\nn = [1, 2]\n')
    symbols = ("gemm_sm_90a_1", "gemm_sm_90a_2")
    assert exported("--requirements=r.toml") == {sha256(image_of(name)) for name in symbols}


def test_a_run_records_what_it_used_warm_or_cold(manifest, exported, sync, air_gap, monkeypatch):
    used = entries(manifest)[::9]
    assert all_read_right(used[:2])
    monkeypatch.setenv("ARTIFACT_LOADER_USAGE_LOG", "logs/used")
    assert all_read_right(entries(manifest)[::9] * 2)
    log = manifest.parent / "logs/used"
    assert log.read_text().count("\n") == len(used)
    log.write_bytes(("\ufeff# a note\r\n\r\n" + log.read_text().replace("\n", " \r\n")).encode())
    assert exported("--used", log) == {entry.sha256 for entry in used}
    air_gap()
    sync("import", "bundle")
    assert all_read_right(entries(manifest)[::9])


def test_a_log_that_cannot_be_written_is_an_error(manifest, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_USAGE_LOG", str(manifest / "under a file"))
    with pytest.raises(InputError, match="USAGE_LOG"):
        entries(manifest)[0].read()


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--arch=hopper", 2, "not an architecture"),
        ("--arch=sm_90 --arch=sm_120", 1, "sm_120 runs none of the targets"),
        ("--family=fhma", 1, "did you mean 'fmha'"),
        ("--where=head_dims=64", 1, "did you mean 'head_dim'"),
        ("--where=head_dim=96", 1, "no entry has head_dim=96"),
        ("--where=head_dim=", 1, "takes int"),
        ("--where=head_dim", 2, "COLUMN=VALUE"),
        ("--where=n=1 --arch=sm_100", 1, "no blob passes"),
        ("--used=stale", 1, "record a new log"),
        ("--used=manifest.toml", 1, "line 1: expected a family"),
        ("--used=absent", 1, "cannot read absent"),
    ],
)
@pytest.mark.parametrize("command", ["pull", "verify"])
def test_a_filter_that_is_wrong_never_passes(manifest, sync, command, words, code, message):
    (manifest.parent / "stale").write_text(f"fmha {'0' * 64}\n")
    assert message in sync(command, "-m", manifest, *words.split(), code=code).err


TARGETS = ["sm_80", "sm_90a", "sm_100f", "compute_75", "compute_90a", "gfx942", "gfx942-mi308"]


@pytest.fixture
def odd_targets(tmp_path):
    """With a fatbin of two targets, a header, and a blob whose own target is not its entry's."""
    rows = [make_row(target) for target in TARGETS]
    rows += [make_row(target, symbol="fat", head_dim=8) for target in ("sm_80", "sm_100f")]
    draft = make_draft(rows)
    blobs = [b._replace(arch="sm_120") if b.arch == "sm_90a" else b for b in draft.contents.blobs]
    contents = draft.contents._replace(blobs=[*blobs, Blob(sha256(HEADER), len(HEADER))])
    draft = draft._replace(
        contents=contents,
        read=lambda h, read=draft.read: HEADER if h == sha256(HEADER) else read(h),
    )
    publish([draft], tmp_path / "store", tmp_path / "it's odd.toml")
    return tmp_path / "it's odd.toml"


def test_the_command_that_an_offline_miss_prints_fetches_the_item(
    odd_targets, sync, cache_folder, monkeypatch
):
    for digest in [None, *Registry(odd_targets)["fmha"].table.digests]:
        shutil.rmtree(cache_folder / "v1/blocks" if digest else cache_folder, ignore_errors=True)
        offline = Registry(odd_targets, Registry(odd_targets).settings._replace(stores=("none",)))
        with pytest.raises(StoreUnavailable) as miss:
            offline.read(digest or sha256(HEADER))
        program, *words = shlex.split(str(miss.value).splitlines()[-1])
        assert program == "artifact-sync"
        sync(*words)
        assert offline.read(digest) if digest else len(offline["fmha"])


@pytest.mark.parametrize(
    ("device", "targets", "has_fatbin"),
    [
        ("sm_90", ["sm_90a", "compute_75", "compute_90a"], False),
        ("sm_103", ["sm_100f", "compute_75"], True),
        ("gfx942", ["gfx942", "gfx942-mi308"], False),
        ("gfx942-mi300", ["gfx942"], False),
    ],
)
def test_ptx_fatbins_and_amd_models(odd_targets, sync, device, targets, has_fatbin):
    sync("export", "-m", odd_targets, "bundle", "--arch", device)
    expected = {make_row(target).sha256 for target in targets} | {sha256(HEADER)}
    assert blobs_in(BundleStore("bundle")) == expected | {*[sha256(image_of("fat"))] * has_fatbin}


@pytest.mark.parametrize("command", ["pull", "verify", "export b", "mirror copy", "gc"])
def test_an_empty_manifest_never_passes(sync, tmp_path, command):
    (tmp_path / "empty.toml").touch()
    assert "pins no family" in sync(*command.split(), "-m", "empty.toml", code=1).err
