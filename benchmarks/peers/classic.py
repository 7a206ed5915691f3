"""WeNet by the classic C++ recipe: cuDNN's legacy fused call, and new descriptors each time.

It goes through ctypes, so its small calls cost more than they would from C++.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from enum import IntEnum

import torch

from benchmarks.peers.tensors import Forward, State, Tensor, channels_last
from dnnwrap.backends.cuda.cudnn import library
from dnnwrap.backends.cuda.cudnn.handle import Handle

_WORKSPACE_BYTES = 512 << 20  # the recipe's, and too little for wenet.b32 in float32 or TF32
_STRIDE = 2


class _Legacy(IntEnum):
    NCHW = FLOAT = 0
    NHWC = CROSS_CORRELATION = RELU = PROPAGATE_NAN = IMPLICIT_PRECOMP_GEMM = TENSOR_OP_MATH = 1
    HALF = 2
    FMA_MATH = 3


class _Recipe:
    def __init__(self, owner: ExitStack, x: Tensor, allow_tf32: bool) -> None:
        self._cudnn = library.load()
        self._c = ctypes.CDLL(self._cudnn.path)
        self._handle = Handle(owner).pointer
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=x.device)
        is_half = x.dtype == torch.float16
        self._type = _Legacy.HALF if is_half else _Legacy.FLOAT
        self._math = _Legacy.TENSOR_OP_MATH if is_half or allow_tf32 else _Legacy.FMA_MATH

    def conv_bias_relu(self, x: Tensor, weight: Tensor, bias: Tensor, layout: _Legacy) -> Tensor:
        size = [(n - k) // _STRIDE + 1 for n, k in zip(x.shape[2:], weight.shape[2:], strict=True)]
        order = torch.channels_last if layout == _Legacy.NHWC else torch.contiguous_format
        shape = (len(x), len(weight), *size)
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)
        with ExitStack() as owner:

            def describe(kind: str, setter: str, *values: object) -> c_void_p:
                descriptor = c_void_p()
                self._call(f"Create{kind}Descriptor", byref(descriptor))
                owner.callback(self._call, f"Destroy{kind}Descriptor", descriptor)
                self._call(f"Set{kind}{setter}Descriptor", descriptor, *values)
                return descriptor

            x_desc = describe("Tensor", "4d", _Legacy.NHWC, self._type, *x.shape)
            y_desc = describe("Tensor", "4d", layout, self._type, *y.shape)
            bias_desc = describe("Tensor", "4d", layout, self._type, 1, len(bias), 1, 1)
            weight_desc = describe("Filter", "4d", self._type, _Legacy.NHWC, *weight.shape)
            geometry = (0, 0, _STRIDE, _STRIDE, 1, 1, _Legacy.CROSS_CORRELATION, _Legacy.FLOAT)
            conv = describe("Convolution", "2d", *geometry)
            self._call("SetConvolutionMathType", conv, self._math)
            relu = describe("Activation", "", _Legacy.RELU, _Legacy.PROPAGATE_NAN, c_double(0))
            self._call(
                "ConvolutionBiasActivationForward",
                *(self._handle, byref(c_float(1)), x_desc, _at(x), weight_desc, _at(weight), conv),
                *(_Legacy.IMPLICIT_PRECOMP_GEMM, _at(self._workspace), c_size_t(_WORKSPACE_BYTES)),
                *(byref(c_float(0)), y_desc, _at(y), bias_desc, _at(bias), relu, y_desc, _at(y)),
            )
        return y

    def _call(self, name: str, *arguments: object) -> None:
        self._cudnn.check(getattr(self._c, f"cudnn{name}")(*arguments), name)


def _at(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def wenet(owner: ExitStack, state: State, example: Tensor, allow_tf32: bool) -> Forward:
    recipe = _Recipe(owner, example, allow_tf32)
    first, second = (channels_last(state[f"conv.{index}.weight"]) for index in (0, 2))

    def forward(x: Tensor) -> Tensor:
        x = recipe.conv_bias_relu(x[:, None], first, state["conv.0.bias"], _Legacy.NHWC)
        x = recipe.conv_bias_relu(x, second, state["conv.2.bias"], _Legacy.NCHW)
        flat = x.transpose(1, 2).flatten(2)
        return torch.nn.functional.linear(flat, state["out.0.weight"], state["out.0.bias"])

    return forward
