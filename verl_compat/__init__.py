__version__ = "0.1.0"
from verl_compat.errors import ConfigError, UnavailableError, VerlCompatError, VerlCompatWarning, WeightSyncError
from verl_compat.detection import detect
