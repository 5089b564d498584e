"""A URL that speaks the Open Inference Protocol (KServe v2), as Triton and MLServer do."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.errors import InputError, ModelError, require_extra
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import read_signature

_DTYPES = {
    "FP16": "float16", "FP32": "float32", "FP64": "float64",
    "UINT8": "uint8", "INT32": "int32", "INT64": "int64",
}  # fmt: skip
_UNDECLARED = {"name": "input", "datatype": "FP32", "shape": [-1] * 4}
_FORM = "http://HOST:PORT/v2/models/NAME"


_ADDRESS = re.compile("/v2/models/([^/]+)(/versions/[^/]+)?$")


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("served", "httpx", "orjson", "tenacity")
    import httpx

    from pixelaudit.models.http_client import TOKEN_VARIABLE, Client

    # The address is stored with the run, so it is not even repeated if it may hold a secret.
    if re.search("[@?#]", text):
        raise InputError(f"a model's URL is {_FORM} alone; a token goes in {TOKEN_VARIABLE}")
    base = text.rstrip("/").removesuffix("/infer")
    if not (match := _ADDRESS.search(base)):
        raise InputError(f"the URL does not name a model: give {_FORM}")
    # The rest of the address may hold a key, so the model goes by its own name from here on.
    name = match[1]
    try:
        client = Client(httpx.URL(base), wanted)
        [declared] = client.ask(base).get("inputs") or [_UNDECLARED]
        key, datatype, shape = declared["name"], declared["datatype"], list(declared["shape"])
    except InputError:
        raise
    except httpx.InvalidURL:
        raise InputError(f"the URL of {name} is malformed: give {_FORM}") from None
    except ModelError as error:
        raise InputError(f"cannot use the served model {name}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"the server does not describe {name} as a model with one input") from None
    if datatype not in _DTYPES:
        raise InputError(f"{name} must take its images as one of {', '.join(_DTYPES)}")

    def infer(values: NDArray[Any]) -> Outputs:
        data = values.ravel().astype(np.float32) if datatype == "FP16" else values.ravel()
        tensor = {"name": key, "shape": values.shape, "datatype": datatype, "data": data}
        return _outputs(client.ask(f"{base}/infer", {"inputs": [tensor]}))

    signature = read_signature(name, shape, wanted)
    # With two requests under way, one is being written while the server works on the other.
    runtime = Runtime(infer, signature, np.dtype(_DTYPES[datatype]), 2, wanted.max_batch)
    return Loaded(runtime, signature.framing, name=name, origin=_FORM.replace("NAME", name))


def _outputs(reply: Any) -> Outputs:
    """Each output, by its name and in the shape that the reply declares."""
    try:
        outputs = {}
        for output in reply["outputs"]:
            datatype = output["datatype"]
            if datatype == "BYTES":  # class names, whose declared shape may count their bytes
                outputs[str(output["name"])] = np.array(output["data"], object)
            elif datatype.startswith(("FP", "INT", "UINT", "BOOL")):
                dtype = {"FP16": "float32", "FP32": "float32", "FP64": "float64"}.get(datatype)
                values = np.array(output["data"], dtype or datatype.lower())
                outputs[str(output["name"])] = values.reshape(output.get("shape", values.shape))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ModelError("its reply holds no outputs of the shapes that it declares") from None
    return outputs
