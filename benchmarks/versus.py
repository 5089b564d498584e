"""Times pixelaudit and a peer, one after the other, on the same network and images."""

import json
import subprocess
import sys
from pathlib import Path

import cases
import numpy as np
from strength import measure

OURS = {"torchattacks": "pixel", "sigma-zero": "pixel-grad:pixels=min"}
PEER_BUDGET = 40_400


def run_peer(arguments):
    command = [
        arguments.peer_python,
        Path(__file__).with_name("peer.py"),
        arguments.net,
        arguments.data,
        arguments.peer,
    ]
    command += ["--images", arguments.peer_images or arguments.images, "--device", arguments.device]
    command += ["--nets", arguments.nets] if arguments.nets else []
    return json.loads(subprocess.check_output(list(map(str, command)), stderr=sys.stderr))


if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("peer", choices=OURS)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("--peer-images", type=int, help="time the peer on only the first N")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    case = cases.load(arguments)
    frames, times = zip(
        *(measure(case, OURS[arguments.peer], seed) for seed in arguments.seeds), strict=True
    )

    peer = run_peer(arguments)
    count = len(peer["fooled"])
    seconds = peer["seconds"] / count
    print(
        f"{arguments.peer}: fooled {sum(peer['fooled'])}/{count}, "
        f"median {np.median(np.where(peer['fooled'], peer['pixels'], np.inf))} pixels, "
        f"{peer['queries'] / count:.0f} queries, {seconds:.2f} s/image"
    )
    if arguments.peer == "torchattacks" and count < len(case.images):
        # A few images can be harder than the rest. Over all of them it must spend its whole
        # budget on those that cannot be fooled; charge it nothing for the others.
        sturdy = np.mean(np.all([frame.status != "fooled" for frame in frames], axis=0))
        floor = sturdy * PEER_BUDGET * peer["seconds"] / peer["queries"]
        print(
            f"at that rate, all {len(case.images)} images would take it {floor:.1f} s/image or more"
        )
        seconds = floor
    print("times faster:", ", ".join(f"{seconds / ours:,.1f}" for ours in times))
