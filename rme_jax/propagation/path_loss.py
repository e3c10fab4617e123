"""Path loss: the only place where geometry becomes dB.

It follows the dominant path model (Wahl, Wölfle et al., 2005): the log-distance law along the one best
path, plus a loss for each change of direction. The shape of that loss, and the NLOS term, are our own fit.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Number = float | Array

REFERENCE_MHZ = 5900.0  # RadioMapSeer's, at which the constants hold
FIRST_METRE_DB = 47.87  # the free-space loss over 1 m at that frequency: 20 log10(4 pi / wavelength), by Friis


class Physics(NamedTuple):
    """Constants of the loss formula. The defaults give soft shadows; stored simulations and stages rest on them."""

    exponent_db: Number = 25.0  # ten times the path-loss exponent: dB per tenfold length
    shadow_db: Number = 2.2  # for being out of the line of sight (NLOS) at all
    shadow_decade_db: Number = 3.73  # more of that per tenfold length beyond 100 m
    edge_db: Number = 4.72  # what even a slight turn costs
    edge_turn: Number = 0.0242  # the turn at which half of that is paid
    diffraction_db: Number = 18.4  # diffraction loss per unit of turn
    square_db: Number = -1.48  # per squared unit of turn
    merge_m: Number = 6.32  # turns closer together than this act as one corner
    repeat: Number = 0.0179  # how much each dB already lost at corners cheapens the next
    roof_m: Number = 16.8  # roofs above the receiver, where heights are unknown
    roof_share: Number = 1.22  # cost of a turn over a roof, relative to one round a corner
    roof_db: Number = 1.38  # added once to a path over roofs
    blocked_db: Number = 0.104  # and per metre of building under it
    crossing_db: Number = 0.0  # and per building under it
    widest_turn: Number = 100.0  # a wider turn costs no more than this one
    onset_db: Number = 3.0  # the diffraction loss from which a path counts as wholly NLOS

    def with_diffraction(self, factor: Number) -> "Physics":
        """With corners and walls that cost `factor` times as much."""
        names = ("edge_db", "diffraction_db", "square_db", "blocked_db", "crossing_db")
        return self._replace(**{name: getattr(self, name) * factor for name in names})


# The dominant path model's sharp shadows, as `python -m benchmarks.calibrate --fit` finds them in RadioMapSeer.
DOMINANT_PATH = Physics(
    shadow_db=5.5,
    shadow_decade_db=3.26,
    edge_db=3.06,
    edge_turn=0.0177,
    diffraction_db=9.25,
    square_db=0.894,
    merge_m=3.19,
    repeat=0.00932,
    roof_m=20.3,
    roof_share=1.0,
    roof_db=0.183,
    blocked_db=0.0263,
    crossing_db=2.5,
    widest_turn=1.16,
    onset_db=2.4,
)


def first_metre_db(frequency_mhz: Number) -> Array:
    """The free-space loss over 1 m (ITU-R P.525)."""
    return FIRST_METRE_DB + 20 * jnp.log10(frequency_mhz / REFERENCE_MHZ)


def diffraction_factor(frequency_mhz: Number) -> Number:
    """For `with_diffraction`. Deep behind a knife edge the loss grows by 10 dB a decade of frequency (ITU-R P.526).

    A street corner costs about 20 dB, so a decade multiplies its loss by about 1.5, or 10 ** 0.2.
    """
    return (frequency_mhz / REFERENCE_MHZ) ** 0.2


def diffraction_db(turn: Float[Array, "*shape"], physics: Physics) -> Float[Array, "*shape"]:
    """Diffraction loss at a corner, an empirical fit.

    A turn is the chord between the unit directions before and after the corner, which is about the angle in radians.
    """
    turn = jnp.minimum(turn, physics.widest_turn)
    return turn * (
        physics.edge_db / (turn + physics.edge_turn)
        + physics.diffraction_db
        + physics.square_db * jnp.minimum(turn, 2.0)
    )


def path_loss_db(
    length_m: Float[Array, "*shape"], bends_db: Float[Array, "*shape"], physics: Physics
) -> Float[Array, "*shape"]:
    """Path loss beyond the first metre, given the summed diffraction loss `B` of the path's turns.

    `exponent_db * log10(length) + B / (1 + repeat * B)`, and out of sight
    `shadow_db + shadow_decade_db * log10(length / 100)` more.

    >>> round(float(path_loss_db(jnp.array(100.0), jnp.array(0.0), Physics(exponent_db=25.0))), 3)
    50.0
    """
    decades = jnp.log10(jnp.maximum(length_m, 1.0))
    shadow_db = jnp.minimum(bends_db / physics.onset_db, 1.0) * jnp.maximum(
        physics.shadow_db + physics.shadow_decade_db * (decades - 2), -2.0
    )
    return physics.exponent_db * decades + shadow_db + bends_db / (1 + physics.repeat * bends_db)
