"""How a run scales: with workers, with images, and with outcomes in its store."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import pixelaudit as pa
from pixelaudit.data import open_data
from pixelaudit.engine.cluster.session import private_cluster
from pixelaudit.store.writer import RunWriter


def workers(arguments: argparse.Namespace, folder: Path) -> None:
    """A head and two one-core nodes on the loopback. Times include each actor's start-up."""
    torch.set_num_threads(1)
    model, seconds, found = pa.load_model(arguments.model), [], []
    job = {"attacks": arguments.attack, "limit": arguments.images, "precision": "float32"}
    with private_cluster():
        from ray.cluster_utils import Cluster

        nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1)
            for count in (1, 2):
                started, cpu = time.perf_counter(), time.process_time()
                result = pa.audit(
                    model, arguments.data, **job, ray=nodes.address, workers=count, progress=False
                )
                seconds.append(time.perf_counter() - started)
                found.append([(o.status, o.queries, o.changes) for o in result.outcomes])
                cpu = time.process_time() - cpu
                print(f"{count}: {seconds[-1]:.1f} s, of which the driver works {cpu:.1f} s")
        finally:
            nodes.shutdown()
    print(f"{seconds[0] / seconds[1]:.2f}x; the same outcomes: {found[0] == found[1]}")


def growth(arguments: argparse.Namespace, folder: Path) -> None:
    """The whole command, with its report."""
    for images in (arguments.images, 10 * arguments.images):
        command = [sys.executable, "-m", "pixelaudit", "run", arguments.model, arguments.data]
        command += ["--limit", str(images), "--out", str(out := folder / str(images))]
        command += [word for attack in arguments.attack for word in ("-a", attack)]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        seconds, started = time.perf_counter() - started, time.perf_counter()
        size = pa.open_run(out).report().stat().st_size
        print(
            f"{images:,} images: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MB; its report: "
            f"{size / 1e6:.1f} MB in {time.perf_counter() - started:.1f} s"
        )


def store(arguments: argparse.Namespace, folder: Path) -> None:
    """Copies of real outcomes go to one writer, as workers would send them."""
    dataset = open_data(arguments.data)
    job = {"attacks": arguments.attack, "out": folder, "limit": 20, "progress": False}
    result = pa.audit(arguments.model, dataset, **job)
    real, attacks = result.outcomes, len(result.store.attacks)
    by_image = [real[place::20] for place in range(20)]
    with closing(RunWriter(folder)) as writer:
        writer.begin([], {}, images=arguments.images + 20)
        started = time.perf_counter()
        for first in range(0, arguments.images, 20):
            shard = [
                replace(outcome, sample=replace(outcome.sample, index=len(dataset) + first + place))
                for place, outcomes in enumerate(by_image)
                for outcome in outcomes
            ]
            writer.add(shard, {})
        seconds = time.perf_counter() - started
    count, share = arguments.images * attacks, np.mean([bool(o.examples) for o in real])
    print(f"writing {count:,} outcomes, {share:.0%} fooled: {count / seconds:,.0f} a second")
    for name in ("summary", "to_frame", "report"):
        started = time.perf_counter()
        getattr(pa.open_run(folder), name)()
        print(f"{name}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (workers, growth, store)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("attack", nargs="+")
    parser.add_argument("--images", type=int, default=1000)
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        measures[given.measure](given, Path(scratch))
