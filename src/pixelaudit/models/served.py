"""A URL that speaks the Open Inference Protocol, as Triton, KServe and MLServer do."""

import re
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urlsplit

import numpy as np

from pixelaudit.core.errors import InputError, ModelError, require_extra
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import read_signature

if TYPE_CHECKING:
    from pixelaudit.models.server_client import Client

_DTYPES = {
    "FP16": "float16", "FP32": "float32", "FP64": "float64",
    "UINT8": "uint8", "INT32": "int32", "INT64": "int64",
}  # fmt: skip
_UNDECLARED = {"name": "input", "datatype": "FP32", "shape": [-1] * 4}
_FORM = "http://HOST:PORT/v2/models/NAME"
_ADDRESS = re.compile("/v2/models/([^/]+)(/versions/[^/]+)?$")


def load(text: str, wanted: Wanted) -> Loaded:
    if text.startswith("grpc"):
        require_extra("grpc", "tritonclient", "grpc", "tenacity")
    else:
        require_extra("served", "httpx", "orjson", "tenacity")
    from pixelaudit.models.served_calls import ServedCalls
    from pixelaudit.models.server_client import TOKEN_VARIABLE

    # The address is stored with the run, so it is not even repeated if it may hold a secret.
    if re.search("[@?#]", text):
        raise InputError(f"a model's URL is {_FORM} alone; a token goes in {TOKEN_VARIABLE}")
    base = text.rstrip("/").removesuffix("/infer")
    if not (match := _ADDRESS.search(base)):
        raise InputError(f"the URL does not name a model: give {_FORM}")
    # The rest of the address may hold a key, so the model goes by its own name from here on.
    name = match[1]
    try:
        url = urlsplit(base)
    except ValueError:
        raise InputError(f"the URL of {name} is malformed: give {_FORM}") from None
    client = _client_for(url, wanted)
    try:
        inputs, most = client.describe()
        [declared] = inputs or [_UNDECLARED]
        key, datatype, shape = declared["name"], declared["datatype"], list(declared["shape"])
    except ModelError as error:
        raise InputError(f"cannot use the served model {name}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"the server does not describe {name} as a model with one input") from None
    if datatype not in _DTYPES:
        raise InputError(f"{name} must take its images as one of {', '.join(_DTYPES)}")

    signature = read_signature(name, shape, wanted)
    runtime = Runtime(
        ServedCalls(client, key, datatype, wanted, is_declared=bool(inputs)),
        signature,
        np.dtype(_DTYPES[datatype]),
        workers=2,  # one request is being written while the server works on the other
        max_batch=min(wanted.max_batch, most) if most > 0 else wanted.max_batch,
        max_bytes=client.max_bytes,
    )
    return Loaded(runtime, signature.framing, name=name, origin=_FORM.replace("NAME", name))


def _client_for(url: SplitResult, wanted: Wanted) -> "Client":
    if url.scheme.startswith("grpc"):
        from pixelaudit.models.grpc_client import GrpcClient

        return GrpcClient(url, wanted)
    from pixelaudit.models.http_client import HttpClient

    return HttpClient(url, wanted)
