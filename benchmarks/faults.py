"""`faults` against a plain loop at its best batch size and layout; or its interval's coverage."""

import argparse
import time
from itertools import product

import cases
import numpy as np
import torch
from scipy import stats

import pixelaudit as pa
from pixelaudit.metrics.rates import exact_interval
from pixelaudit.studies.faults.rates import mean_interval

COLOURS = {"hot": 1.0, "dead": 0.0}


def fastest_batches(model, image):
    """The batch size and memory format that score most images a second."""

    def seconds(size, layout):
        batch = image.repeat(size, 1, 1, 1).contiguous(memory_format=layout)
        model.to(memory_format=layout)(batch)
        started = cases.now()
        for _ in range(256 // size):
            model(batch)
        return cases.now() - started

    choices = product((8, 16, 32, 64, 128), (torch.contiguous_format, torch.channels_last))
    return min(choices, key=lambda choice: seconds(*choice))


def plain_loop(model, images, fault, size, layout):
    """For each image, how many placements of one pixel, row or column change the answer."""
    name, unit = fault.split("=")[0].split(":")
    _, _, height, width = images.shape
    rows = [slice(None)] if unit == "columns" else range(height)
    columns = [slice(None)] if unit == "rows" else range(width)
    places, counts = list(product(rows, columns)), []
    for image in images:
        answer, changed = model(image[None]).argmax(), 0
        for start in range(0, len(places), size):
            some = places[start : start + size]
            batch = image.repeat(len(some), 1, 1, 1).contiguous(memory_format=layout)
            for faulty, (row, column) in zip(batch, some, strict=True):
                faulty[:, row, column] = COLOURS[name]
            changed += int((model(batch).argmax(1) != answer).sum())
        counts.append(changed)
    return counts


def speed(arguments):
    case = cases.load(arguments)
    model = pa.load_model(case.net, **case.preprocessing, device=arguments.device)
    found, seconds = {}, {}
    for fault in arguments.faults:
        started = time.perf_counter()
        rates = pa.faults(model, case.images, case.labels, fault, trials="all", progress=False)
        seconds[fault], found[fault] = time.perf_counter() - started, rates.by_image().changed
    plain = cases.Normalised(case.net, **case.preprocessing).to(arguments.device)
    images = cases.as_floats(case.images).to(arguments.device)
    with torch.inference_mode():
        size, layout = fastest_batches(plain, images[0])
        plain.to(memory_format=layout)
        for fault in arguments.faults:
            started = cases.now()
            expected = plain_loop(plain, images, fault, size, layout)
            theirs, ours = cases.now() - started, seconds[fault]
            print(
                f"{fault}: {ours:.1f} s against {theirs:.1f} s ({size} a batch, {layout}), "
                f"{theirs / ours:.1f}x; {sum(expected):,} changes; "
                f"{'the same' if found[fault].tolist() == expected else 'OTHER'} counts",
                flush=True,
            )


def coverage(arguments):
    """Samples of images from a population, each with 256 random placements."""
    rng = np.random.default_rng(0)
    populations = {
        "none": np.zeros(1),
        "all at 0.01%": np.full(1, 1e-4),
        "1% of images at 90%": np.repeat([0.9, 0], [1, 99]),
        "the same, others at 0.5%": np.repeat([0.9, 0.005], [1, 99]),
        "beta(0.05, 5)": rng.beta(0.05, 5, 10**5),
        "uniform": rng.random(10**5),
        "half at 0, half at 1": np.arange(2.0),
    }
    for run in arguments.runs:
        for fault, own in pa.open_faults(run).by_image().groupby("fault"):
            populations[f"{fault} in {run}"] = own.rate.to_numpy()
    methods = {
        "ours": mean_interval,
        "t over images": lambda s: (
            s.mean() + stats.sem(s) * stats.t.ppf([0.025, 0.975], len(s) - 1)
        ),
        "pooled trials": lambda s: exact_interval(256 * s.sum(), 256 * len(s)),
    }
    for (name, shares), images in product(populations.items(), arguments.images):
        rng = np.random.default_rng(images)
        samples = rng.binomial(256, rng.choice(shares, (arguments.samples, images))) / 256
        facts = [f"no change in {np.mean(samples.sum(1) == 0):.0%}"]
        for method, interval in methods.items():
            low, high = np.array(list(map(interval, samples))).T
            facts.append(
                f"{method} {np.mean((low <= shares.mean()) & (shares.mean() <= high)):.1%}"
            )
        print(f"{name}, {images} images: {', '.join(facts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("speed", parents=[cases.parser("")], add_help=False)
    timing.add_argument("--faults", nargs="+", default=["hot:pixels=1"], help="hot or dead, of one")
    timing.set_defaults(run=speed)
    simulation = commands.add_parser("coverage")
    simulation.add_argument("runs", nargs="*", help="runs whose images are further populations")
    simulation.add_argument("--images", type=int, nargs="+", default=[10, 100, 1000])
    simulation.add_argument("--samples", type=int, default=500)
    simulation.set_defaults(run=coverage)
    arguments = parser.parse_args()
    arguments.run(arguments)
