"""Whole networks in PyTorch, as functions of a state dict with its weight norm folded.

Each is written once and has two forms, which the rank of its weights selects: upstream's, and one
in which every convolution is 2-D and channels-last. Both take and give dnnwrap's axes.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.peers import graph
from benchmarks.peers.networks import codecs, front_ends, speakers, vocoders
from benchmarks.peers.tensors import Forward, State, Tensor

Network = Callable[[State, Tensor], Tensor]

RESNET = "wespeaker-resnet34-embedding"

_NETWORKS: dict[str, Network] = {
    RESNET: speakers.resnet,
    "ecapa-tdnn": speakers.ecapa,
    "dac-encoder": codecs.dac_encoder,
    "dac-decoder": codecs.dac_decoder,
    "mimi-encoder": codecs.mimi_encoder,
    "mimi-decoder": codecs.mimi_decoder,
    "hifigan": vocoders.speecht5,
    "hifigan-v1": vocoders.original,
    "zipformer": front_ends.zipformer,
    "moonshine": front_ends.moonshine,
}
_REWRITTEN: dict[str, Network] = {  # where the 2-D form gains from more than its layout
    RESNET: speakers.channels_last_resnet,
    "ecapa-tdnn": partial(speakers.ecapa, repeats_context=False),
}


def form(model: str, state: State, is_2d: bool) -> tuple[Network, State]:
    """A network, and the state laid out for it."""
    if is_2d:
        return _REWRITTEN.get(model, _NETWORKS[model]), graph.laid_out(model, state)
    return _NETWORKS[model], state


def forward(model: str, state: State, is_2d: bool = False) -> Forward:
    network, laid_out = form(model, state, is_2d)
    return partial(network, laid_out)
