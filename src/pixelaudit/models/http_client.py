"""The Open Inference Protocol over HTTP: in JSON, or with the binary tensor extension."""

import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import SplitResult

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from pixelaudit.core.errors import ModelError, one_line
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Wanted
from pixelaudit.models.server_client import (
    MAX_REPLY_BYTES,
    TOKEN_VARIABLE,
    Client,
    Description,
    PassingError,
    RefusedError,
    Tensor,
)

_JSON_LENGTH = "Inference-Header-Content-Length"
_PASSING, _WHILE_RESTARTING = (408, 429, 502, 503, 504), (400, 404, 500)
_HINTS = {
    401: f"; set {TOKEN_VARIABLE}",
    403: f"; check {TOKEN_VARIABLE}",
    413: "; lower --max-batch",
}


class HttpClient(Client):
    def __init__(self, url: SplitResult, wanted: Wanted) -> None:
        super().__init__(url, wanted)
        self._url = url.geturl()
        self._http = httpx.Client(
            headers={**self._headers, "Accept-Encoding": "identity"},
            timeout=wanted.timeout,
            trust_env=not self._is_local,
        )
        weakref.finalize(self, self._http.close)
        self._takes_binary: bool | None = False  # None until a request shows it

    def describe(self) -> Description:
        inputs = self._ask(self._url)[0].get("inputs") or []
        server = self._if_served(f"{self._url.rpartition('/v2/models/')[0]}/v2")
        config = self._if_served(f"{self._url}/config")  # Triton's alone
        needs_binary = any(declared["datatype"] == "FP16" for declared in inputs)
        if "binary_tensor_data" in (server.get("extensions") or ()) or "max_batch_size" in config:
            self._takes_binary, self.max_bytes = True, None
        # KServe has had the extension since 0.14, and does not list it.
        elif server.get("name") == "kserve" or (needs_binary and server.get("name") != "mlserver"):
            self._takes_binary = None
        return Description(inputs, int(config.get("max_batch_size", 0)))

    def _if_served(self, url: str) -> dict[str, Any]:
        """A gateway may pass on only the model's own addresses."""
        with suppress(ModelError):
            if isinstance(reply := self._ask(url)[0], dict):
                return reply
        return {}

    def infer(self, tensor: Tensor, output_names: Sequence[str]) -> Outputs:
        if self._takes_binary is not None:
            return self._infer(tensor, output_names, self._takes_binary)
        try:
            outputs, self._takes_binary = self._infer(tensor, output_names, True), True
        except RefusedError as refusal:
            try:
                outputs, self._takes_binary = self._infer(tensor, output_names, False), False
            except RefusedError:
                raise refusal from None
        return outputs

    def _infer(self, tensor: Tensor, output_names: Sequence[str], is_binary: bool) -> Outputs:
        name, datatype, values = tensor
        entry: dict[str, Any] = {"name": name, "shape": values.shape, "datatype": datatype}
        request: dict[str, Any] = {"inputs": [entry]}
        if output_names:
            request["outputs"] = [{"name": name} for name in output_names]
        if is_binary:
            entry["parameters"] = {"binary_data_size": values.nbytes}
            request["parameters"] = {"binary_data_output": True}
            start = orjson.dumps(request)
            body = start + values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
            headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(start))}
        else:
            entry["data"] = (values.astype(np.float32) if datatype == "FP16" else values).ravel()
            body = orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)
            headers = {"Content-Type": "application/json"}
        return _outputs(*self._ask(f"{self._url}/infer", body, headers))

    def _ask(
        self, url: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[Any, bytes]:
        """GET, or POST `body`. Gives the reply's JSON, and the binary data after it."""
        return self._retried(lambda: self._once(url, body, headers))

    def _once(
        self, url: str, body: bytes | None, headers: dict[str, str] | None
    ) -> tuple[Any, bytes]:
        method = "POST" if body else "GET"
        try:
            with self._http.stream(method, url, content=body, headers=headers) as response:
                reply = self._read(response)
        except httpx.InvalidURL:
            raise ModelError("its URL is malformed") from None
        except httpx.HTTPError as error:
            raise PassingError(f"no answer ({self._said(one_line(error, 10**6))})") from None
        if (status := response.status_code) == 200:
            try:
                end = int(response.headers.get(_JSON_LENGTH, len(reply)))
                return orjson.loads(reply[:end]), bytes(reply[end:])
            except ValueError:
                raise ModelError(f"its reply is not JSON: {self._said(reply)}") from None
        # A refusal is where servers repeat the token, in ways that cannot all be foreseen.
        said = "" if status in (401, 403) else f": {self._said(reply)}"
        problem = f"HTTP {status}{said}{_HINTS.get(status, '')}"
        if status in _PASSING:
            raise PassingError(problem, _seconds_in(response.headers.get("Retry-After", "")))
        if status in _WHILE_RESTARTING:
            raise self._refusal(problem)
        raise RefusedError(problem) if status in (415, 422) else ModelError(problem)

    def _read(self, response: httpx.Response) -> bytearray:
        """Raw bytes: nothing is expanded, and a reply that drips in has its time limit too."""
        reply, deadline = bytearray(), time.monotonic() + self._wanted.timeout
        for chunk in response.iter_raw():
            reply += chunk
            if len(reply) > MAX_REPLY_BYTES:
                raise ModelError(f"its reply is past the limit of {MAX_REPLY_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise PassingError("its reply was too slow")
        return reply


def _seconds_in(retry_after: str) -> float:
    if retry_after.isdecimal():
        return int(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return 0
    return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _outputs(reply: Any, binary: bytes) -> Outputs:
    """Each output, by its name and in the shape that the reply declares."""
    try:
        outputs, start = {}, 0
        for output in reply["outputs"]:
            datatype = output["datatype"]
            size = (output.get("parameters") or {}).get("binary_data_size")
            data = output["data"] if size is None else binary[start : start + size]
            start += size or 0
            if datatype == "BYTES":  # class names, whose declared shape may count their bytes
                outputs[str(output["name"])] = np.array(
                    data if size is None else _texts(data), object
                )
            elif datatype.startswith(("FP", "BF", "INT", "UINT", "BOOL")):
                values = _numbers(data, datatype)
                outputs[str(output["name"])] = values.reshape(output.get("shape", values.shape))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ModelError("its reply holds no outputs of the shapes that it declares") from None
    return outputs


def _numbers(data: Any, datatype: str) -> NDArray[Any]:
    if datatype == "BF16":  # the upper half of a float32
        is_binary = isinstance(data, bytes)
        return (
            (np.frombuffer(data, "<u2").astype("u4") << 16).view("f")
            if is_binary
            else np.array(data, "f")
        )
    dtype = np.dtype(datatype.lower().replace("fp", "float"))
    if isinstance(data, bytes):
        return np.frombuffer(data, dtype.newbyteorder("<"))
    return np.array(data, dtype)


def _texts(data: bytes) -> list[bytes]:
    """Each comes after its length, in four bytes."""
    texts, start = [], 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        texts.append(data[start + 4 : end])
        start = end
    return texts
