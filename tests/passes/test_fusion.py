"""What the passes make of a graph, whatever built it."""

import sys

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.base.dtypes import FLOAT32
from dnnwrap.ir.graph import Constant, Epilogue, Graph
from dnnwrap.ir.types import TensorType
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.pointwise import Activation, Add
from dnnwrap.passes.fusion import fuse


@pytest.mark.parametrize("order", [1, -1])
def test_a_sum_joins_its_convolution_in_either_order(order):
    graph = Graph()
    x = graph.input(TensorType(FLOAT32, channels=2))
    y = graph.add("conv", Conv(2, 2), x, Constant(np.ones((2, 1, 1, 2), np.float32)))
    total = graph.add("sum", Add(), *[y, x][::order])
    graph.outputs = [graph.add("relu", Activation("relu"), total)]
    [node] = fuse(graph).nodes
    assert (node.op, node.epilogue) == (Conv(2, 2), Epilogue(False, True, "relu"))
    assert node.x is node.operands["residual"] is x


def test_planning_makes_calls_in_proportion_to_the_layers():
    def calls(depth):
        count = 0

        def counted(*_):
            nonlocal count
            count += 1

        with dw.Runtime("cpu", tune="heuristic") as runtime:
            layers = (dw.Conv1d(4, 4, 3, padding=1, activation="relu") for _ in range(depth))
            stack = dw.Sequential(*layers, runtime=runtime)
            stack.load_state_dict({k: np.zeros(w.shape) for k, w in stack.weights().items()})
            sys.setprofile(counted)
            try:
                stack(np.ones((1, 4, 16), np.float32))
            finally:
                sys.setprofile(None)
        return count

    assert calls(200) < 4.2 * calls(50)
