"""The errors that dnnwrap raises."""


class Error(Exception):
    """The base of every dnnwrap error."""


class InputError(Error, ValueError):
    """An argument, an array or a file is not what it has to be."""


class LimitError(Error):
    """The work cannot be done within the runtime's settings."""


class DeviceError(Error, RuntimeError):
    """A GPU, its driver or one of its libraries is missing or has failed."""
