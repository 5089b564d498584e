"""Runs one peer, in the peers' environment, and prints what it did as JSON."""

import json
import time

import cases
import numpy as np
import torch


def torchattacks(model, images, labels):
    from torchattacks import OnePixel

    return OnePixel(model, pixels=1, steps=100, popsize=400)(images, labels)


def sigma_zero(model, images, labels):
    from adv_lib.attacks.sigma_zero import sigma_zero

    return sigma_zero(model.requires_grad_(False), images, labels)


PEERS = {"torchattacks": torchattacks, "sigma-zero": sigma_zero}

if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("peer", choices=PEERS)
    arguments = parser.parse_args()
    case = cases.load(arguments)
    model = cases.Normalised(case.net, **case.preprocessing).to(arguments.device)
    images = cases.as_floats(case.images).to(arguments.device)
    labels = torch.from_numpy(case.labels).to(arguments.device)
    batches = []
    model.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 - torchattacks draws from the global generator

    started = time.perf_counter()
    changed = PEERS[arguments.peer](model, images, labels).detach()
    seconds, queries = time.perf_counter() - started, sum(batches)
    # The peer is judged on its own floats, which is kinder to it than 8 bits would be.
    fooled = model(changed).argmax(1) != labels
    pixels = (changed != images).any(1).flatten(1).sum(1)
    print(
        json.dumps(
            {
                "seconds": seconds,
                "queries": queries,
                "fooled": fooled.tolist(),
                "pixels": pixels.tolist(),
            }
        )
    )
