"""RadioMapSeer at 256x256 over all pixels, as RadioUNet is scored. This trains on the whole data set.

rme prepare RadioMapSeer.zip --size=256
python train.py --config=configs/radiomapseer.py
"""

from ml_collections import ConfigDict

from rme_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults("walls_unet")  # --print_config lists every key

    # Stage 2
    config.model.features = (16, 32, 48)  # channels at each level
    config.model.latent_channels = 64

    # Training
    config.data.path = "datasets/radiomapseer_dpm_256"
    config.data.val_maps = 200
    config.train.steps = 50_000
    config.train.batch_size = 8
    config.train.min_samples = 0
    config.train.max_samples = 3000
    config.train.log_uniform = True
    config.train.known_transmitter_share = 0.9
    config.train.known_power_share = 0.9
    config.train.max_skipped_steps = 50
    config.loss.free_space_only = False
    config.loss.radiounet = 1.0
    config.loss.mse = 0.03  # for the levels below RadioUNet's threshold
    config.loss.interval = 0.0005
    config.loss.std = 0.00002
    config.optimizer.learning_rate = 0.002
    return config
