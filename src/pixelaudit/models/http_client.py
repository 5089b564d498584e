"""Calls to a model server: bounded in time, size, rate and retries, with the token kept secret."""

import base64
import os
import re
import threading
import time
import weakref
from typing import Any

import httpx
import orjson
import tenacity

from pixelaudit.core.errors import InputError, ModelError, one_line
from pixelaudit.models.request import Wanted

TOKEN_VARIABLE = "PIXELAUDIT_TOKEN"
MAX_REPLY_BYTES = 64 * 2**20
_BACK_OFF, _LONGEST_ASKED_WAIT = tenacity.wait_exponential(multiplier=0.25, max=8), 60
_PIECE = 4  # a word that shares this many letters in a row with a secret is hidden
_PASSING = (408, 429, 502, 503, 504)
# A server that is starting again says that it has no such model, or that it is not ready.
_WHILE_RESTARTING = (400, 404, 500)


class _PassingError(Exception):
    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


def _wait(state: tenacity.RetryCallState) -> float:
    """The back-off, or longer if the server asked for that."""
    error = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), error.wait if isinstance(error, _PassingError) else 0)


class Client:
    def __init__(self, url: httpx.URL, wanted: Wanted) -> None:
        self._wanted, self._token = wanted, os.environ.get(TOKEN_VARIABLE, "").strip()
        is_local = url.host in ("localhost", "127.0.0.1", "::1")
        # Some gateways take their key as a part of the path.
        self._secrets = [self._token, *url.path.rpartition("/v2/models/")[0].split("/")]
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._token:
            if not re.fullmatch("[!-~]+", self._token):
                raise InputError(f"{TOKEN_VARIABLE} must be the token alone, without spaces")
            if url.scheme != "https" and not (is_local or wanted.trust):
                raise InputError(
                    f"{TOKEN_VARIABLE} would reach {url.host} unencrypted: use https, or --trust"
                )
            headers["Authorization"] = f"Bearer {self._token}"
        self._http = httpx.Client(headers=headers, timeout=wanted.timeout, trust_env=not is_local)
        weakref.finalize(self, self._http.close)
        self._lock, self._next_start = threading.Lock(), 0.0
        self._has_answered = False

    def ask(self, url: str, body: Any = None) -> Any:
        """GET, or POST `body`. Raises `ModelError`."""
        content = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        # A server that has never answered is more likely a wrong address than a restart.
        tries = 1 + (self._wanted.retries if self._has_answered else min(self._wanted.retries, 2))
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingError),
            stop=tenacity.stop_after_attempt(tries),
            wait=_wait,
            reraise=True,
        )
        try:
            reply = retrying(self._once, url, content)
        except _PassingError as error:
            raise ModelError(f"{error}, in {tries} tries") from None
        self._has_answered |= body is not None
        return reply

    def _once(self, url: str, content: bytes | None) -> Any:
        self._wait_for_turn()
        try:
            with self._http.stream("POST" if content else "GET", url, content=content) as response:
                reply = self._read(response)
        except httpx.HTTPError as error:
            raise _PassingError(f"no answer ({self._said(one_line(error, 10**6))})") from None
        if (status := response.status_code) == 200:
            try:
                return orjson.loads(reply)
            except orjson.JSONDecodeError:
                raise ModelError(f"its reply is not JSON: {self._said(reply)}") from None
        # A refusal is where servers repeat the token, in ways that cannot all be foreseen.
        problem = (
            f"HTTP {status}" if status in (401, 403) else f"HTTP {status}: {self._said(reply)}"
        )
        if status in _PASSING or (self._has_answered and status in _WHILE_RESTARTING):
            asked = response.headers.get("Retry-After", "")
            raise _PassingError(
                problem, min(int(asked), _LONGEST_ASKED_WAIT) if asked.isdecimal() else 0
            )
        hints = {
            401: f"; set {TOKEN_VARIABLE}",
            403: f"; check {TOKEN_VARIABLE}",
            413: "; lower --max-batch",
        }
        raise ModelError(problem + hints.get(status, ""))

    def _read(self, response: httpx.Response) -> bytearray:
        """Raw bytes: nothing is expanded, and a reply that drips in has its time limit too."""
        reply, deadline = bytearray(), time.monotonic() + self._wanted.timeout
        for chunk in response.iter_raw():
            reply += chunk
            if len(reply) > MAX_REPLY_BYTES:
                raise ModelError(f"its reply is past the limit of {MAX_REPLY_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise _PassingError("its reply was too slow")
        return reply

    def _wait_for_turn(self) -> None:
        if self._wanted.rate_limit:
            with self._lock:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + 1 / self._wanted.rate_limit

    def _said(self, text: str | bytearray) -> str:
        """Servers echo requests in their errors: whole, cut short or encoded."""
        text = text if isinstance(text, str) else text[:8192].decode(errors="replace")
        secrets = [secret for secret in self._secrets if secret]
        forms = [form for secret in secrets for form in _spellings(secret)]
        pieces = {f[i : i + _PIECE] for f in forms for i in range(max(len(f) - _PIECE, 0) + 1)}

        def hidden(word: re.Match[str]) -> str:
            plain = word[0].lower()
            is_part = len(plain) >= 3 and any(plain in secret.lower() for secret in secrets)
            is_masked = bool(secrets) and re.search(r"\w(\*|\.{2,}|…)|(\*|\.{2,}|…)\w", plain)
            is_secret = is_part or is_masked or any(piece in plain for piece in pieces)
            return "***" if is_secret else word[0]

        return " ".join(re.sub(r"""[^\s"'{}()\[\],:]+""", hidden, text).split())[:160]


def _spellings(secret: str) -> list[str]:
    """In lower case. Base64 spells a text in three ways, by where it starts."""
    shifted = (base64.b64encode(bytes(shift) + secret.encode()).decode() for shift in range(3))
    return [text.lower() for text in (secret, *(text[4:] for text in shifted)) if text]
