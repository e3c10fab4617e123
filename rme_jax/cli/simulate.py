"""`rme simulate`."""

import argparse
from pathlib import Path

from rme_jax.errors import InputError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the maps file to write (.npz)")
    parser.add_argument("--maps", type=int, default=256, help="how many; eight share a city (default: 256)")
    parser.add_argument("--size", type=_size, default=(64, 64), help="cells a side, or HEIGHTxWIDTH (default: 64)")
    parser.add_argument("--cell_m", type=float, default=4.0, help="the side of a cell in metres (default: 4)")
    parser.add_argument(
        "--scenario",
        default="street",
        help="street: one antenna at street level (default); dpm: the same with RadioMapSeer's sharp shadows; "
        "field: masts, sectors, fading, routes; mixed: street and field; broad: dpm, summed and noisy maps, and field; "
        "walls: dpm with RadioMapSeer's wall pixels, at --cell_m=1",
    )
    parser.add_argument("--buildings", default="", help="RadioMapSeer, to use the real cities of its training split")
    parser.add_argument("--leave_out", type=_numbers, default=(), metavar="CITIES", help="of those, such as 49,70")
    parser.add_argument("--fine_building", action="store_true", help="keep the finer mask that was traced")
    parser.add_argument(
        "--seed", type=int, default=100, help="default: 100; training simulates with 0, the shipped weights with 1 to 6"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and (width or height).isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64 or 48x80")
    return int(height), int(width or height)


def _numbers(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    if not all(map(str.isdecimal, parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of cities such as 49,70")
    return tuple(map(int, parts))


def run(flags: argparse.Namespace) -> None:
    """Simulate, or read the cache, and write the maps file."""
    if flags.out.exists() and not flags.overwrite:
        raise InputError(f"{flags.out} exists: choose another --out, or pass --overwrite")

    from rme_jax.data.maps_file import save_maps
    from rme_jax.data.simulator import Simulation, simulate
    from rme_jax.runtime import keep_compiled_code

    keep_compiled_code()
    height, width = flags.size
    names = ("cell_m", "scenario", "seed", "buildings", "leave_out", "fine_building")
    save_maps(flags.out, simulate(Simulation(flags.maps, height, width, **{key: vars(flags)[key] for key in names})))
    print(f"{flags.maps} maps of {height}x{width} cells: {flags.out}")
