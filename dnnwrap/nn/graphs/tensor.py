"""A tensor of a user's graph."""

from dataclasses import dataclass
from typing import Any

from dnnwrap.base.arrays import Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Value


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """It describes an array, and holds no values. Its strides are in elements."""

    name: str
    shape: Dims
    strides: Dims
    dtype: DType
    graph: Any
    value: Value

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype} {self.shape} strides {self.strides}"
