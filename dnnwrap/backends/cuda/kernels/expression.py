"""The pointwise tasks at the end of a fusion group: the host's side of expression.cuh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.lowering.protocols import TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, is_link
from dnnwrap.ops.movement import FillHalo
from dnnwrap.ops.pointwise import Extent, Pointwise


class _View(NamedTuple):
    data: args.Pointer
    pitch: int


class ExpressionArgs(NamedTuple):
    operands: Annotated[Sequence[_View], "OPERANDS + 1"]
    results: Annotated[Sequence[_View], "RESULTS + 1"]
    packing: args.Packing
    group_pixels: args.Divisor


_NO_VIEW = _View(0, 0)


def are_pointwise(tasks: Problem) -> bool:
    """Whether they can follow a result, and keep its shape."""
    ops = (task.op for task in tasks)
    return all(op == FillHalo(0) or (isinstance(op, Pointwise) and not op.channels) for op in ops)


def lambda_of(op: Pointwise | None, activation: str | None = None) -> str:
    """In C++, a function of a value and its operands' values: the activation, and then the op."""
    statements = list[str]()
    last = _add_steps(statements, op, "x", 0) if op else "x"
    first = f"x = {activation}(x); " if activation else ""
    return f"[](float x, const float* in) {{ {first}{' '.join(statements)} return {last}; }}"


def _add_steps(statements: list[str], op: Pointwise, x: str, loaded: int) -> str:
    """Returns its result's name. Its operands follow so many others in `in`."""
    names = {"x": x, **{role: f"in[{loaded + n}]" for n, role in enumerate(op.inputs[1:])}}
    for number, step in enumerate(op.steps):
        last = names[f"t{number}"] = f"t{len(statements)}"
        statements.append(f"const float {last} = {step.renamed(names).cuda};")
    return last


@dataclass(frozen=True)
class Expression:
    """Its x is the first task's y or, where that task is pointwise too, that task's x."""

    tasks: Problem = ()

    def macros(self) -> args.Macros:
        operands, results = list(self._operands()), self._results()
        statements, last, loaded = list[str](), "x", 0
        for index, task in enumerate(self.tasks):
            if isinstance(op := task.op, Pointwise):
                last, loaded = _add_steps(statements, op, last, loaded), loaded + len(op.extents)
            if index in results:
                statements.append(f"out[{results.index(index)}] = {last};")
        has_halos = (int(self.tasks[index].op.is_in_place) for index in results)
        return args.packing_macros(self.packed) | {
            "OPERANDS": len(operands),
            "RESULTS": len(results),
            "NEEDS_ITEM": any(task.op.reads_lengths for task in self.tasks),
            "IS_PACKED": self.packed is not None,
            "EACH_OPERAND(X)": " ".join(f"X({n}, {e.name})" for n, (*_, e) in enumerate(operands)),
            "EACH_RESULT(X)": " ".join(f"X({n}, {halo})" for n, halo in enumerate(has_halos)),
            "EXPRESSION": " ".join(statements),
        }

    def fields(self, tensors: TensorArgs, least_stages: int = 1) -> ExpressionArgs:
        """`tensors` end with those of its tasks."""
        own, packed = tensors[len(tensors) - len(self.tasks) :], self.packed

        def view(index: int, role: str) -> _View:
            return _View(args.pointer(own[index], role), args.pitch(self.tasks[index], role))

        with_table = own[self.tasks.index(packed)] if packed else {}
        _, rows, columns, _ = self.tasks[-1].shape if self.tasks else (1, 1, 1, 1)
        return ExpressionArgs(
            operands=[*(view(index, role) for index, role, _ in self._operands()), _NO_VIEW],
            results=[*(view(index, "y") for index in self._results()), _NO_VIEW],
            packing=args.packing(with_table, packed, least_stages),
            group_pixels=args.divisor(columns if packed else rows * columns),
        )

    @property
    def tables(self) -> int:
        """Its operands that have one value for each channel."""
        return sum(extent is Extent.CHANNEL for *_, extent in self._operands())

    @property
    def packed(self) -> Task[Any] | None:
        return next((task for task in self.tasks if task.rule), None)

    def _operands(self) -> Iterator[tuple[int, str, Extent]]:
        for index, task in enumerate(self.tasks):
            if isinstance(op := task.op, Pointwise):
                yield from ((index, *each) for each in zip(op.inputs[1:], op.extents, strict=True))

    def _results(self) -> list[int]:
        """The last task to write each tensor that is stored."""
        is_last = [not task.op.is_in_place for task in self.tasks[1:]] + [True]
        return [n for n in range(len(self.tasks)) if is_last[n] and not is_link(self.tasks, n, "y")]
