import sys

import pytest

from artifact_loader.cli.main import artifact_sync
from tests.recording.conftest import EVERYTHING, ROOT
from tests.support.server import serve

both_versions = pytest.mark.parametrize("triton_version", ["3.6", "3.9"])
COUNT_PYTHON = """
calls = []
sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
rows(), tuned()
sys.setprofile(None)
result = [name for name in calls if name in ("run", "ask", "dynamic_func")]
"""
HOOKS = """
log = []
triton.knobs.runtime.launch_enter_hook.add(enter := lambda about: log.append(about.get()["name"]))
kernels.rows.add_pre_run_hook(lambda *args, **more: log.append([len(args), more["debug"]]))
rows(), tuned()
triton.knobs.runtime.launch_enter_hook.remove(enter)
kernels.rows.pre_run_hooks.clear()
rows()
result = log
"""
WHAT_CALLBACKS_SEE = """
log = []
def shown(given):
    return [[k, v if type(v) in (int, bool) else type(v).__name__] for k, v in given.items()]
def grid(given): log.append(shown(given)); given["count"] = 7; return [3]
kernels.tuned.values["HAS_BIAS"] = lambda given: log.append(shown(given)) or False
for config in kernels.tuned.fn.configs: config.pre_hook = lambda given: log.append(shown(given))
kernels.tuned[grid](x, bias=None, count=1024, limit=128)
result = [log, str(kernels.tuned.fn.best_config)]
"""
COMPILED_KERNEL = """
kernel = kernels.rows.warmup(x, out, None, 256, 32, 256, 0.5, grid=(1,))
kernel[(5, 1, 1)](x, out, None, 256, 32, 256, 0.5, 512)
facts = kernel.metadata
result = [isinstance(kernel, triton.compiler.CompiledKernel), kernel.name, facts.shared]
result += [facts.num_warps, kernel.n_regs, kernel.asm["cubin"][:4].hex(), rows() is kernel]
"""


@both_versions
def test_launches_are_tritons_own_and_nothing_is_compiled(project):
    steps = [*EVERYTHING, *EVERYTHING, HOOKS, WHAT_CALLBACKS_SEE, COMPILED_KERNEL]
    steps += ["kernels.rows[(0,)](x, out, None, 256, 32, 256, 0.5)", "rows(BLOCK=512, scale=1)"]
    stock, served = project.run(*steps), project.serve(*steps)
    # Triton's first calls of the autotuner launch its candidates too, and the winner last.
    first = [
        launches[-len(ours) :]
        for launches, ours in zip(stock.launches, served.launches[:4], strict=False)
    ]
    assert served.launches == [*first, *stock.launches[4:]]
    assert [len(launches) for launches in served.launches[:4]] == [1, 1, 1, 3]
    assert served.results[:-1] == stock.results[:-1]
    assert served.results[-1].startswith("TypeError") and stock.results[-1].startswith("TypeError")
    assert (stock.benchmarks, served.benchmarks, served.compiled) == (6, 0, 0)


@both_versions
def test_a_repeated_call_runs_none_of_tritons_python(project):
    assert project.serve("rows(), tuned()", COUNT_PYTHON).results[1] == []


@both_versions
def test_other_sizes_need_no_compile_and_no_benchmark(project):
    sizes = [(1, 256, 256), (33, 256, 256), (32, 100, 256), (7, 1, 1), (32, 256, 256)]
    steps = [f"rows({count}, {columns}, {stride})" for count, columns, stride in sizes]
    steps += ["rows(x=x[1:])", "tuned(1)", "tuned(333, bias)", "tuned(1024, bias)"]
    served = project.serve(*steps, *steps)
    assert served.results == [None] * 2 * len(steps)
    assert served.launches[: len(steps)] == served.launches[len(steps) :]
    assert (served.benchmarks, served.compiled) == (0, 0)
    for (count, columns, stride), (launch,) in zip(sizes, served.launches, strict=False):
        passed = [int.from_bytes(bytes.fromhex(param), "little") for param in launch["params"][2:5]]
        assert passed == [stride, count, columns]


def test_a_fallback_keeps_the_assumptions_that_make_it_fast(project):
    def assumed(call):
        (sha256,) = project.serve(f"result = {call}.hash").results
        return {entry["assumes"] for entry in project.entries() if entry.sha256 == sha256}

    assert assumed("rows(33)") == {"x%16 out%16 stride%16 columns%16"}
    assert assumed("rows(33, 100)") == {"x%16 out%16 stride%16"}


def test_calls_that_share_an_autotune_key_get_the_winner_that_was_built_for_each(empty):
    flag = "kernels.tuned.values['HAS_BIAS'] = lambda given: given['limit'] == 64"
    empty.edit("kernels.py", "    if HAS_BIAS:", "    if HAS_BIAS and bias is not None:")
    empty.record(flag, "tuned(1024, limit=32)", "tuned(4096, limit=64)")
    served = empty.serve(flag, *["tuned(2048, limit=128)", "tuned(2048, limit=64)"] * 2)
    assert [launch["block"][0] for (launch,) in served.launches[1:]] == [32, 64, 32, 64]


def test_a_winner_that_the_library_rules_out_is_not_used(project):
    (refusal,) = project.serve("tuned(limit=32)").results
    assert "constants: TILE=32 here, TILE=64 recorded" in refusal


def test_the_librarys_own_choice_stands(project):
    force = "tuner = kernels.tuned.fn; tuner.cache = dict.fromkeys(tuner.cache, tuner.configs[2])"
    served = project.serve("tuned()", "tuned()", force, "tuned()", on_miss="compile")
    assert [launches[0]["block"][0] for launches in served.launches if launches] == [64, 64, 128]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("kernels.py", "values / count", "values * count", "the source has changed (rows)"),
        ("kernels.py", "x * FACTOR +", "x * FACTOR -", "the source has changed (shifted)"),
        ("kernels.py", "constexpr(2)", "constexpr(2.0)", "changed (FACTOR in shifted)"),
        ("sizes.py", "constexpr(3)", "constexpr(4)", "changed (sizes.OFFSET in shifted)"),
    ],
)
def test_a_changed_source_is_a_miss(project, name, old, new, cause):
    project.edit(name, old, new)
    served = project.serve("rows()", "tuned()")
    assert served.results[0].startswith("KernelNotFound") and cause in served.results[0]
    assert [len(launches) for launches in served.launches] == [0, 1]


def test_a_changed_option_or_constant_is_a_miss(project):
    changes = {
        "rows(num_warps=8)": "warps: 8 here, 4 recorded",
        "rows(enable_fp_fusion=False)": "options: enable_fp_fusion=false here",
        "rows(BLOCK=256)": "constants: BLOCK=256 here, BLOCK=512 recorded",
        "rows(x=x.half())": "dtypes: x=*fp16 here, x=*fp32 recorded",
        "rows(); sizes.OFFSET = tl.constexpr(9); rows()": "sizes.OFFSET in shifted",
        "sizes.OFFSET.value = 3; rows(); sizes.OFFSET.value = 8; rows()": "sizes.OFFSET in shifted",
        "sizes.OFFSET = tl.constexpr(3); rows(); kernels.rows.debug = True; rows()": "debug=true",
        "kernels.rows.debug = None; rows(); triton.knobs.runtime.debug = True; rows()": "debug",
        "triton.knobs.language.fp32_default = 'ieee'; tuned()": "TRITON_F32_DEFAULT",
    }
    for cause, result in zip(changes.values(), project.serve(*changes).results, strict=True):
        assert result.startswith("KernelNotFound") and cause in result


def test_another_triton_or_chip_is_a_miss(project):
    assert (
        "built for sm_90a, which sm_80" in project.serve("rows()", STAND_IN_ARCH="sm_80").results[0]
    )
    nightly = "import artifact_loader.triton.requests as r; r.triton_version = lambda: '3.6.0+git1'"
    assert "triton: 3.6.0+git1 here" in project.serve(nightly, "rows()").results[1]


def test_a_moved_and_renamed_library_is_served(project):
    project.edit("kernels.py", "import os\n", "# More lines.\n\n\nimport os\n")
    project.edit("kernels.py", "from toy import", "from other import")
    (project.folder / "toy").rename(project.folder / "other")
    program = project.folder / "program.py"
    program.write_text(program.read_text().replace("from toy import", "from other import"))
    assert project.serve(*EVERYTHING).results == [None] * 4


def test_by_default_a_miss_is_compiled_and_told_once(project):
    steps = "rows(BLOCK=256)", "rows(BLOCK=256)", "rows(BLOCK=1024)", "rows()"
    served = project.serve(*steps, on_miss="")
    assert (served.launches, served.compiled) == (project.run(*steps).launches, 2)
    assert served.stderr.count("Triton compiled toy.kernels.rows, since the nearest") == 1


def test_tritons_own_cache_gives_no_stale_binary_on_a_miss(project):
    binary = "import hashlib; result = hashlib.sha256(rows().kernel).hexdigest()"
    first = project.serve(binary, on_miss="", ARTIFACT_LOADER_MANIFESTS="").results
    project.edit("sizes.py", "constexpr(3)", "constexpr(4)")
    assert project.serve(binary, on_miss="").results != first


def test_a_store_that_is_down_is_a_miss_or_its_own_error(project):
    (project.folder / "store").rename(project.folder / "gone")
    assert project.serve("rows()").results[0].startswith("StoreUnavailable")
    assert project.serve("rows()", on_miss="compile").compiled == 1


def test_only_the_function_that_is_called_is_downloaded(project):
    with serve(project.folder / "store") as store:
        project.serve("rows()", ARTIFACT_LOADER_STORES=store.url, NO_PROXY="127.0.0.1")
    assert len(list(project.folder.glob("cache/v1/blocks/*"))) == 1


def test_a_bundle_serves_offline_and_install_does_as_the_variable(project):
    bundle = project.folder / "kernels.zip"
    assert artifact_sync(["export", "-m", str(project.manifest), str(bundle)]) == 0
    (project.folder / "store").rename(project.folder / "gone")
    offline = {"ARTIFACT_LOADER_OFFLINE": "1", "ARTIFACT_LOADER_MANIFESTS": bundle}
    assert project.serve(*EVERYTHING, **offline).results == [None] * 4
    install = "artifact_loader.install('kernels.zip')"
    served = project.serve(install, install, *EVERYTHING, ARTIFACT_LOADER_MANIFESTS="")
    assert (served.results, served.compiled) == ([None] * 6, 0)


def test_threads_may_make_their_first_calls_together(project):
    step = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda n: (rows(n), tuned(n)), range(1, 65)))
"""
    served = project.serve(step)
    grids = sorted(one["grid"][0] for one in served.launches[0] if one["symbol"] == "rows")
    assert (served.results, grids, len(served.launches[0])) == ([None], list(range(1, 65)), 128)


def test_an_unknown_triton_is_left_alone(empty):
    (empty.folder / "triton.py").write_text("__version__ = '4.0.0'")
    done = empty.command(sys.executable, "-c", "import triton", ARTIFACT_LOADER_MANIFESTS="m.toml")
    assert done.stderr.count("Triton 4.0.0 is left alone") == 1


@pytest.mark.parametrize(("value", "loaded"), [("", []), ("m.toml", ["artifact_loader_startup"])])
def test_starting_python_imports_next_to_nothing(empty, value, loaded):
    code = f"""
import site, sys
site.addpackage("{ROOT}/artifact_loader_startup", "artifact_loader.pth", set())
import importlib.util; assert importlib.util.find_spec("triton")
print(sorted(name for name in sys.modules if name.startswith(("artifact_loader", "kernel_meta"))))
"""
    done = empty.command(
        sys.executable, "-c", code, ARTIFACT_LOADER_MANIFESTS=value, PYTHONPATH=ROOT
    )
    assert done.stdout.strip() == str(loaded)


WRAPPERS = """
from artifact_loader.triton import wrappers
import toy.wrapping
"""


def test_a_wrapper_is_called_each_time_unless_its_text_is_known(project):
    (project.folder / "toy/wrapping.py").write_text(
        "import functools, triton\n"
        "calls, run = [], triton.runtime.Autotuner.run\n"
        "@functools.wraps(run)\n"
        "def counted(*args, **kwargs):\n"
        "    calls.append(1)\n"
        "    return run(*args, **kwargs)\n"
        "triton.runtime.Autotuner.run = counted\n"
    )
    known = "wrappers._FLA_LOCK = wrappers._digest(toy.wrapping.counted)"
    calls = "tuned(), tuned(), tuned(), tuned(4096); result = len(toy.wrapping.calls)"
    always, skipped = (project.serve(WRAPPERS + more, calls) for more in ("", known))
    assert (always.results[1], skipped.results[1]) == (4, 2)
    assert always.launches == skipped.launches


def test_a_callee_that_is_swapped_in_a_run_is_recorded_as_each(empty):
    binary = "import hashlib; result = hashlib.sha256(rows().kernel).hexdigest()"
    swap = "kernels.shifted = kernels.negated"
    before, _, after = empty.record(binary, swap, binary).results
    assert before != after and empty.serve(swap, binary).results[1] == after


def test_emptying_tritons_cache_of_a_function_makes_it_look_again(project):
    change = "triton.knobs.language.default_fp_fusion = False; kernels.rows.device_caches.clear()"
    assert "enable_fp_fusion=false" in project.serve("rows(), rows()", change, "rows()").results[2]


def test_a_tuner_prunes_and_resets_as_it_does_when_it_benchmarks(project):
    prune = """
class Picky(triton.runtime.Autotuner):
    def prune_configs(self, given):
        return self.configs if given["count"] < 5000 else self.configs[2:]
kernels.tuned.fn.__class__ = Picky
kernels.tuned.fn.pre_hook = lambda given, reset_only: kernels.seen.append("reset")
tuned(), tuned()
result = kernels.seen
"""
    seen, refusal = project.serve(prune, "tuned(8192)").results
    assert seen == ["reset", ["hook", 64], ["hook", 64]]
    assert "TILE=128 here" in refusal


def test_a_relative_manifest_outlasts_a_change_of_folder(project):
    program = project.folder / "program.py"
    program.write_text(f"import os\nos.chdir('toy')\n{program.read_text()}")
    assert project.serve("rows()", ARTIFACT_LOADER_MANIFESTS="kernels.toml").results == [None]
