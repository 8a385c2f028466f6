"""Asks stores in order until one gives a good answer, and retries only what can recover."""

from __future__ import annotations

import math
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
# After a store has failed every try, later reads retry it only this long until it answers.
_BRIEF_SECONDS = 0.05
_SLOW_SECONDS = 0.25
_SKIP_PER_WAIT = 20
_AVOID_SECONDS = 60.0
_OBJECTS_BEFORE_GIVING_UP = 3
_MAX_ANSWERS_SHOWN = 30


class Answer(NamedTuple):
    store: Store
    name: str
    error: ArtifactError


class _Outage(NamedTuple):
    error: Transient
    lost_objects: int
    skip_until: float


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
    """Remembers which stores are down, so that a dead one costs one wait and not one a file."""

    def __init__(self, gives_up: bool = False) -> None:
        """A bulk job `gives_up` on a store that fails every try for one object after another."""
        self._gives_up = gives_up
        self._avoid_until: dict[Store, float] = {}
        self._outages: dict[Store, _Outage] = {}

    def ask(
        self, stores: Sequence[Store], name: str, take: Callable[[Store], T], answers: list[Answer]
    ) -> T | None:
        """Returns the first result of `take`. Each store's last failure is added to `answers`."""
        began = time.monotonic()
        ready_at = dict.fromkeys(stores, 0.0)
        tries = dict.fromkeys(stores, 0)
        while ready_at:
            store = min(ready_at, key=lambda s: (self.avoids(s), ready_at[s]))
            pause = ready_at.pop(store) - time.monotonic()
            if (outage := self._outages.get(store)) and time.monotonic() < outage.skip_until:
                how = "given up on" if self._gives_up else "not asked again yet"
                answers.append(Answer(store, name, Transient(f"{how}, after: {outage.error}")))
                continue
            if pause > 0:
                time.sleep(pause)
            asked_at = time.monotonic()
            try:
                result = take(store)
            except Transient as error:
                trace("%s: %s: %s", store.location, name, error)
                now, silent = time.monotonic(), isinstance(error, Unreachable)
                if silent:
                    self._avoid_until[store] = now + _AVOID_SECONDS
                tries[store] += _TRIES_PER_SILENCE if silent else 1
                again_at = now + _pause_seconds(error, tries[store])
                hurries = outage and not self._gives_up
                deadline = began + (_BRIEF_SECONDS if hurries else _RETRY_DEADLINE_SECONDS)
                if tries[store] < _TRIES and again_at < deadline:
                    ready_at[store] = again_at
                else:
                    self._note_outage(store, error, now - asked_at)
                    answers.append(Answer(store, name, error))
            except (StoreFailure, IntegrityError) as error:
                trace("%s: %s: %s", store.location, name, error)
                self._outages.pop(store, None)
                answers.append(Answer(store, name, error))
            else:
                trace("%s: %s: done", store.location, name)
                self._outages.pop(store, None)
                self._avoid_until.pop(store, None)
                return result
        return None

    def _note_outage(self, store: Store, error: Transient, waited_seconds: float) -> None:
        """A store that fails quickly is still asked, so it is used again as soon as it is back."""
        lost = 1 + (outage.lost_objects if (outage := self._outages.get(store)) else 0)
        if self._gives_up:
            skip = math.inf if lost >= _OBJECTS_BEFORE_GIVING_UP else 0
        else:
            is_slow = waited_seconds > _SLOW_SECONDS
            skip = min(_SKIP_PER_WAIT * waited_seconds, _AVOID_SECONDS) if is_slow else 0
        self._outages[store] = _Outage(error, lost, time.monotonic() + skip)

    def avoids(self, store: Store) -> bool:
        return self._avoid_until.get(store, 0) > time.monotonic()


def _pause_seconds(error: Transient, tries: int) -> float:
    import random

    backoff = min(_FIRST_PAUSE_SECONDS * 2.0 ** (tries - 1), _LONGEST_PAUSE_SECONDS)
    # Not the global generator: ranks often seed it alike, and users count on its sequence.
    return max(error.retry_after_seconds, 0) + backoff * random.SystemRandom().uniform(0.5, 1)
