"""Comparing a module's results, and seeing who computed them."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from dnnwrap.torch import accelerate
from tests.upstream.modules import made
from tests.upstream.zoo import Convolutions

FEW = ["wenet", "whisper", "wav2vec2", "parakeet", "chain2d"]  # of MODELS
TOLERANCES = {torch.float32: 1e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def exact_inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def pair(name, device, runtime, **options):
    """An accelerated module, its plain twin, and their arguments."""
    original, arguments = made(name, device)
    return accelerate(copy.deepcopy(original), runtime, **options), original, arguments


def assert_same(found, expected, dtype=torch.float32, tolerance=None):
    for own, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not torch.is_tensor(theirs):
            assert own == theirs
            continue
        assert (own.shape, own.dtype, own.device) == (theirs.shape, theirs.dtype, theirs.device)
        error = (own.double() - theirs.double()).norm()
        assert error <= (tolerance or TOLERANCES[dtype]) * theirs.double().norm()


def ours(module, /, *args, **kwargs):
    """The result of a call in which PyTorch runs no convolution."""
    with Convolutions() as counted:
        result = module(*args, **kwargs)
    assert not counted.multiply_adds
    return result


def left_to_pytorch(module, *args):
    """The multiply-adds of one call."""
    with Convolutions() as counted:
        module(*args)
    return counted.multiply_adds
