"""The routes, and the API key that guards them."""

import hmac
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mirgemm.server.errors import ApiError
from mirgemm.server.exchange import Exchange, error_response, json_response
from mirgemm.server.responses import Json
from mirgemm.server.service import Body, Emit, Service


def make_app(service: Service, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)

    def post(path: str, route: Callable[[Body, Emit], Awaitable[Json | None]]) -> None:
        @app.post(path)
        async def exchange() -> Response:
            return Exchange(service, route)

    post("/v1/chat/completions", service.chat)
    post("/v1/completions", service.complete)
    post("/tokenize", service.tokenize)
    post("/detokenize", service.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [service.model_card(service.name)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.model_card(name))

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        return error_response(ApiError(message, status=error.status_code))

    return app if api_key is None else _guarded(app, api_key.encode())


def _guarded(app: ASGIApp, api_key: bytes) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").encode("latin-1").partition(b" ")
        if scope["path"] == "/health" or (scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), api_key)):
            return await app(scope, receive, send)
        error = ApiError("Give the server's API key as 'Authorization: Bearer KEY'.", None, 401, "invalid_api_key")
        await error_response(error)(scope, receive, send)

    return guard
