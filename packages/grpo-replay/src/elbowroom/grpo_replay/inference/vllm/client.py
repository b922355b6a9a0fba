"""Requests to the server, with time limits and bounded retries."""

import contextlib
import logging
import os
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from ...background_loop import BackgroundLoop
from ...config.settings import VllmSettings
from ...errors import InputError, ServerError

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_FIRST_WAIT, _LONGEST_WAIT, _POLL = 0.25, 8.0, 0.25  # These are in seconds.
_HEALTH_TIMEOUT = 5.0


def is_transient(error: ServerError) -> bool:
    """Tell whether the same request might succeed later."""
    return error.status is None or error.status >= 500 or error.status in (408, 429)


class Client:
    """An HTTP client for one server. It uses no proxy and follows no redirect, so the API key goes nowhere else.

    Attributes:
        stop: Set by `interrupt`. Until it is cleared, `retrying` raises `CancelledError`.
    """

    def __init__(self, settings: VllmSettings) -> None:
        host = f"[{settings.vllm_server_host}]" if ":" in settings.vllm_server_host else settings.vllm_server_host
        url = settings.vllm_server_base_url or f"http://{host}:{settings.vllm_server_port}"
        self.url = url.rstrip("/").removesuffix("/v1")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise InputError("`vllm_server_base_url` must look like http://host:8000. A key goes in `vllm_api_key`.")
        key = (settings.vllm_api_key or os.environ.get("VLLM_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):  # An error from httpx would quote such a key.
            raise InputError("The vLLM key has characters that a header cannot hold.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        # It is async so that another thread can cancel a request. No connection is kept, so none needs closing.
        # httpx's client class would add nothing but a log line for each request.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(verify=ssl.create_default_context(), limits=limits)
        self._settings, self._loop, self.stop = settings, BackgroundLoop(), threading.Event()

    def request(self, path: str, body: Any = None, timeout: float | None = None) -> Any:
        """Send one request, with no retry. Return the reply's JSON, or else its text."""
        method, timeout = "GET" if body is None else "POST", timeout or self._settings.vllm_request_timeout
        extensions = {"timeout": httpx.Timeout(timeout).as_dict()}
        request = httpx.Request(method, self.url + path, headers=self._headers, json=body, extensions=extensions)
        try:
            reply = self._loop.wait_for(self._send(request))
        except httpx.HTTPError as error:
            hint = " See `vllm_request_timeout`." if isinstance(error, httpx.TimeoutException) else ""
            raise ServerError(f"{self.url}{path} did not answer: {error!r}.{hint}") from error
        if (status := reply.status_code) != 200:
            hint = " Give the server's key as `vllm_api_key`, or in VLLM_API_KEY." if status in (401, 403) else ""
            raise ServerError(f"{self.url}{path} answered {status}: {reply.text[:500].strip()}{hint}", status)
        try:
            return reply.json()
        except ValueError:
            return reply.text

    def complete(self, model: str, body: dict[str, Any]) -> Any:
        """Request completions from the base model or the adapter of this name, and return the reply."""
        reply = self.request("/v1/completions", {"model": model} | body)
        if not isinstance(reply, dict) or reply.get("model") != model:
            raise ServerError(f"The server's reply is not from {model}: {reply!r:.200}.")
        return reply

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """Call `attempt`, and retry transient errors. Each retry waits for the server, as a restart takes minutes."""
        for retry in range(self._settings.vllm_max_retries):
            self._pause(0)
            try:
                return attempt()
            except ServerError as error:
                self._pause(0)
                if not is_transient(error):
                    raise
                logger.warning("%s Trying again.", error)
            self._pause(min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT))
            self.wait_until_up()
        self._pause(0)
        return attempt()

    def wait_until_up(self) -> None:
        """Poll the server's health. Raise `ServerError` after `vllm_server_timeout`, or if the failure will last."""
        deadline = time.monotonic() + self._settings.vllm_server_timeout
        while True:
            try:
                self.request("/health", timeout=_HEALTH_TIMEOUT)
                return
            except ServerError as error:
                if not is_transient(error) or time.monotonic() > deadline:
                    raise ServerError(
                        f"There is no healthy vLLM server, with a `vllm_server_timeout` of "
                        f"{self._settings.vllm_server_timeout:g} s. {error}",
                        error.status or 0,
                    ) from None
            self._pause(_POLL)

    def interrupt(self) -> None:
        """Cancel the requests that are under way, and any retries. Any thread may call it."""
        self.stop.set()
        self._loop.cancel_all()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        async with contextlib.aclosing(await self._transport.handle_async_request(request)) as reply:
            await reply.aread()
        return reply

    def _pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise CancelledError


def served_models(client: Client) -> list[dict[str, Any]]:
    """Return the base models and adapters that the server lists."""
    reply = client.request("/v1/models")
    models = reply.get("data") if isinstance(reply, dict) else None
    if models and isinstance(models, list) and all(isinstance(model, dict) and "id" in model for model in models):
        return models
    raise ServerError(f"{client.url}/v1/models did not list any model: {reply!r:.200}.")
