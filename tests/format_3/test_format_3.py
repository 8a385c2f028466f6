"""A table with a host module, whose one function returns 42. Every later release must open it."""

import os
from pathlib import Path

import pytest

from artifact_loader import Registry

BUNDLE = Path(__file__).with_name("bundle.zip")


def test_it_reads_back():
    entry = Registry(BUNDLE)["answer"].resolve(arch="sm_90", host="a")
    assert (entry.row.host, entry.row.kernels[0].kind) == ("x86_64 tvm-ffi=0.1.0", "host")
    assert entry.read().startswith(b"\x7fELF")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it was built for x86-64")
def test_it_runs():
    pytest.importorskip("tvm_ffi")
    (entry,) = Registry(BUNDLE)["answer"]
    assert entry.load().answer() == 42
