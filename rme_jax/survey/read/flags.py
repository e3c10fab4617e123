"""The flags that name a log's columns, and the one error that asks for all that are still needed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rme_jax.errors import InputError
from rme_jax.survey.read.tables import Table, listed

NONE = "none"  # as --by, --device, --floor or --network: there is no such column


@dataclasses.dataclass(frozen=True)
class Flags:
    """Columns, by name or number, for where recognition is in doubt or wrong."""

    latitude: str | None = None
    longitude: str | None = None
    x: str | None = None
    y: str | None = None
    signal: str | None = None  # several, or a pattern, for one transmitter in each
    by: str | None = None
    device: str | None = None
    floor: str | None = None
    network: str | None = None
    building: str | None = None
    unit: str | None = None  # of the signal: one of `levels.UNITS`
    sheet: str | None = None
    where: tuple[str, ...] = ()  # COLUMN=VALUE

    def columns(self, table: Table, flag: str) -> list[str] | None:
        """The columns that a flag names, or None if it is not given."""
        named = getattr(self, flag)
        if not named:
            return None
        return [] if named.lower() == NONE and table.find(named) is None else table.pick(named, flag)

    def named(self) -> list[str]:
        """Names that must be in the header."""
        given = (self.latitude, self.longitude, self.x, self.y, self.signal, self.by, self.device, self.floor)
        return [name for names in given if names for name in (names, *names.split(",")) if not name.isdecimal()]


def conditions(where: str | Sequence[str] | Mapping[str, Any]) -> tuple[str, ...]:
    """`Flags.where`, from any of the ways to give it in Python."""
    if isinstance(where, Mapping):
        return tuple(f"{column}={value}" for column, value in where.items())
    return (where,) if isinstance(where, str) else tuple(where)


class Doubts(list[str]):
    """Everything that is missing or could be read two ways, so that the user need not try again and again."""

    def settle(self, table: Table) -> None:
        """Raise them all as one line."""
        if self and table.headed:
            raise InputError(f"{table.source}: {'; '.join(self)} (it has {listed(table.columns, 30)})")
        if self:
            first = listed((column[0].as_py() for column in table.cells.columns), 30)
            raise InputError(
                f"{table.source} has no header, so name its columns by number: {'; '.join(self)} (it begins {first})"
            )
