"""Asks a served model for its scores. The first call settles what its metadata leaves out."""

import threading
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from pixelaudit.core.errors import ModelError
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Wanted
from pixelaudit.models.server_client import Client, RefusedError, Tensor

# MLServer's scikit-learn runtime gives the second only when asked.
_ANSWERS, _SCORES = "predict", "predict_proba"


class ServedCalls:
    def __init__(
        self, client: Client, input_name: str, datatype: str, wanted: Wanted, is_declared: bool
    ) -> None:
        self._client, self._input_name, self._datatype = client, input_name, datatype
        self._wanted, self._is_declared = wanted, is_declared
        self._is_flat = False
        self._output_names: list[str] = []
        self._winners: set[tuple[int, Any]] = set()  # each highest score's place, with its answer
        self._lock = threading.Lock()

    def __call__(self, values: NDArray[Any]) -> Outputs:
        with self._lock:
            if not self._client.is_settled:
                outputs = self._with_scores(values, self._first_reply(values))
                self._client.is_settled = True
                return outputs
        return self._infer(values, self._is_flat, self._output_names)

    def _first_reply(self, values: NDArray[Any]) -> Outputs:
        try:
            return self._infer(values, False, [])
        except RefusedError as refusal:
            if self._is_declared:
                raise
            try:  # scikit-learn takes a flat row for each image
                outputs, self._is_flat = self._infer(values, True, []), True
            except RefusedError as second:
                raise ModelError(f"{refusal}; and as flat rows, {second}") from None
            return outputs

    def _with_scores(self, values: NDArray[Any], outputs: Outputs) -> Outputs:
        stated = self._wanted.output_name
        if stated is not None and str(stated) not in outputs:
            names = [str(stated)]
        elif stated is None and list(outputs) == [_ANSWERS] and self._wanted.output != "labels":
            names = [_ANSWERS, _SCORES]
        else:
            return outputs
        with suppress(RefusedError):
            outputs, self._output_names = self._infer(values, self._is_flat, names), names
        return outputs

    def _infer(self, values: NDArray[Any], is_flat: bool, output_names: list[str]) -> Outputs:
        values = values.reshape(len(values), -1) if is_flat else values
        outputs = self._client.infer(Tensor(self._input_name, self._datatype, values), output_names)
        if output_names == [_ANSWERS, _SCORES] and outputs.keys() == {_ANSWERS, _SCORES}:
            self._require_agreement(outputs.pop(_ANSWERS), outputs[_SCORES])
        return outputs

    def _require_agreement(self, answers: NDArray[Any], scores: NDArray[Any]) -> None:
        """A support vector machine's probabilities do not always favour its answer."""
        pairs = zip(scores.argmax(axis=-1).ravel().tolist(), answers.ravel().tolist(), strict=True)
        winners = self._winners | set(pairs)
        if any(len(set(side)) < len(winners) for side in zip(*winners, strict=True)):
            raise ModelError(
                f"its answer is not always the highest of {_SCORES}: say --output labels"
            )
        self._winners = winners
