"""Fast convolutional networks for speech and audio. Only the names in `__all__` are public."""

import importlib

from dnnwrap import pickling as _pickling  # noqa: F401 (it registers our classes with pickle)
from dnnwrap.base.errors import DeviceError, Error, InputError, LimitError
from dnnwrap.importers import saving as _saving  # noqa: F401 (it gives Model.save its writer)
from dnnwrap.importers.loading import list_models, load
from dnnwrap.io.inputs import read_input, run
from dnnwrap.nn.elementwise import elementwise
from dnnwrap.nn.functional import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from dnnwrap.nn.graphs.builder import Graph
from dnnwrap.nn.layers.activations import PReLU
from dnnwrap.nn.layers.containers import Residual, Sequential
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.conv_transpose import ConvTranspose1d, ConvTranspose2d
from dnnwrap.nn.layers.linear import Linear
from dnnwrap.nn.layers.norms import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from dnnwrap.nn.layers.padding import (
    ReflectionPad1d,
    ReflectionPad2d,
    ReplicationPad1d,
    ReplicationPad2d,
    ZeroPad1d,
    ZeroPad2d,
)
from dnnwrap.nn.layers.pooling import GLU, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from dnnwrap.nn.model import Model
from dnnwrap.nn.stream import Stream, StreamPool
from dnnwrap.runtime import Runtime
from dnnwrap.tools.audit.audit import audit
from dnnwrap.tools.audit.profiles import save_profile
from dnnwrap.tools.corpus.run import run_corpus
from dnnwrap.tools.diagnosis import doctor
from dnnwrap.tools.measuring import bench, explain

__version__ = "0.2.0"

__all__ = [
    "GLU",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "DeviceError",
    "Error",
    "Graph",
    "GroupNorm",
    "InputError",
    "LayerNorm",
    "LimitError",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Model",
    "PReLU",
    "RMSNorm",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "Residual",
    "Runtime",
    "Sequential",
    "Stream",
    "StreamPool",
    "ZeroPad1d",
    "ZeroPad2d",
    "audit",
    "bench",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "doctor",
    "elementwise",
    "explain",
    "list_models",
    "load",
    "read_input",
    "run",
    "run_corpus",
    "save_profile",
]


def __getattr__(name: str) -> object:
    if name == "torch":  # which imports PyTorch, so it waits until it is wanted
        return importlib.import_module("dnnwrap.torch")
    raise AttributeError(f"module 'dnnwrap' has no attribute {name!r}")
