"""The layers of whole networks against PyTorch's of the same names and arguments."""

import pytest
import torch

import dnnwrap as dw
from tests.reference import assert_close

LINE, IMAGE = (3, 4, 23), (2, 4, 9, 8)
LAYERS = [
    ("ConvTranspose1d", (4, 6, 8, 4, 2, 3), {}, LINE),
    ("ConvTranspose1d", (4, 6, 5, 2, 7, 1, 2, False, 3), {}, LINE),
    ("ConvTranspose2d", (4, 2, (3, 2), (2, 3), (1, 0), (1, 2), 2), {}, IMAGE),
    ("Conv1d", (4, 8, 4), {"padding": "same", "dilation": 3, "padding_mode": "reflect"}, LINE),
    ("Conv2d", (4, 8, 3, 2, (2, 1)), {"padding_mode": "replicate"}, IMAGE),
    ("ReflectionPad1d", ((3, 1),), {}, LINE),
    ("ReflectionPad2d", ((3, 1, 0, 2),), {}, IMAGE),
    ("ReplicationPad1d", (30,), {}, LINE),
    ("ReplicationPad2d", ((0, 1, 4, 2),), {}, IMAGE),
    ("PReLU", (), {}, LINE),
    ("PReLU", (4,), {}, IMAGE),
    ("RMSNorm", (23,), {}, LINE),
    ("RMSNorm", (8, 0.5, False), {}, IMAGE),
]


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS)
def test_a_layer(runtime, name, arguments, options, shape):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*arguments, **options).requires_grad_(False)
    for weight in theirs.parameters():
        weight.normal_()
    ours = getattr(dw, name)(*arguments, **options, runtime=runtime)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape) * (1e-3 if name == "RMSNorm" else 1)  # so that its eps counts
    for each in (x, x[0])[: 1 if name == "PReLU" else 2]:
        assert_close(ours(each.numpy()), theirs(each).numpy())
