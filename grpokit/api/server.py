"""Build the HTTP server, and run it in a thread."""

import socket
import threading
from collections.abc import Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError, StarletteHTTPException
from pydantic import ValidationError
from starlette.types import ASGIApp

from grpokit.api import anthropic, responses, routes
from grpokit.api.authentication import refusal
from grpokit.errors import InputError, RunError, first_line


def explain(errors: Any) -> str:
    """Describe the first of pydantic's errors, without the input, which may be large."""
    place = ".".join(str(part) for part in errors[0]["loc"] if part != "body" and "[" not in str(part))
    return f"{place[:200] or 'The body'}: {errors[0]['msg']}."


def openai_app(more_statuses: Mapping[type[Exception], int], **options: Any) -> FastAPI:
    """Return an app with OpenAI's completions and Responses APIs, and Anthropic's Messages API.

    No error has status 500, because a client would retry that for minutes.
    """
    statuses = {**more_statuses, InputError: 400, RunError: 422}

    async def refuse(request: object, error: Exception) -> Response:
        if isinstance(error, RequestValidationError | ValidationError):
            return refusal(400, explain(error.errors()))
        if isinstance(error, StarletteHTTPException):
            unknown = "This server does not support that call. /docs lists its calls."
            return refusal(error.status_code, unknown if error.status_code in (404, 405) else error.detail)
        status = next((status for kind, status in statuses.items() if isinstance(error, kind)), None)
        if not status:
            return refusal(422, f"The server failed ({first_line(error)}).")
        return refusal(status, str(error), getattr(error, "code", None))

    app = FastAPI(redoc_url=None, **options)
    for module in (routes, responses, anthropic):
        app.include_router(module.router)
    for kind in (*statuses, RequestValidationError, ValidationError, StarletteHTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def run_in_thread(app: ASGIApp, listener: socket.socket, verbose: bool = False) -> None:
    quiet = {"log_level": "info" if verbose else "warning", "access_log": False}
    settings: Any = {"lifespan": "off", "ws": "none", "timeout_keep_alive": 120, **quiet}
    server = uvicorn.Server(uvicorn.Config(app, **settings))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
