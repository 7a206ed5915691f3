"""Pointwise work that no epilogue has taken, as few expressions, each beside its producer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import Constant, Epilogue, Graph, Node, Value
from dnnwrap.ir.op import numbered
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.norms import BatchNorm
from dnnwrap.ops.pointwise import EpilogueOp, Extent, Pointwise
from dnnwrap.ops.views import DepthToTime, Slice

_MOST_STEPS, _MOST_OPERANDS = 16, 8  # that merging makes; a thread keeps them all in registers


def merged(graph: Graph) -> Graph:
    """A node takes in the expression of each operand that nothing else reads."""
    readers, nodes = graph.readers(), dict[Value, Node]()
    for node in map(_as_pointwise, graph.nodes):
        for value in list(node.operands.values()) if _is_plain(node) else ():
            first = nodes.get(value)
            if first and readers[value] == 1 and (both := _merged(first, node)):
                del nodes[value]
                node = both
        nodes[node.y] = node
    return graph.with_nodes(_early(list(nodes.values())))


def with_side_outputs(graph: Graph) -> Graph:
    """Marks the expressions whose x must be stored, even by a kernel that computes both."""
    readers, parents = graph.readers(), {view.parent for view in graph.views.values()}

    def marked(node: Node) -> Node:
        is_stored = readers[node.x] > 1 or node.x in graph.views or node.x in parents
        if not isinstance(node.op, Pointwise) or not is_stored:
            return node
        return replace(node, op=replace(node.op, is_side_output=True))

    return graph.with_nodes(map(marked, graph.nodes))


def _is_plain(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and not node.op.channels


def _as_pointwise(node: Node) -> Node:
    """With its epilogue within its expression, unless that holds a user's function."""
    op, epilogue, operands = node.op, node.epilogue, dict(node.operands)
    x, statistics, bias = Expr("x"), operands.get("statistics"), operands.get("bias")
    is_known = isinstance(epilogue.activation, str | None) and isinstance(bias, Constant | None)
    if not is_known or node.y.type.is_static or node.y.type.dtype.kind == "i":
        return node
    if isinstance(op, BatchNorm) and isinstance(statistics, Constant):
        operands["mean"], operands["scale"] = (Constant(statistics.data[:, :, [i]]) for i in (0, 1))
        steps = [(x - Expr("mean")) * Expr("scale") + Expr("shift")]
    elif isinstance(op, Pointwise) and not op.channels:
        steps = list(op.steps)
    elif isinstance(op, EpilogueOp):
        steps = []
    else:
        return node
    if isinstance(bias, Constant):
        operands["bias"] = Constant(bias.precise.astype("float32"))
    later = [x + Expr(role) for role in ("bias", "residual") if role in operands]
    if isinstance(epilogue.activation, str):
        later.append(ACTIVATIONS[epilogue.activation].expression)
    for each in later:
        last = f"t{len(steps) - 1}" if steps else "x"
        steps.append(each.renamed({"x": last, "bias": "bias", "residual": "residual"}))
    labels = node.labels + node.epilogue_labels
    whole = replace(node, labels=labels, epilogue=Epilogue(), epilogue_labels=())
    return _node(whole, steps, operands, node.x)


def _node(node: Node, steps: Sequence[Expr], operands: Mapping[str, Value], x: Value) -> Node:
    """With these steps, in which the operands have any names but the steps' own."""
    used = (operands[name] for step in steps for name in step.operands if name in operands)
    values = list(dict.fromkeys((x, *used)))
    roles = dict(zip(values, numbered("x", len(values)), strict=True))
    names = {name: roles[value] for name, value in operands.items() if value in roles}
    names |= {f"t{number}": f"t{number}" for number in range(len(steps))}
    extents = tuple(Extent.of(value.type, x.type) for value in values[1:])
    op = Pointwise(tuple(step.renamed(names) for step in steps), extents)
    return replace(node, op=op, operands={role: value for value, role in roles.items()})


def _merged(first: Node, second: Node) -> Node | None:
    one, two = first.op, second.op
    if not (isinstance(one, Pointwise) and isinstance(two, Pointwise) and _is_plain(first)):
        return None
    count, operands = len(one.steps), {**first.operands}
    is_small = count + len(two.steps) <= _MOST_STEPS
    is_small &= len(first.operands) + len(second.operands) <= _MOST_OPERANDS + 1
    if not is_small or first.y.type.is_ragged != second.y.type.is_ragged:
        return None
    names = {f"t{number}": f"t{count + number}" for number in range(len(two.steps))}
    for role, value in second.operands.items():
        names[role] = f"t{count - 1}" if value is first.y else f"later {role}"
        operands[f"later {role}"] = value
    steps = [*one.steps, *(step.renamed(names) for step in two.steps)]
    layer = ", ".join(dict.fromkeys([*first.layer.split(", "), second.layer]))
    both = replace(second, layer=layer, labels=first.labels + second.labels)
    return _node(both, steps, operands, first.x if second.x is first.y else second.x)


def _early(nodes: Sequence[Node]) -> Iterator[Node]:
    """Each expression runs right after its last operand is made, and takes that as its x.

    Tuning can then join the two. A slice is no work, so it must not come between them. After a
    reshape there is nothing to join, so an expression stays before its reader.
    """
    places: dict[Value, tuple[int, ...]] = {}
    placed, reshaped = [], {node.y for node in nodes if isinstance(node.op, DepthToTime)}
    for index, node in enumerate(nodes):
        place: tuple[int, ...] = (index,)
        last = max(node.operands.values(), key=lambda each: places.get(each, ()), default=None)
        if last in places and last not in reshaped and isinstance(node.op, Pointwise | Slice):
            place = (*places[last], index)
            is_alike = last.type.is_ragged == node.y.type.is_ragged and not last.type.is_static
            if isinstance(node.op, Pointwise) and _is_plain(node) and is_alike:
                node = _node(node, node.op.steps, node.operands, last)
        places |= dict.fromkeys(node.results.values(), place)
        placed.append((place, node))
    return (node for _, node in sorted(placed, key=lambda each: each[0]))
