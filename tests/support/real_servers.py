"""Real servers on loopback, for the length of a `with` block. See tools/install-test-servers."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

_REPOSITORY = Path(__file__).resolve().parents[2]
_PLACES = f"{os.environ['PATH']}:/usr/sbin:{_REPOSITORY}/build/seaweedfs/bin"
_START_SECONDS = 90
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-s3cret"}


def find_program(name):
    if found := shutil.which(name, path=_PLACES):
        return found

    import pytest

    return pytest.skip(f"{name} is not installed; run tools/install-test-servers")


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def bucket_variables(endpoint):
    """With these, a client never looks for a cloud's endpoint or its metadata service."""
    return {"AWS_ENDPOINT": endpoint, "AWS_REGION": "us-east-1", **S3_CREDENTIALS}


@contextmanager
def nginx(folder, location="", shared=""):
    """`location` is added to its one location, and `shared` to the `http` block."""
    program, (port,) = find_program("nginx"), free_ports(1)
    with tempfile.TemporaryDirectory() as scratch:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        Path(scratch, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {scratch}/pid; error_log stderr;
            events {{ worker_connections 1024; }}
            http {{
                {" ".join(f"{kind}_temp_path {scratch}/{kind};" for kind in kinds)}
                log_format brief '$status $body_bytes_sent $request_uri';
                access_log {scratch}/log brief;
                sendfile on; keepalive_requests 100000;
                {shared}
                server {{
                    listen 127.0.0.1:{port} backlog=1024;
                    location / {{ root "{folder}"; autoindex on; {location} }}
                }}
            }}""")

        def take_requests():
            """(status, bytes, path) of each request since the last call."""
            lines = Path(scratch, "log").read_text().splitlines()
            os.truncate(f"{scratch}/log", 0)
            return [(int(a), int(b), path) for a, b, path in map(str.split, lines)]

        with _running([program, "-p", scratch, "-c", f"{scratch}/nginx.conf"], port, scratch):
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", take_requests=take_requests)


@contextmanager
def docker_registry(deletes=True, **sections):
    program, (port,) = find_program("docker-registry"), free_ports(1)
    with tempfile.TemporaryDirectory() as scratch:
        configuration = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": scratch}, "delete": {"enabled": deletes}},
            "http": {"addr": f"127.0.0.1:{port}"},
            **sections,
        }
        file = Path(scratch, "config.yml")
        file.write_text(json.dumps(configuration))
        with _running([program, "serve", file], port, scratch):

            def collect_garbage():
                command = [program, "garbage-collect", "--delete-untagged", file]
                subprocess.run(command, check=True, capture_output=True)

            yield SimpleNamespace(host=f"127.0.0.1:{port}", collect_garbage=collect_garbage)


@contextmanager
def seaweedfs():
    """Its S3 gateway, which makes a bucket when the first object is put there."""
    program, ports = find_program("weed"), free_ports(8)
    with tempfile.TemporaryDirectory() as scratch:
        keys = dict(zip(("accessKey", "secretKey"), S3_CREDENTIALS.values(), strict=True))
        identity = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
        Path(scratch, "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        options = dict(zip(names, ports, strict=True)) | {
            "dir": scratch,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "filer.localSocket": f"{scratch}/filer.sock",
            "s3": "true",
            "s3.config": f"{scratch}/s3.json",
            "s3.localSocket": f"{scratch}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
        try:
            with _running(command, ports[0], scratch):
                yield SimpleNamespace(variables=bucket_variables(f"http://127.0.0.1:{ports[0]}"))
        finally:
            for part in parts:  # No option moves these.
                grpc_port = options[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{grpc_port}.sock").unlink(missing_ok=True)


@contextmanager
def _running(command, port, scratch):
    output = Path(scratch, "output")
    environment = {"PATH": os.environ["PATH"], "HOME": scratch, "TMPDIR": scratch}
    with (
        output.open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=scratch, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _accepts(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{output.read_text()[-2000:]}")
                time.sleep(0.02)
            yield
        finally:
            process.kill()


def _accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False
