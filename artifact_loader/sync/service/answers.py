"""Sends a body, with validators and ranges."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from aiohttp import web

from artifact_loader.sync.service.objects import Body
from kernel_meta import limits


async def send(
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
    if body.data is not None:
        return web.Response(status=status, headers=headers, body=body.data[span.start : span.stop])

    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = left = len(span)
    with body.open() as file:
        file.seek(span.start)
        with suppress(ConnectionError):
            await response.prepare(request)
            while left and request.method != "HEAD":
                chunk = await asyncio.to_thread(file.read, min(left, limits.MIB))
                if not chunk:
                    response.force_close()  # So that the client sees a cut body, and asks again.
                    break
                await response.write(chunk)
                left -= len(chunk)
    return response
