"""Runs statements on FlashInfer's own JIT code, with a module that g++ builds in a moment."""

import ctypes
import sys
from pathlib import Path

from flashinfer.jit import core, env
from flashinfer.jit.cubin_loader import get_artifact, setup_cubin_loader

SOURCE = """
#include <tvm/ffi/c_api.h>
#include <flashinfer/factor.h>
#include "../own/term.h"
extern "C" int __tvm_ffi_answer(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = FACTOR * BASE + TERM + GENERATED;
  return 0;
}
"""


def spec(name="toy", base=10, generated=0, **more):
    folder = env.FLASHINFER_GEN_SRC_DIR / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.h").write_text(f"#define GENERATED {generated}\n")
    Path("src").mkdir(exist_ok=True)
    Path("src/toy.cpp").write_text(f'#include "config.h"\n{SOURCE}')
    sources = ["src/toy.cpp", Path(__file__).with_name("native_module.cpp")]
    flags = [f"-DBASE={base}"]
    return core.gen_jit_spec(name, sources, flags, extra_include_paths=[folder], **more)


def answer(*args, **kwargs):
    print(spec(*args, **kwargs).build_and_load().answer())


def native_fetch(name, sha256):
    """The module asks for a cubin, as FlashInfer's launchers do."""
    (one := spec()).build_and_load()
    setup_cubin_loader(str(one.get_library_path()))
    out = ctypes.create_string_buffer(1 << 16)
    size = ctypes.CDLL(one.get_library_path()).fetch(name.encode(), sha256.encode(), out)
    print(out.raw[:size].hex() or "nothing")


exec(sys.argv[1], {**globals(), "get_artifact": get_artifact})
