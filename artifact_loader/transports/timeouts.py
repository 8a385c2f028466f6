"""Timeouts that measure progress.

A socket's own timeout gets both directions wrong: it ends a slow upload that is going well, and
any single byte of an answer, even of an endless header, starts it again.
"""

from __future__ import annotations

import fcntl
import http.client
import io
import os
import select
import socket
import struct
import termios
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from artifact_loader.transports.base import Unreachable

T = TypeVar("T")

_MIN_BYTES_PER_SECOND = 1024
# These are `tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("120xQQ")
_this_thread = threading.local()


class Pace:
    """Waiting for a body uses up the timeout, and its bytes earn that back."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = self._seconds_left = timeout_seconds

    def read(self, read: Callable[[], bytes]) -> bytes:
        _this_thread.deadline = time.monotonic() + self._seconds_left
        data = read()
        left = _this_thread.deadline - time.monotonic() + len(data) / _MIN_BYTES_PER_SECOND
        self._seconds_left = min(left, self._timeout_seconds)
        if data and left <= 0:
            raise self.failure()
        return data

    def failure(self) -> Unreachable:
        return Unreachable(
            f"the body stalled, or came at less than {_MIN_BYTES_PER_SECOND} bytes a second"
        )


class _DeadlineReader(io.RawIOBase):
    def __init__(self, sock: socket.socket, source: Any) -> None:
        self._sock = sock
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        seconds = _this_thread.deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        self._sock.settimeout(seconds)
        return int(self._source.readinto(buffer))

    def close(self) -> None:
        self._source.close()
        super().close()


class _Response(http.client.HTTPResponse):
    """The whole head must arrive within the socket's timeout."""

    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        # A server that writes the head and the body apart would wait 40 ms for our acknowledgment.
        with suppress(OSError, AttributeError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self.fp = io.BufferedReader(_DeadlineReader(sock, self.fp.detach()))
        _this_thread.deadline = time.monotonic() + (sock.gettimeout() or 0)


class PacedConnection(http.client.HTTPConnection):
    """This mixin for urllib3's connections sends the body only once the read timeout is set."""

    response_class = _Response
    _body = b""

    def request(self, method: str, url: str, body: Any = None, *args: Any, **options: Any) -> None:
        self._body = body or b""
        super().request(method, url, None, *args, **options)

    def getresponse(self) -> Any:
        body, self._body = memoryview(self._body), b""
        if body:
            # A server that refuses a body may hang up, and its answer then says why.
            with suppress(ConnectionError):
                self._upload(body)
        return super().getresponse()

    def _upload(self, body: memoryview) -> None:
        """Ends when the peer has all of the body, or has taken nothing for a whole timeout."""
        self.sock.settimeout(self.timeout)
        number, hang_up, pause_ms = self.sock.fileno(), select.poll(), 0.5
        hang_up.register(number, select.POLLRDHUP)
        moved, moved_at = _bytes_moved(number), time.monotonic()
        # The kernel still holds up to megabytes of the body after the last `send`.
        while body or any(fcntl.ioctl(number, termios.TIOCOUTQ, bytes(4))):
            if body:
                with suppress(TimeoutError):
                    body = body[self.sock.send(body[: 1 << 16]) :]
            elif hang_up.poll(pause_ms := min(2 * pause_ms, 20)):
                return
            if moved != (moved := _bytes_moved(number)):
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at >= (self.timeout or 0):
                raise TimeoutError


def while_progressing(request: Callable[[], T], timeout_seconds: float) -> T:
    """The library reports no progress, so all of this process's sockets stand in for it."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    # The threads of a pool would be waited for at exit.
    threading.Thread(target=run, daemon=True).start()
    before, seconds = None, min(timeout_seconds, 1)
    while not wait([outcome], seconds).done:
        moved = sum(_bytes_moved(int(number)) for number in os.listdir("/proc/self/fd"))
        if before is not None and abs(moved - before) < seconds * _MIN_BYTES_PER_SECOND:
            raise Unreachable("timed out")
        before, seconds = moved, timeout_seconds
    return outcome.result()


def _bytes_moved(descriptor: int) -> int:
    """Counts what has arrived at either end, or 0 if this is no TCP socket."""
    with suppress(OSError, struct.error):
        # With SOCK_NONBLOCK, Python leaves the mode of the borrowed descriptor as it is.
        sock = socket.socket(
            socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor
        )
        try:
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        finally:
            sock.detach()
        return int(sum(_TCP_INFO.unpack(info)))
    return 0
