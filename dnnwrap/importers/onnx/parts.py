"""What to tell of a graph that cannot run whole: the ops that we lack, and the parts that can."""

import heapq
import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dnnwrap.base import checks, dtypes
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.tensors import Tensor
from dnnwrap.importers.onnx import cutting, table
from dnnwrap.importers.onnx.file import File, Node
from dnnwrap.importers.onnx.importer import OF_SHAPES, PASSING, Evaluator, Importer
from dnnwrap.importers.onnx.layouts import Layout, layouts
from dnnwrap.importers.onnx.values import Missing

_MOST_SHOWN, _MOST_OPS_SHOWN = 3, 40
_MOST_BEFORE, _MOST_AFTER = 8, 64  # nodes before a part's first convolution, and after its last
_TIME_AXES = (None, 2, 1, 3)


class _Part(NamedTuple):
    weights: int  # of its convolutions
    convolutions: int
    root: str
    output: str


def advice(constants: Evaluator, nodes: Sequence[Node]) -> str:
    """Sentences and lines about these nodes, which have not been imported."""
    text = ""
    if lacking := _lacking(constants.file, nodes):
        text += f" dnnwrap lacks these of its ops: {checks.listing(lacking, _MOST_OPS_SHOWN)}."
    parts = sorted(_parts(constants, nodes), reverse=True)[: 4 * _MOST_SHOWN]
    lines = list(islice(filter(None, (_flags(constants, part) for part in parts)), _MOST_SHOWN))
    if lines:
        text += "\nThe largest parts that it can run (in Python, inputs= and outputs=):\n"
    return text + "\n".join(lines)


def _lacking(file: File, nodes: Sequence[Node]) -> list[str]:
    """Of those that read more of an input than its size."""
    data, found = set(file.inputs), set[str]()
    chosen = set(nodes)
    for node in file.nodes:
        if node.op not in OF_SHAPES and not data.isdisjoint(node.reads):
            data.update(node.outputs)
            if node in chosen and node.op not in table.OPS and node.op not in PASSING:
                found.add(node.shown_op)
    return sorted(found)


def _flags(constants: Evaluator, part: _Part) -> str | None:
    """Those with which it does load."""
    names = {"--input-tensor": part.root, "--output-tensor": part.output}
    for axis in _TIME_AXES if (part.root + part.output).isprintable() else ():
        with suppress(InputError):
            cutting.imported(constants, part.root, [part.output], axis, None)
            flags = [f"{flag} {shlex.quote(name)}" for flag, name in names.items()]
            flags += [f"--time-axis {axis}"] * (axis is not None)
            count = f"{part.convolutions} convolution{'s' * (part.convolutions > 1)}"
            return f"  {' '.join(flags)}  # {count} with {part.weights:,} weights"
    return None


def _parts(constants: Evaluator, nodes: Sequence[Node]) -> Iterator[_Part]:
    """From the earliest tensor that leads to each convolution which no earlier one has reached."""
    file, reached = constants.file, set[str]()
    for conv in nodes:
        if conv.op not in table.CONVOLUTIONS or not conv.reads or reached & {*conv.outputs}:
            continue
        for root in _roots(file, conv.reads[0], is_first=not reached):
            grown = [each for each in _grown(constants, root) if _holds(each, conv)]
            if grown:
                importer = max(grown, key=lambda each: len(each.values))
                reached.update(n for n, x in importer.values.items() if isinstance(x, Tensor))
                yield from _largest(importer)
                break


def _holds(importer: Importer, node: Node) -> bool:
    return any(isinstance(importer.values.get(name), Tensor) for name in node.outputs)


def _roots(file: File, name: str, is_first: bool) -> list[str]:
    roots = [name]
    while len(roots) < _MOST_BEFORE and (node := file.producers.get(roots[0])):
        read = [each for each in node.reads if each not in file.constants]
        if len(read) != 1 or node.op not in table.OPS or node.op in table.CONVOLUTIONS:
            break
        roots.insert(0, read[0])
    return [*file.inputs[:_MOST_BEFORE] * is_first, *roots]


def _grown(constants: Evaluator, root: str) -> Iterator[Importer]:
    """All that can be made of a tensor, on each of the layouts that it may have."""
    file, choices = constants.file, list[Layout]()
    for axis in _TIME_AXES:
        with suppress(InputError):
            choices = choices or layouts(constants, root, axis)
    for layout in choices:
        with suppress(InputError):
            importer = Importer(constants, root, layout.builder(dtypes.FLOAT32))
            waiting, last = [file.places[node] for node in file.consumers[root]], -1
            while waiting:
                if (place := heapq.heappop(waiting)) != last:
                    importer.add(node := file.nodes[last := place])
                    made = (n for n in node.outputs if not isinstance(importer.values[n], Missing))
                    for user in (user for name in made for user in file.consumers[name]):
                        heapq.heappush(waiting, file.places[user])
            yield importer


def _largest(importer: Importer) -> Iterator[_Part]:
    """With the most convolutions. It ends where nothing bypasses its output, if it can."""
    file, behind, ends = importer.file, dict[str, int](), list[str]()
    for number, (name, y) in enumerate(importer.values.items()):
        if name != importer.root and (node := file.producers.get(name)):
            behind[name] = (node.op in table.CONVOLUTIONS) << number  # a set of them, as bits
            for each in node.reads:
                behind[name] |= behind.get(each, 0)
            if isinstance(y, Tensor) and _is_result(importer, y):
                ends.append(name)
    if most := max((behind[name].bit_count() for name in ends), default=0):
        ends = [name for name in ends if behind[name].bit_count() == most][:_MOST_AFTER]
        end = next((name for name in reversed(ends) if _is_only_way(importer, name)), ends[-1])
        nodes = [n for n in file.ancestors([end], {importer.root}) if _holds(importer, n)]
        kernels = [importer.value(n.inputs[1]) for n in nodes if n.op in table.CONVOLUTIONS]
        yield _Part(sum(math.prod(w.shape) for w in kernels), len(kernels), importer.root, end)


def _is_result(importer: Importer, y: Tensor) -> bool:
    with suppress(InputError):
        return bool(importer.builder.result(y))
    return False


def _is_only_way(importer: Importer, end: str) -> bool:
    file = importer.file
    nodes = set(file.ancestors([end], {importer.root}))
    inner = (name for node in nodes if _holds(importer, node) for name in node.outputs)
    users = (user for name in inner if name != end for user in file.consumers[name])
    return all(user in nodes or user.op in OF_SHAPES for user in users)
