"""How many images each attack fools, with how many queries, and in what time."""

import time

import cases

import pixelaudit as pa

WITHIN = (100, 250, 500, 1000, 2000)


def measure(case, attack, seed, **options):
    """The time is that of the whole call: capture, self-check, search, verification and store."""
    started = time.perf_counter()
    model = pa.load_model(case.net, **case.preprocessing)
    result = pa.audit(model, case.images, case.labels, attack, seed=seed, progress=False, **options)
    seconds = (time.perf_counter() - started) / len(case.images)
    frame = result.to_frame()
    fooled = frame[frame.status == "fooled"]
    within = {
        cap: int((fooled.queries <= cap).sum()) for cap in WITHIN if cap < frame.queries.max()
    }
    print(
        f"{attack} seed {seed}: fooled {len(fooled)}/{len(frame)}, within {within}, "
        f"median {fooled.pixels.astype(float).median()} pixels, "
        f"{frame.queries.mean():.0f} queries, "
        f"{frame.gradients.mean():.0f} gradients, {seconds:.4f} s/image "
        f"({result.info.evaluator}, {result.info.precision})",
        flush=True,
    )
    return frame, seconds


if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("attacks", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--evaluator", default="auto")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    case = cases.load(arguments)
    for attack in arguments.attacks:
        for seed in arguments.seeds:
            measure(
                case, attack, seed, evaluator=arguments.evaluator, precision=arguments.precision
            )
