"""Requests to the server, with time limits and bounded retries."""

import contextlib
import http.client
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ...config import GRPOConfig
from ...types import InputError

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_FIRST_WAIT, _LONGEST_WAIT, _POLL = 0.25, 8.0, 0.25  # seconds
_HEALTH_TIMEOUT = 5.0


class ServerError(ConnectionError):
    """`status` is None where there was no usable answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in (408, 429)


class Client:
    """It talks to the server directly, and follows no redirect, so the key goes nowhere else."""

    def __init__(self, config: GRPOConfig, stop: threading.Event) -> None:
        host = f"[{config.vllm_server_host}]" if ":" in config.vllm_server_host else config.vllm_server_host
        url = config.vllm_server_base_url or f"http://{host}:{config.vllm_server_port}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self.url)
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname or self._parts.username:
            raise InputError("`vllm_server_base_url` must look like http://host:8000. A key goes in `vllm_api_key`.")
        key = (config.vllm_api_key or os.environ.get("VLLM_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):  # or an error would quote it
            raise InputError("The vLLM key has characters that a header cannot hold.")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._config, self.stop = config, stop
        self._open: set[http.client.HTTPConnection] = set()

    def request(self, path: str, body: Any = None, timeout: float | None = None) -> Any:
        """Once. Gives the reply's JSON, or its text."""
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._parts.netloc, timeout=timeout or self._config.vllm_request_timeout)
        self._open.add(connection)
        try:
            data = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", self._parts.path + path, data, self._headers)
            with connection.getresponse() as reply:
                status, text = reply.status, reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            hint = " See `vllm_request_timeout`." if isinstance(error, TimeoutError) else ""
            raise ServerError(f"{self.url}{path} did not answer: {error!r}.{hint}") from error
        finally:
            self._open.discard(connection)
            connection.close()
        if status != 200:
            hint = " Give the server's key as `vllm_api_key`, or in VLLM_API_KEY." if status in (401, 403) else ""
            raise ServerError(f"{self.url}{path} answered {status}: {text[:500].strip()}{hint}", status)
        try:
            return json.loads(text)
        except ValueError:
            return text

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """Before each retry it waits for a server that is down, as one that restarts is for minutes."""
        for retry in range(self._config.vllm_max_retries):
            self._pause(0)
            try:
                return attempt()
            except ServerError as error:
                self._pause(0)
                if not error.may_pass:
                    raise
                logger.warning("%s Trying again.", error)
            self._pause(min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT))
            self.wait_until_up()
        self._pause(0)
        return attempt()

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self._config.vllm_server_timeout
        while True:
            try:
                self.request("/health", timeout=_HEALTH_TIMEOUT)
                return
            except ServerError as error:
                if not error.may_pass or time.monotonic() > deadline:
                    raise ServerError(
                        f"There is no healthy vLLM server, with a `vllm_server_timeout` of "
                        f"{self._config.vllm_server_timeout:g} s. {error}",
                        error.status or 0,
                    ) from None
            self._pause(_POLL)

    def interrupt(self) -> None:
        """From any thread. Requests under way fail at once."""
        for connection in list(self._open):
            with contextlib.suppress(OSError, AttributeError):  # not connected yet, or closed meanwhile
                connection.sock.shutdown(socket.SHUT_RDWR)

    def _pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise CancelledError
