"""A URL that speaks the Open Inference Protocol (KServe v2), as Triton and MLServer do."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.errors import InputError, ModelError, require_extra
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.runtime import Runtime, scores_among
from pixelaudit.models.signature import read_signature

_DTYPES = {
    "FP16": "float16", "FP32": "float32", "FP64": "float64",
    "UINT8": "uint8", "INT32": "int32", "INT64": "int64",
}  # fmt: skip
_UNDECLARED = {"name": "input", "datatype": "FP32", "shape": [-1] * 4}
_FORM = "http://HOST:PORT/v2/models/NAME"


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("served", "httpx", "orjson")
    import httpx

    from pixelaudit.models.http_client import TOKEN_VARIABLE, Client

    # The address is stored with the run, so it is not even repeated if it may hold a secret.
    if re.search("[@?#]", text):
        raise InputError(f"a model's URL is {_FORM} alone; a token goes in {TOKEN_VARIABLE}")
    base = text.rstrip("/").removesuffix("/infer")
    if not re.search("/v2/models/[^/]+(/versions/[^/]+)?$", base):
        raise InputError(f"{text} does not name a model: give {_FORM}")
    try:
        client = Client(httpx.URL(base), wanted.serving, wanted.trust)
        [declared] = client.ask(base).get("inputs") or [_UNDECLARED]
        key, datatype, shape = declared["name"], declared["datatype"], list(declared["shape"])
    except InputError:
        raise
    except (ModelError, httpx.InvalidURL) as error:
        raise InputError(f"cannot use {base}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{base} does not describe a model with one input") from None
    if datatype not in _DTYPES:
        raise InputError(f"{base} must take its images as one of {', '.join(_DTYPES)}")

    def infer(values: NDArray[Any]) -> NDArray[Any]:
        data = values.ravel().astype(np.float32) if datatype == "FP16" else values.ravel()
        tensor = {"name": key, "shape": values.shape, "datatype": datatype, "data": data}
        return _scores(client.ask(f"{base}/infer", {"inputs": [tensor]}))

    signature = read_signature(base, shape, wanted)
    # With two requests under way, one is being written while the server works on the other.
    runtime = Runtime(infer, signature, np.dtype(_DTYPES[datatype]), 2, wanted.serving.max_batch)
    return Loaded(runtime, signature.framing)


def _scores(reply: Any) -> NDArray[Any]:
    try:
        floats = {o["name"]: o["data"] for o in reply["outputs"] if o["datatype"].startswith("FP")}
        return np.array(floats[scores_among("it", list(floats))], np.float32)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ModelError("its reply holds no output of floats") from None
