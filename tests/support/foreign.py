"""Small trees in the shapes that FlashInfer, TensorRT-LLM and aiter ship, as {path: bytes}."""

import hashlib
import io
import json
import tarfile
import zipfile

import zstandard

from tests.support.elf import code_object, cubin

FMHA = f"{'a1' * 20}/fmha/trtllm-gen"
GEMM = f"{'b2' * 20}/gemm-0123abc-4567def"
BMM = f"{'c3' * 20}/batched_gemm-0123abc-89abcde"
DEEP_GEMM = f"{'d4' * 20}/deep-gemm"
CUTE_DSL = f"{'e5' * 20}/fmha/cute-dsl/x86_64/sm_100a"
FMHA_HEADER = "include/flashInferMetaInfo.h"
GEMM_HEADER = "include/flashinferMetaInfo.h"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)

# dtype, head dim, tile, mSM
FMHA_VARIANTS = (
    ("BF16", 64, 8, "100f"),
    ("BF16", 64, 16, "100f"),
    ("BF16", 128, 8, "100f"),
    ("BF16", 128, 8, "103"),
    ("FP16", 64, 8, "100f"),
    ("INT8", 64, 8, "100"),
)
FMHA_STRUCT = """\
// A table for tests.
#pragma once
namespace kernels {
struct TllmGenFmhaKernelMetaInfo
{
    Data_type mDataTypeQ;
    int mTileSizeQ;
    int mHeadDimQk;
    int mSM;
    const unsigned char* mCubin;
    unsigned int mCubinSize;
    const char* mFuncName;
    int mSharedMemBytes;
    int mThreadsPerCTA;
    bool m2CtaMma;
    int mSparseAttn;
    const char* sha256;
};
"""
GEMM_ENUMS = """\
namespace gemm {
enum class MatrixLayout { MajorK = 0, /* the other way */ MajorMn, BlockMajorK };
enum class BiasType : uint32_t {
  None = 0,  // the usual
  M = 1,
};
enum class Dtype : uint32_t {
#define TLLM_ENCODE_DTYPE(A, B, C, D, E) \\
  uint32_t { (A << 24) | (B << 20) | (C << 16) | (D << 8) | (E) }
  Bfloat16 = TLLM_ENCODE_DTYPE(/*block*/ 0u, /*signed*/ 1u, /*int*/ 0u, /*bits*/ 16u, /*uid*/ 0u),
  E4m3 = TLLM_ENCODE_DTYPE(0u, 1u, 0u, 8u, 5u),
  Novel7 = TLLM_ENCODE_DTYPE(/*block*/ 0u, /*signed*/ 0u, /*int*/ 0u, /*bits*/ 7u, /*uid*/ 40u),
};
}
"""


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def write_tree(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def read_tree(folder):
    """Without the lock files that FlashInfer leaves."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write_wheel(path, files, below="flashinfer_cubin/cubins/"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("some.dist-info/METADATA", "Name: some\n")
        for name, data in files.items():
            wheel.writestr(below + name, data)
    return path


def package_files(name, version, files, below="flashinfer_cubin/cubins/"):
    """What a wheel holds, and what pip puts into site-packages."""
    files = {below + path: data for path, data in files.items()}
    fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nLicense: Apache-2.0\n"
    about = {
        "METADATA": fields,
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "".join(f"{path},,\n" for path in files),
    }
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return files | {f"{folder}/{path}": text.encode() for path, text in about.items()}


def write_package(index, name, version, files, below="flashinfer_cubin/cubins/"):
    """Adds a wheel to a folder that a web server can serve as a package index."""
    path = index / name / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for member, data in package_files(name, version, files, below).items():
            wheel.writestr(member, data)
    return path


def flashinfer_python(files, repository):
    """The files of the package `flashinfer` that pin a release."""
    default = f'os.environ.get(\n    "FLASHINFER_CUBINS_REPOSITORY",\n    "{repository}/",\n)'
    kernel_map = sha256(files.get(f"{DEEP_GEMM}/kernel_map.json", b""))
    texts = {
        "__init__.py": "raise SystemExit('this package must never be imported')",
        "artifacts.py": artifacts_py(files),
        "deep_gemm.py": f"class KernelMap:\n    KERNEL_MAP_HASH = '{kernel_map}'\n",
        "jit/cubin_loader.py": f"FLASHINFER_CUBINS_REPOSITORY = {default}\n",
    }
    return {path: text.encode() for path, text in texts.items()}


def listed(folder, files, absent=()):
    """A FlashInfer folder: these files, less the absent, and the `checksums.txt` of them all."""
    lines = "".join(f"{sha256(data)}  {name}\n" for name, data in files.items())
    present = {name: data for name, data in files.items() if name not in absent}
    return {f"{folder}/{n}": d for n, d in {**present, "checksums.txt": lines.encode()}.items()}


def fmha_files(variants=FMHA_VARIANTS, embedded=False, salt=""):
    """The header and the cubins. TensorRT-LLM's form of the header names embedded arrays."""
    files, rows = {}, []
    for dtype, head_dim, tile, sm in variants:
        target = sm if sm.endswith("f") else f"{sm}a"
        name = f"fmhaSm{target}Kernel_{dtype}H{head_dim}Q{tile}"
        stem = f"F{name[1:]}" if embedded else name
        data = cubin(f"{name}GetSmemSize", name, arch=f"sm_{target}", salt=salt)
        files[f"{stem}.cubin"] = data
        image = f"{stem}_cubin, {stem}_cubin_len" if embedded else "nullptr, 0"
        row = (
            f"{{ DATA_TYPE_{dtype}, {tile}, {head_dim}, kSM_{sm}, {image}, "
            f'"{name}", 65536, 512, false, 0, "{sha256(data)}"}},\n'
        )
        rows.append(f"#ifndef EXCLUDE_SM_{sm.upper()}\n{row}#endif\n" if embedded else row)
    array = "static const TllmGenFmhaKernelMetaInfo sTllmGenFmhaKernelMetaInfos[] = {\n"
    return f"{FMHA_STRUCT}{array}{''.join(rows)}}};\n}}\n", files


def fmha_folder(variants=FMHA_VARIANTS, folder=FMHA, edit=str, absent=(), salt=""):
    header, files = fmha_files(variants, salt=salt)
    return listed(folder, {**files, FMHA_HEADER: edit(header).encode()}, absent)


def gemm_folder(folder=GEMM, kind="Gemm", dtypes=(1052672, 1050629), enums=GEMM_ENUMS, edit=str):
    files, rows = {}, []
    for at, dtype in enumerate(dtypes):
        name = f"{'gemm' if kind == 'Gemm' else 'bmm'}_{dtype}_sm100f"
        data = files[f"{name[0].upper()}{name[1:]}.cubin"] = cubin(name, params=(960,), threads=256)
        rows.append(
            f'{{nullptr, 0, 4096, "{name}", 256, "{sha256(data)}", "", nullptr, 0, '
            f"{{ /* mBiasType */ gemm::BiasType({at % 2})\n"
            f", /* mDtypeA */ trtllm::gen::Dtype({dtype})\n"
            ", /* mBlockK */ -1\n"
            ", /* mKernelTraits */ {}\n"
            ", /* mLayoutA */ {gemm::MatrixLayout(2)}\n"
            ", /* mTileM */ 128\n"
            " }, gemm::SmVersion::Sm100f},\n"
        )
    header = (
        f"static constexpr size_t tllmGen{kind}ListLen = {len(rows)};\n"
        f"static const gemm::{kind}Config tllmGen{kind}List[] = {{\n"
        f"#ifndef EXCLUDE_SM_100\n{''.join(rows)}#endif // EXCLUDE_SM_100\n}};\n"
    )
    files[GEMM_HEADER] = edit(header).encode()
    return listed(folder, files | ({"include/export/Enums.h": enums.encode()} if enums else {}))


def deep_gemm_folder(with_map=False):
    symbols = {f"kernel.grouped.{at:012x}": f"_ZN4deep4gemmILi{at}EE" for at in range(2)}
    cubins = {name: cubin(symbol, params=(8, 4), threads=256) for name, symbol in symbols.items()}
    files = listed(DEEP_GEMM, {f"{name}.cubin": data for name, data in cubins.items()})
    if with_map:
        kernel_map = {name: [symbols[name], sha256(data)] for name, data in cubins.items()}
        files[f"{DEEP_GEMM}/kernel_map.json"] = json.dumps(kernel_map).encode()
    return files


def flashinfer_release():
    libraries = {"here.so": b"a host library", "gone.so": b"another"}
    return {
        **fmha_folder(),
        **gemm_folder(),
        **gemm_folder(BMM, "BatchedGemm"),
        **deep_gemm_folder(),
        **listed(CUTE_DSL, libraries, absent=["gone.so"]),
    }


def artifacts_py(files):
    """The pins of a tree like that of `flashinfer_release`."""
    folders = {
        "TRTLLM_GEN_FMHA": FMHA,
        "TRTLLM_GEN_GEMM": GEMM,
        "TRTLLM_GEN_BMM": BMM,
        "DEEPGEMM": DEEP_GEMM,
    }
    pins = {name: sha256(files[f"{folder}/checksums.txt"]) for name, folder in folders.items()}
    nested = {"x86_64": {"sm_100a": sha256(files[f"{CUTE_DSL}/checksums.txt"])}}
    return "\n".join(
        [
            'raise SystemExit("this file must never be run")',
            "class ArtifactPath:",
            *(f'    {name}: str = (\n        "{at}/"\n    )' for name, at in folders.items()),
            f'    DSL_FMHA: str = "{CUTE_DSL.removesuffix("x86_64/sm_100a")}"',
            '    UNPINNED: str = "ffff/other/"',
            "class CheckSumHash:",
            *(f'    {name}: str = "{pin}"' for name, pin in pins.items()),
            f"    DSL_FMHA_CHECKSUMS: dict = {nested | {'aarch64': {'sm_100a': 'f' * 64}}}",
            "    map_checksums = {join(ArtifactPath.DEEPGEMM): DEEPGEMM}",
            "",
        ]
    )


def tar_zst(members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return zstandard.compress(archive.getvalue())


def tensorrt_llm_tree(variants=FMHA_VARIANTS, below="cpp/fmha/cubin/"):
    header, cubins = fmha_files(variants, embedded=True)
    archives = {f"{below}{name}.tar.zst": tar_zst({name: data}) for name, data in cubins.items()}
    return {f"{below}kernelMetaInfo.h": header.encode(), **archives}


AITER_TABLE = """\
qType,hdim_q,tile_m,knl_name,co_name
bf16,128,32,_Z3fwdA,fwd_a.co
fp8,128,32,_Z3fwdB,fwd_b.co
"""


def aiter_tree(table=AITER_TABLE):
    return {
        "hsa/gfx942/attn/attn_fwd.csv": table.encode(),
        "hsa/gfx942/attn/fwd_a.co": code_object("_Z3fwdA"),
        "hsa/gfx942/attn/MI300/fwd_b.co": code_object("_Z3fwdB", salt="300"),
        "hsa/gfx942/attn/MI308/fwd_b.co": code_object("_Z3fwdB", salt="308"),
        "hsa/gfx950/attn/attn_fwd.csv": b"knl_name,knl_file,qType,hdim_q\n_Z1c,c.co,bf16,64",
        "hsa/gfx950/attn/c.co": code_object("_Z1c", "gfx950"),
        "hsa/gfx950/norm/in_no_table.co": code_object("_Z1d", "gfx950"),
        "hsa/codegen.py": b"raise SystemExit",
    }
