"""The Open Inference Protocol over gRPC, through Triton's client, which suits the others too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote

from tritonclient import grpc
from tritonclient.utils import InferenceServerException

from pixelaudit.core.errors import ModelError
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Wanted
from pixelaudit.models.server_client import (
    MAX_REPLY_BYTES,
    TOKEN_VARIABLE,
    Client,
    Description,
    PassingError,
    Tensor,
)


class GrpcClient(Client):
    def __init__(self, url: SplitResult, wanted: Wanted) -> None:
        super().__init__(url, wanted)
        name, _, version = unquote(url.path).rpartition("/v2/models/")[2].partition("/versions/")
        self._model = {"model_name": name, "model_version": version}
        settings = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": MAX_REPLY_BYTES,
            "grpc.enable_http_proxy": int(not self._is_local),
            # Its own waits would otherwise outlast our retries.
            "grpc.initial_reconnect_backoff_ms": 200,
            "grpc.max_reconnect_backoff_ms": 200,
        }
        self._server = grpc.InferenceServerClient(
            url.netloc, ssl=self._is_encrypted, channel_args=list(settings.items())
        )

    def describe(self) -> Description:
        inputs = [
            {"name": one.name, "datatype": one.datatype, "shape": list(one.shape)}
            for one in self._ask(self._server.get_model_metadata).inputs
        ]
        max_batch = 0
        with suppress(ModelError):  # only Triton has a model's configuration
            max_batch = self._ask(self._server.get_model_config).config.max_batch_size
            self.max_bytes = None
        return Description(inputs, max_batch)

    def infer(self, tensor: Tensor, output_names: Sequence[str]) -> Outputs:
        entry = grpc.InferInput(tensor.name, tensor.values.shape, tensor.datatype)
        entry.set_data_from_numpy(tensor.values)
        asked = list(map(grpc.InferRequestedOutput, output_names))
        reply = self._ask(self._server.infer, inputs=[entry], outputs=asked)
        try:
            return {one.name: reply.as_numpy(one.name) for one in reply.get_response().outputs}
        except (ValueError, TypeError):
            raise ModelError("its reply holds no outputs of the shapes that it declares") from None

    def _ask(self, method: Callable[..., Any], **arguments: Any) -> Any:
        arguments |= {"headers": self._headers, "client_timeout": self._wanted.timeout}

        def once() -> Any:
            try:
                return method(**self._model, **arguments)
            except InferenceServerException as error:
                raise self._error_for(error) from None

        return self._retried(once)

    def _error_for(self, error: Any) -> Exception:
        status = str(error.status()).removeprefix("StatusCode.")
        if status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return ModelError(f"gRPC {status}; check {TOKEN_VARIABLE}")
        if status in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return PassingError(f"no answer (gRPC {status})")  # its details hold the address
        problem = f"gRPC {status}: {self._said(str(error.message()))}"
        if "larger than max" in problem:
            return ModelError(f"{problem}; lower --max-batch")
        return self._refusal(problem)
