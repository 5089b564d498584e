"""Gradients through calls that have none (BPDA). The values of the forward pass stay exact.

Integers and booleans cannot hold a gradient, so each carries a float copy of itself that does.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pixelaudit.graph.program import Node

Rule = Callable[..., Tensor]
_FLOAT_COPY = "_pixelaudit_float_copy"


def _soft_sign(values: Tensor) -> Tensor:
    """As wide as each image's values are spread, so that their unit does not matter."""
    sizes = values.detach().abs()
    spread = sizes.mean(tuple(range(1, sizes.ndim)), keepdim=True) if sizes.ndim > 1 else 1
    return torch.tanh(values / (spread + torch.finfo(values.dtype).tiny))


def _rules(*groups: tuple[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in groups for name in names.split()}


# What stands in for each call on the way back, by its names in Python and in ATen.
_ROUNDINGS = _rules(
    ("round floor ceil trunc fix", lambda x, *_: x),
    ("floor_divide floordiv", lambda x, divisor: x / divisor),
    ("rshift bitwise_right_shift", lambda x, bits: x / 2**bits),
    ("remainder mod fmod frac", lambda x, *_: x * 0),  # x less its rounding
)
# `x * (x > 0)` has a true gradient that these would spoil, so they are a choice.
_THRESHOLDS = _rules(
    ("sign sgn", _soft_sign),
    ("heaviside", lambda x, _: _soft_sign(x) / 2),
    ("gt ge greater greater_equal", lambda x, cut: _soft_sign(x - cut) / 2),
    ("lt le less less_equal", lambda x, cut: _soft_sign(cut - x) / 2),
)
_ON_BOOLEANS = _rules(
    ("where", lambda mask, yes, no: mask * yes + (1 - mask) * no),
    ("invert logical_not bitwise_not", lambda mask: 1 - mask),
    ("and logical_and bitwise_and", lambda one, other: one * other),
    ("or logical_or bitwise_or", lambda one, other: one + other - one * other),
)
_ON_INTEGERS = _rules(
    ("matmul mm", lambda x, weights: x.float() @ weights.float()),
    ("lshift bitwise_left_shift", lambda x, bits: x * 2**bits),
    ("and bitwise_and or bitwise_or", lambda x, _: x),  # a mask of its low bits
)
_CASTS = {"to", "to_copy", "type", "type_as", "float", "double", "half", "bfloat16"}
_CASTS |= {"byte", "char", "short", "int", "long"}
_CONVERSIONS = {"numpy", "__array__", "item", "__float__", "__int__"}
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "lshift", "rshift")
}


def rounds(node: Node) -> bool:
    """Whether a call of a captured graph rounds, or casts to integers."""
    name, dtype = node.name.strip("_"), node.args.get("dtype")
    to_integers = name in _CASTS and dtype is not None and not dtype.is_floating_point
    return name in _ROUNDINGS or to_integers or bool(node.args.get("rounding_mode"))


def is_threshold(node: Node) -> bool:
    return node.name in _THRESHOLDS


def straight_through(func: Any, with_thresholds: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, with the gradient of a smooth call that is like it."""
    name, is_in_place = _name_of(func)
    if is_in_place and not args:  # as in torch.nn.init
        return func(**kwargs)

    def pure(*args: Any, **kwargs: Any) -> Any:
        return func(args[0].clone(), *args[1:], **kwargs) if is_in_place else func(*args, **kwargs)

    smooth = None
    # A call that cannot take floats in place of integers, such as indexing, keeps its own gradient.
    with suppress(RuntimeError, IndexError, TypeError):
        smooth = _smooth(pure, name, with_thresholds, args, kwargs)
    if not isinstance(smooth, Tensor) or not smooth.requires_grad:
        return func(*args, **kwargs)
    with torch.no_grad():
        exact = pure(*args, **kwargs)
    is_cast_to_booleans = name in _CASTS and getattr(exact, "dtype", None) == torch.bool
    if not isinstance(exact, Tensor) or exact.shape != smooth.shape or is_cast_to_booleans:
        return func(*args, **kwargs)
    dtype = exact.dtype if exact.is_floating_point() else smooth.dtype
    joined = smooth.to(exact.device, dtype, copy=True)
    joined.detach().copy_(exact)
    result = joined if exact.is_floating_point() else exact
    result = args[0].copy_(result) if is_in_place else result
    if not result.is_floating_point():
        setattr(result, _FLOAT_COPY, joined)
    return result


def _smooth(call: Any, name: str, with_thresholds: bool, args: Any, kwargs: Any) -> Any:
    """The stand-in's result, or None where autograd needs no help."""
    given = [*args, *kwargs.values()]
    has_copies = any(hasattr(leaf, _FLOAT_COPY) for leaf in tree_leaves(given))
    name = "floor_divide" if kwargs.get("rounding_mode") else name
    rule = _ROUNDINGS.get(name) or (_THRESHOLDS.get(name) if with_thresholds else None)
    if name in _CASTS:
        return _as_floats(given[0])
    if name in ("clamp", "clip", "clamp_min", "clamp_max"):
        # Rounded values often lie exactly on a limit, where PyTorch may give them no gradient.
        values, clamped = _as_floats(given[0]), _on_floats(call, args, kwargs)
        return values.where(values == clamped, clamped)
    if rule is None and not has_copies:
        return None
    if rule is None:
        is_boolean = getattr(given[0], "dtype", None) == torch.bool
        rule = (_ON_BOOLEANS if is_boolean else _ON_INTEGERS).get(name)
    if rule is not None:
        return rule(*map(_as_floats, given[:2] if name == "floor_divide" else given))
    return _on_floats(call, args, kwargs)


def _on_floats(call: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, _as_floats, (args, kwargs))
    return call(*args, **kwargs)


def _as_floats(value: Any) -> Any:
    return getattr(value, _FLOAT_COPY, value)


def _name_of(func: Any) -> tuple[str, bool]:
    """The name of its pure form, and whether it works in place."""
    name = str(getattr(getattr(func, "overloadpacket", func), "__name__", ""))
    if name in _IN_PLACE_OPERATORS:
        return name[3:-2], True
    return name.strip("_"), name.endswith("_") and not name.endswith("__")


class StraightThrough(TorchFunctionMode):
    """For a module that runs as it is. It also undoes `detach`, `.data` and `no_grad`."""

    def __init__(self, with_thresholds: bool, state: Iterable[Tensor]) -> None:
        """`state` is the module's own tensors, which must not come to hold a gradient."""
        super().__init__()
        self._with_thresholds, self._state = with_thresholds, set(map(id, state))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(self._is_followed, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        name, is_in_place = _name_of(func)
        leaves_pytorch = getattr(func, "__name__", "") in _CONVERSIONS
        if leaves_pytorch or (is_in_place and args and id(args[0]) in self._state):
            with torch.no_grad():
                return func(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0]
            if name in ("get", "set", "setitem"):
                return func(*args, **kwargs)
            return straight_through(func, self._with_thresholds, *args, **kwargs)

    def _is_followed(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or id(value) in self._state:
            return False
        return value.requires_grad or hasattr(value, _FLOAT_COPY)
