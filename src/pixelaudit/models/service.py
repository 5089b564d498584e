"""The user's judge of files: a function from a file's bytes to the answer of their service."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats
from pixelaudit.core.backoff import users_code
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.rule import Rule
from pixelaudit.models.answers import one_hot
from pixelaudit.models.code import file_digests, object_digests
from pixelaudit.models.factory import named_in_file
from pixelaudit.models.request import existing_file
from pixelaudit.models.scores import detect_kind, logits_of

Predict = Callable[[bytes], Any]
_CERTAIN = 50  # the logit of an answer that comes without a score


@dataclass(frozen=True)
class Service:
    predict: Predict
    name: str
    code: Mapping[str, str]  # digests
    source: str | None = None  # if it was named by its file
    # The model's, once they are known.
    classes: Classes | None = None
    rule: Rule = field(default_factory=Rule)

    def logits(self, file: bytes, own: Floats) -> Floats:
        """`own` are the model's for that file. They stand in for scores if the answers agree."""
        try:
            with users_code():
                answer = self.predict(file)
                output = np.asarray(
                    answer.numpy(force=True) if hasattr(answer, "detach") else answer
                )
            if output.dtype.kind == "f" and np.isfinite(output).all():
                is_lone = output.size == 1 and len(own) == 2 and not self.rule.is_multi_label
                if is_lone or output.size == len(own):
                    return self._from_scores(output.reshape(1, -1).astype(own.dtype))
            chosen = self._chosen(output, len(own))
        except (ModelError, InputError) as error:
            raise ModelError(f"in the judge {self.name}: {error}") from error
        if np.array_equal(chosen, self.rule.chosen(own)):
            return own
        return np.where(chosen, _CERTAIN, -_CERTAIN).astype(own.dtype)

    def _from_scores(self, scores: Floats) -> Floats:
        """One file's logits can look like probabilities, so a threshold takes only the latter."""
        kind = detect_kind(scores, self.rule.is_multi_label)
        has_threshold = bool(self.rule.thresholds) or scores.size == 1
        if has_threshold and kind != ("sigmoids" if self.rule.is_multi_label else "probabilities"):
            raise ModelError(f"it returned {scores[0]!s:.60}, and must return probabilities")
        logits: Floats = logits_of(scores, kind)[0]
        return logits

    def _chosen(self, output: NDArray[Any], count: int) -> NDArray[np.bool_]:
        """For each class, whether the judge names it."""
        if self.rule.gives_one_class:
            return np.asarray(one_hot({"": output.reshape(1, -1)}, "", 1, self.classes)[0] > 0)
        if self.rule.is_multi_label and output.dtype == bool and output.size == count:
            return output.ravel()
        if self.rule.is_multi_label and (output.dtype.kind == "U" or not output.size):
            assert self.classes is not None
            return np.isin(range(count), [self.classes.index(name) for name in output.flat])
        others = ", a boolean for each, or a list of names" if self.rule.is_multi_label else ""
        raise ModelError(f"it must return a score for each of the {count} classes{others}")


def load_service(judge: str | Predict) -> Service:
    if callable(judge):
        name = getattr(judge, "__name__", type(judge).__name__)
        return Service(judge, name, object_digests(judge, with_arrays=False))
    file, _, name = str(judge).rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"a judge is a function from a file's bytes to an answer, as in serve.py:predict, "
            f"not {judge!r:.60}"
        )
    path = existing_file(file)
    with named_in_file(path, name) as predict:
        if not callable(predict):
            raise InputError(f"{name} in {path} is not a function")
    return Service(predict, f"{path.name}:{name}", file_digests([path]), judge)
