"""The training loop."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rme_jax.config import checked, flatten, inherit, model_spec
from rme_jax.errors import InputError
from rme_jax.evaluation.leaks import describe_training_maps
from rme_jax.files import StrPath
from rme_jax.storage import checkpoints
from rme_jax.storage.metrics import read_metrics
from rme_jax.storage.saved import CHECKPOINTS, load_trained, save_adapter
from rme_jax.storage.shipped import shipped_name
from rme_jax.storage.weights import TrainedModel
from rme_jax.training import hosts, run
from rme_jax.training.datasets import open_datasets
from rme_jax.training.losses import Loss
from rme_jax.training.optimizer import make_optimizer
from rme_jax.training.report import LOSS_CURVE, PANELS, Report
from rme_jax.training.trackers import check_installed
from rme_jax.training.trainer import Trainer
from rme_jax.training.window import Window

_log = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: StrPath | None = None) -> Path:
    """Train a model in `workdir`, or resume the run that is there, and return the folder.

    SIGINT and SIGTERM save a checkpoint and then raise `KeyboardInterrupt`.
    """
    config = checked(config)
    workdir = Path(workdir).expanduser() if workdir else run.default_workdir(config)
    if config.data.more and not config.train.steps_per_call:  # all steps of a call are on one set of maps
        config.train.steps_per_call = 1
    source = _starting_model(config, workdir)
    if source:
        inherit(config, flatten(source.config.get("model", {})) | source.spec.config())
        if source.spec.transmitter_channel == "required" and not config.train.known_transmitter_share:
            config.train.known_transmitter_share = 1.0
    make_optimizer(config), Loss.from_config(model_spec(config), config.loss)  # fail before the data is read
    check_installed(config.tracking)
    data = open_datasets(config)
    with run.claim(workdir), ThreadPoolExecutor(1) as background:
        fingerprint = background.submit(data.fingerprint).result  # takes seconds on large data
        resumed = run.resume(workdir, config, fingerprint)
        if resumed and resumed.record["step"] == config.train.steps and (workdir / PANELS).exists():
            _save_adapter_if_any(config, workdir)  # a kill may have come just before it
            _log.info("%s has finished its %d steps; a larger train.steps continues it", workdir, config.train.steps)
            return workdir
        beginning = f"resuming from step {resumed.record['step']}" if resumed else "a new run"
        _log.info("%s: %s on %d maps; compiling", workdir, beginning, len(data.train))
        trainer = Trainer.create(config, data, resumed, source)
        _log.info(trainer.describe())
        model = TrainedModel(trainer.spec, {}, config.to_dict(), data=fingerprint())
        earlier = resumed.record if resumed else (source or model).record()
        entries = describe_training_maps(config.data.to_dict(), data.train, *data.more)
        trained_on = earlier["trained_on"] + [entry for entry in entries if entry not in earlier["trained_on"]]
        record = model.record() | {"builds_on": earlier["builds_on"], "trained_on": trained_on}
        every = config.train.keep_every
        kept = [*(resumed.kept if resumed else ()), *(range(every, config.train.steps + 1, every) if every else ())]
        with (
            contextlib.closing(trainer),
            Report(workdir, config, record, int(trainer.state.step)) as report,
            contextlib.closing(checkpoints.Writer(workdir / CHECKPOINTS, kept)) as writer,
        ):
            if source and not resumed:  # so that fine-tuning which only hurts leaves the starting weights as the best
                scores = trainer.validate(trainer.state)[0]
                report.write(0, scores)
                writer.save({**record, **scores, "step": 0}, trainer.snapshot())
            _run_steps(trainer, record, report, writer)
        _save_adapter_if_any(config, workdir)

    if scored := [row for row in read_metrics(workdir) if checkpoints.SCORE in row]:
        best = min(scored, key=lambda row: row[checkpoints.SCORE])
        _log.info("best validation RMSE: %.2f dB at step %d", best[checkpoints.SCORE], best["step"])
    _log.info("pictures: %s and %s", workdir / LOSS_CURVE, workdir / PANELS)
    return workdir


def _save_adapter_if_any(config: ConfigDict, workdir: Path) -> None:
    if config.lora.rank and hosts.is_first():
        save_adapter(workdir)


def _starting_model(config: ConfigDict, workdir: Path) -> TrainedModel | None:
    """What `init_from` names. A run that has begun stands in for it, so it need not be kept.

    It also settles the keys whose meaning a newer rme_jax could change, and a run that has begun keeps its own.
    """
    if not config.init_from:
        return None
    begun = load_trained(workdir) if checkpoints.saved_steps(workdir / CHECKPOINTS) else None
    earlier = flatten(begun.config) if begun else {}
    if config.train.freeze_batch_stats is None:
        config.train.freeze_batch_stats = earlier.get("train.freeze_batch_stats", True)
    if name := shipped_name(config.init_from):
        same = earlier.get("init_from", "").rpartition("-")[0] == config.init_from
        config.init_from = earlier["init_from"] if same else name
    if begun:
        return begun
    source = load_trained(config.init_from)
    if source.spec.name != config.model.name:
        name = source.spec.name
        raise InputError(
            f"init_from holds a {name} model, but model.name is {config.model.name}: add --config.model.name={name}"
        )
    return source


def _run_steps(trainer: Trainer, record: dict[str, Any], report: Report, writer: checkpoints.Writer) -> None:
    train = trainer.config.train
    window, saved_at, output = Window(train.batch_size, train.max_skipped_steps), time.monotonic(), None
    with _catch_signals() as interrupted:
        for train_step, span, work in window.timed(trainer.calls()):
            trainer.state, metrics = train_step(trainer.state, work)
            window.add(span, metrics)
            step = span.stop
            report.advance(step)
            writer.check()

            evaluating = step % train.eval_every == 0 or step == train.steps
            saving = evaluating or bool(train.keep_every and step % train.keep_every == 0)
            on_log_step, stopping = step % train.log_every == 0, False
            if saving or on_log_step or jax.process_count() == 1:  # agreeing costs hosts a round trip
                stopping = hosts.any_host(interrupted.is_set()) and step < train.steps
                saving |= hosts.any_host(time.monotonic() - saved_at > 60 * train.save_minutes) or stopping
            if not (saving or on_log_step):
                continue

            values, scores = window.close(), dict[str, float]()
            if evaluating:
                scores, output = trainer.validate(trainer.state)
                if not math.isfinite(scores[checkpoints.SCORE]):
                    raise InputError(f"the validation error is NaN at step {step}: {Window.ADVICE}")
            report.write(step, values | scores)
            if saving:
                writer.save({**record, **scores, "step": step}, trainer.snapshot())
                saved_at = time.monotonic()
            if stopping:
                writer.wait()
                _log.info("saved step %d: the same command resumes from it", step)
                raise KeyboardInterrupt
            if output and evaluating and step < train.steps:
                report.draw(trainer.validate.maps, output, final=False)
    report.draw(trainer.validate.maps, output or trainer.validate(trainer.state)[1], final=True)


@contextlib.contextmanager
def _catch_signals() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or a scheduler's SIGTERM into a request to save and stop. A second one acts at once."""
    caught = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def catch(number: int, frame: Any) -> None:
        caught.set()
        signal.signal(number, before[number])

    before = {int(number): signal.signal(number, catch) or signal.SIG_DFL for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
