"""The answers to `--at`: a prediction for each row of the user's table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from rme_jax.errors import InputError
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.read.identity import fold, numbered
from rme_jax.survey.read.networks import agrees
from rme_jax.survey.read.places import Places
from rme_jax.survey.read.positions import moved


def predicted(points: Places, layers: Sequence[Coverage]) -> pd.DataFrame:
    """The user's rows with `predicted_db` and `std_db`, from the first layer that has what each names."""
    log, count = layers[0].log, len(points.xy)
    (db, std_db), (server, answered) = np.full((2, count), np.nan), np.full((2, count), "", object)
    heard, named = np.zeros(count, bool), False
    question = numbered(np.zeros(count, int), *(labels.codes for labels in points.labels.values()))
    ids = {
        role: np.array([fold(text) for text in log.transmitters[role]])
        for role in points.labels
        if role in log.transmitters
    }
    for rows in np.split(np.argsort(question, kind="stable"), np.bincount(question).cumsum()[:-1]):
        said = {role: fold(labels[rows[0]]) for role, labels in points.labels.items() if labels.codes[rows[0]] >= 0}
        rows, asked = rows[np.isfinite(points.xy[rows]).all(axis=1)], [role for role in said if role in ids]
        wanted = np.all([np.ones(len(log.transmitters), bool), *(ids[role] == said[role] for role in asked)], axis=0)
        for layer in layers:
            among = np.flatnonzero(wanted[layer.fit.transmitters]).tolist()
            moot = "operator" if asked and layer.layer.is_mixture else None  # "other networks" matches any SSID
            if among and all(agrees(text, said.get(role)) for role, text in layer.layer.labels.items() if role != moot):
                xy = moved(layer.drawing.to_plane, points.xy[rows])
                if asked:
                    estimate, named = layer.fit.strongest(xy, among), True
                else:
                    estimate = layer.fit.best(xy)
                    if len(layer.sites) > 1 and not ids:
                        titles = log.transmitters.title.to_numpy()
                        names = [site.name if site.listed else titles[site.transmitter] for site in layer.fit.sites]
                        server[rows] = np.array([*names, ""], object)[layer.fit.servers(xy)[0]]
                phones = [fold(name) for name in log.devices]
                offset = layer.offsets.db[phones.index(said["device"])] if said.get("device") in phones else 0.0
                db[rows], std_db[rows], heard[rows] = estimate.db + offset, estimate.std_db, estimate.heard
                answered[rows] = layer.layer.name
                break
    if not named and np.isnan(db).all():
        raise InputError(f"{points.table.source}: no row names a radio cell, network and floor that the survey has")
    results: dict[str, np.ndarray] = {"predicted_db": db.round(2), "std_db": std_db.round(2)}
    results |= {"best_server": np.where(heard, server, "")} if server.any() else {}
    results |= {"heard": heard} if not heard[np.isfinite(db)].all() else {}
    results |= {"layer": answered} if len(layers) > 1 else {}
    own = points.table.frame().rename(columns={name: f"given_{name}" for name in results})
    return pd.concat([own, pd.DataFrame(results)], axis=1)
