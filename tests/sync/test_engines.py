"""Folders, nginx, SeaweedFS and docker-registry, and mocks for what those cannot be made to do."""

import base64
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from artifact_loader import InputError, Registry, StoreUnavailable
from artifact_loader.cli.main import artifact_sync
from artifact_loader.manifest import read_manifest
from artifact_loader.publish.publisher import publish
from artifact_loader.settings import read_settings
from artifact_loader.store.destination import open_destination
from artifact_loader.store.index import BlockRef, Index, wanted_index
from artifact_loader.transports import RemoteStore, open_store
from artifact_loader.transports.base import Missing, Transient, Unreachable
from artifact_loader.transports.oci import OciStore
from tests.support import real_servers
from tests.support import server as faults
from tests.support.syncing import all_read_right, entries, objects, release, snapshot

NAMES = map("kernels/n{}".format, itertools.count())
# Of the password "s3cret", at the lowest cost.
HTPASSWD = "me:$2b$04$TqGbY1ux6mx9VLUJK3KGZ.NGH2/XPk/5w.GT76wlnRZ9gxIif8tTy\n"


def test_publish_load_mend_and_mirror_back(store, sync):
    publish(release(), store, "m.toml")
    assert read_manifest("m.toml").stores == (store,)
    assert all_read_right(entries("m.toml"))
    newer = publish(release((64, 128, 256)), store, "n.toml")
    assert newer[1].new_bytes == 0 < newer[0].new_bytes < newer[0].stored_bytes
    sync("mirror", store, "back")
    for manifest in ("m.toml", "n.toml"):
        sync("verify", "-m", manifest, "--store=back")
    open_store(store, read_settings()).write(f"v1/tables/{newer[0].pin}", b"damaged")
    sync("verify", "-m", "n.toml", "--store", store, code=1)
    sync("mirror", "back", store)
    sync("verify", "-m", "n.toml", "--store", store)


def test_subsets_mirrored_at_once_add_up(manifest, store, sync):
    sync("export", "-m", manifest, "repacked", "--where=causal=true")
    sync("mirror", "-m", "repacked", store, "--where=causal=true", "--arch=sm_80")
    commands = [["mirror", "-m", str(manifest), store, f"--arch={a}"] for a in ("sm_90", "sm_103")]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(artifact_sync, commands)) == [0, 0]
    for filters in ("--arch=sm_90,sm_103", "--where=causal=true --arch=sm_80"):
        sync("verify", "-m", manifest, "--store", store, *filters.split())
    sync("verify", "-m", manifest, "--store", store, "--arch=sm_100", code=1)
    assert sync("mirror", "-m", manifest, store, "--arch=sm_90", "--json").data["files"] == 0


def test_two_publishers_at_once_lose_nothing(store, sync, monkeypatch):
    jobs = [(release(), "a.toml", "fast"), (release(), "b.toml", "max")]
    jobs += [(release((32, 64))[:1], "c.toml", "fast"), (release()[1:], "c.toml", "default")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: publish(job[0], store, *job[1:]), jobs))
    for manifest in ("a.toml", "b.toml", "c.toml"):
        assert len(sync("verify", "-m", manifest, "--store", store, "--json").data["families"]) == 2


def test_rival_writers_of_one_index_keep_each_others_blocks(store):
    destination, pin = open_destination(store, read_settings()), "0" * 64
    blocks = [BlockRef(str(number) * 64, 1, (number,)) for number in range(4)]
    barrier = threading.Barrier(len(blocks))

    def add(block):
        barrier.wait()
        destination.merge_index(pin, Index("f", [block]))

    with ThreadPoolExecutor(len(blocks)) as pool:
        list(pool.map(add, blocks))
    assert sorted(destination.read_if_intact(wanted_index(pin)).blocks) == blocks


def test_a_slow_writer_restores_the_index_that_it_replaced(docker_registry, monkeypatch):
    store, pin = f"oci+http://{docker_registry.host}/{next(NAMES)}", "0" * 64
    slow, quick = (open_destination(store, read_settings()) for _ in range(2))
    blocks = [BlockRef(str(number) * 64, 1, (number,)) for number in range(2)]
    write, rivals = OciStore.write, [blocks[1]]

    def overtaken(self, name, data):
        if name.endswith(pin) and rivals:
            quick.merge_index(pin, Index("f", [rivals.pop()]))
        write(self, name, data)

    monkeypatch.setattr(OciStore, "write", overtaken)
    slow.merge_index(pin, Index("f", blocks[:1]))
    assert not rivals and sorted(quick.read_if_intact(wanted_index(pin)).blocks) == blocks


def test_listing_and_deleting(store):
    opened, twins = open_store(store, read_settings()), [f"v1/indexes/{c * 64}" for c in "ab"]
    block = f"v1/blocks/{hashlib.sha256(b'same').hexdigest()}"
    assert opened.listing("v1/indexes") == []
    for name in twins:
        opened.write(name, b"twin")
    opened.write(block, b"same")
    listed = sorted(opened.listing("v1/indexes"))
    assert [(found.name, found.size) for found in listed] == [(name, 4) for name in twins]
    assert all(abs(found.modified - time.time()) < 60 for found in listed)
    for name in (twins[0], twins[0], block):
        opened.delete(name)
        assert not opened.has(name)
    assert opened.names("v1/indexes") == twins[1:] and opened.has(twins[1])


def test_a_registry_that_allows_no_deleting_says_so_and_loses_nothing():
    with real_servers.docker_registry(deletes=False) as server:
        store = open_store(f"oci+http://{server.host}/k", read_settings())
        store.write("v1/tables/0", b"kept")
        with pytest.raises(StoreUnavailable, match="allow no deleting"):
            store.delete("v1/tables/0")
        assert store.has("v1/tables/0")


@pytest.mark.parametrize("source", ["keys", "process"])
def test_a_bucket_is_reached_through_an_aws_profile(manifest, seaweedfs, sync, monkeypatch, source):
    pytest.importorskip("botocore")
    key, secret = real_servers.S3_CREDENTIALS.values()
    Path("keys.json").write_text(
        json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret})
    )
    login = {
        "keys": f"aws_access_key_id = {key}\naws_secret_access_key = {secret}",
        "process": f"credential_process = cat {Path.cwd()}/keys.json",
    }[source]
    Path("home/.aws").mkdir(parents=True)
    Path("home/.aws/config").write_text(
        f"[profile ops]\nregion = us-east-1\nendpoint_url = {seaweedfs.variables['AWS_ENDPOINT']}\n"
        f"{login}\n[profile broken]\ncredential_process = sh -c 'echo s3cret >&2; exit 1'\n"
    )
    dead_end = os.environ["AWS_ENDPOINT"]
    for name in seaweedfs.variables:
        monkeypatch.delenv(name)
    # Even a broken client must stay on this machine.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", dead_end)
    store = f"s3://{next(NAMES)}"
    monkeypatch.setenv("AWS_PROFILE", "ops")
    sync("mirror", "-m", manifest, store)
    sync("verify", "-m", manifest, "--store", store)
    monkeypatch.setenv("AWS_ENDPOINT", dead_end)
    assert "refused" in sync("mirror", "-m", manifest, store, code=1).err
    for profile, cause in ("broken", "credentials failed"), ("absent", "could not be found"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        told = sync("mirror", "-m", manifest, store, code=1).err
        assert cause in told and "s3cret" not in told


def test_a_registrys_garbage_collector_spares_our_objects(manifest, docker_registry, sync):
    store = f"oci+http://{docker_registry.host}/{next(NAMES)}"
    sync("mirror", "-m", manifest, store)
    docker_registry.collect_garbage()
    sync("verify", "-m", manifest, "--store", store)


def test_nginx_is_a_source_and_no_destination(manifest, sync, monkeypatch):
    with real_servers.nginx(manifest.parent, "gzip on; gzip_types *;") as server:
        url = f"{server.url}/store/"
        assert "name a manifest" in sync("mirror", url, "copy", code=1).err
        assert "cannot be written" in sync("mirror", "store", f"{url}new", code=1).err
        server.take_requests()
        sync("mirror", url, "copy", "-m", manifest)
        assert [status for status, _, _ in server.take_requests()] == [200] * 12
        before = snapshot("copy")
        sync("mirror", url, "copy", "-m", manifest)
        assert snapshot("copy") == before
    sync("verify", "-m", manifest, "--store=copy")


def test_publishing_retries_as_loading_does(docker_registry, sync, monkeypatch):
    store, turns = f"oci+http://{docker_registry.host}/{next(NAMES)}", threading.local()

    def every_other_time(method):
        def flaky(*args):
            setattr(turns, method.__name__, fails := not getattr(turns, method.__name__, False))
            if fails:
                raise Transient("HTTP 503")
            return method(*args)

        return flaky

    with monkeypatch.context() as patch:
        for name in ("write", "names", "open"):
            patch.setattr(RemoteStore, name, every_other_time(getattr(RemoteStore, name)))
        publish(release(), store, "m.toml")
    sync("verify", "-m", "m.toml", "--store", store)


def test_a_registry_that_wants_a_password(manifest, sync, tmp_path, monkeypatch):
    (tmp_path / "users").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "tests", "path": str(tmp_path / "users")}}
    with real_servers.docker_registry(auth=auth) as server:
        store = f"oci+http://{server.host}/kernels"
        assert "HTTP 401" in sync("mirror", "-m", manifest, store, code=1).err
        told = sync("mirror", "-m", manifest, store.replace("//", "//me:s3cret@"), "--json")
        assert "s3cret" not in told.out + told.err
        saved = {"auths": {server.host: {"auth": base64.b64encode(b"me:s3cret").decode()}}}
        Path("home/.docker").mkdir(parents=True)
        Path("home/.docker/config.json").write_text(json.dumps(saved))
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", store)
        assert all_read_right(entries(manifest))


def test_a_registry_with_a_token_service_and_a_cdn(server):
    block, tokens = objects("store", "blocks")[0], iter(["first", "second"])

    def registry(handler, body):
        if handler.path.startswith("/token"):
            handler.answer(200, json.dumps({"token": next(tokens)}).encode())
        elif handler.headers.get("Authorization") != f"Bearer {valid}":
            challenge = (
                f'Bearer realm="{mock.url}/token",service="r",scope="repository:k:pull,push"'
            )
            handler.answer(401, b"", {"WWW-Authenticate": challenge})
        else:
            handler.answer(307, b"", {"Location": f"{server.url}/v1/blocks/{block.name}"})

    with faults.serve("none") as mock:
        mock.fail("", registry)
        store = open_store(f"oci+{mock.url}/k".replace("//", "//me:s3cret@"), read_settings())
        for valid in ("first", "first", "second"):  # noqa: B007
            with store.open(f"v1/blocks/{block.name}") as source:
                assert source.read(1 << 20)[:99] == block.read_bytes()[:99]
    assert mock.count("/token?service=r&scope=repository%3Ak%3Apull") == 2
    assert [headers.get("Authorization") for headers in server.headers] == [None] * 3


def test_a_registry_cannot_have_a_token_sent_elsewhere(server, monkeypatch):
    with faults.serve("none") as mock:
        mock.fail("", faults.status(401, WWW_Authenticate=f'Bearer realm="{server.url}/token"'))
        monkeypatch.setenv("ARTIFACT_LOADER_TOKENS", f"{mock.url}=s3cret")
        assert not open_store(f"oci+{mock.url}/k", read_settings()).has("v1/tables/0")
    assert [headers.get("Authorization") for headers in mock.headers] == ["Bearer s3cret"]
    assert [headers.get("Authorization") for headers in server.headers] == [None]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_is_refused_a_bucket_and_does_not_hang(manifest, monkeypatch):
    with real_servers.nginx(manifest.parent) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT", endpoint.url)
        monkeypatch.setenv("ARTIFACT_LOADER_STORES", "s3://store")
        found = entries(manifest)

        def read():
            with pytest.raises(StoreUnavailable, match="start workers with `spawn`"):
                found[0].read()

        child = multiprocessing.get_context("fork").Process(target=read)
        child.start()
        child.join(20)
        child.kill()
        assert child.exitcode == 0


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (faults.status(404), Missing),
        (faults.status(403), Transient),
        (faults.status(429), Transient),
        (faults.status(503), Transient),
        (faults.dropped, Transient),
        (faults.cut, Transient),
        (faults.slow(2), Unreachable),
        (None, Unreachable),
    ],
)
def test_a_buckets_failures_are_told_apart(server, monkeypatch, answer, failure):
    monkeypatch.setenv("ARTIFACT_LOADER_TIMEOUT", "0.5")
    if answer:
        monkeypatch.setenv("AWS_ENDPOINT", server.url)
        server.fail("", answer)
    with (
        pytest.raises(failure) as caught,
        open_store("s3://b/p", read_settings()).open("v1/x") as f,
    ):
        while f.read(1):
            pass
    assert type(caught.value) is failure and server.count() == bool(answer)


@pytest.mark.parametrize(
    "url", ["oci://127.0.0.1", "oci://127.0.0.1/Upper", "oci://127.0.0.1/a:v1"]
)
def test_a_repository_that_is_no_name(url):
    with pytest.raises(InputError, match="HOST/REPOSITORY"):
        open_store(url, read_settings()).has("v1/x")


def test_nothing_is_published_or_mirrored_offline(manifest, sync, monkeypatch):
    monkeypatch.setenv("ARTIFACT_LOADER_OFFLINE", "1")
    with pytest.raises(StoreUnavailable, match="OFFLINE is set"):
        publish(release(), "s3://b/p")
    assert "OFFLINE is set" in sync("mirror", "store", "s3://b/p", code=1).err
    sync("mirror", "store", "copy")


def test_a_mirror_of_plain_files_is_pulled_exported_and_verified(sync, tmp_path, cache_folder):
    fmha = release()[0]
    files = {f"{row.symbol}.cubin": row.sha256 for row in fmha.contents.rows} | fmha.contents.files
    for path, digest in files.items():
        (tmp_path / "tree" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / path).write_bytes(fmha.read(digest))
    fmha = fmha._replace(contents=fmha.contents._replace(files=files))
    with faults.serve("tree") as mirror:
        publish([fmha], "tables", "m.toml", blob_store=f"flashinfer+{mirror.url}")
        assert objects("tables", "blocks") == []
        sync("export", "-m", "m.toml", "b", "--arch=sm_90")
        assert sync("pull", "-m", "m.toml", "--json").data["files"] == len(files)
        assert mirror.count("v1/") == 0
    assert len(objects(cache_folder, "blocks")) == 6
    assert all_read_right(entries("m.toml")) and all_read_right(Registry("b")["fmha"].select(90))
    shutil.rmtree(cache_folder)
    sync("verify", "-m", "m.toml", "--store=tables", f"--store=flashinfer+file://{tmp_path}/tree")
