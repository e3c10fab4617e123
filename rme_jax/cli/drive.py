"""`rme drive`: a simulated drive test to try `rme predict` on."""

import argparse
from pathlib import Path

from rme_jax import runtime
from rme_jax.errors import InputError

_RADIO_CELLS, _SIDE = 3, 80


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of the command."""
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="where its four files go")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives another city (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace those files if they exist")


def run(flags: argparse.Namespace) -> None:
    """Simulate a city, drive through it, and print the command that maps it."""
    from rme_jax.data.simulator import Simulation, simulate
    from rme_jax.survey.simulated import FILES, SITES, write_drive_test

    survey, buildings, truth, sites = paths = [flags.out / name for name in (*FILES, SITES)]
    for path in paths:
        if path.exists() and not flags.overwrite:
            raise InputError(f"{path} exists: choose another --out, or pass --overwrite")
    runtime.keep_compiled_code()
    maps = simulate(Simulation(_RADIO_CELLS, _SIDE, _SIDE, seed=flags.seed))
    write_drive_test(flags.out, maps, flags.seed)
    out = flags.out / "coverage"
    print(f"to map it: rme predict {survey} --buildings={buildings} --sites={sites} --at={truth} --out={out}")
