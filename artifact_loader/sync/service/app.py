"""The routes of the service, its token and its metrics."""

from __future__ import annotations

import asyncio
import hmac
import io
import math
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from artifact_loader.extras import needing
from artifact_loader.files import abandon_temporaries
from artifact_loader.flashinfer.layout import Mirror
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings
from artifact_loader.store.layout import INDEXES, ROOT
from artifact_loader.transports.base import Store
from kernel_meta.errors import ArtifactError

with needing("serve", "`serve`"):
    import prometheus_client as prometheus
    from aiohttp import web
    from aiohttp.typedefs import Handler

from artifact_loader.sync.service.objects import Body, Memory, Objects

_INDEX_SECONDS = 300
_YEAR_SECONDS = 365 * 24 * 3600
_BACKLOG = 4096
_CHUNK_BYTES = 256 << 10
# aiohttp waits this long for open requests, and as long again for those that it cancels.
_SHUTDOWN_SECONDS = 0.4
_LOGGED_CHARS = 1024


class _Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        counter = partial(prometheus.Counter, namespace="artifact_sync", registry=self.registry)
        self.requests = counter("requests", "Requests answered", ["status"])
        self.sent_bytes = counter("sent_bytes", "Bytes of the bodies sent")
        self.fetches = counter("upstream_fetches", "Objects fetched from remote stores")
        self.fetched_bytes = counter("upstream_bytes", "Bytes fetched from remote stores")

    def fetched(self, size_bytes: int) -> None:
        self.fetches.inc()
        self.fetched_bytes.inc(size_bytes)


def make_app(
    stores: Sequence[Store],
    registries: Sequence[Registry],
    settings: Settings,
    token: str | None = None,
) -> web.Application:
    metrics, memory = _Metrics(), Memory()
    objects, files = Objects(stores, settings, metrics.fetched), Mirror(registries)
    # A shared cache in front must not hand out what only a token may get.
    audience = "private" if token else "public"
    immutable = f"{audience}, max-age={_YEAR_SECONDS}, immutable"

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        try:
            if token and request.path != "/healthz" and not _has_token(request, token):
                response = _refusal(401, "a bearer token is needed")
                response.headers["WWW-Authenticate"] = "Bearer"
            else:
                response = await handler(request)
        except web.HTTPException as refusal:
            metrics.requests.labels(refusal.status).inc()
            raise
        except ArtifactError as error:
            # The cause names paths and upstreams, which are the operator's business.
            _log(str(error))
            response = _refusal(502, "no store gave an intact copy; see the service's log")
        if response.status == 404:
            _log(f"miss: {request.path[:_LOGGED_CHARS]!a} for {request.remote}")
        metrics.requests.labels(response.status).inc()
        metrics.sent_bytes.inc(0 if request.method == "HEAD" else response.content_length or 0)
        return response

    async def store_object(request: web.Request) -> web.StreamResponse:
        name = request.path.removeprefix("/")
        is_index = name.startswith(INDEXES)
        life_seconds = _INDEX_SECONDS if is_index else math.inf
        body = await memory.get(name, partial(objects.find, name), life_seconds)
        if body is None:
            return _refusal(404, "no such object")
        lasting = f"{audience}, max-age={_INDEX_SECONDS}" if is_index else immutable
        return await _send(request, body, lasting)

    async def tree_file(request: web.Request) -> web.StreamResponse:
        def find() -> Body | None:
            data = files.read(request.path)
            return None if data is None else Body.of(data)

        if body := await memory.get(request.path, find):
            return await _send(request, body, immutable)
        if page := await asyncio.to_thread(files.listing, request.path):
            return await _send(request, Body.of(page), "no-cache", "text/html; charset=utf-8")
        return _refusal(404, "no such object")

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n", headers={"Cache-Control": "no-store"})

    async def figures(request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST, "Cache-Control": "no-store"}
        return web.Response(body=prometheus.generate_latest(metrics.registry), headers=headers)

    app = web.Application(middlewares=[guard])
    app.router.add_get("/healthz", health)
    app.router.add_get("/metrics", figures)
    app.router.add_get(f"/{ROOT}/{{name:.*}}", store_object)
    app.router.add_get("/{path:(?s:.*)}", tree_file)
    return app


def serve(app: web.Application, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Ends the process on SIGINT or SIGTERM. `announce` gets the URL once it is served."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
            address, bound_port = runner.addresses[0][:2]
            announce(f"http://{f'[{address}]' if ':' in address else address}:{bound_port}")
            await stop.wait()
        finally:
            await runner.cleanup()
        # Python would wait for the threads that are blocked on an upstream.
        abandon_temporaries()
        os._exit(0)

    # Each client is a descriptor, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(run())


async def _send(
    request: web.Request,
    body: Body,
    cache_control: str,
    content_type: str = "application/octet-stream",
) -> web.StreamResponse:
    etag = f'"{body.sha256}"'
    headers = {"ETag": etag, "Cache-Control": cache_control, "Accept-Ranges": "bytes"}
    if any(tag.value in ("*", body.sha256) for tag in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    headers |= {"Content-Type": content_type, "X-Content-Type-Options": "nosniff"}
    status, span = 200, range(body.size)
    asks_for_part = request.method == "GET" and "Range" in request.headers  # HEAD has no ranges.
    if asks_for_part and request.headers.get("If-Range", etag) == etag:
        with suppress(ValueError):  # Several ranges, or a malformed one: HTTP lets us send all.
            status, span = 206, span[request.http_range]
            if not span:
                return web.Response(status=416, headers={"Content-Range": f"bytes */{body.size}"})
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{body.size}"
    if body.data is not None and len(span) <= _CHUNK_BYTES:
        return web.Response(status=status, headers=headers, body=body.data[span.start : span.stop])

    # Each write waits for the client, so a slow one holds only a chunk of its own.
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = left = len(span)
    with body.open() if body.data is None else io.BytesIO(body.data) as file:
        file.seek(span.start)
        with suppress(ConnectionError):
            await response.prepare(request)
            while left and request.method != "HEAD":
                read = partial(file.read, min(left, _CHUNK_BYTES))
                chunk = await asyncio.to_thread(read) if body.data is None else read()
                if not chunk:
                    response.force_close()  # The client then sees a cut body, and asks again.
                    break
                await response.write(chunk)
                left -= len(chunk)
    return response


def _has_token(request: web.Request, token: str) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
    return matches and scheme.lower() == "bearer"


def _log(text: str) -> None:
    print(f"artifact-sync: {text}", file=sys.stderr, flush=True)


def _refusal(status: int, text: str) -> web.Response:
    return web.Response(status=status, text=f"{text}\n", headers={"Cache-Control": "no-store"})
