"""Networks that transformers lacks, as plain modules with upstream's nesting, keys and ops.

They are what a user would hand to `accelerate` or `torch.compile`, so whatever upstream does that
is awkward to trace is kept. They differ only in the casts that let them run after `.half()`.
"""

from benchmarks.peers.modules.conformer import ConformerEncoder, GlobalCmvn
from benchmarks.peers.modules.ecapa import EcapaTdnn
from benchmarks.peers.modules.resnet import ResNet34

__all__ = ["ConformerEncoder", "EcapaTdnn", "GlobalCmvn", "ResNet34"]
