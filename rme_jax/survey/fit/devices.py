"""Phones read the same signal some dB apart. Estimate by how much, from where their routes meet."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.spatial import KDTree

from rme_jax.survey.places import means, squares

_NEIGHBOURS = 4  # each place is compared with those of its nearest that another phone measured
_MEET = 15.0  # phones meet within this many of the survey's squares
_PRIOR_DB = 8.0  # standard deviation of an offset


@dataclasses.dataclass(frozen=True)
class Offsets:
    """How much higher each phone reads than the reference, which is the one that went to most places."""

    db: Float[np.ndarray, "devices"]
    known: Bool[np.ndarray, "devices"]  # whether it met the reference, itself or through other phones
    reference: int


def fit_offsets(
    xy: Float[np.ndarray, "readings 2"],
    db: Float[np.ndarray, "readings"],
    cell: Int[np.ndarray, "readings"],
    device: Int[np.ndarray, "readings"],
    devices: int,
    square_m: float,
) -> Offsets:
    """Least squares on the differences between neighbouring readings of one radio cell by two phones.

    Comparing the phones' averages instead would mistake a route through a weak area for an insensitive phone.
    """
    if devices == 1:
        return Offsets(np.zeros(1), np.zeros(1, bool), 0)
    meet_m = _MEET * square_m
    key = (squares(xy, 2 * square_m) * (cell.max() + 1) + cell) * devices + device
    _, first, place = np.unique(key, return_index=True, return_inverse=True)
    points = np.column_stack([means(place, xy), cell[first] * 2 * meet_m])  # other radio cells are out of reach
    db, device = means(place, db), device[first]
    apart_m, neighbour = KDTree(points).query(points, _NEIGHBOURS + 1, distance_upper_bound=meet_m)
    here, rank = np.nonzero(np.isfinite(apart_m) & (np.append(device, -1)[neighbour] != device[:, None]))
    there = neighbour[here, rank]

    # A difference has fading of about 5 dB, and shadowing that grows with distance. Each place is in several pairs.
    weight = 1 / ((25 + 60 * apart_m[here, rank] / meet_m) * _NEIGHBOURS)
    phone = sparse.eye_array(devices, format="csr")
    design = phone[device[here]] - phone[device[there]]
    reference = int(np.bincount(device).argmax())
    prior = np.where(np.arange(devices) == reference, 1e12, _PRIOR_DB**-2)
    normal = design.T @ sparse.diags_array(weight) @ design + sparse.diags_array(prior)
    offsets = sparse.linalg.spsolve(normal.tocsc(), design.T @ (weight * (db[here] - db[there])))
    group = sparse.csgraph.connected_components(normal, directed=False)[1]
    linked = group == group[reference]
    return Offsets(offsets - offsets[reference] * linked, linked & (linked.sum() > 1), reference)
