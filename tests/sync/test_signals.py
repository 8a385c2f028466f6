"""A signal ends a command at once, quietly and with nothing left behind."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.syncing import SCRIPT


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("words", ["pull", "export out/b", "mirror out/store"])
def test_a_command_that_waits_for_a_store(manifest, cache_folder, words, number):
    # The tables are local, so the command has begun its output when it first calls the store.
    Path("store/v1/blocks").rename("elsewhere")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        stores = f"store,http://127.0.0.1:{silent.getsockname()[1]}"
        process = subprocess.Popen(
            [SCRIPT, *words.split(), "-m", manifest],
            env=os.environ | {"ARTIFACT_LOADER_STORES": stores},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        )
        with process, silent.accept()[0]:
            process.send_signal(number)
            # The store's own timeout is 20 seconds.
            told = process.communicate(timeout=10)[1]
    assert process.returncode == 128 + number and b"Traceback" not in told
    left = [path for folder in (Path(), cache_folder) for path in folder.rglob("*")]
    assert not [path for path in left if path.suffix in (".partial", ".lock")]
