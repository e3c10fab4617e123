"""RadioUNet's scores (Levie, Yapar, Kutyniok and Caire, 2021): over all pixels, on its own 0..1 scale."""

import numpy as np
import scipy  # its modules load on first use
from jaxtyping import Bool, Float

from rme_jax.data.maps import Maps
from rme_jax.errors import InputError
from rme_jax.units import RADIOUNET_THRESHOLD, Scale

_WINDOW = 7  # pixels on a side of SSIM's window


def to_scale(db: Float[np.ndarray, "*cells"]) -> Float[np.ndarray, "*cells"]:
    """Gains in dB on RadioUNet's scale, where 0 is -127.2 dB and 1 is -47.84 dB. NaN is no signal."""
    return np.nan_to_num(((Scale().to_unit(db) - RADIOUNET_THRESHOLD) / (1 - RADIOUNET_THRESHOLD)).clip(0, 1))


def measure(
    db: Float[np.ndarray, "maps height width"], hidden: Bool[np.ndarray, "maps height width"], truth: Maps
) -> dict[str, Float[np.ndarray, "maps"]]:
    """Sums for each map. A prediction is 0 where it is `hidden`, and so is the truth where it is unknown at a wall."""
    walls = scipy.ndimage.binary_dilation(truth.building, np.ones((1, 3, 3), bool))
    if (np.isnan(truth.db) & ~walls).any() or min(truth.shape) < _WINDOW:
        raise InputError(f"RadioUNet's scores need a level in all open ground, and maps of {_WINDOW} cells a side")
    if np.nanmax(truth.db) > Scale.db_max + 10:
        raise InputError(f"RadioUNet's scores are for gains up to {Scale.db_max} dB, not {np.nanmax(truth.db):.1f} dB")
    if np.nan_to_num(truth.arrays().get("power_db", 0)).any():
        raise InputError("RadioUNet's scores are for gains, and the power_db of these maps is not 0")
    predicted, target = to_scale(np.where(hidden, np.nan, db)), to_scale(truth.db)
    squared = np.mean((predicted - target) ** 2, axis=(1, 2), dtype=float)
    return {
        "radiounet_squared": squared,
        "radiounet_energy": np.mean(target**2, axis=(1, 2), dtype=float),
        "ssim": np.array([*map(ssim, predicted, target)]),
        "psnr_db": -10 * np.log10(np.maximum(squared, 1e-12)),
    }


def ssim(first: Float[np.ndarray, "height width"], second: Float[np.ndarray, "height width"]) -> float:
    """The structural similarity (Wang et al., 2004) with scikit-image's defaults, for a data range of 1."""
    x, y, edge = first.astype(float), second.astype(float), _WINDOW // 2
    means = scipy.ndimage.uniform_filter([x, y, x * x + y * y, x * y], (1, _WINDOW, _WINDOW))[:, edge:-edge, edge:-edge]
    product, squares, unbiased = means[0] * means[1], means[0] ** 2 + means[1] ** 2, _WINDOW**2 / (_WINDOW**2 - 1)
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * unbiased * (means[3] - product) + 0.03**2) / (unbiased * (means[2] - squares) + 0.03**2)
    return float(np.mean(luminance * structure))
