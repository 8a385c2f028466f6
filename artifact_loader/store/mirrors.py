"""Asks stores in order until one gives a good answer, and retries only what can recover."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from artifact_loader.transports.base import Store, StoreFailure, Transient, Unreachable
from kernel_meta.errors import ArtifactError, IntegrityError, StoreUnavailable

T = TypeVar("T")

# With a fifth of all answers failing, ten tries lose one object in ten million.
_TRIES = 10
_TRIES_PER_SILENCE = 5
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
_RETRY_DEADLINE_SECONDS = 60.0
_AVOID_SECONDS = 60.0
_OBJECTS_BEFORE_GIVING_UP = 3
_MAX_ANSWERS_SHOWN = 30


class Answer(NamedTuple):
    store: Store
    name: str
    error: ArtifactError


class Exhausted(Exception):
    """Unused."""


def trace(message: str, *values: object) -> None:
    """Logs for debugging. Nobody can be listening unless `logging` is loaded, which is slow."""
    if "logging" in sys.modules:
        import logging

        logging.getLogger("artifact_loader").debug(message, *values)


def explain(item: str, answers: Sequence[Answer], advice: str = "") -> ArtifactError:
    lines = list(dict.fromkeys(f"  {a.store.location}: {a.name}: {a.error}" for a in answers))
    if len(lines) > _MAX_ANSWERS_SHOWN:
        lines[_MAX_ANSWERS_SHOWN:] = [f"  and {len(lines) - _MAX_ANSWERS_SHOWN} more answers"]
    damaged = any(isinstance(answer.error, IntegrityError) for answer in answers)
    head = f"cannot get an intact copy of {item}" if damaged else f"cannot get {item}"
    message = "\n".join(filter(None, [head, *lines, advice]))
    return IntegrityError(message) if damaged else StoreUnavailable(message)


class Mirrors:
    """Remembers which stores are down, so that a dead one costs one timeout and not one a file."""

    def __init__(self, gives_up: bool = False) -> None:
        """A bulk job `gives_up` on a store that fails every try for one object after another."""
        self._gives_up = gives_up
        self._avoid_until: dict[Store, float] = {}
        self._lost_in_a_row: dict[Store, list[Transient]] = {}

    def ask(
        self, stores: Sequence[Store], name: str, take: Callable[[Store], T], answers: list[Answer]
    ) -> T | None:
        """Returns the first result of `take`. Each store's last failure is added to `answers`."""
        deadline = time.monotonic() + _RETRY_DEADLINE_SECONDS
        ready_at = dict.fromkeys(stores, 0.0)
        tries = dict.fromkeys(stores, 0)
        while ready_at:
            now = time.monotonic()
            store = min(ready_at, key=lambda s: (self.avoids(s), ready_at[s]))
            if len(lost := self._lost_in_a_row.get(store, [])) >= _OBJECTS_BEFORE_GIVING_UP:
                del ready_at[store]
                answers.append(Answer(store, name, Transient(f"given up on, after: {lost[-1]}")))
                continue
            if ready_at[store] > now:
                time.sleep(ready_at[store] - now)
            try:
                result = take(store)
            except (StoreFailure, IntegrityError) as error:
                trace("%s: %s: %s", store.location, name, error)
                silent = isinstance(error, Unreachable)
                if silent:
                    self._avoid_until[store] = time.monotonic() + _AVOID_SECONDS
                tries[store] += _TRIES_PER_SILENCE if silent else 1
                if isinstance(error, Transient) and tries[store] < _TRIES:
                    ready_at[store] = time.monotonic() + _pause_seconds(error, tries[store])
                    if ready_at[store] < deadline:
                        continue
                if isinstance(error, Transient) and self._gives_up:
                    self._lost_in_a_row.setdefault(store, []).append(error)
                del ready_at[store]
                answers.append(Answer(store, name, error))
            else:
                trace("%s: %s: done", store.location, name)
                self._lost_in_a_row.pop(store, None)
                self._avoid_until.pop(store, None)
                return result
        return None

    def avoids(self, store: Store) -> bool:
        return self._avoid_until.get(store, 0) > time.monotonic()


def _pause_seconds(error: Transient, tries: int) -> float:
    import random

    backoff = min(_FIRST_PAUSE_SECONDS * 2.0 ** (tries - 1), _LONGEST_PAUSE_SECONDS)
    # Not the global generator: ranks often seed it alike, and users count on its sequence.
    return max(error.retry_after_seconds, 0) + backoff * random.SystemRandom().uniform(0.5, 1)
