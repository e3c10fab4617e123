"""What training carries from step to step, and how it starts: fresh, or from a trained model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int
from ml_collections import ConfigDict

from rme_jax.errors import InputError
from rme_jax.nets import lora
from rme_jax.nets.model import ModelSpec
from rme_jax.storage.weights import TrainedModel, fill, named_leaves
from rme_jax.training.losses import Loss
from rme_jax.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    step: Int[Array, ""]  # steps done
    trained: dict[str, Any]  # "model": what `lora.split` lets train; "loss": learned loss weights
    frozen: dict[str, Any]
    batch_stats: dict[str, Any]
    opt_state: Any  # over `trained` as one vector

    def variables(self, config: ConfigDict) -> dict[str, Any]:
        """What the model's `apply` takes."""
        return {"params": lora.merge(self.trained["model"], self.frozen, config), "batch_stats": self.batch_stats}


def create_state(config: ConfigDict, spec: ModelSpec, source: TrainedModel | None = None) -> TrainState:
    """The state at step 0. Layers that `source` lacks, such as a new head, start fresh."""
    init_key, adapter_key = jax.random.split(jax.random.key(config.seed))
    if source is None:
        variables = spec.initialize(init_key)
    else:
        variables = jax.eval_shape(lambda: spec.initialize(init_key))
        given = _widened(source, spec, named_leaves(variables), config.lora.rank)
        given = {name: array for name, array in given.items() if not (config.fresh_stage1 and ".stage1." in name)}
        if fresh := named_leaves(variables).keys() - given.keys():
            if config.lora.rank:
                raise InputError(f"LoRA cannot train {min(fresh)}, which init_from lacks: set lora.rank to 0")
            given = named_leaves(spec.initialize(init_key)) | given
        variables = fill(variables, given, "init_from")
    if not jax.tree.leaves(variables["params"]):
        raise InputError(f"{spec.name} has no weights to train")

    @jax.jit
    def assemble(variables: dict[str, Any], key: Array) -> TrainState:
        model, frozen = lora.split(variables["params"], config, key)
        trained = {"model": model, "loss": Loss.from_config(spec, config.loss).initial_params()}
        opt_state = make_optimizer(config)[0].init(ravel_pytree(trained)[0])
        return TrainState(jnp.zeros((), jnp.int32), trained, frozen, variables["batch_stats"], opt_state)

    return assemble(variables, adapter_key)


def _widened(source: TrainedModel, spec: ModelSpec, wanted: dict[str, Any], lora_rank: int) -> dict[str, Any]:
    """The source's arrays, with weights of zero for each channel that it lacks, so that it starts as it was."""
    arrays, old, new = named_leaves(source.variables), source.spec.channels, spec.channels
    if lost := set(old) - set(new):
        raise InputError(f"init_from reads the layer {min(lost)}: keep it in model.layers")
    if old == new:
        return arrays
    if lora_rank:
        raise InputError(f"LoRA cannot add the channel {new[-1]}, which init_from lacks: set lora.rank to 0")
    if tuple(name for name in new if name in old) != old:
        raise InputError(f"model.layers must keep the order that init_from has: {', '.join(source.spec.layers)}")
    for name in arrays.keys() & wanted.keys():
        array, shape = arrays[name], wanted[name].shape
        if array.shape[-2:-1] == (len(old),) and shape == (*array.shape[:-2], len(new), array.shape[-1]):
            arrays[name] = np.zeros(shape, np.float32)
            arrays[name][..., [new.index(channel) for channel in old], :] = array
    return arrays
