"""One simulated city with its radio maps: at street level like RadioMapSeer, or with all that the field adds."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rme_jax.data.simulator.cities import city
from rme_jax.ops.chunks import map_in_chunks
from rme_jax.propagation.path_loss import (
    DOMINANT_PATH,
    FIRST_METRE_DB,
    REFERENCE_MHZ,
    Number,
    Physics,
    diffraction_factor,
    first_metre_db,
)
from rme_jax.propagation.rays import grid, pooled, shifted
from rme_jax.propagation.tracer import trace
from rme_jax.scene import dilate
from rme_jax.units import Scale

MAPS_PER_CITY = 8
RAY_PROBES = 32
_WALLS_OFFSET = (0.42, -0.42)  # rows and columns
_VARIED = Physics._fields[: Physics._fields.index("crossing_db")]


class Scenario(NamedTuple):
    """What kind of maps to simulate."""

    field_share: float  # of the cities; the rest are at street level
    dominant_path: bool = False  # sharp shadows, with the powers and the frequency on record
    varied: bool = False  # some maps at street level sum several transmitters, and some are noisy
    walls: bool = False  # the levels are on a grid half a pixel off the buildings', as RadioMapSeer's are


SCENARIOS = {
    "street": Scenario(0.0),
    "mixed": Scenario(0.5),
    "field": Scenario(1.0),
    "dpm": Scenario(0.0, dominant_path=True),
    "broad": Scenario(0.3, dominant_path=True, varied=True),
    "walls": Scenario(0.0, dominant_path=True, walls=True),
}


class CityMaps(NamedTuple):
    """The arrays of a maps file, for one city."""

    db: Float[Array, "*maps height width"]
    building: Bool[Array, "*maps height width"]
    measured: Float[Array, "*maps height width"]
    transmitter: Float[Array, "... 2"]
    cell_m: Float[Array, "*maps"]
    power_db: Float[Array, "..."]
    frequency_mhz: Float[Array, "*maps"]
    fine_building: Bool[Array, "*maps rows columns"]


class _Chance:
    """Scalar random numbers in the order they are asked for, from one draw: far less to compile than a key each."""

    def __init__(self, key: Array) -> None:
        self._numbers = iter(jax.random.uniform(key, (64,)))

    def __call__(self, low: int | Number = 0.0, high: int | Number = 1.0) -> Array:
        return low + (high - low) * next(self._numbers)


def simulate_city(
    key: Array,
    cell_m: Number,
    real: Bool[Array, "rows columns"] | None,
    *,
    shape: tuple[int, ...],
    factor: int,
    scenario: Scenario,
) -> CityMaps:
    """`MAPS_PER_CITY` maps, traced on pixels `factor` times finer than the cells.

    Maps at street level have the `real` buildings, if there are any. Those of the field need procedural ones' heights.
    """
    own, layout, tracing, finishing = jax.random.split(key, 4)
    chance = _Chance(own)
    field = chance() < scenario.field_share
    cell_m = cell_m * jnp.where(field & (chance() < 0.5), 2 ** chance(-1, 2), 1.0)
    pixels = (shape[0] * factor, shape[1] * factor)
    roofs_m, lottery = city(jax.random.bits(layout), pixels, cell_m / factor)
    roofs_m = jnp.where(field & (chance() < 0.1), 0.0, roofs_m)
    roofs_m = roofs_m if real is None else jnp.where(field, roofs_m, real * DOMINANT_PATH.roof_m)
    frequency_mhz = REFERENCE_MHZ * jnp.where(field, 10 ** chance(-1.3, 0.6), 1.0)

    traced_m = city(jax.random.bits(layout), pixels, cell_m, _WALLS_OFFSET)[0] if scenario.walls else roofs_m
    if scenario.walls:  # a sliver that only the shifted grid hits would leave open ground without a level
        roofs_m = jnp.where(dilate(roofs_m > 0), roofs_m, traced_m)

    gain = functools.partial(
        _gain,
        roofs_m=traced_m,
        on_grid=scenario.walls,
        field=field,
        pixel_m=cell_m / factor,
        factor=factor,
        frequency_mhz=frequency_mhz if scenario.dominant_path else None,
    )
    db, transmitter = map_in_chunks(gain, jax.random.split(tracing, MAPS_PER_CITY), roofs_m.size)
    building = pooled(roofs_m > 0, factor) > 0.5
    db = jnp.where(building & jnp.isnan(db), Scale.db_min, db) if scenario.walls else jnp.where(building, jnp.nan, db)
    each = functools.partial(jnp.repeat, repeats=len(db), axis=0)
    street = CityMaps(
        db=db,
        building=each(building[None]),
        measured=db,
        transmitter=(transmitter + 0.5) / factor - 0.5,
        cell_m=each(cell_m[None]),
        power_db=jnp.zeros(len(db)),
        frequency_mhz=each(frequency_mhz[None]),
        fine_building=each(roofs_m[None] > 0),
    )
    if not scenario.field_share:
        return street

    def building_map(missing: Array, shift: Array) -> Array:
        return jnp.roll((roofs_m > 0) & (lottery >= missing), (shift * factor).astype(int), (0, 1))

    keys = jax.random.split(finishing, MAPS_PER_CITY)
    three = jax.tree.map(lambda array: jnp.stack([jnp.roll(array, step, axis=0) for step in range(3)], axis=1), street)
    surveyed = jax.vmap(_survey, (0, 0, None))(keys, three, building_map)
    if scenario.varied:
        return jax.tree.map(functools.partial(jnp.where, field), surveyed, jax.vmap(_varied)(keys, three))
    alone = jnp.isnan(surveyed.transmitter[:, 1, :1])
    surveyed = surveyed._replace(
        transmitter=jnp.where(alone, surveyed.transmitter[:, 0], jnp.nan), power_db=surveyed.power_db[:, 0]
    )
    return jax.tree.map(functools.partial(jnp.where, field), surveyed, street)


def _ripples(
    key: Array, shape: tuple[int, ...], length: Number, waves: int, smoothness: Number = 0.5
) -> Float[Array, "height width"]:
    """A Matern field of unit variance, as a sum of plane waves. By default its correlation is exponential.

    That is the correlation of shadowing (Gudmundson, 1991).
    """
    size, bearing, phase = jax.random.uniform(key, (3, waves, 1), minval=1e-3)
    frequency, bearing = jnp.sqrt(2 * smoothness * (size ** (-1 / smoothness) - 1)) / length, 2 * jnp.pi * bearing
    rows = jnp.exp(1j * (frequency * jnp.cos(bearing) * jnp.arange(shape[0]) + 2 * jnp.pi * phase))
    columns = jnp.exp(1j * frequency * jnp.sin(bearing) * jnp.arange(shape[1]))
    return (rows.real.T @ columns.real - rows.imag.T @ columns.imag) * (2 / waves) ** 0.5


def _gain(
    key: Array, roofs_m: Array, field: Array, pixel_m: Array, factor: int, frequency_mhz: Array | None, on_grid: bool
) -> tuple[Array, Array]:
    """One transmitter's gain in each cell, and its place in pixels. Without a frequency, the shadows are soft.

    `on_grid` puts the transmitter at a pixel's centre, and the walls just where `roofs_m` has them.
    """
    own, placing, corners, roofs = jax.random.split(key, 4)
    chance = _Chance(own)
    shape, free = roofs_m.shape, roofs_m == 0
    size = jnp.array(shape)
    mast_m = jnp.where(field & (chance() < 0.6), chance(8, 50), 0.0)

    margin = jnp.where(field | (chance() < 0.25), 0.0, 0.2)
    places = (jax.random.uniform(placing, (32, 2)) * (1 - 2 * margin) + margin) * size - 0.5
    transmitter = places[jnp.argmax(roofs_m[tuple(jnp.round(places).astype(int).T)] <= mast_m)]
    bearing = chance(0, 2 * jnp.pi)
    away = jnp.stack([jnp.cos(bearing), jnp.sin(bearing)])
    outside = size * (0.5 + away / jnp.abs(away).max() * (0.52 + 3 * chance() ** 3))
    transmitter = jnp.where(field & (chance() < 0.35), outside, transmitter)
    transmitter = jnp.round(transmitter) if on_grid else transmitter

    # No two maps share their constants, and each corner and roof departs from the formula, as they do in real maps.
    sharp = frequency_mhz is not None
    fitted = DOMINANT_PATH if sharp else Physics()
    physics = fitted._replace(**{name: getattr(fitted, name) * chance(0.88, 1.12) for name in _VARIED})
    opacity = chance(0.2, 1.1)
    opacity = opacity if frequency_mhz is None else (0.3 + opacity) * diffraction_factor(frequency_mhz)
    exponent_db = jnp.where(field, chance(18, 40), fitted.exponent_db + chance(-1, 1) ** 3 * (0.3 if sharp else 1))
    roof_db, swell = chance(-2, 8), _ripples(roofs, shape, 60 / pixel_m, 16)
    roof_db = roof_db / 2 - 0.5 + 4 * swell if sharp else roof_db + 5 * jnp.abs(swell)
    physics = physics.with_diffraction(jnp.where(field, opacity, 1.0))
    physics = physics._replace(exponent_db=exponent_db, roof_db=physics.roof_db + ~field * roof_db)
    # At low frequencies the straight path through the walls beats the paths round and over them.
    through = field & (chance() < 0.25)
    physics = physics._replace(
        roof_share=jnp.where(through, chance(0, 0.4), physics.roof_share),
        blocked_db=jnp.where(through, 0.05 * 16 ** chance(), physics.blocked_db),
    )
    corners_db = chance(0.5, 2.0) * _ripples(corners, shape, 12 / pixel_m, 32)
    if sharp:
        # Most corners follow the formula closely, and a few let far less past. Walls lie up to a pixel off their map.
        corners_db = 0.4 * jnp.abs(corners_db) + 3 * jnp.maximum(corners_db - 1, 0)
        physics = physics._replace(edge_db=physics.edge_db * chance(0.5, 0.9))
        solid = shifted(1.0 - free, jnp.stack([chance(-0.6, 0.6), chance(-0.6, 0.6)]))
        solid = solid > 0.45 + 0.2 * jnp.tanh(_ripples(jax.random.fold_in(corners, 1), shape, 20 / pixel_m, 16))
        solid &= jnp.abs(grid(shape) - transmitter[:, None, None]).max(0) > 1
        roofs_m = jnp.where(field | on_grid, roofs_m, solid * physics.roof_m)
    paths = trace(
        jnp.where(field | (roofs_m == 0), roofs_m, physics.roof_m),
        transmitter,
        pixel_m,
        physics,
        mast_m=mast_m,
        corners_db=corners_db,
        points=RAY_PROBES,
    )
    db = -(FIRST_METRE_DB if frequency_mhz is None else first_metre_db(frequency_mhz)) - paths.loss_db
    db = jnp.where(field, db, jnp.maximum(db, Scale.db_min))  # where RadioMapSeer clips
    free &= roofs_m == 0
    db = pooled(db * free, factor) / (pooled(free, factor) if sharp else jnp.maximum(pooled(free, factor), 1e-6))
    offset_m = ((grid(db.shape) + 0.5) * factor - 0.5 - transmitter[:, None, None]) * pixel_m
    return db - jnp.where(field & (chance() < 0.5), _sector_db(chance, offset_m, mast_m), 0.0), transmitter


def _sector_db(chance: _Chance, offset_m: Float[Array, "2 height width"], mast_m: Array) -> Array:
    """How far below its peak a sector antenna is: parabolic in bearing and in elevation, down to a floor.

    The form is that of 3GPP TR 38.901, table 7.3-1, with random beamwidths, tilt and floors.
    """
    distance_m, facing = jnp.hypot(*offset_m) + 1e-3, chance(0, 2 * jnp.pi)
    cosine = (offset_m[0] * jnp.cos(facing) + offset_m[1] * jnp.sin(facing)) / distance_m
    bearing_db = 24 * (1 - cosine) / chance(1.0, 2.2) ** 2
    elevation_db = 12 * ((mast_m / jnp.hypot(distance_m, mast_m) - chance(0, 0.15)) / chance(0.15, 0.6)) ** 2
    return jnp.minimum(bearing_db + jnp.minimum(elevation_db, chance(5, 20)), chance(12, 28))


def _summed(three: CityMaps, power_db: Float[Array, "3"]) -> CityMaps:
    """One map of three, as their sum at these powers. A transmitter whose power is NaN is off."""
    on, nepers = jnp.isfinite(power_db), jnp.log(10) / 10
    db = jax.nn.logsumexp(nepers * (three.db + jnp.where(on, power_db, -300.0)[:, None, None]), axis=0) / nepers
    order = jnp.argsort(~on)
    transmitter = jnp.where(on[:, None], three.transmitter, jnp.nan)[order]
    first = CityMaps(*(array[0] for array in three))
    return first._replace(db=db, measured=db, transmitter=transmitter, power_db=power_db[order])


def _varied(key: Array, three: CityMaps) -> CityMaps:
    """At street level, some maps have several transmitters and some noisy readings."""
    own, fading = jax.random.split(key)
    chance = _Chance(own)
    power_db = jnp.stack([jnp.zeros(()), chance(-6, 3), chance(-6, 3)]) * (chance() < 0.5)
    summed = _summed(three, jnp.where(chance() < jnp.array([1.0, 0.13, 0.03]), power_db, jnp.nan))
    fading_db = jnp.maximum(chance(-80, 10), 0)
    return summed._replace(measured=summed.db + fading_db * jax.random.normal(fading, summed.db.shape))


def _survey(key: Array, three: CityMaps, building_map: Callable[[Array, Array], Array]) -> CityMaps:
    """Add what a drive test has: more transmitters, unknown power, shadowing, fading, routes and a faulty map."""
    own, near, far, fading, routing = jax.random.split(key, 5)
    chance = _Chance(own)
    on = chance() < jnp.array([1.0, 0.35, 0.2])
    traced = _summed(three, jnp.where(on, jnp.stack([jnp.zeros(()), chance(-6, 3), chance(-6, 3)]), jnp.nan))
    shape, db = traced.db.shape, traced.db + chance(-10, 50)
    rough, smoothness = jnp.maximum(chance(-0.1, 1), 0), 0.5 * 12 ** (chance() ** 2)
    db += rough * chance(1, 5) * _ripples(near, shape, chance(6, 40) / traced.cell_m, 256, smoothness)
    db += rough * chance(1, 7) * _ripples(far, shape, chance(30, 200) / traced.cell_m, 64, smoothness)

    faulty = chance()
    missing = jnp.where(faulty < 0.12, 1.0, jnp.where(faulty < 0.4, chance(0, 0.5), 0.0))
    fine_building = building_map(missing, (chance() < 0.3) * jnp.stack([chance(-2, 2), chance(-2, 2)]))
    building = pooled(fine_building, len(fine_building) // shape[0]) > 0.5
    db = jnp.where(building, jnp.nan, db)

    measured = db + rough**0.5 * 5 * chance() ** 1.5 * jax.random.normal(fading, shape)
    on_route = _routes(routing, shape, chance(3, 17)) & jnp.isfinite(db)
    measured = jnp.where(on_route | (chance() < 0.5) | (on_route.sum() < 16), measured, jnp.nan)
    changed = {"building": building, "fine_building": fine_building, "power_db": jnp.nan * traced.power_db}
    return traced._replace(db=db, measured=measured, **changed)


def _routes(key: Array, shape: tuple[int, ...], legs: Array) -> Bool[Array, "height width"]:
    """The cells along the first `legs` straight legs of a random walk."""
    steps = jax.random.uniform(key, (17, 2), minval=-0.4, maxval=0.4).at[0].mul(5.0)
    stops = jnp.abs(steps.cumsum(0) % 2 - 1) * (jnp.array(shape) - 1)  # reflected at the edges
    points = jnp.linspace(stops[:-1], stops[1:], max(shape), axis=1).round().astype(int)
    return jnp.zeros(shape, bool).at[points[..., 0], points[..., 1]].max((jnp.arange(16) < legs)[:, None])
