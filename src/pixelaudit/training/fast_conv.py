"""A network's forward pass with Winograd convolutions, for training on a CPU without bfloat16."""

from torch import Tensor, nn

from pixelaudit.graph.layers import Conv, Footprint, fastest_conv
from pixelaudit.graph.winograd import WinogradConv, Workspace


def forward(network: nn.Sequential, maps: Tensor, workspace: Workspace) -> Tensor:
    """The network's own result, up to rounding."""
    for layer in network:
        maps = (_winograd(layer, maps, workspace) or layer)(maps)
    return maps


def _winograd(layer: nn.Module, maps: Tensor, workspace: Workspace) -> WinogradConv | None:
    """None unless that is the faster way to run this layer."""
    if not isinstance(layer, nn.Conv2d) or layer.bias is not None or isinstance(layer.padding, str):
        return None
    steps = tuple(map(Footprint, layer.kernel_size, layer.stride, layer.padding, layer.dilation))
    conv = Conv(layer.weight, maps.new_zeros(layer.out_channels), steps, layer.groups)
    fastest, _ = fastest_conv(conv, maps.shape[2:], len(maps), workspace)
    return fastest if isinstance(fastest, WinogradConv) else None
