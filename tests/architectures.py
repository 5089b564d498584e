"""Random small CNNs for property tests."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    def __init__(self, name, function, *parts):
        super().__init__()
        self.name, self.function, self.parts = name, function, nn.ModuleList(parts)

    def extra_repr(self):
        return self.name

    def forward(self, x):
        return self.function(x, *self.parts)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def conv(draw, channels):
    groups = draw(st.sampled_from([g for g in (1, 1, 2, channels) if channels % g == 0]))
    outputs = groups * draw(st.integers(1, 3)) if groups > 1 else draw(st.integers(5, 8))
    kernel, dilation = draw(pairs(1, 4)), draw(pairs(1, 2))
    stride = draw(st.one_of(st.just((1, 1)), pairs(1, 3)))
    padding = draw(st.one_of(pairs(0, 3), st.just("same" if stride == (1, 1) else "valid")))
    mode = draw(st.sampled_from(["zeros"] * 5 + ["reflect", "replicate", "circular"]))
    return nn.Conv2d(
        channels, outputs, kernel, stride, padding, dilation, groups, draw(st.booleans()), mode
    )


@st.composite
def channel_mixer(draw, channels):
    """1x1 convolutions between layers that mix positions, as in Network in Network."""
    before = nn.Conv2d(channels, 5, 3, draw(pairs(1, 2)), 1)
    after = draw(st.one_of(conv(6), pool(6), pointwise(6)))
    return nn.Sequential(before, nn.Conv2d(5, 7, 1), nn.ReLU(), nn.Conv2d(7, 6, 1), after)


@st.composite
def pool(draw, channels):
    kernel, stride, ceil = draw(pairs(1, 3)), draw(pairs(1, 2)), draw(st.booleans())
    padding = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    if draw(st.booleans()):
        return nn.MaxPool2d(kernel, stride, padding, draw(pairs(1, 2)), ceil_mode=ceil)
    return nn.AvgPool2d(kernel, stride, padding, ceil, count_include_pad=draw(st.booleans()))


@st.composite
def pointwise(draw, channels):
    makers = [nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.ReLU6, nn.ELU, nn.Dropout]
    makers += [lambda: nn.ReLU(inplace=True), lambda: nn.PReLU(channels), lambda: nn.Softmax(1)]
    makers += [lambda: nn.BatchNorm2d(channels)] * 4
    return draw(st.sampled_from(makers))()


def _write_channels(x):
    x = x.clone()
    x[:, 0] = (x[:, -1] - 0.4) / 0.5
    x[:, :2] += 0.3
    return x


@st.composite
def rearrangement(draw, channels):
    (top, left), (down, across) = draw(pairs(0, 2)), draw(pairs(1, 2))
    pad = [*draw(pairs(-1, 2)), *draw(pairs(0, 2)), *draw(pairs(0, 1))]
    choices = {
        f"slice {top}::{down}, {left}:-1:{across}": lambda x: x[:, :, top::down, left:-1:across],
        f"pad {pad}": lambda x: functional.pad(x, pad, value=0.3),
        "write channels": _write_channels,
        "repeat": lambda x: x[:, :1].expand(-1, 3, -1, -1) + x[:, -1:].repeat(1, 3, 1, 1),
        "stack": lambda x: torch.stack([x.max(dim=1).values, x[:, 0], x.mean(1)], dim=1),
        "join zeros": lambda x: torch.cat([x.new_zeros(x.shape), x, torch.zeros_like(x)], 1),
        "mean image": lambda x: (
            x - torch.linspace(0, 1, x[0, 0].numel()).view(x.shape[2:]).to(x.device)
        ),
        "flip channels": lambda x: x.flip(1),
        "flip columns": lambda x: x.flip(3),
        "swap halves": lambda x: torch.cat(x.chunk(2, dim=1)[::-1], 1),
        "upsample": lambda x: functional.interpolate(x, scale_factor=2),
        "focus": lambda x: torch.cat([x[..., :-1:2, :-1:2], x[..., 1::2, 1::2]], 1),
        "norm channels": lambda x: functional.layer_norm(
            x.permute(0, 2, 3, 1), [channels], eps=0.1
        ).permute(0, 3, 1, 2),
    }
    name = draw(st.sampled_from(list(choices)))
    return Apply(name, choices[name])


def _add_in_place(x, first, second):
    branch = first(x)
    branch += second(x)
    return branch.relu_()


@st.composite
def branches(draw, channels):
    def same_size():
        kernel = draw(st.sampled_from([1, 3, (1, 5), (3, 1)]))
        return nn.Conv2d(
            channels, channels, kernel, padding="same", dilation=draw(st.integers(1, 2))
        )

    choices = {
        "residual": lambda x, a, b: x + b(a(x).relu()),
        "add in place": _add_in_place,
        "concatenate": lambda x, a, b: torch.cat([a(x), x, b(x)], 1),
        "gate": lambda x, a, b: a(x) * b(x).sigmoid(),
        "squeeze and excite": lambda x, a, b: a(x) * b(x).mean((2, 3), keepdim=True),
    }
    name = draw(st.sampled_from(list(choices)))
    return Apply(name, choices[name], same_size(), same_size())


@st.composite
def networks(draw):
    """A network in eval mode, and the shape (H, W, C) of its input."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    shape = (*draw(pairs(5, 30)), draw(st.sampled_from([1, 3])))
    maps, layers = torch.rand(2, shape[2], *shape[:2]), []
    for _ in range(draw(st.integers(2, 8))):
        kinds = [conv, conv, conv, channel_mixer, pool, pointwise, rearrangement, branches]
        kind = draw(st.sampled_from(kinds))
        layer = draw(kind(maps.shape[1])).eval()
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                nn.init.uniform_(values, 0.5, 1.5)
        try:
            with torch.no_grad():
                after = layer(maps.clone())
        except RuntimeError:  # it does not fit this map
            continue
        if 0 < after.numel() < 100_000 and after.isfinite().all():
            maps, layers = after, [*layers, layer]
    heads = {
        "average": lambda x: functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1),
        "mean": lambda x: x.mean((-1, -2)),
        "maximum": lambda x: x.amax((2, 3)),
        "flatten": lambda x: x.flatten(1),
        "reshape": lambda x: x.reshape(len(x), -1),
    }
    name = draw(st.sampled_from(list(heads)))
    head = nn.Linear(heads[name](maps).shape[1], 3)
    return nn.Sequential(*layers, Apply(name, heads[name]), head).eval(), shape
