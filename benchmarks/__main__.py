"""python -m benchmarks"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

import dnnwrap as dw
from benchmarks import (
    audio,
    cpu_features,
    drop_in,
    lengths,
    lower_level,
    providers,
    report,
    startup,
)
from benchmarks.contenders import AUTOTUNE, PEERS
from benchmarks.lengths import Figure
from benchmarks.measuring import measure
from benchmarks.workloads import (
    FLOAT16,
    LAYERS,
    NETWORKS,
    PRECISIONS,
    WHOLE_NETWORKS,
    WORKLOADS,
    BareLayer,
    Workload,
)
from dnnwrap.cli import output

COMPARED: list[Workload | BareLayer] = [*WORKLOADS, *NETWORKS, *LAYERS]
SCENARIOS: dict[str, Callable[[], Iterator[Figure]]] = {  # these need a GPU
    "lengths.wenet": partial(lengths.new_lengths, lengths.WENET),
    "lengths.whisper": partial(lengths.new_lengths, lengths.WHISPER),
    **{f"lengths.networks.{n.name}": partial(lengths.new_and_repeated, n) for n in WHOLE_NETWORKS},
    "lengths.conv.relu": partial(lengths.new_shapes, "relu", parity=0),
    "lengths.conv.gelu": partial(lengths.new_shapes, "gelu", parity=1),
    "lengths.ragged": lengths.ragged,
    **{
        f"lengths.ragged.{n.name}": partial(lengths.ragged_over_dense, n)
        for n in WHOLE_NETWORKS
        if n.name in ("hifigan", "speaker.ecapa")
    },
    "lengths.hour": lengths.hour,
    "lengths.stream": lengths.stream,
    "lengths.memory": lengths.host_memory,
    "audio.wenet": audio.wenet,
    **{f"audio.features.{name}": partial(audio.features, name) for name in audio.FEATURES},
    "audio.resample": audio.resample,
    "providers.halves": providers.halves,
    "providers.int8": providers.int8,
    "graph.genstats": lower_level.genstats,
    "elementwise.axpby": lower_level.elementwise,
    "accelerate.whisper-tiny": partial(drop_in.whisper, "tiny"),
    "accelerate.whisper-large-v3": partial(drop_in.whisper, "large-v3"),
    "accelerate.wav2vec2-base": drop_in.wav2vec2,
    **{
        f"startup.{each.name}": partial(startup.figures, each)
        for each in (*WORKLOADS, *WHOLE_NETWORKS)
        if each.name in ("wenet.b32", "whisper.b16") or each in WHOLE_NETWORKS
    },
}

CPU_SCENARIOS: dict[str, Callable[[], Iterator[Figure]]] = {"audio.cpu": cpu_features.figures}


def _parser() -> argparse.ArgumentParser:
    names = [precision.name for precision in PRECISIONS]
    usual = [peer for peer in PEERS if peer != AUTOTUNE]
    parser = argparse.ArgumentParser("python -m benchmarks", description="dnnwrap and its peers.")
    parser.add_argument("workloads", nargs="*", default=["*"], help="such as wenet.b1 or 'layer.*'")
    parser.add_argument("--peers", nargs="+", default=usual, choices=PEERS, help="run only these")
    parser.add_argument("--skip", nargs="+", default=[], choices=PEERS, help="peers to leave out")
    parser.add_argument("--precision", nargs="+", default=names, choices=names)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--json", type=Path, help="also save the figures and the errors here")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()

    def is_chosen(name: str, precision: str) -> bool:
        return precision in options.precision and any(fnmatch(name, p) for p in options.workloads)

    compared = [(w, p) for w in COMPARED for p in w.precisions if is_chosen(w.name, p.name)]
    possible = SCENARIOS if options.device == "cuda" else CPU_SCENARIOS
    scenarios = [name for name in possible if is_chosen(name, FLOAT16.name)]
    if not compared and not scenarios:
        names = [*(each.name for each in COMPARED), *possible]
        parser.error(f"nothing matches. The workloads: {', '.join(names)}")
    try:
        where = dw.Runtime(options.device).device_description
    except dw.Error as error:
        parser.error(str(error))

    peers = set(options.peers) - set(options.skip)
    rows, figures = [], {}
    for workload, precision in compared:
        rows.append(measure(workload, precision, options.device, peers))
        times = {name: round(time) for name, time in rows[-1].microseconds.items()}
        output.note(f"{workload.name} {precision.name}: {times}")
        # A long run may be cut before its table.
        for name, failure in (rows[-1].failures | rows[-1].unable).items():
            output.note(f"  {name}: {failure}")
    torch.backends.cudnn.benchmark = False  # which is PyTorch's faster way on a new shape
    for name in scenarios:
        with torch.no_grad():
            figures[name] = list(possible[name]())
        output.note(f"{name}: {[round(float(figure.dnnwrap or 0), 2) for figure in figures[name]]}")

    print(f"{where}, PyTorch {torch.__version__}")
    report.comparisons(rows)
    report.memory(rows)
    report.scenarios(figures)
    if options.json:
        saved = {"device": where, "contests": rows, "scenarios": figures}
        options.json.write_text(json.dumps(saved, indent=1, default=dataclasses.asdict))
    return int(any(row.failures for row in rows))


with tempfile.TemporaryDirectory() as cache:
    os.environ["DNNWRAP_CACHE_DIR"] = cache  # so that no earlier run decides this one
    sys.exit(main())
