"""One-pixel queries a second under `de`, against the plain module at its best batch size."""

import argparse
import runpy
import time

import cases
import numpy as np
import torch

import pixelaudit as pa


def build(name, nets):
    """Speed does not depend on the weights, so ImageNet networks get random ones."""
    library, _, model = name.partition(":")
    if library == "timm":
        import timm

        return timm.create_model(model), 299 if "inception" in name else 224
    if library == "torchvision":
        from torchvision.models import get_model

        options = {"init_weights": False} if "inception" in name else {}
        return get_model(model, **options), 299 if options else 224
    return runpy.run_path(nets)[name](), 32


def plain_rate(net, side, device, seconds):
    model, rates = cases.Normalised(net, **cases.IMAGENET_INPUT).to(device), []
    sizes = (16, 32, 64, 128, 400) if side == 32 else (2, 4, 8)
    for size in sizes if device == "cpu" else (32 * sizes[-1] // 4,):
        images, done = torch.rand(size, 3, side, side, device=device), 0
        with torch.inference_mode():
            model(images).cpu()
            started = time.perf_counter()
            while time.perf_counter() - started < seconds / len(sizes):
                done += len(model(images).cpu())
        rates.append(done / (time.perf_counter() - started))
    return max(rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="nin, resnet20, timm:NAME or torchvision:NAME")
    parser.add_argument("--nets", help="the file that defines nin and resnet20")
    parser.add_argument("--queries", type=int, default=40_400)
    parser.add_argument("--images", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=4, help="for timing the plain module")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    for name in arguments.names:
        net, side = build(name, arguments.nets)
        plain = plain_rate(net, side, arguments.device, arguments.seconds)
        images = np.random.default_rng(0).integers(
            256, size=(arguments.images, side, side, 3), dtype=np.uint8
        )
        model = pa.load_model(net, **cases.IMAGENET_INPUT)
        whole, start_up = (
            pa.audit(
                model, images, attacks=f"de:stop=never,queries={queries}",
                precision=arguments.precision, progress=False,
            ).info
            for queries in (arguments.queries, 1)
        )  # fmt: skip
        queries = arguments.images * arguments.queries
        ours, steady = queries / whole.seconds, queries / (whole.seconds - start_up.seconds)
        print(
            f"{name}: {ours:,.0f} against {plain:,.1f} queries/s, {ours / plain:.2f}x; "
            f"{steady / plain:.2f}x after {start_up.seconds:.1f} s of start-up "
            f"({whole.evaluator}, {whole.precision})",
            flush=True,
        )
