"""Convolution on a CPU with weights laid out once, and with what follows it done in the same pass.

These are the oneDNN calls that PyTorch's own compiler emits.
"""

import torch

from pixelaudit.cone.layers import Conv, channels_last


def can_pack(conv: Conv) -> bool:
    if not (conv.weight.is_cpu and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        return False
    if conv.weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return conv.weight.dtype == torch.float32


class PackedConv:
    def __init__(self, conv: Conv, input_shape: tuple[int, ...], has_bias: bool) -> None:
        _, stride, padding, dilation = map(list, zip(*conv.footprints, strict=True))
        geometry = padding, stride, dilation, conv.groups
        weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, input_shape)
        self._arguments = weight, conv.bias if has_bias else None, *geometry

    def __call__(
        self, input: torch.Tensor, other: torch.Tensor | None = None, relu: bool = False
    ) -> torch.Tensor:
        """The convolution, plus `other`, through a ReLU."""
        call, input = torch.ops.mkldnn._convolution_pointwise, channels_last(input)
        if other is None:
            output: torch.Tensor = call.default(
                input, *self._arguments, "relu" if relu else "none", [], None
            )
        else:
            output = call.binary(
                input,
                channels_last(other),
                *self._arguments,
                "add",
                None,
                "relu" if relu else None,
                [],
                None,
            )
        return output
