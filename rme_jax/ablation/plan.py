"""What an ablation's folder holds: the plan that all rows share, and each row's run and scores."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rme_jax.errors import InputError
from rme_jax.files import atomic_write, migrate

_MIGRATIONS: list[Callable[[dict[str, Any]], dict[str, Any]]] = []
FORMAT_VERSION = len(_MIGRATIONS) + 1
PLAN, SCORES, LOG = "plan.json", "scores.json", "log.txt"


@dataclasses.dataclass(frozen=True)
class Plan:
    base: str  # the model that most variations start from
    settings: dict[str, Any]  # config keys that every row gets
    budget: str  # in words
    training: dict[str, str]  # fingerprints of the training and validation maps
    tests: list[dict[str, str]]  # label, path and fingerprint of each set of maps to score on
    seeds: int = 0  # runs of each row; 0 is one run, with no intervals

    @property
    def digest(self) -> str:
        """Scores count only if they carry this, so that the table never mixes budgets or test maps."""
        settings = {key: value for key, value in self.settings.items() if key not in ("data.path", "data.val_path")}
        identity = [settings, self.training, [test["fingerprint"] for test in self.tests]]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]

    def save(self, workdir: Path) -> None:
        write_record(workdir / PLAN, dataclasses.asdict(self))

    @classmethod
    def load(cls, workdir: Path) -> "Plan":
        record = _read_record(workdir / PLAN)
        if record is None:
            raise InputError(f"{workdir} holds no ablation that this version can read")
        return cls(**record)

    def scores(self, workdir: Path, row: str) -> dict[str, Any] | None:
        """What a row that has finished under this plan recorded."""
        record = _read_record(row_folder(workdir, row) / SCORES)
        usable = record and record["plan"] == self.digest and (not self.seeds or "by_city" in record)
        return record if usable else None


def row_folder(workdir: Path, row: str) -> Path:
    """An ordinary run's folder, if the row is trained."""
    return workdir / "rows" / row


def write_record(path: Path, record: dict[str, Any]) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_text())
        return migrate(record, record.pop("format_version", None), _MIGRATIONS)
    except (FileNotFoundError, ValueError):
        return None
