"""What every request must pass before it is read: the key, and the limit on its size."""

import base64
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import HTTPException
from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KINDS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


def refusal(status: int, message: str, code: str | None = None) -> JSONResponse:
    """Return an error in a form that every client shows. Clients are told to retry only if the queue was full."""
    headers = {"x-should-retry": str(status == 429).lower()}
    if status == 401:
        headers["www-authenticate"] = 'Basic realm="any name, and the key as the password"'
    error = {"type": _KINDS.get(status, "invalid_request_error"), "message": message.encode(errors="replace").decode()}
    return JSONResponse({"type": "error", "error": error | {"code": code}}, status, headers)


def _given_key(headers: Headers, method: str) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    # A browser adds Basic credentials to a request from any site, so they are accepted only for reading.
    if scheme.lower() == "basic" and method == "GET":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    bearer_key = value if scheme.lower() == "bearer" else ""
    return headers.get("x-api-key", bearer_key).encode("latin-1")


@dataclass(frozen=True)
class Route:
    """The host that answers a request, and the keys that let the request in."""

    keys: Sequence[str]
    host: object
    root: str = ""  # the start of the path, before the routes


class Authentication:
    """An ASGI middleware that checks each request's key and size, and tells the app which host answers it."""

    def __init__(
        self, app: ASGIApp, find: Callable[[str], Route | None], key_hint: str, max_bytes: int, size_hint: str
    ) -> None:
        """`find` returns the route for a request's path. The hints are the fixes that a refusal names."""
        self._app = app
        self._find = find
        self._max_bytes = max_bytes
        self._wrong_key = f"The key is missing or wrong. {key_hint}."
        self._too_large = f"The request is past the limit of {max_bytes:,} bytes. {size_hint}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = _given_key(headers, scope["method"])
        route = self._find(scope["path"]) or Route((), None)
        scope = {**scope, "host": route.host, "root_path": route.root}
        size = 0

        async def receive_within_limit() -> Message:
            """Count the bytes of a body that does not state its length."""
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        app = self._app
        if scope["path"] == "/health" and scope["method"] == "GET":
            pass
        elif not any(secrets.compare_digest(given, key.encode()) for key in route.keys):
            app = refusal(401, self._wrong_key)
        elif int(headers.get("content-length", 0)) > self._max_bytes:
            app = refusal(413, self._too_large)
        await app(scope, receive_within_limit, send)
