"""The convolutions on the sample inputs with which PyTorch tests its own."""

import importlib

import pytest
import torch

import dnnwrap as dw
from tests.reference import DTYPES, assert_close

FUNCTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")


@pytest.fixture(scope="module")
def op_infos(import_or_skip):
    import_or_skip("expecttest")  # which PyTorch's test utilities import
    with pytest.MonkeyPatch.context() as patch:
        # The import would forbid every later test to set a flag of torch.backends.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        module = importlib.import_module("torch.testing._internal.common_methods_invocations")
    return {info.name: info for info in module.op_db}


def converted(tensors, convert):
    return [None if each is None else convert(each) for each in tensors]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_sample(runtime, op_infos, name, dtype):
    info = op_infos[f"nn.functional.{name}"]
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", getattr(torch, dtype)))
    assert len({sample.input.ndim for sample in samples}) == 2  # with a batch axis, and without
    for sample in samples:
        tensors = (sample.input, *sample.args)
        arrays = converted(tensors, lambda each: each.float().numpy().astype(DTYPES[dtype]))
        expected = info.op(*converted(tensors, torch.Tensor.double), **sample.kwargs)
        try:
            found = getattr(dw, name)(*arrays, **sample.kwargs, runtime=runtime)
            assert found.dtype == DTYPES[dtype]
            assert_close(found, expected.numpy(), dtype)
        except Exception as error:
            error.add_note(sample.summary())
            raise
