"""The child process of the Triton builder: compiles each request that arrives on a connection.

It sees only copies of the sources that the fingerprint covers, and emits no line information, so
the folder that a family lives in cannot reach a binary.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def imported(texts: Mapping[str, str], module: str, parent: str | None = None) -> Iterator[Any]:
    """A module made from these texts, which leaves no trace on later imports."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for name, text in texts.items():
            Path(folder, f"{name}.py").write_text(text, encoding="utf-8")
        hidden = {name: sys.modules.pop(name) for name in texts.keys() & sys.modules.keys()}
        sys.path.insert(0, folder)
        try:
            yield importlib.import_module(module)
        finally:
            sys.path.remove(folder)
            for name in texts:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)


def _compile(request: Mapping[str, Any], folder: str) -> tuple[bytes, dict[str, Any]]:
    import triton
    from triton.backends.compiler import GPUTarget

    with (
        imported(request["texts"], request["module"], folder) as module,
        tempfile.TemporaryDirectory(dir=folder) as triton.knobs.cache.dir,
    ):
        function = getattr(module, request["function"])
        while not isinstance(function, triton.JITFunction):
            if not hasattr(function, "fn"):
                raise TypeError(f"{request['function']} is not decorated with triton.jit")
            function = function.fn  # Under an autotuner or heuristics.
        defaults = {(p.num,): p.default for p in function.params if p.is_constexpr}
        source = triton.compiler.ASTSource(
            function,
            request["types"],
            defaults | dict(request["constants"]),
            {place: [["tt.divisibility", step]] for place, step in request["divisors"] if step > 1},
        )
        # ptxas picks the registers of tcgen05 operands in an order that varies from run to run.
        os.environ["DISABLE_MMA_V5"] = "0" if request["tcgen05"] else "1"
        kernel = triton.compile(source, GPUTarget(*request["target"]), request["options"])
        facts = kernel.metadata._asdict()
        del facts["target"]  # The parent could not unpickle it without importing Triton.
        return kernel.kernel, facts


def _serve(connection: Connection, folder: str) -> None:
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1")
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        try:
            connection.send(_compile(request, folder))
        except Exception as error:
            causes: list[BaseException] = [error]
            while cause := causes[-1].__cause__:
                causes.append(cause)
            sys.exit("".join(line for c in causes for line in traceback.format_exception_only(c)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
