"""Fast convolutional front-ends for encoders. The names in `__all__` are public, and no others."""

from dnnwrap.errors import DeviceError, Error, InputError, LimitError
from dnnwrap.formats.inputs import read_input
from dnnwrap.formats.loading import list_models, load
from dnnwrap.nn.conv import Conv1d, Conv2d
from dnnwrap.nn.functional import conv1d, conv2d
from dnnwrap.nn.linear import Linear
from dnnwrap.nn.model import Model
from dnnwrap.nn.sequential import Sequential
from dnnwrap.nn.stream import Stream
from dnnwrap.runtime import Runtime
from dnnwrap.tools.diagnosis import doctor
from dnnwrap.tools.measuring import bench, explain

__version__ = "0.1.0"

__all__ = [
    "Conv1d",
    "Conv2d",
    "DeviceError",
    "Error",
    "InputError",
    "LimitError",
    "Linear",
    "Model",
    "Runtime",
    "Sequential",
    "Stream",
    "bench",
    "conv1d",
    "conv2d",
    "doctor",
    "explain",
    "list_models",
    "load",
    "read_input",
]
