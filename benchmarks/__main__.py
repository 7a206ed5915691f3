"""python -m benchmarks"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
import traceback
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
    from_pytorch,
    lengths,
    lower_level,
    providers,
    report,
    startup,
    streams,
)
from benchmarks.contenders import AUTOTUNE, PEERS
from benchmarks.lengths import Figure
from benchmarks.measuring import Row, measure
from benchmarks.plain_modules import WHOLES
from benchmarks.workloads import (
    FLOAT16,
    LAYERS,
    NETWORKS,
    ON_THE_CPU,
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
    "streams.wenet": partial(streams.wenet, from_audio=False),
    "streams.audio": partial(streams.wenet, from_audio=True),
    "streams.mimi": partial(streams.with_state, "mimi-decoder", 64, 2),
    "streams.conformer": partial(streams.with_state, "conformer-conv-causal", 256, 4),
    "streams.churn": streams.churn,
    "streams.tuning": streams.while_tuning,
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
    "accelerate.parakeet": drop_in.parakeet,
    "accelerate.conv1d": drop_in.lone_convolution,
    **{
        f"startup.{each.name}": partial(startup.figures, each)
        for each in (*WORKLOADS, *WHOLE_NETWORKS)
        if each.name in ("wenet.b32", "whisper.b16") or each in WHOLE_NETWORKS
    },
}

CPU_SCENARIOS: dict[str, Callable[[], Iterator[Figure]]] = {"audio.cpu": cpu_features.figures}
PYTORCH_SCENARIOS: dict[str, Callable[[from_pytorch.Options], Iterator[Figure]]] = {
    **{f"pytorch.{each.name}": partial(from_pytorch.network, each) for each in WHOLE_NETWORKS},
    **{f"pytorch.whole.{name}": partial(from_pytorch.whole, name) for name in WHOLES},
}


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
    parser.add_argument(
        "--only-compile",
        action="store_true",
        help="fill Inductor's cache for 'pytorch.*' and time nothing, so several may run at once",
    )
    return parser


def _figures(name: str, scenario: Callable[[], Iterator[Figure]]) -> tuple[list[Figure], str]:
    """Those that it gave before any failure, and that failure."""
    figures, failure = [], ""
    output.note(name)
    try:
        with torch.no_grad():
            for figure in scenario():
                figures.append(figure)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        output.note(failure if type(error) is from_pytorch.FailedError else traceback.format_exc())
    return figures, failure


def main() -> int:
    parser = _parser()
    options = parser.parse_args()

    def is_chosen(name: str, precision: str) -> bool:
        return precision in options.precision and any(fnmatch(name, p) for p in options.workloads)

    workloads = [*COMPARED, *(ON_THE_CPU if options.device == "cpu" else ())]
    compared = [(w, p) for w in workloads for p in w.precisions if is_chosen(w.name, p.name)]
    peers = set(options.peers) - set(options.skip)
    settings = from_pytorch.Options(options.device, peers, options.only_compile)
    possible = dict(SCENARIOS if options.device == "cuda" else CPU_SCENARIOS)
    if options.only_compile:
        compared, possible = [], {}
    possible |= {name: partial(each, settings) for name, each in PYTORCH_SCENARIOS.items()}
    scenarios = [name for name in possible if is_chosen(name, FLOAT16.name)]
    if not compared and not scenarios:
        names = [*(each.name for each in workloads), *possible]
        parser.error(f"nothing matches. The workloads: {', '.join(names)}")
    try:
        where = dw.Runtime(options.device).device_description
    except dw.Error as error:
        parser.error(str(error))

    rows: list[Row] = []
    figures: dict[str, list[Figure]] = {}
    failures: dict[str, str] = {}

    def save() -> None:
        if options.json:
            saved = {"device": where, "contests": rows, "scenarios": figures, "failures": failures}
            options.json.write_text(json.dumps(saved, indent=1, default=dataclasses.asdict))

    for workload, precision in compared:
        rows.append(measure(workload, precision, options.device, peers))
        times = {name: round(time) for name, time in rows[-1].microseconds.items()}
        output.note(f"{workload.name} {precision.name}: {times}")
        # A long run may be cut before its table.
        for name, failure in (rows[-1].failures | rows[-1].unable).items():
            output.note(f"  {name}: {failure}")
        save()
    torch.backends.cudnn.benchmark = False  # which is PyTorch's faster way on a new shape
    for name in scenarios:
        figures[name], failure = _figures(name, possible[name])
        if failure:
            failures[name] = failure
        for measured, *values in figures[name]:
            numbers = " against ".join(f"{value:.5g}" for value in values if value is not None)
            output.note(f"  {measured}: {numbers}")
        save()

    print(f"{where}, PyTorch {torch.__version__}")
    report.comparisons(rows)
    report.memory(rows)
    report.scenarios(figures)
    for name, failure in failures.items():
        print(f"FAILED {name}: {failure}")
    save()
    return int(bool(failures) or any(row.failures for row in rows))


with tempfile.TemporaryDirectory() as cache:
    os.environ["DNNWRAP_CACHE_DIR"] = cache  # so that no earlier run decides this one
    sys.exit(main())
