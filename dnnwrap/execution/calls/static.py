"""Calls that run on the caller's own tensors, with a plan for each exact shape."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayMeta, ArrayView, Dims
from dnnwrap.base.caches import Memo
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import LimitError
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.ir.receptive_field import ReceptiveField
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec
from dnnwrap.lowering.program import Call, Program, Result, Signature
from dnnwrap.passes.extents import receptive_fields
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
        self._values = (*program.source.inputs, *program.source.outputs)
        self._calls: Memo[object, Call] = Memo()
        self._splits: Memo[object, list[_Part]] = Memo(capacity=8)

    def check(self, inputs: list[ArrayView], outs: Outs) -> Call:
        metas = tuple(map(_META, inputs))
        key: tuple[Any, ...] = metas, (), False
        if given := [out for out in outs if out] if outs else None:
            key = metas, tuple(map(_META, given)), any(o.overlaps(x) for o in given for x in inputs)
        return self._calls.get(key) or self._calls.remember(key, self._checked(*key))

    def _checked(
        self, metas: Sequence[ArrayMeta], outs: Sequence[ArrayMeta], aliased: bool
    ) -> Call:
        program, io_specs = self.program, self.program.io[: len(metas)]
        for spec, meta in zip(io_specs, metas, strict=True):
            spec.check(program.name, meta)
        x = io_specs[0].shape_from(metas[0][0])
        program.check_size(x, ("rows", "columns"))
        written = []
        for index, output in enumerate(program.io[len(metas) :]):
            dims = output.dims_of(program.graph.outputs[index].type.at(x))
            for spec, meta in zip(io_specs, metas, strict=True):
                if spec.name == "residual":
                    program.check_like_result(spec.name, meta, dims)
            if outs:
                program.check_out(outs[index], dims)
            strides = outs[index][1] if outs else output.result_strides(dims)
            written.append((dims, strides, program.dtype, outs[index][3] if outs else True))
        tensors = [
            _Tensor(spec.shape_from(sizes), spec.strides_from(strides), dtype, int(not aligned))
            for spec, (sizes, strides, dtype, aligned) in zip(
                program.io, (*metas, *written), strict=True
            )
        ]
        return self._call(tensors, aliased, results=[meta[:3] for meta in written])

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
                values = zip(self._values, whole, strict=True)
                some = [t if v.type.is_static else t.part(_BATCH, *half) for v, t in values]
                yield from self._split(plans, some, aliased, rows)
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
        [field] = self._fields
        start, stop = field.span(rows.start, rows.stop, whole[0].shape.rows)
        first, count = field.first_output(start), field.rule(stop - start)
        kept = None if count == len(rows) else range(rows.start - first, rows.stop - first)
        inputs = []
        for value, tensor in zip(self._values, whole[:-1], strict=False):
            if value.type.is_ragged:  # weights stay whole
                begin = start // value.type.rule.step
                tensor = tensor.part(_ROWS, begin, begin + value.type.rule(stop - start))
            inputs.append(tensor)
        return [*inputs, whole[-1].part(_ROWS, rows.start, rows.stop)], kept

    @cached_property
    def _fields(self) -> list[ReceptiveField]:
        return receptive_fields(self.program.source)

    def _check_a_row_fits(self, plans: PlanSource[P], whole: list[_Tensor], aliased: bool) -> None:
        """Before anything is written. Only the rows near an edge differ from the middle one."""
        several = "it has several outputs" * (len(self._fields) > 1)
        if reason := global_reduction(self.program.source) or several:
            what = f"{reason}, so an item cannot be split, and one"
            plans.check_fits([(self.program, self._call(whole, aliased).signature)], what)
        count, [field] = whole[-1].shape.rows, self._fields
        edge = math.ceil(sum(map(math.fabs, (field.before, field.after, field.rule.lookahead))))
        edge += field.shortest
        near = min(count, (edge + field.edge) // field.rule.step + 3 * field.alignment)
        signatures = set()
        for row in {*range(near), *range(count - near, count)}:
            tensors, kept_rows = self._window(whole, range(row, row + 1))
            signatures.add(self._call(tensors, aliased, kept_rows).signature)
        plans.check_fits([(self.program, signature) for signature in signatures])

    def _check_splits_safely(self, tensors: list[_Tensor]) -> None:
        count = len(self.program.source.inputs)
        inputs = zip(self.program.io, tensors[:count], strict=False)
        for (spec, tensor), out in product(inputs, tensors[count:]):
            if out.view().overlaps(tensor.view()) and (spec.name != "residual" or tensor != out):
                raise LimitError(
                    f"{self.program.name}: out overlaps the {spec.name}, and the work is too large "
                    "for arena_limit to run in one piece. Pass another out, or raise the limit."
                )
