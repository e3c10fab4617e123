"""Spatial block cross-validation (Roberts et al., 2017) of the very estimator that draws the map."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from rme_jax import kriging
from rme_jax.survey.fit.grid_model import Joined
from rme_jax.survey.fit.layer import LayerFit, Site
from rme_jax.units import Z90

_FOLDS = 5
_BLOCKS, _BLOCK_M = 6, 250.0  # blocks along a site's length, and their largest side
_FEWEST = 8  # places; fewer cannot be cross-validated
_SCORED, _SCORED_BLOCKS = 400, 8  # each fold scores at most so many places, from at least so many of its blocks


@dataclasses.dataclass(frozen=True)
class Validation:
    """Errors in dB."""

    readings: int
    block_m: float
    rmse_db: float
    kriging_rmse_db: float  # of ordinary kriging
    model_rmse_db: float  # of the grid model alone, where it joined in
    inside_90: float  # the share of readings within their 90% interval


def validate(fit: LayerFit, sites: Sequence[Site]) -> tuple[Validation | None, list[Validation | None]]:
    """The errors of the best server's map, if the log shows that level, and of these sites' maps."""
    evidence = fit.evidence
    lengths = [np.ptp(np.quantile(site.xy, [0.02, 0.98], axis=0), axis=0).max() for site in sites or fit.largest(1)]
    block_m = float(max(min(np.median(lengths) / _BLOCKS, _BLOCK_M), 2 * evidence.square_m))
    block = np.floor((evidence.xy - evidence.xy.min(axis=0)) / block_m).astype(int)
    fold = block @ [1, 2] % _FOLDS  # a knight's move apart, so that no two blocks of a fold touch
    turn = np.random.default_rng(0).permutation(len(fold))[np.unique(block @ [1, 1 << 32], return_inverse=True)[1]]

    heard = np.flatnonzero(np.isfinite(evidence.best_db))
    targets = {index: (evidence.place[site.rows], site.xy, site.db) for index, site in enumerate(sites)}
    if fit.has_envelope or (len(fit.sites) == 1 and len(heard) < len(fold)):
        targets[-1] = np.arange(len(fold)), evidence.xy, evidence.best_db
    targets = {key: target for key, target in targets.items() if np.isfinite(target[2]).sum() >= _FEWEST}
    plain = {key: kriging.fit(xy[np.isfinite(db)], db[np.isfinite(db)]) for key, (_, xy, db) in targets.items()}
    errors = collections.defaultdict(list)
    for number in np.unique(fold) if len(np.unique(fold[heard])) > 1 else ():
        rest = fit.only(fold != number)
        again = {(site.transmitter, site.name): site for site in rest.sites}
        for key, (place, xy, db) in targets.items():
            kept, held = (fold[place] != number) & np.isfinite(db), np.flatnonzero(fold[place] == number)
            if not len(held) or kept.sum() < 3 or not rest.sites:
                continue
            if len(held) > _SCORED:  # take them from few blocks, as each block costs a linear system of its own
                enough = np.sort(turn[place[held]])[_SCORED]
                held = held[turn[place[held]] <= max(enough, np.unique(turn[place[held]])[:_SCORED_BLOCKS].max())]
                held = held[:: len(held) // _SCORED + 1]
            site = None if key < 0 else again[sites[key].transmitter, sites[key].name]
            estimate = rest.best(xy[held]) if site is None else site.predict(xy[held])
            alone = site.field.opinion.predict(xy[held])[0] if site and isinstance(site.field, Joined) else estimate.db
            kriged = dataclasses.replace(plain[key], xy=xy[kept], db=db[kept]).predict(xy[held])[0]
            found = np.stack([estimate.db, kriged, alone])
            # Where there was no service, any level below the weakest reading is right.
            missed = np.where(np.isnan(db[held]), np.maximum(found - evidence.weakest_db, 0), found - db[held])
            errors[key].append(np.vstack([missed, estimate.std_db]))

    def summed(key: int) -> Validation | None:
        if not errors[key]:
            return None
        found = np.hstack(errors[key])
        rmse_db, kriging_rmse_db, model_rmse_db = np.sqrt(np.mean(found[:3] ** 2, axis=1)).tolist()
        inside = float(np.mean(np.abs(found[0]) <= Z90 * found[3]))
        return Validation(found.shape[1], block_m, rmse_db, kriging_rmse_db, model_rmse_db, inside)

    return summed(-1), [summed(index) for index in range(len(sites))]
