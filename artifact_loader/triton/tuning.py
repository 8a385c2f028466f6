"""Chooses an autotuner's configuration: a recorded winner if one serves, and else by benchmark.

A winner is always one of the library's own `Config` objects, which may carry a hook.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.jit import JITFunction

from artifact_loader.libraries.catalog import UNAVAILABLE, Catalog
from artifact_loader.runtime.gpus import CUDA, Gpu
from artifact_loader.triton import finding
from artifact_loader.triton.driver import gpu_model
from artifact_loader.triton.recipes import NOT_MEASURED, Unsupported, Winner, words
from artifact_loader.triton.sources import Source

Key = tuple[Any, ...]

# An autotuner keeps the call that it is working on in itself, so threads take turns.
_TUNER_LOCK = threading.RLock()


class Absent(Exception):
    """A probe found no recorded kernel."""


class _State(threading.local):
    is_probing = False
    winner = Winner()
    """It is the choice that the launch under way stands for."""
    benchmark: tuple[Autotuner, Key] | None = None


class _Call:
    """One call of an autotuner."""

    def __init__(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.positional = dict(zip(tuner.arg_names, args, strict=False))
        given = {k: v for k, v in {**self.positional, **kwargs}.items() if k in tuner.arg_names}
        sizes = {name: given[name] for name in tuner.keys if name in given}
        dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
        self.key: Key = (*sizes.values(), *dtypes)
        """It is the key of Triton's own cache of winners."""
        self.tuned_for = " ".join([_words(sizes), *sorted(set(dtypes))]).strip()

    def allowed(self) -> dict[str, Config]:
        """The configurations by their text, less those that the library rules out for this call."""
        configs = self.tuner.configs
        if type(self.tuner).prune_configs is not Autotuner.prune_configs:
            with _TUNER_LOCK:
                self.tuner.nargs = self.positional
                configs = self.tuner.prune_configs(dict(self.kwargs))
        elif prune := self.tuner.early_config_prune:  # A model of speed rules nothing out.
            configs = prune(configs, self.positional, **self.kwargs)
        return {config_text(config): config for config in reversed(list(configs))}

    def named(self, config: Config) -> dict[str, Any]:
        return {**self.positional, **self.kwargs, **config.all_kwargs()}

    def adopt(self, config: Config) -> Config:
        """Do what Triton does when it has found a winner, such as zeroing `reset_to_zero`."""
        self.tuner.cache[self.key] = config
        self.tuner.pre_hook(self.named(config), reset_only=True)
        return config

    def warm_up(self, config: Config) -> None:
        """Get the configuration's kernel, without launching it."""
        named = self.named(config)
        # The hook may set the block shape of a tensor descriptor, which is part of its type.
        if config.pre_hook and any(hasattr(value, "block_shape") for value in named.values()):
            config.pre_hook(named)
        self.tuner.fn.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs())


class Tuning:
    def __init__(
        self,
        catalog: Catalog,
        stock_run: Callable[..., Any],
        source_of: Callable[[JITFunction], Source],
    ) -> None:
        self._catalog, self._stock_run, self._source_of = catalog, stock_run, source_of
        self.state = _State()

    def choose(
        self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Config, Key, Config]:
        """The configuration for this call, its key, and what the tuner's cache then holds.

        The two configurations can differ, because calls with other constants share a key.
        """
        call, function = _Call(tuner, args, kwargs), function_under(tuner)
        cached = tuner.cache.get(call.key)
        if triton.runtime.driver.active.get_current_target().backend != "cuda":
            config = cached or self._benchmark(call)
            return config, call.key, config
        number = triton.runtime.driver.active.get_current_device()
        asked = Winner("", call.tuned_for, gpu_model(number))
        try:
            with finding.sparing_the_collector():
                source = self._source_of(function).digest
                device, module = Gpu(CUDA, number).describe(), str(function.__module__)
                winners = finding.find_winners(self._catalog, device, module, source, asked)
        except (Unsupported, *UNAVAILABLE):
            source, winners = "", []

        # What the library itself has put into the cache stands.
        ours = vars(tuner).setdefault("_artifact_loader_guesses", {})
        allowed = call.allowed() if cached is None or ours.get(call.key) is cached else {}
        winners = [winner for winner in winners if winner.config in allowed]
        exact = [one for one in winners if one._replace(config="") == asked]
        if not self._catalog.recording:
            for text in dict.fromkeys(winner.config for winner in winners):
                if self._is_served(call, allowed[text]):
                    if cached is None:
                        cached = ours[call.key] = call.adopt(allowed[text])
                    return allowed[text], call.key, cached

        is_measured = True
        if cached is not None:
            config, is_measured = cached, ours.get(call.key) is not cached or bool(exact)
        elif exact:
            config = call.adopt(allowed[exact[0].config])
        elif not self._catalog.may_compile:
            # Warming up will most likely refuse it, and the usage log needs one to name.
            config = allowed[winners[0].config] if winners else next(reversed(allowed.values()))
            is_measured = False
        else:
            config = self._benchmark(call)
            if recording := self._catalog.recording:
                agreed = recording.agree(
                    f"{source} {function.__name__} {asked}", config_text(config)
                )
                config = allowed.get(agreed, config)
        tuned_on = asked.tuned_on if is_measured else NOT_MEASURED
        with self._setting(winner=Winner(config_text(config), call.tuned_for, tuned_on)):
            call.warm_up(config)
        tuner.cache[call.key] = config
        return config, call.key, config

    def is_benchmarking(self, function: JITFunction | None) -> bool:
        return (
            self.state.benchmark is not None and function_under(self.state.benchmark[0]) is function
        )

    def has_decided(self) -> bool:
        """Once it has, Triton launches the winner. We drop that launch, and make our own."""
        assert self.state.benchmark is not None
        tuner, key = self.state.benchmark
        return key in tuner.cache

    def _benchmark(self, call: _Call) -> Config:
        with _TUNER_LOCK, self._setting(benchmark=(call.tuner, call.key)):
            self._stock_run(call.tuner, *call.args, **call.kwargs)
        return call.tuner.cache[call.key]

    def _is_served(self, call: _Call, config: Config) -> bool:
        with self._setting(is_probing=True), contextlib.suppress(Absent):
            call.warm_up(config)
            return True
        return False

    @contextlib.contextmanager
    def _setting(self, **values: object) -> Iterator[None]:
        before = dict(vars(self.state))
        vars(self.state).update(values)
        try:
            yield
        finally:
            vars(self.state).clear()
            vars(self.state).update(before)


def function_under(kernel: Any) -> Any:
    """The JITFunction beneath autotuners and heuristics, or None, as under the interpreter."""
    while kernel is not None and not isinstance(kernel, JITFunction):
        kernel = getattr(kernel, "fn", None)
    return kernel


def config_text(config: Config) -> str:
    return _words(config.all_kwargs())


def _words(values: dict[str, Any]) -> str:
    def described(value: Any) -> Any:
        try:
            return Source().constant(value)
        except Unsupported:
            return type(value).__name__

    return words({name: described(value) for name, value in values.items()})
