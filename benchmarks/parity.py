"""The size of the two known differences from the original, on pre-sampled maps. It needs the `torch` extra.

    python -m benchmarks.parity datasets/radiomapseer_dpm_64 --split=train --original=PATH

The original's `mae_cbam` first trains on the maps for a little while, since random weights hardly read positions.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import rme_jax
from benchmarks.speed_jobs import original_inputs, original_model
from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.sources import open_maps
from rme_jax.inference.estimator import Estimator
from rme_jax.storage.torch_names import from_torch, spec_from_torch
from rme_jax.storage.weights import TrainedModel
from rme_jax.units import Scale

MAPS = 200  # each with its own 42 to 123 samples


def main() -> None:
    """Print a Markdown table of differences in dB, over free cells."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--split")
    parser.add_argument("--original", type=Path, required=True, help="its checkout")
    parser.add_argument("--steps", type=int, default=400)
    flags = parser.parse_args()
    source = open_maps(flags.dataset, flags.split)
    numbers = np.arange(MAPS)
    maps = freeze_samples(source.read(numbers % len(source)), Sampling(42, 123), 0, numbers)
    complete, free, sparse = original_inputs(maps.db, maps.building, maps.sampled)

    torch.manual_seed(0)
    np.random.seed(0)  # the original draws its sample counts from this  # noqa: NPY002
    mae, linear = (original_model(flags.original, name, maps.shape[0]) for name in ("mae_cbam", "interpolation_unet"))
    optimizer = torch.optim.AdamW(mae.parameters(), 1e-3)
    for rows in torch.randint(len(maps), (flags.steps, 4)):
        mae.step((None, None, free[rows], complete[rows], "", None), optimizer, 42, 82, free_space_only=True)
    spec = spec_from_torch(mae.eval().config)
    ours = Estimator.of(TrainedModel(spec, from_torch(mae.state_dict(), spec), {}))

    @torch.no_grad()
    def report(label: str, model: Estimator, forward: Callable, output: int) -> None:
        pairs = zip(sparse.split(1), free.split(1), strict=True)
        theirs = np.array([forward(x, mask, 42, 82, pre_sampled=True)[output][0, 0].numpy() for x, mask in pairs])
        gap = np.abs(model.predict(maps.db, maps.sampled, maps.building).db - Scale().to_db(theirs))
        differ, rms = np.sum(gap > 0.01, axis=(1, 2)), np.sqrt(np.nanmean(gap**2))
        share = differ.sum() / np.isfinite(gap).sum()
        print(f"| {label} | {np.sum(differ > 0)} of {len(maps)} | {share:.1%} | {rms:.2g} | {np.nanmax(gap):.2g} |")

    print(
        "| Against the original's | Maps that differ by 0.01 dB | Cells | RMS dB | Largest dB |\n|---|--:|--:|--:|--:|"
    )
    report("`mae_cbam`", ours, mae, -1)
    with mock.patch("torch.argsort", functools.partial(torch.argsort, stable=True)):
        report("The same with a stable sort", ours, mae, -1)
    report("Linear interpolation", rme_jax.load("linear"), functools.partial(linear.model1.forward, method="linear"), 0)


if __name__ == "__main__":
    main()
