"""`rme ablate`: flags and printing."""

import argparse
import math
import time
from pathlib import Path

from rme_jax import runtime
from rme_jax.ablation.rows import GROUPS, all_rows, select
from rme_jax.errors import InputError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", type=Path, default=Path("runs/ablation"), help="default: %(default)s")
    parser.add_argument(
        "--data", action="extend", nargs="+", default=[], help="maps to score on, besides the validation maps"
    )
    parser.add_argument(
        "--rows", default="*", help=f"rows, patterns or groups ({', '.join(GROUPS)}), with commas (default: all)"
    )
    parser.add_argument("--base", default="unet", help="the model that most variations start from (default: unet)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="rows at a time, sharing the accelerator")
    parser.add_argument("--seeds", type=int, metavar="N", help="train each row N times, and give intervals over cities")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then save, stop and print what has finished")
    parser.add_argument("--list", action="store_true", help="list the rows in the order that they run, and stop")
    parser.add_argument("--table", action="store_true", help="print what has finished in --workdir, and train nothing")
    parser.epilog = "Set what all rows share with --config.KEY=VALUE, as in --config.train.steps=2000"
    parser.set_defaults(overrides=[])


def run(flags: argparse.Namespace) -> None:
    started, workdir = time.monotonic(), flags.workdir
    if flags.jobs < 1 or not flags.minutes > 0 or (flags.seeds is not None and flags.seeds < 1):
        raise InputError("--jobs, --seeds and --minutes must be above 0")
    models = [row.name for row in all_rows() if row.changes and not row.against]
    if flags.base not in models:
        raise InputError(f"--base is {flags.base!r}; choose from {', '.join(models)}")
    rows = select(all_rows(flags.base), [pattern.strip() for pattern in flags.rows.split(",")])
    if flags.list:
        for row in rows:
            changes = " ".join(
                f"{key}={value}" for key, value in (row.changes or {}).items() if value not in (None, ())
            )
            print(f"{row.name:<32}{row.group:<13}{changes}".rstrip())
        return

    from rme_jax.ablation.runner import run_rows
    from rme_jax.ablation.table import write_table

    failed = []
    if not flags.table:
        runtime.share_accelerator()
        runtime.keep_compiled_code()

        from rme_jax.ablation.prepare import make_plan
        from rme_jax.training.run import claim

        with claim(workdir), runtime.show_messages():
            plan = make_plan(workdir, flags.base, flags.overrides, flags.data, flags.seeds or 0)
            failed = run_rows(workdir, plan, rows, flags.jobs, 60 * flags.minutes - (time.monotonic() - started))
    print(write_table(workdir))
    print(f"the table, its LaTeX and JSON, and the validation curves are in {workdir}", flush=True)
    if failed:
        raise InputError(f"these rows failed, and the same command tries them again: {', '.join(failed)}")
