"""Time a model beside RadioUNet's network, with no samples on 256x256 maps. It needs the `torch` extra.

    python -m benchmarks.radiounet_speed datasets/radiomapseer_dpm_256 --split=train --radiounet=PATH

PATH is a checkout of RonLevie/RadioUNet. Its two UNets run with random weights, on tensors that are ready; ours runs
all of `predict`. They take turns on the same cores, and the best round counts. The ratio is against
RadioUNet at its best batch size, as large batches slow it down.
"""

import argparse
import runpy
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rme_jax
from rme_jax import runtime
from rme_jax.data.sources import open_maps

MAPS, BATCHES, ROUNDS = 16, (1, 4, 16), 3


def main() -> None:
    """Print a Markdown table of milliseconds a map."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--split")
    parser.add_argument("--radiounet", type=Path, required=True)
    parser.add_argument("--model", default="radiomapseer")
    flags = parser.parse_args()
    runtime.keep_compiled_code()
    source, model = open_maps(flags.dataset, flags.split), rme_jax.load(flags.model)
    maps = source.read(np.arange(MAPS) % len(source))
    sys.modules["torchvision"] = types.SimpleNamespace(models=None)  # it imports that, and does not use it
    network = runpy.run_path(str(flags.radiounet / "lib" / "modules.py"))["RadioWNet"](phase="secondU").eval()
    images = torch.zeros(MAPS, 2, *maps.shape)
    images[:, 0] = torch.from_numpy(maps.building)
    images[np.arange(MAPS), 1, *maps.transmitter.astype(int).T] = 1

    def ours(rows: slice) -> Any:
        nothing = np.zeros_like(maps.building[rows])
        return model.predict(maps.db[rows], nothing, maps.building[rows], 1, maps.transmitter[rows], power_db=0)

    @torch.inference_mode()
    def theirs(rows: slice) -> Any:
        return network(images[rows])

    def milliseconds(predict: Callable[[slice], Any], batch: int) -> float:
        start = time.perf_counter()
        for first in range(0, MAPS, batch):
            predict(slice(first, first + batch))
        return 1e3 * (time.perf_counter() - start) / MAPS

    rounds = [[[milliseconds(each, batch) for each in (theirs, ours)] for batch in BATCHES] for _ in range(ROUNDS)]
    best = np.min(rounds, axis=0)
    print(f"| Maps in a call | RadioUNet | {flags.model} | Times as fast |\n|--:|--:|--:|--:|")
    for batch, (other, own) in zip(BATCHES, best, strict=True):
        print(f"| {batch} | {other:.0f} | {own:.0f} | {best[:, 0].min() / own:.1f} |")


if __name__ == "__main__":
    main()
