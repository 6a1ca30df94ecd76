"""One POST, from its admission to its last byte. A client that leaves cancels whatever is being done for it."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mirgemm.server import limits
from mirgemm.server.errors import ApiError
from mirgemm.server.responses import Json, encode, event_of
from mirgemm.server.service import Body, Emit, Service

_CLIENT_LEFT = 499  # nginx's status for it, in the metrics alone
_SMALL_BODY = 1 << 16  # bytes; a larger one is parsed on another thread
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_log = logging.getLogger("mirgemm")


class Exchange(Response):
    """A stream's headers wait for its first chunk, so that a bad request gets its status as any other does."""

    def __init__(self, service: Service, route: Callable[[Body, Emit], Awaitable[Json | None]]) -> None:
        super().__init__()
        self._service, self._route, self._streaming = service, route, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status = send, 200
        try:
            self._service.check_health()
            with self._service.admission.places(1):
                body = await _body_of(Request(scope, receive))
                result = await _unless_client_leaves(self._route(body, self._emit), receive)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else _logged(error)
            status = refusal.status
            if self._streaming:
                await self._emit(event_of(refusal.body), last=True)
            else:
                await error_response(refusal)(scope, receive, send)
        else:
            await (self._emit("", last=True) if result is None else json_response(result)(scope, receive, send))
        self._service.metrics.requests.labels(scope["route"].path, status).inc()

    async def _emit(self, events: str, last: bool = False) -> None:
        """Waits while the client is not reading."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not last})


def json_response(body: Json, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body, error.status)
    response.headers.update({401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status, {}))
    return response


async def _body_of(request: Request) -> Body:
    limits.check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for part in request.stream():
                data += part
                limits.check_size(len(data))
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {limits.STALL_SECONDS} seconds.", status=408) from None
    if len(data) <= _SMALL_BODY:
        return limits.parse_body(bytes(data))
    return await asyncio.to_thread(limits.parse_body, bytes(data))


async def _unless_client_leaves(work: Awaitable[Json | None], receive: Receive) -> Json | None:
    """After the body, the only message that can still be received is that the client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _logged(error: Exception) -> ApiError:
    """The error's own message stays out of the log: it may quote a prompt."""
    kind = type(error).__name__
    _log.error("A request failed with %s:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(f"The server failed with {kind}: {error!s:.300}", status=500)
