"""Small families for the runner's tests, called through the real table and resolver."""

import contextlib
import functools
import tomllib
from types import SimpleNamespace

from artifact_loader import Registry, runtime
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from artifact_loader.demo import STARTER
from artifact_loader.family import Family
from artifact_loader.publish.publisher import publish
from artifact_loader.runtime import _runner
from artifact_loader.runtime.gpus import CUDA
from artifact_loader.settings import Settings
from kernel_meta.binaries import inspect_kernel
from kernel_meta.columns import Column
from kernel_meta.launch.call import Signature
from kernel_meta.launch.description import check_launch
from kernel_meta.launch.params import read_param
from kernel_meta.model import Blob, Contents, Kernel, Row
from kernel_meta.resolve.resolver import Resolver
from kernel_meta.table import Table
from kernel_meta.table_writer import encode_table
from tests.support.pages import examples
from tests.support.server import serve
from tests.support.stand_in import ptx


class SmallFamily:
    """`text` holds `[call]` and one `[launch]`, whose kernels may each name a `symbol`.

    An entry is its column values, with `arch`, `guard` and `min_driver` if wanted. Without an
    `image`, each kernel gets an empty one whose symbol ends in the entry's number.
    """

    def __init__(self, text, columns=(), entries=({},), image=None, arch="compute_80"):
        spec = tomllib.loads(text)
        symbols = [kernel.pop("symbol", None) for kernel in spec["launch"]["kernels"]]
        call = Signature(spec["call"], columns, "call").json
        launch = check_launch(spec["launch"], call, columns, "launch")
        self.images, self.reads, self.requests, rows = {}, [], [], []
        for number, values in enumerate(map(dict, entries)):
            kernels = []
            for at, (symbol, described) in enumerate(zip(symbols, launch["kernels"], strict=True)):
                symbol = symbol or f"k{at}_{number}"
                data = image or ptx(
                    symbol, [read_param(param).size for param in described["params"]]
                )
                kernels.append(inspect_kernel(data, symbol, arch, symbol).kernel)
                self.images[kernels[-1].sha256] = data
            built_for, guard = values.pop("arch", arch), values.pop("guard", "")
            driver = values.pop("min_driver", 0)
            rows.append(Row(built_for, values, tuple(kernels), guard, launch, driver))
        blobs = [Blob(sha256, len(data)) for sha256, data in self.images.items()]
        sizes = Signature(call, columns, "call").sizes
        self.rows = rows
        self.table = Table(encode_table(Contents("op", columns, rows, blobs, {}, call, sizes)))
        self._resolver = Resolver(self.table)
        self._load_row = functools.cache(lambda number: self.load(self.table.row(number)))
        self.call = runtime.dispatcher(self.table, self._choose)

    def load(self, row):
        return runtime.load_kernel(self.table, row, self._read)

    def as_family(self):
        pinned = SimpleNamespace(table=self.table)
        fetcher = SimpleNamespace(table=lambda *_: pinned, blob=lambda _, name: self._read(name))
        return Family("op", "0" * 64, fetcher, {})

    def _read(self, sha256):
        self.reads.append(sha256)
        return self.images[sha256]

    def _choose(self, device, request):
        self.requests.append((device, request))
        return self._load_row(self._resolver.resolve(device, request))


def compiled(source, arch, *options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])
    options = [f"-arch={arch}".encode(), *options]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not failed, log.decode()
    image = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, image)
    return image


@functools.cache
def documented_example():
    """The attention example of docs/launch.md: its call, its columns and one entry."""
    _, head, tail = map(tomllib.loads, examples("docs/launch.md", "toml"))
    values = {"dtype": "bf16", "kv_dtype": "bf16", "head_dim": 64, "mask": "dense", "paged": False}
    types = ["dtype", "dtype", "int", "str", "bool"]
    columns = list(map(Column, values, types))
    call = Signature(head["call"], columns, "call").json
    launch = check_launch(tail["launch"]["split"], call, columns, "launch")
    kernels = (Kernel("attend", ""), Kernel("merge", ""))
    return call, columns, Row("sm_90", values, kernels, launch=launch)


def native_kernel(call_plan, launch_plan):
    """The runner's reading of two plans, with nothing loaded."""
    return _runner.Kernel(call_plan, launch_plan, int, list, CUDA)


@contextlib.contextmanager
def served_starter(folder):
    """The starter family behind HTTP, with the server's record. The cache holds none of it."""
    publish([build_family(read_spec(STARTER))], folder / "store", folder / "manifest.toml")
    with serve(folder / "store") as store:
        settings = Settings(str(folder / "empty-cache"), (store.url,), False)
        yield Registry(folder / "manifest.toml", settings)["add_rmsnorm"], store
