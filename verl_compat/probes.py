"""The released import path of `verl_compat.native.probes`."""

from verl_compat.native.probes import exists, installed_api, takes

__all__ = ["exists", "installed_api", "takes"]
