"""The weights that ship with the package. docs/model_card.md gives the commands that add real cities and other sizes.

python train.py --config=configs/pretrained.py
"""

from ml_collections import ConfigDict

from rme_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults("propagation_unet")  # --print_config lists every key

    # The first weights' UNet, after the newest stage 1
    config.init_from = "pretrained-1"
    config.fresh_stage1 = True
    config.model.features = (32, 64, 96)  # channels at each level
    config.model.latent_channels = 128

    # Training
    config.data.path = ""  # a maps file, a dataset or a folder of pickles; without one, maps are simulated
    config.data.simulation.maps = 8192
    config.data.simulation.scenario = "broad"
    config.data.simulation.seed = 2
    config.data.val_share = 0.03
    config.data.val_maps = 96
    config.train.steps = 3000
    config.train.batch_size = 16
    config.train.min_samples = 0
    config.train.max_samples = 600
    config.train.log_uniform = True  # as many maps with 3 to 30 samples as with 30 to 300
    config.train.known_transmitter_share = 0.7  # the search is most of the time, and mostly right
    config.train.known_power_share = 0.4
    config.train.freeze_batch_stats = True
    config.train.log_every = 100
    config.train.eval_every = 750
    config.train.max_skipped_steps = 50
    config.loss.mse = 0.0
    config.loss.balanced_mse = 1.0  # so that noisy maps do not drown clean ones
    config.loss.std = 0.0
    config.loss.interval = 0.001
    config.optimizer.learning_rate = 0.0008
    config.optimizer.warmup_steps = 100
    config.optimizer.weight_decay = 0.01
    return config
