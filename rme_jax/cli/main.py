"""Pick the subcommand, and turn bad input into one line and a non-zero exit."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rme_jax import runtime
from rme_jax.errors import InputError

# Each has a module in this package with `add_flags(parser)` and `run(flags)`. Those modules import JAX and other
# slow libraries inside `run`, so that `--help` answers at once.
COMMANDS = {
    "train": ("train", "train a model, or resume its run"),
    "eval": ("eval", "score models and baselines on identical samples"),
    "export": ("export", "write a run's best weights as one small file"),
    "predict": ("predict", "turn a drive test into a coverage map"),
    "locate": ("locate", "place new scans from a survey of fingerprints"),
    "simulate": ("simulate", "write simulated radio maps"),
    "drive": ("drive", "write a simulated drive test to try `rme predict` on"),
    "prepare": ("prepare", "build a dataset from RadioMapSeer"),
    "import": ("import_run", "turn a model saved by the PyTorch original into a run"),
    "ablate": ("ablate", "train every model on equal data and steps, and compare them"),
}
_TAKE_MODELS = ("train", "eval", "export", "predict")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> None:
    """Run `rme` with these arguments, by default the process's own."""
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    top = _Parser(
        prog="rme",
        description=f"Radio map estimation in JAX.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="`rme COMMAND --help` lists its flags")
    name = top.parse_args(argv[:1]).command
    module, summary = COMMANDS[name]
    command = importlib.import_module(f"rme_jax.cli.{module}")
    parser = _Parser(prog=f"rme {name}", description=summary, allow_abbrev=False)
    command.add_flags(parser)
    if name in _TAKE_MODELS:
        summary = "a module that registers stages of your own; it may lie in this folder"
        parser.add_argument("--import", dest="modules", action="append", default=[], metavar="MODULE", help=summary)
    flags, unknown = parser.parse_known_args(argv[1:])
    # A command that takes `--config.key=value` says so with `parser.set_defaults(overrides=[])`.
    if "overrides" in flags:
        flags.overrides = unknown
    elif unknown:
        parser.error(f"unknown argument {unknown[0]}")
    for key, value in vars(flags).items():  # the shell leaves the ~ of --out=~/maps.npz as it is
        if isinstance(value, Path):
            setattr(flags, key, Path(os.path.expanduser(value)))  # noqa: PTH111 (Path.expanduser may raise)
    runtime.silence_orbax()
    try:
        for module in vars(flags).pop("modules", ()):
            _import(module)
        command.run(flags)
    except (InputError, OSError) as error:
        sys.exit(f"rme {name}: {error}")
    except KeyboardInterrupt:
        print(f"rme {name}: interrupted", file=sys.stderr)
        sys.exit(130)


def _import(module: str) -> None:
    sys.path.append(str(Path.cwd()))  # last, so that no file there hides an installed package
    try:
        importlib.import_module(module)
    except Exception as error:
        raise InputError(f"--import={module} failed: {type(error).__name__}: {error}".splitlines()[0]) from error
