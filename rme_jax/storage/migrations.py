"""How the record of a weights file, an adapter or a checkpoint gets from each format version to the next.

A migration works on JSON alone and spells out what that version meant, so that later code cannot change its result.
"""

from typing import Any

from rme_jax.files import migrate
from rme_jax.propagation.constants import released_stage

Record = dict[str, Any]


def _describe_the_stages(record: Record) -> Record:
    """1 to 2. Version 1 had one flat spec, took the rest from the model's name, and knew one set of shipped weights."""
    flat, config = record["model"], dict(record["config"])
    first, _, second = flat["name"].rpartition("_")

    def stage(name: str, module: str, keys: list[str], **settings: Any) -> Record:
        return {"name": name, "module": module, "settings": settings | {key: flat[key] for key in keys}}

    common = ["name", "map_shape", "db_min", "db_max", "dtype"]
    mae = ["embed_dim", "pos_dim", "depth", "num_heads", "mlp_ratio", "memory_tokens"]
    mae += ["decoder_embed_dim", "decoder_depth", "decoder_num_heads"]
    unet = ["features", "latent_channels", "bottleneck", "bottleneck_depth", "bottleneck_num_heads", "mlp_ratio"]
    unet += ["head", "std_scale", "moran_scales"]
    stage1 = {
        "": stage(first, "rme_jax.nets.interpolation", []),
        "interpolation": stage(first, "rme_jax.nets.interpolation", ["method"]),
        "mae": stage(first, "rme_jax.nets.mae", mae),
        "propagation": stage(first, "rme_jax.nets.propagation", [], **released_stage(1)),
    }.get(first)
    # Of a stage that a user added, version 1 kept neither the module nor the channels.
    channels = stage1 and stage1["settings"].get("channels", ["dense", "unsampled", "building"])
    stage1 = stage1 or stage(first, "ITS_MODULE", [key for key in flat if key not in (*common, *mae, *unet, "method")])
    stage2 = stage(second, "rme_jax.nets.unet", unet, entry_channels=0 if first == "propagation" else 3)
    model = {key: flat[key] for key in common}
    model |= {"stage1": stage1, "stage2": stage2, "layers": [], "transmitter_channel": "none", "channels": channels}

    base, data, trained_on, builds_on = config.pop("adapter", None), config.get("data"), [], ""
    if base:
        base = {"model": "pretrained-1" if base["base"] == "pretrained" else base["base"], "digest": base["digest"]}
    if config.get("init_from") == "pretrained":
        config["init_from"] = builds_on = "pretrained-1"
        simulation = {"maps": 65_536, "height": 64, "width": 64, "cell_m": 4.0, "scenario": "mixed", "seed": 1}
        trained_on.append({"simulation": simulation, "val_share": 0.01})
    if record["step"] and data and not data["path"]:
        trained_on.append({"simulation": data["simulation"], "val_share": 0 if data["val_path"] else data["val_share"]})
    if config.get("init_from"):
        config["train"] = config["train"] | {"freeze_batch_stats": False}
    origin = {"builds_on": builds_on, "data": record.get("data", {}), "trained_on": trained_on, "base": base or {}}
    return record | {"model": model, "config": config} | origin


MIGRATIONS = [_describe_the_stages]


def format_version() -> int:
    """That of the records which are written now."""
    return len(MIGRATIONS) + 1


def upgraded(record: Record) -> Record:
    """A record of any released version, in the present one."""
    return migrate(record, record["format_version"], MIGRATIONS) | {"format_version": format_version()}
