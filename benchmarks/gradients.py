"""Times a gradient attack beside torchattacks, foolbox and ART, in turns, in one process.

Every result is judged as an 8-bit image. The time is that of the whole job, which also checks the
clean images and the results (and, for us, starts up and saves every example).
"""

from statistics import median

import cases
import gradient_peers
import torch
from cases import now

import pixelaudit as pa

CONTESTS = {
    "fgsm": ("fgsm:eps={eps}", gradient_peers.fgsm),
    "pgd": ("pgd:eps={eps},steps={steps},stop=never", gradient_peers.pgd),
    "apgd": ("apgd:eps={eps}", gradient_peers.apgd),
    "min-l2": ("min-l2", gradient_peers.carlini),
}


def run_ours(case, attack, precision):
    started = now()
    model = pa.load_model(case.net, **case.preprocessing)
    result = pa.audit(model, case.images, case.labels, attack, precision=precision, progress=False)
    return now() - started, result.to_frame().l2.fillna(torch.inf).tolist(), result.info.precision


def run_peer(attack, model, images, labels, batch, is_minimal):
    def predict(floats):
        with torch.inference_mode():
            return torch.cat([model(part).argmax(1) for part in floats.split(batch)])

    started = now()
    predict(images)
    pairs = zip(images.split(batch), labels.split(batch), strict=True)
    changed = torch.cat([attack(*pair).detach() for pair in pairs])
    rounded = (changed * 255).round() / 255
    fooled = predict(rounded) != labels
    whole = now() - started
    sizes = (rounded - images).flatten(1).norm(dim=1).where(fooled, torch.inf)
    if is_minimal:
        floats = (changed - images).flatten(1).norm(dim=1).median()
        print(f"  as floats its median is {floats:.4f}; rounded, {int(fooled.sum())} still fool")
        # Untimed help for the peer: the shortest multiple of its change that survives rounding.
        for factor in 1.01 ** torch.arange(-10, 240):
            rounded = ((images + (changed - images) * factor).clamp(0, 1) * 255).round() / 255
            size = (rounded - images).flatten(1).norm(dim=1)
            if len(open_ := (size < sizes).nonzero()[:, 0]):
                wins = open_[predict(rounded[open_]) != labels[open_]]
                sizes[wins] = size[wins]
    return whole, sizes.tolist(), "float32"


def fastest_batch(model, images, labels, choices):
    """The size at which a plain gradient is cheapest."""
    attack, seconds = gradient_peers.fgsm(model, images, 0.1, 1)["torchattacks"], {}
    for size in 3 * [size for size in choices if size <= len(images)]:
        started = now()
        attack(images[:size], labels[:size])
        seconds[size] = min(seconds.get(size, torch.inf), (now() - started) / size)
    return min(seconds, key=seconds.get, default=len(images))


if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("contests", nargs="+", choices=CONTESTS)
    parser.add_argument("--levels", type=int, default=8, help="eps, in grey levels")
    parser.add_argument("--steps", type=int, default=10, help="for pgd")
    parser.add_argument("--turns", type=int, default=3, help="times are the median of this many")
    parser.add_argument("--batches", type=int, nargs="+", help="the peers get the fastest of these")
    parser.add_argument("--precisions", nargs="+", default=["auto"])
    arguments = parser.parse_args()
    case = cases.load(arguments)
    model = cases.Normalised(case.net, **case.preprocessing).to(arguments.device)
    model.requires_grad_(False)  # spares the peers gradients for the weights
    images = cases.as_floats(case.images).to(arguments.device)
    labels = torch.from_numpy(case.labels).to(arguments.device)
    usual = (32, 64, 128, 256) if images.shape[-1] < 64 else (2, 4, 8)
    batch = fastest_batch(model, images, labels, arguments.batches or usual)

    for contest in arguments.contests:
        text, peers = CONTESTS[contest]
        text = text.format(eps=f"{arguments.levels}/255", steps=arguments.steps)
        print(f"{text} on {len(images)} images; the peers' batch is {batch}", flush=True)
        attacks = peers(model, images, arguments.levels / 255, arguments.steps)
        turns = {}
        for _ in range(arguments.turns):
            for precision in arguments.precisions:
                turns.setdefault(f"ours, {precision}", []).append(run_ours(case, text, precision))
            for name, attack in attacks.items():
                torch.manual_seed(0)
                turn = run_peer(attack, model, images, labels, batch, contest == "min-l2")
                turns.setdefault(name, []).append(turn)
        times = {
            name: 1000 * median(turn[0] for turn in own) / len(images)
            for name, own in turns.items()
        }
        best = min(times[name] for name in attacks)
        for name, whole in times.items():
            *_, sizes, precision = turns[name][0]
            print(
                f"  {name} ({precision}): fooled {sum(size < torch.inf for size in sizes)}, "
                f"median L2 {median(sizes):.4f}; "
                f"{whole:.3f} ms an image ({best / whole:.2f}x)",
                flush=True,
            )
