"""The errors and the warning that verl_compat raises."""


class VerlCompatError(Exception):
    """Base of every verl_compat error."""


class UnavailableError(VerlCompatError, ImportError):
    """The installed verl lacks what was asked for, or there is no verl."""


class ConfigError(VerlCompatError, ValueError):
    """A setting is wrong, or its effect cannot be kept on this release."""


class WeightSyncError(VerlCompatError, RuntimeError):
    """Weights did not reach the rollout whole."""


class AlgorithmError(VerlCompatError, ValueError):
    """A reward, advantage, loss or filter of the user's failed, or gave a value that cannot be trained on."""


class VerlCompatWarning(UserWarning):
    """Something works, but perhaps not as the program expects."""
