"""The config groups, as a package so that Hydra finds them in an installed Shoal."""

from shoal.trainer.config import hydra_defaults

hydra_defaults.register()
