"""Calls that run on the caller's own tensors, with a plan for each exact shape."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayMeta, ArrayView, Dims
from dnnwrap.base.caches import Memo
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import LimitError
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec
from dnnwrap.lowering.program import Call, Program, Result, Signature
from dnnwrap.passes.extents import receptive_field
from dnnwrap.passes.reductions import global_reduction

_META = attrgetter("meta")
_BATCH, _ROWS = 0, 1
_Part = tuple[Call, list[int]]  # of work that was split, with where its tensors start


class _Tensor(NamedTuple):
    shape: Shape
    strides: Dims
    dtype: DType
    address: int

    def part(self, axis: int, start: int, stop: int) -> "_Tensor":
        shape = self.shape._replace(**{Shape._fields[axis]: stop - start})
        offset = start * self.strides[axis] * self.dtype.itemsize
        return self._replace(shape=shape, address=self.address + offset)

    def view(self) -> ArrayView:
        meta = (self.shape, self.strides, self.dtype, True)
        return ArrayView(arrays.ArrayAdapter(), None, arrays.HOST, self.address, meta)

    def spec(self) -> TensorSpec:
        is_aligned = self.address % arrays.ALIGNMENT == 0
        return TensorSpec(
            self.shape, self.dtype, MemoryFormat.of(self.shape, self.strides, is_aligned)
        )


class StaticShapeCall(Invocation):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._calls: Memo[object, Call] = Memo()
        self._splits: Memo[object, list[_Part]] = Memo(capacity=8)

    def check(self, inputs: list[ArrayView], outs: Outs) -> Call:
        metas, out = tuple(map(_META, inputs)), outs[0] if outs else None
        key = (metas, out.meta, any(map(out.overlaps, inputs))) if out else (metas, None, False)
        return self._calls.get(key) or self._calls.remember(key, self._checked(*key))

    def _checked(self, metas: Sequence[ArrayMeta], out: ArrayMeta | None, aliased: bool) -> Call:
        program, (*io_specs, output) = self.program, self.program.io
        for spec, meta in zip(io_specs, metas, strict=True):
            spec.check(program.name, meta)
        x = io_specs[0].shape_from(metas[0][0])
        program.check_size(x, ("rows", "columns"))
        dims = output.dims_of(program.graph.outputs[0].type.at(x))
        for spec, meta in zip(io_specs, metas, strict=True):
            if spec.name == "residual":
                program.check_like_result(spec.name, meta, dims)
        if out is None:
            out = (dims, output.result_strides(dims), program.dtype, True)
        else:
            program.check_out(out, dims)
        tensors = [
            _Tensor(spec.shape_from(sizes), spec.strides_from(strides), dtype, int(not aligned))
            for spec, (sizes, strides, dtype, aligned) in zip(
                program.io, (*metas, out), strict=True
            )
        ]
        return self._call(tensors, aliased, results=((dims, out[1], program.dtype),))

    def dispatches(
        self, plans: PlanSource[P], call: Call, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        if 0 in call.results[0][0]:
            return
        plan = plans.get(self.program, call.signature)
        if plan:
            yield plan, call, addresses
            return
        types = [spec.dtype for spec in call.signature.tensors]
        tensors = [
            _Tensor(*operand, dtype, address)
            for operand, dtype, address in zip(call.operands, types, addresses, strict=True)
        ]
        if call.signature.output_aliases_input:
            self._check_splits_safely(tensors)
        # How the work is cut depends on no more of an address than its alignment.
        rests = tuple([address % arrays.ALIGNMENT for address in addresses])
        key = (call, rests, plans.arena_limit)
        parts = self._splits.get(key)
        if parts is None:
            whole = [each._replace(address=rest) for each, rest in zip(tensors, rests, strict=True)]
            parts = self._splits.remember(key, self._cut(plans, whole, call))
        for part, offsets in parts:
            plan = plans.get(self.program, part.signature)
            assert plan is not None
            moved = zip(addresses, rests, offsets, strict=True)
            yield plan, part, [address - rest + offset for address, rest, offset in moved]

    def _cut(self, plans: PlanSource[P], whole: list[_Tensor], call: Call) -> list[_Part]:
        aliased, rows = call.signature.output_aliases_input, range(whole[-1].shape.rows)
        equal: dict[object, Call] = {}  # as one object, so that a plan binds them once
        return [
            (equal.setdefault((part.signature, part.operands), part), offsets)
            for part, offsets in self._split(plans, whole, aliased, rows)
        ]

    def _call(
        self,
        tensors: Sequence[_Tensor],
        aliased: bool,
        kept_rows: range | None = None,
        results: Sequence[Result] = (),
    ) -> Call:
        specs = tuple([tensor.spec() for tensor in tensors])
        signature = Signature(self.program.token, specs, aliased, kept_rows)
        return Call(signature, tuple((each.shape, each.strides) for each in tensors), results)

    def _split(
        self, plans: PlanSource[P], whole: list[_Tensor], aliased: bool, rows: range
    ) -> Iterator[_Part]:
        """These rows of the result. Work that is too large is halved: its batch, then its rows."""
        tensors, kept_rows = self._window(whole, rows)
        call, batch = self._call(tensors, aliased, kept_rows), whole[0].shape.batch
        if plans.fits(self.program, call.signature):
            yield call, [tensor.address for tensor in tensors]
        elif batch > 1:
            for half in ((0, batch // 2), (batch // 2, batch)):
                yield from self._split(
                    plans, self._parts(whole, _BATCH, *[half] * 3), aliased, rows
                )
        else:
            if len(rows) == whole[-1].shape.rows:
                self._check_a_row_fits(plans, whole, aliased)
            if len(rows) == 1:  # where the alignment of a row far from the edges costs a copy
                plans.check_fits([(self.program, call.signature)])
            yield from self._split(plans, whole, aliased, rows[: len(rows) // 2])
            yield from self._split(plans, whole, aliased, rows[len(rows) // 2 :])

    def _window(self, whole: list[_Tensor], rows: range) -> tuple[list[_Tensor], range | None]:
        if len(rows) == whole[-1].shape.rows:
            return whole, None
        field = receptive_field(self.program.source)
        start, stop = field.span(rows.start, rows.stop, whole[0].shape.rows)
        first, count = start // field.rule.stride, field.rule(stop - start)
        bounds = (start, stop), (first, first + count), (rows.start, rows.stop)
        kept = None if count == len(rows) else range(rows.start - first, rows.stop - first)
        return self._parts(whole, _ROWS, *bounds), kept

    def _parts(self, whole: list[_Tensor], axis: int, *bounds: tuple[int, int]) -> list[_Tensor]:
        """`bounds` are those of the input, the residual and the result. Weights stay whole."""
        by_name = dict(zip(("input", "residual", "output"), bounds, strict=True))
        return [
            tensor.part(axis, *by_name[spec.name]) if spec.name in by_name else tensor
            for spec, tensor in zip(self.program.io, whole, strict=True)
        ]

    def _check_a_row_fits(self, plans: PlanSource[P], whole: list[_Tensor], aliased: bool) -> None:
        """Before anything is written. Only the rows near an edge differ from the middle one."""
        if reason := global_reduction(self.program.source):
            what = f"{reason}, so an item cannot be split, and one"
            plans.check_fits([(self.program, self._call(whole, aliased).signature)], what)
        count, field = whole[-1].shape.rows, receptive_field(self.program.source)
        edge = field.before + abs(field.after) + abs(field.rule.offset) + field.shortest
        near = min(count, edge // field.rule.stride + 2)
        signatures = set()
        for row in {*range(near), *range(count - near, count)}:
            tensors, kept_rows = self._window(whole, range(row, row + 1))
            signatures.add(self._call(tensors, aliased, kept_rows).signature)
        plans.check_fits([(self.program, signature) for signature in signatures])

    def _check_splits_safely(self, tensors: list[_Tensor]) -> None:
        *inputs, out = tensors
        for spec, tensor in zip(self.program.io, inputs, strict=False):
            if out.view().overlaps(tensor.view()) and (spec.name != "residual" or tensor != out):
                raise LimitError(
                    f"{self.program.name}: out overlaps the {spec.name}, and the work is too large "
                    "for arena_limit to run in one piece. Pass another out, or raise the limit."
                )
