"""Time rme_jax beside the PyTorch original, in one run.

    python -m benchmarks.speed --original=PATH [--rows cpu growth train:unet:batch=64] [--json speed.json]

Contenders get ready at the same time, each in its own process, and are then timed in turn, the best of a few rounds
counting. A row is WORK:MODEL[:batch=N][:side=N][:samples=LOW-HIGH], or one of the groups cpu, gpu and growth. WORK is

    train     optimiser steps, samples drawn afresh
    predict   pre-sampled maps; MODEL may also be nearest, linear, cubic, or pretrained (beside their mae_cbam)
    latency   one pre-sampled map on one core
    restart   a whole run of eval.py that finds its compiled code on disk (ms a run)

Times are milliseconds a map. A ratio is against the original's best time in the same precision: for bfloat16, under
autocast. On a CPU it also runs with a heap that keeps freed memory, as our commands' does, since page faults otherwise
take up to two thirds of its time. Peak memory is the whole process's on a CPU, and the allocator's on a GPU. Start-up
runs from building the model to its first result, and is nearly all compilation. Runs on Linux.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.speed_jobs import AUTOCAST, COMPILED, KEPT_HEAP, ORIGINAL, serve
from benchmarks.speed_rows import GROUPS, Row

_ROUND_LIMIT_S = 600


class Contender:
    """The process that runs one side of a row."""

    def __init__(self, row: Row, name: str, flags: argparse.Namespace, scratch: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(
            target=serve, args=(far_end, row, name, flags, Path(tempfile.mkdtemp(dir=scratch)))
        )
        self._process.start()
        far_end.close()
        self.results: dict[str, Any] = {}

    def collect(self, seconds: float) -> None:
        try:
            self.results |= self._pipe.recv() if self._pipe.poll(max(seconds, 0)) else {"error": "out of time"}
        except (EOFError, ConnectionError):
            self.results["error"] = "its process died"
        if "error" in self.results:
            self._process.kill()

    def time_round(self) -> None:
        if "error" not in self.results:
            with contextlib.suppress(ConnectionError):  # `collect` reports it
                self._pipe.send(True)
            self.collect(_ROUND_LIMIT_S)

    def stop(self) -> None:
        """Let it end by itself, which frees its memory."""
        with contextlib.suppress(ConnectionError):
            self._pipe.send(False)


def format_row(row: Row, results: dict[str, dict[str, Any]], columns: list[str], rivals: dict[str, list[str]]) -> str:
    """A line of a Markdown table."""

    def each(key: str, style: str) -> list[str]:
        return [format(results[name][key], style) if key in results.get(name, {}) else "-" for name in columns]

    def ratio(dtype: str) -> str:
        times = [results[name]["ms"] for name in rivals[dtype] if "ms" in results.get(name, {})]
        return f"{min(times) / results[dtype]['ms']:.2f}" if times and "ms" in results[dtype] else "-"

    cells = [
        row.name,
        *each("ms", ".5g"),
        *map(ratio, rivals),
        " / ".join(each("peak_mb", ".0f")),
        " / ".join(each("start_s", ".1f")),
    ]
    failures = (f"\n  {name} failed: {result['error']}" for name, result in results.items() if "error" in result)
    return f"| {' | '.join(cells)} |{''.join(failures)}"


def rivals_of(flags: argparse.Namespace) -> dict[str, list[str]]:
    """For each of our precisions, the original's contenders that compute in it."""
    plain = [ORIGINAL, KEPT_HEAP] if flags.device == "cpu" else [ORIGINAL]
    rivals = {dtype: plain if dtype == "float32" else [AUTOCAST] for dtype in flags.dtype}
    rivals[flags.dtype[-1]] += [COMPILED] * flags.compile
    return rivals if flags.original else {}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", type=Path, help="its checkout; without one, only rme_jax is timed")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="gpu" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--rows", nargs="+", help="default: the group named like the device")
    parser.add_argument("--dtype", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    parser.add_argument("--compile", action="store_true", help="add torch.compile, in the last --dtype")
    parser.add_argument("--data", help="a maps file to time on, instead of made-up maps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the shortest round")
    parser.add_argument("--ready_seconds", type=float, default=600, help="drop a contender that takes longer to start")
    parser.add_argument("--together", type=int, help="rows that get ready at once (default: all on a GPU, 1 on a CPU)")
    parser.add_argument("--json", type=Path, help="rewritten after each row")
    flags = parser.parse_args()
    if flags.original and not (flags.original / "models" / "mae_cbam.py").is_file():
        parser.error(f"{flags.original} is not a checkout of GeoAICenter/RadioMapEstimation")
    try:
        flags.rows = [Row.parse(name) for given in flags.rows or [flags.device] for name in GROUPS.get(given, [given])]
    except (ValueError, TypeError) as error:
        parser.error(f"a row is WORK:MODEL[:KEY=N...] or one of {', '.join(GROUPS)} ({error})")
    return flags


def main() -> None:
    flags = parse_flags()
    rivals = rivals_of(flags)
    columns = [name for names in rivals.values() for name in names] + flags.dtype
    ratios = (f"times as fast in {dtype}" for dtype in rivals)
    headings = ["row", *(f"{name} ms" for name in columns), *ratios, "peak MB", "start-up s"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    report = {"format_version": 1, "device": flags.device, "cores": len(os.sched_getaffinity(0)), "rows": {}}
    together = flags.together or (len(flags.rows) if flags.device == "gpu" else 1)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for first in range(0, len(flags.rows), together):
                deadline = time.monotonic() + flags.ready_seconds
                wave = {
                    row: {
                        name: Contender(row, name, flags, scratch) for name in (flags.dtype if row.alone else columns)
                    }
                    for row in dict.fromkeys(flags.rows[first : first + together])
                }
                everyone = [contender for contenders in wave.values() for contender in contenders.values()]
                for contender in everyone:
                    contender.collect(deadline - time.monotonic())
                for row, contenders in wave.items():
                    for contender in list(contenders.values()) * flags.rounds:
                        contender.time_round()
                    report["rows"][row.name] = {name: contender.results for name, contender in contenders.items()}
                    print(format_row(row, report["rows"][row.name], columns, rivals), flush=True)
                    if flags.json:
                        flags.json.write_text(json.dumps(report, indent=2) + "\n")
                for contender in everyone:
                    contender.stop()
                for process in multiprocessing.active_children():
                    process.join(10)
        finally:
            for process in multiprocessing.active_children():
                process.kill()


if __name__ == "__main__":
    main()
