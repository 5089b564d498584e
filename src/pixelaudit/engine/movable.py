"""Looks for any image at all that gets another answer, for a model that has given only one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from pixelaudit.core.arrays import Floats, Pixels, corner_colours, to_bytes
from pixelaudit.core.errors import ModelError
from pixelaudit.core.outcome import Sample
from pixelaudit.core.threat import Linf
from pixelaudit.engine.subjects import answered
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.criterion import criterion_for
from pixelaudit.oracle.gradients import module_form
from pixelaudit.oracle.probes import cloudy_image
from pixelaudit.oracle.search import Search, Subject
from pixelaudit.oracle.white_box import white_box

_ROUNDS, _ROUNDS_TO_JUDGE_PACE, _CANDIDATES = 48, 8, 16
# Far past any audit's budget. With no limit at all, gradients also move a network that is fed
# 0..1 in place of 0..255.
_GRADIENT_RADIUS, _GRADIENT_STEPS = 32, 20


def why_immovable(model: Model, images: Sequence[Pixels]) -> str:
    """Nothing if some image gets another answer than these do."""
    rng = np.random.default_rng(0)
    search = _Search(model, images[0])
    stages = [images], _probes(images[0], rng), _by_gradient(model, images, search.clean)
    if any(search.moves(batch) for stage in stages for batch in stage):
        return ""
    margins = [search.margin]
    for done in range(1, _ROUNDS + 1):
        if search.moves([_patched(search.closest, rng) for _ in range(_CANDIDATES)]):
            return ""
        margins.append(search.margin)
        if done >= _ROUNDS_TO_JUDGE_PACE and model.output != "labels":
            pace = (margins[-1 - _ROUNDS_TO_JUDGE_PACE] - search.margin) / _ROUNDS_TO_JUDGE_PACE
            if pace * (_ROUNDS - done) <= search.margin:
                break
    assert model.classes is not None
    subject = search.clean.subject
    found = subject.sample.details.get("found", [subject.label])
    answer = " and ".join(repr(model.classes.name(index)) for index in found) or "no label"
    return (
        f"answers {answer} whatever it is shown, so an audit "
        f"would call it robust and mean nothing. {search.likeliest_cause()}"
    )


def sits_on_its_cut(model: Model, logits: Floats) -> bool:
    """A lone output that is never negative may still reach 0, which is no sign of a decision."""
    return model.has_one_output and model.rule.is_argmax and bool(logits[1] == 0)


class _Search:
    def __init__(self, model: Model, image: Pixels) -> None:
        self._model, self._judge = model, Judge(model)
        [logits], rule = self._judge.logits([image]), replace(model.rule, top_k=1, watched=())
        subject = Subject(answered(Sample(0, ""), logits, rule), image, logits, rule)
        self.clean = Search(subject, target=None, key=0)
        self._criterion = criterion_for([self.clean], 0, torch.device("cpu"))
        self.closest, self.margin = image, np.inf
        self._seen: list[Floats] = []

    def moves(self, images: Sequence[Pixels]) -> bool:
        with suppress(ModelError):  # such an image says nothing
            self._seen.append(raw := self._model.raw(np.stack(images)))
            rows = torch.from_numpy(self._model.as_logits(raw))
            margins = np.nan_to_num(self._criterion.margin(rows[None])[0].numpy(), nan=np.inf)
            best = images[int(margins.argmin())]
            # Answers alone show no way, so that search wanders.
            if margins.min() < self.margin or self._model.output == "labels":
                self.closest, self.margin = best, float(margins.min())
            if margins.min() <= 0:
                [logits] = self._judge.logits([best])
                is_other = self.clean.is_met_by(self.clean.answer_to(logits))
                return (
                    is_other
                    and not np.isnan(logits).any()
                    and not sits_on_its_cut(self._model, logits)
                )
        return False

    def likeliest_cause(self) -> str:
        raw = np.concatenate(self._seen) if self._seen else np.zeros((1, 2))
        if raw.shape[1] == 1:
            return (
                f"Its one output ran from {np.nanmin(raw):.3g} to {np.nanmax(raw):.3g}: return a "
                "logit or a probability (--output), and give its --threshold if that is not 0.5"
            )
        if self._model.asks_alone:
            return "Its scores depend on the batch, as with a softmax over the wrong axis"
        if raw.shape[1] > 2 and (np.diff(raw, axis=1) <= 0).all() and np.ptp(raw, axis=0).any():
            return "Its scores always come sorted, as from topk: return them in class order"
        return (
            "Check its weights, and the input that it takes: --scale 255 for 0..255, --mean and "
            "--std"
        )


def _probes(image: Pixels, rng: np.random.Generator) -> Iterator[list[Pixels]]:
    shape = image.shape
    yield [np.full(shape, colour, np.uint8) for colour in corner_colours(shape[2])]
    yield [np.full(shape, colour, np.uint8) for colour in rng.integers(256, size=(8, shape[2]))]
    yield [255 - image, image[::-1, ::-1], np.roll(image, 1, 2), np.full_like(image, 128)]
    yield [rng.integers(256, size=shape, dtype=np.uint8) for _ in range(4)]
    yield [rng.integers(2, size=shape, dtype=np.uint8) * 255 for _ in range(8)]
    yield [cloudy_image(shape, rng) for _ in range(8)]


def _patched(image: Pixels, rng: np.random.Generator) -> Pixels:
    """With a rectangle of any size in one colour, or in noise."""
    height, width, channels = image.shape
    share = np.exp(rng.uniform(-np.log(max(height, width)), 0))
    down, across = (max(round(side * share * rng.uniform(0.5, 1)), 1) for side in (height, width))
    top, left = rng.integers(height - down + 1), rng.integers(width - across + 1)
    shape = (channels,) if rng.random() < 0.8 else (down, across, channels)
    patched = image.copy()
    patched[top : top + down, left : left + across] = to_bytes(rng.normal(128, 200, shape))
    return patched


def _by_gradient(model: Model, images: Sequence[Pixels], search: Search) -> Iterator[list[Pixels]]:
    """The steps of a descent, if the model has gradients."""
    try:
        searched = white_box(model.bare, images[0]).model
    except UnsupportedError:
        return
    backend = searched.backend
    assert isinstance(backend, TorchBackend)
    form, threat = module_form(searched, len(images)), Linf(_GRADIENT_RADIUS / 255)
    form.defence = model.defence
    clean = changed = torch.from_numpy(np.stack(images)).to(backend.like.device).float()
    criterion = criterion_for([search] * len(images), 0, clean.device)
    for _ in range(_GRADIENT_STEPS):
        try:
            with backend.evaluating():
                found = form.value_and_grad(changed, lambda z, part: criterion[part].log_odds(z))
        except ModelError:
            return
        changed = clean + threat.project(changed - 4 * found.gradient.sign() - clean, clean)
        yield list(changed.byte().numpy(force=True))
