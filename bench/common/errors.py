"""The errors that a user can correct. Any other exception, except an OSError, is a bug."""


class SpilloverError(ValueError):
    """The base class. The command prints its message without a traceback, and exits with 2."""


class ConfigError(SpilloverError):
    """A setting, model, attack, defence or detector is invalid."""


class DataError(SpilloverError):
    """Images or labels are missing, unreadable or inconsistent."""


class CorruptRunError(SpilloverError):
    """A file in a run directory is damaged, edited or of an unsupported format."""
