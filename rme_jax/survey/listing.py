"""Give each site that the readings show its row of the user's list."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from affine import Affine

from rme_jax.survey.fit.evidence import Evidence
from rme_jax.survey.read.positions import moved
from rme_jax.survey.read.sites import Listed, SiteList

_REACH_M = 50_000.0  # farther away, a row with the same PCI is another site


def with_listed(
    groups: Sequence[tuple[str, np.ndarray]], evidence: Evidence, sites: SiteList, to_plane: Affine
) -> tuple[list[tuple[str, np.ndarray]], dict[tuple[int, str], Listed]]:
    """The groups under their listed names, and the rows by transmitter and name.

    An id that is used again has several rows, or several sites. The nearest go together.
    """
    owners, pairs = [int(evidence.transmitter[rows[0]]) for _, rows in groups], []
    for index, ((_, rows), owner) in enumerate(zip(groups, owners, strict=True)):
        strongest = np.median(evidence.level_xy[rows[np.argsort(-evidence.db[rows])[:5]]], axis=0)
        apart_m = np.hypot(*(moved(to_plane, sites.xy[sites.rows_of[owner]]) - strongest).T)
        pairs += [
            (m, index, row) for m, row in zip(apart_m, sites.rows_of[owner].tolist(), strict=True) if m < _REACH_M
        ]
    found: dict[int, Listed] = {}
    taken = set()
    for _, index, row in sorted(pairs):
        if index not in found and (owners[index], row) not in taken:
            found[index] = dataclasses.replace(sites[row], xy=moved(to_plane, sites.xy[[row]])[0])
            taken.add((owners[index], row))

    names = [found[index].name or name if index in found else name for index, (name, _) in enumerate(groups)]
    uses = collections.Counter(names)  # the sectors of a site may share its name
    names = [
        new if uses[new] == 1 or new == old else f"{new} ({old})" for new, (old, _) in zip(names, groups, strict=True)
    ]
    renamed = [(name, rows) for name, (_, rows) in zip(names, groups, strict=True)]
    return renamed, {(owners[index], names[index]): listed for index, listed in found.items()}
