"""Stands in for Triton's compiler, and puts the runner in front of its launch path.

A new kind of call goes through Triton's own `JITFunction.run`, in which only compiling is ours.
The runner remembers the kernel that this gave, and launches later calls of that kind by itself.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import ConstexprFunction, JITFunction, KernelInterface

from artifact_loader.libraries.catalog import UNAVAILABLE, Catalog, Note
from artifact_loader.runtime.gpus import CUDA, Gpu
from artifact_loader.triton import finding
from artifact_loader.triton.driver import defer_compiling
from artifact_loader.triton.kernels import ServedKernel, native
from artifact_loader.triton.recipes import Unsupported, Wanted, Winner, launch_text
from artifact_loader.triton.requests import Request, read_request
from artifact_loader.triton.sources import Source
from artifact_loader.triton.tuning import Absent, Tuning, function_under
from artifact_loader.triton.wrappers import Watches, is_tritons_own, skippable_while
from kernel_meta.arch import Device
from kernel_meta.errors import KernelNotFound
from kernel_meta.model import Json

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Known:
    """We keep this with each JITFunction."""

    def __init__(self, function: JITFunction) -> None:
        self.function = function
        self.source: Source | None = None
        self.watches: Watches = _hook_watches(function)
        """The runner launches by itself only while all of these hold."""


class _Origin:
    """We keep with a kernel the request behind it, and the winners that it was noted for."""

    def __init__(self, request: Request | None, failure: Exception | None) -> None:
        self.request, self.failure = request, failure
        self.noted: set[Winner] = set()


class Server:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._run_function, self._run_tuner = JITFunction.run, Autotuner.run
        self._tuning = Tuning(catalog, self._run_tuner, self._source_of)
        self._outside_dynamo: Callable[..., Any] | None = None

    def attach(self) -> None:
        tuning, stock_function, stock_tuner = self._tuning, self._run_function, self._run_tuner
        stock_getitem, stock_constexpr = KernelInterface.__getitem__, ConstexprFunction.__call__

        def run_function(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
            if tuning.state.benchmark is not None and tuning.is_benchmarking(function):
                return None if tuning.has_decided() else stock_function(function, *args, **kwargs)
            return launcher.run_function(function, args, kwargs)

        def run_tuner(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
            if tuning.state.benchmark is not None and tuning.is_benchmarking(function_under(tuner)):
                return None if tuning.has_decided() else stock_tuner(tuner, *args, **kwargs)
            return launcher.run_tuner(tuner, args, kwargs)

        def getitem(kernel: KernelInterface, grid: Any) -> Any:
            # torch.compile traces through this on its way to a kernel under heuristics.
            torch = sys.modules.get("torch")
            if torch is not None and torch.compiler.is_dynamo_compiling():
                return stock_getitem(kernel, grid)
            return with_grid(kernel, grid)

        def call_constexpr(function: ConstexprFunction, *args: Any, **kwargs: Any) -> Any:
            # Most grids use `triton.cdiv`, which spends its time unwrapping what is not wrapped.
            for arg in args:
                if kwargs or type(arg) is not int:
                    return stock_constexpr(function, *args, **kwargs)
            return function.fn(*args) if args else stock_constexpr(function, **kwargs)

        # A wrapper that another package put there first must go on being called.
        heuristics = Heuristics.run if is_tritons_own(Heuristics.run) else None
        launcher = native.Launcher(self, run_function, run_tuner, heuristics, Config)
        with_grid = launcher.with_grid
        defer_compiling()
        # Each function keeps Triton's compiler as an attribute, and a property hides them all.
        JITFunction.compile = property(lambda _: self.compile, lambda *_: None)
        JITFunction.run, Autotuner.run = run_function, run_tuner
        self._our_run_tuner = run_tuner
        KernelInterface.__getitem__, ConstexprFunction.__call__ = getitem, call_constexpr

    def ask(self, method: str, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
        """The runner's way in. torch.compile must not take what follows for the user's code."""
        if self._outside_dynamo is None and "torch._dynamo" in sys.modules:
            self._outside_dynamo = sys.modules["torch"].compiler.disable(self._answer)
        return (self._outside_dynamo or self._answer)(method, kernel, args, kwargs)

    @staticmethod
    def is_plain_tensor(kind: Any) -> bool:
        """Whether its memory is where Triton, which calls `data_ptr`, would take it to be."""
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
        names = "data_ptr", "dtype", "__torch_dispatch__"
        return tensor in kind.__mro__ and all(getattr(kind, n) is getattr(tensor, n) for n in names)

    def compile(self, src: Any, target: Any, options: Json, **more: Any) -> Any:
        def by_triton() -> Any:
            return triton.compiler.compile(src, target=target, options=options, **more)

        if target.backend != "cuda":
            self._catalog.warn(f"Triton's {target.backend} back end is left alone")
            return by_triton()
        request, failure = None, None

        def missed() -> Any:
            if self._tuning.state.is_probing:
                raise Absent
            if not self._catalog.may_compile:
                raise self._refusal(src.fn, request, failure)
            # Triton's cache can hold a stale binary, where only we keep track of what has changed.
            # A recording would keep that for good, so it never takes the chance.
            if request and (self._catalog.recording or not request.is_in_tritons_key):
                own_hash = f"{type(src).hash(src)}-{request.key}"
                src.hash = lambda: own_hash
            return by_triton()

        try:
            with finding.sparing_the_collector():
                request = read_request(src, target, options, self._source_of(src.fn))
                # This may be a thread of Triton's, whose current GPU is not the caller's.
                device = Device(f"sm_{target.arch}", Gpu(CUDA, 0).describe().driver)
                entry = finding.find_kernel(self._catalog, device, request.wanted, request.key)
                facts = {**options, "target": target}
                kernel = ServedKernel(entry, request, src, facts, missed) if entry else None
        except (Unsupported, *UNAVAILABLE) as error:
            kernel, failure = None, error
        kernel = kernel or missed()
        kernel._artifact_loader = _Origin(request, failure)
        return kernel

    def _answer(self, method: str, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
        if method == "launch":
            return self._launch(kernel, args, kwargs)
        if method == "choose":
            return self._tuning.choose(kernel, args, kwargs)
        if method == "tune":
            return self._run_tuner(kernel, *args, **kwargs)
        if method == "wrapper":
            return skippable_while(kernel, self._our_run_tuner)
        return self._site(kernel)

    def _site(self, kernel: Any) -> Any:
        if (function := function_under(kernel)) is None:
            return None
        parameters = function.signature.parameters.values()
        if function is not kernel:
            keys, watches = kernel.keys, []
        elif not is_tritons_own(self._run_function):
            return None
        elif all(one.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for one in parameters):
            keys, watches = [], _known(function).watches
        else:
            return None
        by_value = "".join(chr(one.is_constexpr or one.name in keys) for one in function.params)
        return native.Site(kernel, {one.name: one.default for one in parameters}, by_value, watches)

    def _launch(self, function: JITFunction, args: Args, kwargs: Kwargs) -> Any:
        _forget_if_changed(function)
        kernel = self._run_function(function, *args, **kwargs)
        # A kernel that is compiled in the background has to be waited for only to record it.
        done = kernel.result() if self._catalog.recording and hasattr(kernel, "result") else kernel
        origin = vars(done).get("_artifact_loader") if done is not None else None
        if isinstance(done, ServedKernel) and not done.watches:
            done.watches += _cache_watches(function, done)
        winner = self._tuning.state.winner
        if origin and not (winner in origin.noted or (origin.noted and winner == Winner())):
            self._report(function, done, origin, winner)
            origin.noted.add(winner)
        return kernel

    def _source_of(self, function: JITFunction) -> Source:
        _forget_if_changed(function)
        known = _known(function)
        if known.source is None:
            known.source = Source(function)
            known.watches += known.source.watches
        return known.source

    def _report(self, function: JITFunction, kernel: Any, origin: _Origin, winner: Winner) -> None:
        """Tell of a kernel that the program really used, as no losing configuration is."""
        catalog, is_served = self._catalog, isinstance(kernel, ServedKernel)
        if catalog.recording:
            try:
                if origin.request is None:
                    raise Unsupported(origin.failure)
                metadata = kernel.metadata._asdict()
                facts = {name: metadata[name] for name in ("name", "shared", "num_warps")}
                built = {**facts, "launch": launch_text(metadata)}
            except Unsupported as error:
                catalog.warn(f"{_name(function)} cannot be recorded: {error}")
                return
            wanted = origin.request.wanted._replace(winner=winner)
            self._note(wanted, b"" if is_served else kernel.kernel, built=built, path=sys.path)
        elif not is_served:
            if origin.request:
                self._note(origin.request.wanted._replace(winner=winner))
            if catalog.is_news(_name(function)):
                why = self._why(origin.request, origin.failure)
                catalog.warn(f"Triton compiled {_name(function)}, since {why}")

    def _refusal(
        self, function: JITFunction, request: Request | None, failure: Exception | None
    ) -> Exception:
        if isinstance(failure, UNAVAILABLE):
            return failure
        if request and self._catalog.is_news((request.key, request.wanted.assumes)):
            self._note(request.wanted._replace(winner=self._tuning.state.winner))
        return KernelNotFound(
            f"no recorded kernel serves this call of {_name(function)}, and "
            f"ARTIFACT_LOADER_ON_MISS is error: {self._why(request, failure)}"
        )

    def _why(self, request: Request | None, failure: Exception | None) -> str:
        if failure or request is None:
            return str(failure)
        device = Gpu(CUDA, triton.runtime.driver.active.get_current_device()).describe()
        return finding.explain_miss(self._catalog, device, request.wanted)

    def _note(self, wanted: Wanted, binary: bytes = b"", **more: object) -> None:
        self._catalog.note(Note("triton", {**wanted._asdict(), **more}, binary))


def _name(function: JITFunction) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _known(function: JITFunction) -> _Known:
    known: _Known | None = vars(function).get("_artifact_loader")
    if known is None or known.function is not function:
        known = function._artifact_loader = _Known(function)
    return known


def _forget_if_changed(function: JITFunction) -> None:
    """A kernel that was found for one value of a global must not serve another."""
    known = _known(function)
    if known.source is not None and not native.holds(known.source.watches):
        for name in "_artifact_loader", "_artifact_loader_site":
            vars(function).pop(name, None)
        function.device_caches.clear()
        for holder, name, _ in known.source.watches:
            if name == "_src" and isinstance(holder, dict):
                holder["hash"] = None  # Triton's own key of each function is as stale.


def _cache_watches(function: JITFunction, kernel: ServedKernel) -> Watches:
    """A program that empties Triton's caches of a function wants its kernels looked up again."""
    caches = function.device_caches
    return [
        watch
        for device, own in list(caches.items())
        for key, cached in list(own[0].items())
        if cached is kernel
        for watch in [
            (function, "device_caches", caches),
            (caches, device, own),
            (own[0], key, kernel),
        ]
    ]


@functools.cache
def _knob_watches() -> Watches:
    runtime, watches = triton.knobs.runtime, Watches()
    for name in "launch_enter_hook", "launch_exit_hook":
        chain = getattr(type(runtime), name)
        watches += [(runtime, name, chain), (chain, "calls", None)]
    return [*watches, (runtime, "add_stages_inspection_hook", None)]


def _hook_watches(function: JITFunction) -> Watches:
    """These say that no hook wants to see a launch, and that no option has been switched."""
    knobs = triton.knobs
    switches = (knobs.runtime, "debug"), (knobs.compilation, "instrumentation_mode")
    return [
        *_knob_watches(),
        (function, "pre_run_hooks", None),
        *(
            (holder, name, getattr(holder, name))
            for holder, name in [*switches, (function, "debug")]
        ),
    ]
