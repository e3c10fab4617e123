"""A model that predicts on a grid, such as `pretrained`, as a second opinion where buildings explain the readings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float

from rme_jax import kriging
from rme_jax.data.reduce import reduce_mask
from rme_jax.ops.threads import map_on_threads
from rme_jax.survey.fit.field import Field
from rme_jax.survey.grid import Buildings, Grid, bounds_of
from rme_jax.survey.places import means

DRIFT_M = 20.0  # a fix this far inside a building is GPS drift; a deeper one is indoors, or the footprint is wrong
_SHOWN = 128  # readings that the model is given; kriging its residuals uses all
_FEWEST, _MOST = 12, 512  # places; with more, the model adds nothing to the readings
_CELLS_M, _SIDES = (2.0, 4.0, 8.0, 16.0), (64, 128, 192, 256)  # what models train on; each side is compiled anew
_FOLDS = 4
_MASTS, _RAY_STEPS = 96, 24  # in each round of `walls_explain`: positions tried, and points along each path
_CHANCE = 20.0  # the log-likelihood ratio, doubled, that a search for masts can find in noise
_EXPLAINED = 0.5  # of the variance that distance leaves, walls must explain this much


@runtime_checkable
class Model(Protocol):
    """What a survey needs of `rme_jax.load(...)`."""

    def predict(self, db: Any, sampled: Any, building: Any, cell_m: Any = None, transmitter: Any = None) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Opinion:
    """The model's map, which has the nearest outdoor level in buildings, and its kriged residuals."""

    grid: Grid
    db: Float[np.ndarray, "height width"]
    std_db: Float[np.ndarray, "height width"]
    residuals: kriging.Kriging
    transmitter: Float[np.ndarray, "2"] | None

    def predict(self, xy: Float[np.ndarray, "places 2"]) -> tuple[np.ndarray, np.ndarray]:
        """The level, and the variance of a new reading."""
        residual, std_db = self.residuals.predict(xy)
        return self.grid.interpolate(self.db, xy) + residual, self.grid.interpolate(self.std_db, xy) ** 2 + std_db**2


class Trial(NamedTuple):
    """The level and the variance that each estimator gave for readings that it was not shown."""

    xy: Float[np.ndarray, "places 2"]
    db: Float[np.ndarray, "places"]
    own: Float[np.ndarray, "places 2"]  # the path-loss fit's
    theirs: Float[np.ndarray, "places 2"]  # the model's

    def at(self, xy: Float[np.ndarray, "some 2"]) -> "Trial":
        """Only the readings at these places."""
        kept = np.isin(self.xy @ [1, 1j], xy @ [1, 1j])
        return Trial(*(column[kept] for column in self))

    def blend(self) -> tuple[float, float]:
        """The model's weight, and a factor on the variance."""
        # Least squares, with a prior of one half that weighs as much as two readings.
        (apart, wider), missed = (self.theirs - self.own).T, self.db - self.own[:, 0]
        prior = 2 * np.mean(missed**2) + 1e-9
        weight = float(np.clip((apart @ missed + prior / 2) / (apart @ apart + prior), 0, 1))
        squared = (missed - weight * apart) ** 2 / (self.own[:, 1] + weight * wider)
        return weight, float((squared.sum() + 8) / (len(squared) + 8))


@dataclasses.dataclass(frozen=True)
class Joined:
    """The path-loss fit and the model, weighted by their errors on held-out readings."""

    field: Field
    opinion: Opinion
    trial: Trial

    @property
    def weight(self) -> float:
        """That of the model."""
        return self.trial.blend()[0]

    @property
    def transmitter(self) -> Float[np.ndarray, "2"] | None:
        """Where the more trusted one puts it, in metres."""
        trusted = self.weight > 0.5 and self.opinion.transmitter is not None
        return self.opinion.transmitter if trusted else self.field.transmitter

    def predict(self, xy: Float[np.ndarray, "places 2"]) -> tuple[np.ndarray, np.ndarray]:
        """As `Field.predict`. Off the model's grid, its weight fades out."""
        grid = self.opinion.grid
        outside_m = np.abs(xy - np.clip(xy, grid.bounds[:2], grid.bounds[2:])).max(axis=1)
        say = np.clip(1 - outside_m / (8 * grid.cell_m), 0, 1)
        (db, variance), (other, spread) = self.field.predict(xy), self.opinion.predict(xy)
        weight, scale = self.trial.blend()
        return db + weight * say * (other - db), (variance + weight * say * (spread - variance)) * scale**say


@dataclasses.dataclass(frozen=True)
class GridModel:
    """`load` is called when the model is first needed. It is asked `always`, or only where walls explain the levels."""

    load: Callable[[], Model]
    buildings: Buildings | None
    always: bool

    @functools.cached_property
    def _model(self) -> Model:
        return self.load()

    def join(
        self,
        fit: Callable[..., Field],
        xy: Float[np.ndarray, "places 2"],
        db: Float[np.ndarray, "places"],
        censored: Bool[np.ndarray, "places"],
        mast: Float[np.ndarray, "2"] | None,
        lone: bool,
        whole: Field | Joined | None,
    ) -> Field | Joined:
        """The field that `fit` gives, blended with the model's map where that is likely to help.

        `walls_explain` is quick, but rejects many maps that the model would improve. So a layer's only site (`lone`)
        skips that test, if its positions are exact enough that none lies in a building.

        `whole` is a fit to these readings and more. Its trial spares the model four of its five maps, and its grid
        another compilation.
        """
        field, heard = fit(xy, db, censored), np.flatnonzero(~censored)
        grid = whole.opinion.grid if isinstance(whole, Joined) else _grid_for(xy[heard])
        if grid is None or len(heard) < _FEWEST or (not self.always and (self.buildings is None or len(heard) > _MOST)):
            return field
        building = np.zeros(grid.shape, bool) if self.buildings is None else self.buildings.mask(grid)
        asked = self.always or (lone and building.any() and not building[grid.cells(xy[heard])].any())
        if building.all() or not (asked or walls_explain(grid, building, xy[heard], db[heard]) > _EXPLAINED):
            return field

        reads = getattr(self._model, "reads", ())  # loads the model once, before the threads ask it
        if self.buildings is not None and "fine_building" in reads:
            factor = 4 if grid.shape[0] <= 128 else 2
            side = grid.shape[0] * factor
            building = self.buildings.mask(Grid(grid.west, grid.north, grid.cell_m / factor, (side, side)))
        ask = functools.partial(self._ask, grid, building, mast)
        if isinstance(whole, Joined) and len((trial := whole.trial.at(xy[heard])).db) >= _FEWEST / 2:
            return Joined(field, ask(xy[heard], db[heard]), trial)
        fold = np.full(len(db), -1)
        fold[heard] = np.random.default_rng(0).permutation(len(heard)) % _FOLDS
        folds = [fold == number for number in range(_FOLDS)]
        shown = [heard, *(~held & ~censored for held in folds)]
        opinion, *others = map_on_threads(lambda rows: ask(xy[rows], db[rows]), shown, building.size)
        own, theirs = np.zeros((2, 2, len(db)))
        for held, other in zip(folds, others, strict=True):
            own[:, held] = fit(xy[~held], db[~held], censored[~held]).predict(xy[held])
            theirs[:, held] = other.predict(xy[held])
        return Joined(field, opinion, Trial(xy[heard], db[heard], own.T[heard], theirs.T[heard]))

    def _ask(
        self, grid: Grid, building: np.ndarray, mast: np.ndarray | None, xy: np.ndarray, db: np.ndarray
    ) -> Opinion:
        """The model's map from these readings. `building` may be finer than the grid."""
        from scipy import ndimage

        built = reduce_mask(building[None], len(building) // grid.shape[0])[0]
        depth, nearest = ndimage.distance_transform_edt(built, return_indices=True)
        outdoors, cells = np.ravel_multi_index(tuple(nearest), grid.shape), grid.cells(xy)
        shallow = np.flatnonzero(depth[cells] <= max(DRIFT_M / grid.cell_m + 0.5, depth[cells].min()))
        shown = shallow[kriging.subsets(xy[shallow], _SHOWN * 5 // 8, 1, xy[db.argmax()])[0]]
        filled, group = np.unique(outdoors[cells][shown], return_inverse=True)
        raster = np.full(grid.shape, np.nan)
        raster.flat[filled] = means(group, db[shown]) - np.median(db) - 100  # amid the levels that models know
        given = (
            {}
            if mast is None or "transmitter" not in getattr(self._model, "reads", ["transmitter"])
            else {"transmitter": grid.coordinates(mast)}
        )
        out = self._model.predict(raster, np.isfinite(raster), building, cell_m=grid.cell_m, **given)
        level = out.db.ravel()[outdoors].astype(float)
        std_db = np.zeros(grid.shape) if out.std_db is None else out.std_db.ravel()[outdoors].astype(float)
        residuals = kriging.fit(xy, db - grid.interpolate(level, xy), prior_std_db=2.0)
        found = None if out.transmitter is None else grid.positions(np.asarray(out.transmitter, float))
        return Opinion(grid, level, std_db, residuals, found if mast is None else mast)


def _grid_for(xy: Float[np.ndarray, "places 2"]) -> Grid | None:
    """The smallest square round the readings that a model can take, or None for a room or a county."""
    length_m = float(np.ptp(xy, axis=0).max())
    for side, cell_m in sorted(
        ((side, cell_m) for side in _SIDES for cell_m in _CELLS_M),
        key=lambda pair: (pair[1] > 4, pair[0] * pair[1], pair[0]),
    ):
        if 30 < length_m < (side - 2) * cell_m:
            return Grid.covering(bounds_of(xy), cell_m).padded(side)
    return None


def walls_explain(grid: Grid, building: Bool[np.ndarray, "height width"], xy: np.ndarray, db: np.ndarray) -> float:
    """How much of the variance left by distance is explained by obstruction, less what chance would explain.

    Two regressions are compared: on log distance alone, and also on NLOS and the length of the path through buildings.
    Each gets its best mast from a random search that narrows in three rounds.
    """
    chosen = kriging.subsets(xy, 48, 1, xy[db.argmax()])[0]
    cells, level = grid.coordinates(xy[chosen]).astype(np.float32), db[chosen] - db[chosen].mean()
    rng, along = np.random.default_rng(0), (np.arange(_RAY_STEPS, dtype=np.float32)[:, None] + 0.5) / _RAY_STEPS

    def built(points: np.ndarray) -> np.ndarray:
        rows, columns = (points[..., axis].astype(np.int32) for axis in (0, 1))
        return building.take(rows * grid.shape[1] + columns)

    centres, spread, left = cells[np.argsort(-level)[:3]], np.sqrt(cells.var(axis=0).sum()) / 3, np.full(2, np.inf)
    for _ in range(3):
        masts = (centres[np.arange(_MASTS) % len(centres)] + rng.normal(0, spread, (_MASTS, 2))).clip(
            0, grid.shape[0] - 1
        )
        masts = masts[~built(masts + 0.5)].astype(np.float32)
        if not len(masts):
            break
        offset = cells - masts[:, None]
        distance = np.linalg.norm(offset, axis=-1) + 1
        walls = built(masts[:, None, None] + 0.5 + offset[:, :, None] * along).mean(axis=-1) * distance
        design = np.stack([np.log(distance), np.tanh(walls), np.sqrt(walls)], axis=1)
        design -= design.mean(axis=-1, keepdims=True)
        normal, pull = design @ design.transpose(0, 2, 1) + 1e-3 * np.eye(3), design @ level
        slopes = np.linalg.solve(normal, pull[..., None])[..., 0]
        alone = level @ level - pull[:, 0] ** 2 / normal[:, 0, 0]
        attenuates = slopes[:, 1] + 2 * slopes[:, 2] < 0  # a fit in which walls amplify does not count
        both = np.where(attenuates, level @ level - (slopes * pull).sum(axis=1), alone)
        left = np.minimum(left, [alone.min(), both.min()])
        centres, spread = masts[[*np.argsort(both)[:3], alone.argmin()]], spread / 3
    return float(1 - left[1] / (left[0] + 1e-9) * np.exp(_CHANCE / len(level))) if np.isfinite(left[0]) else 0.0
