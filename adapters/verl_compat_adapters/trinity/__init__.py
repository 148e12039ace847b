"""A config tree in the shape of Trinity-RFT 0.2.0's, which builds the config of any verl release."""

from verl_compat_adapters.trinity.config import load_config, veRLConfig

__all__ = ["load_config", "veRLConfig"]
