"""`rme prepare`: build a dataset from RadioMapSeer."""

import argparse
import shlex
import signal
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the downloaded zip or its folder, whole or in part")
    parser.add_argument("--out", type=Path, help="a new folder (default: datasets/radiomapseer_<simulation>_<size>)")
    parser.add_argument("--simulation", default="DPM", help="a folder of gain/: DPM (default), IRT2, IRT4, carsDPM...")
    parser.add_argument("--size", type=int, default=64, help="cells on a side: 32, 64 (default), 128 or 256")
    frozen = parser.add_mutually_exclusive_group()
    frozen.add_argument(
        "--samples",
        type=_counts,
        metavar="MIN-MAX",
        help="freeze all splits but train with this many samples a map, such as 42-82 or 64",
    )
    frozen.add_argument(
        "--share", type=_shares, metavar="MIN-MAX", help="the same by share of free cells, such as 1%%-40%% or 0.01-0.4"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the frozen samples (default: 0)")


def run(flags: argparse.Namespace) -> None:
    from rme_jax.data.sampling import Sampling
    from rme_jax.data.sources import split_names
    from rme_jax.data.sources.prepare import prepare
    from rme_jax.data.tfds_builder import RadioMapSeerConfig

    sampling = None
    if flags.samples:
        sampling = Sampling(*flags.samples)
    elif flags.share:
        sampling = Sampling(min_share=flags.share[0], max_share=flags.share[1])
    config = RadioMapSeerConfig(simulation=flags.simulation, size=flags.size, sampling=sampling, seed=flags.seed)
    out = flags.out or Path("datasets") / f"radiomapseer_{config.name}"
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        findings = prepare(flags.source, out, config)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(*findings, sep="\n")
    names = split_names(out)
    split = "" if "test" in names or len(names) == 1 else f" --split={names[0]}"
    print(f"wrote {out}; score it with: rme eval --model=kriging --data={shlex.quote(str(out))}{split}")


def _counts(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    try:
        return int(low), int(high or low)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a count or a range such as 42-82, not {text!r}") from None


def _shares(text: str) -> tuple[float, float]:
    low, _, high = text.replace("%", "").partition("-")
    whole = 100 if "%" in text else 1
    try:
        return float(low) / whole, float(high or low) / whole
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a share or a range such as 1%-40%, not {text!r}") from None
