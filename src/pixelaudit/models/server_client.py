"""Calls to a model server: bounded in time, size, rate and retries, with the token kept secret."""

import base64
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote

import tenacity
from numpy.typing import NDArray

from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.messages import condensed
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Wanted
from pixelaudit.models.runtime import ServerDownError

Reply = TypeVar("Reply")

TOKEN_VARIABLE = "PIXELAUDIT_TOKEN"
MAX_REPLY_BYTES = 64 * 2**20
_BACK_OFF, _LONGEST_ASKED_WAIT = tenacity.wait_exponential(multiplier=0.25, max=8), 60
_PIECE = 4  # a word that shares this many letters in a row with a secret is hidden


class Tensor(NamedTuple):
    name: str
    datatype: str
    values: NDArray[Any]


class Description(NamedTuple):
    inputs: list[dict[str, Any]]  # each with its name, datatype and shape
    max_batch: int  # or 0, if the server states none


class RefusedError(ModelError):
    """The server is up, and will not take this request."""


class PassingError(Exception):
    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = min(wait, _LONGEST_ASKED_WAIT)


def _wait(state: tenacity.RetryCallState) -> float:
    """The back-off, or longer if the server asked for that."""
    error = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), error.wait if isinstance(error, PassingError) else 0)


class Client(ABC):
    """One model on a server. Its calls raise `ModelError`."""

    # A server that unpacks each number in Python is fastest on small requests, and gRPC's usual
    # limit is 4 MiB.
    max_bytes: int | None = 1_000_000

    def __init__(self, url: SplitResult, wanted: Wanted) -> None:
        self._wanted, token = wanted, os.environ.get(TOKEN_VARIABLE, "").strip()
        self._is_local = url.hostname in ("localhost", "127.0.0.1", "::1")
        self._is_encrypted = url.scheme in ("https", "grpcs")
        # Some gateways take their key as a part of the path.
        gateway = url.path.rpartition("/v2/models/")[0]
        self._secrets = [token, *gateway.split("/"), *unquote(gateway).split("/")]
        if token and not re.fullmatch("[!-~]+", token):
            raise InputError(f"{TOKEN_VARIABLE} must be the token alone, without spaces")
        if token and not (self._is_encrypted or self._is_local or wanted.trust):
            raise InputError(
                f"{TOKEN_VARIABLE} would reach {url.hostname} unencrypted: "
                f"use {url.scheme}s, or --trust"
            )
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._lock, self._next_start = threading.Lock(), 0.0
        self._is_down = False
        self.is_settled = False  # it has answered a request of the kind that the audit sends

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def infer(self, tensor: Tensor, output_names: Sequence[str]) -> Outputs:
        """Without `output_names`, the server chooses."""

    def _retried(self, request: Callable[[], Reply]) -> Reply:
        def in_turn() -> Reply:
            self._wait_for_turn()
            return request()

        # A server that has never answered is more likely a wrong address than a restart, and one
        # that has just used up all of the retries is not given them again.
        retries = self._wanted.retries if self.is_settled else min(self._wanted.retries, 2)
        tries = 1 if self._is_down else 1 + retries
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PassingError),
            stop=tenacity.stop_after_attempt(tries),
            wait=_wait,
            reraise=True,
        )
        try:
            reply = retrying(in_turn)
        except PassingError as error:
            self._is_down = self.is_settled
            raise ServerDownError(f"{error}, in {1 + retries} tries") from None
        self._is_down = False
        return reply

    def _refusal(self, problem: str) -> Exception:
        """A server that is starting again says that it has no such model, or is not ready."""
        problem += "; lower --max-batch" if "batch-size must be" in problem else ""
        return PassingError(problem) if self.is_settled else RefusedError(problem)

    def _wait_for_turn(self) -> None:
        if self._wanted.rate_limit:
            with self._lock:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + 1 / self._wanted.rate_limit

    def _said(self, text: str | bytearray) -> str:
        """Servers echo requests in their errors: whole, cut short or encoded."""
        text = text[:8192] if isinstance(text, str) else text[:8192].decode(errors="replace")
        secrets = [secret for secret in self._secrets if secret]
        forms = [form for secret in secrets for form in _spellings(secret)]
        pieces = {f[i : i + _PIECE] for f in forms for i in range(max(len(f) - _PIECE, 0) + 1)}

        def hidden(word: re.Match[str]) -> str:
            plain = word[0].lower()
            is_part = len(plain) >= 3 and any(plain in secret.lower() for secret in secrets)
            is_masked = bool(secrets) and re.search(r"\w(\*|\.{2,}|…)|(\*|\.{2,}|…)\w", plain)
            is_secret = is_part or is_masked or any(piece in plain for piece in pieces)
            return "***" if is_secret else word[0]

        return condensed(re.sub(r"""[^\s"'{}()\[\],:]+""", hidden, text), 600)


def _spellings(secret: str) -> list[str]:
    """In lower case. Base64 spells a text in three ways, by where it starts."""
    shifted = (base64.b64encode(bytes(shift) + secret.encode()).decode() for shift in range(3))
    return [text.lower() for text in (secret, *(text[4:] for text in shifted)) if text]
