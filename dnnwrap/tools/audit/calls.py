"""Calls of a model that are planned and split as real ones are, on arrays that do not exist."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from dnnwrap.base import arrays, dtypes
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import LimitError
from dnnwrap.execution.calls.ragged import DenseCall, RaggedProgram
from dnnwrap.execution.warmup import buckets_up_to
from dnnwrap.ir.types import Shape
from dnnwrap.nn.model import Model
from dnnwrap.tools.audit.abstract_plan import AbstractPlan
from dnnwrap.tools.audit.estimator import MemoryEstimator

_MOST_VALUES = 1 << 40  # in an input
_MOST_ROUNDS = 100_000


class Planned(NamedTuple):
    abstract_plans: list[AbstractPlan]
    rounds: int
    split: str | None


@dataclass(frozen=True, eq=False)
class Caller:
    """One way in which a model may be loaded and called."""

    plans: MemoryEstimator
    model: Model
    width: int | None
    source_dtype: DType
    is_channels_last: bool

    @property
    def packed(self) -> RaggedProgram | None:
        call = self.model.dense_call()
        return call.packed if isinstance(call, DenseCall) else None

    @property
    def description(self) -> str:
        """What sets it apart from the other callers."""
        left_out = ", ".join(self.model.origin.left_out)
        words = [f"without {left_out}" if left_out else "with all its layers"]
        if not self.packed:
            order = "channels-last" if self.is_channels_last else "contiguous"
            words.append(f"on {order} {self.source_dtype} input")
        return ", ".join(words)

    def array_bytes(self, batch: int, length: int) -> tuple[int, int]:
        """Of the input, in the model's dtype or as float32 samples, and of the output."""
        x, size = self._input(batch, length), self.model.dtype.itemsize
        given = dtypes.FLOAT32.itemsize if self.model.interface.source.sample_rate else size
        results = self.model.dense_call().check([x], ()).results
        return math.prod(x.meta[0]) * given, sum(math.prod(dims) for dims, _, _ in results) * size

    def spill_bytes(self, length: int) -> int:
        packed, (_, length) = self.packed, self._in_chunks(length)
        if not (packed and length > packed.longest_item(self.plans) and packed.passes):
            return 0
        return packed.passes.spilled(length)[1]

    def call(self, batch: int, length: int) -> Planned:
        packed, call = self.packed, self.model.dense_call()
        in_windows = bool(packed and self._in_chunks(length)[1] > packed.longest_item(self.plans))
        repeats = batch if in_windows else 1  # each such item runs by itself
        x = self._input(batch // repeats, length)
        checked: Any = call.check([x], ())
        addresses = [0] * len(call.program.io)
        dispatches = islice(call.dispatches(self.plans, checked, addresses), _MOST_ROUNDS + 1)
        abstract_plans = [plan for plan, _, _ in dispatches]
        if len(abstract_plans) > _MOST_ROUNDS:
            raise LimitError(
                f"{self.model.name}: a batch of {batch} at length {length} takes over "
                f"{_MOST_ROUNDS} rounds, the limit for an audit. Raise arena_limit."
            )
        if not packed:
            in_windows = any(
                plan.signature.tensors[0].shape.rows < length for plan in abstract_plans
            )
        split = "windows" if in_windows else "batch" if len(abstract_plans) > 1 else None
        return Planned(list(dict.fromkeys(abstract_plans)), len(abstract_plans) * repeats, split)

    def last_length(self, batch: int, length: int) -> float:
        """The longest that has the same plan as this one, or that is split in the same way."""
        packed = self.packed
        if packed is None:
            return length
        if chunking := packed.chunking:
            return chunking.longest(chunking.count(length))
        packer, longest = packed.packer, packed.longest_item(self.plans)
        if length > longest:
            return math.inf
        if batch > self._most_items(packed, length):
            return longest
        return packer.longest_item(packer.bucket(batch * packer.units(length)) // batch)

    def last_batch(self, batch: int, length: int) -> int:
        """The largest that has the same plan as this one. Images have none, so it only grows."""
        packed = self.packed
        if packed is None:
            return 2 * batch - 1
        chunks, each = packed.in_chunks(length)
        padded_length = chunks * packed.packer.units(each)
        same = packed.packer.bucket(batch * padded_length) // padded_length
        return max(batch, min(same, self._most_items(packed, length)))

    def plans_up_to(self, batch: int, length: int, pushed: int = 1) -> list[AbstractPlan]:
        """All that calls and warmups up to this size can plan, for a model with a time axis."""
        streams = self.model.streams()
        length = max(length, streams.packed.shortest)  # as `warmup` does, for a short chunk
        wanted = buckets_up_to(self.plans, streams, batch, length, pushed)
        abstract_plans = (
            self.plans.get(each.program, each.signature(bucket)) for each, bucket in wanted
        )
        return list(filter(None, abstract_plans))

    def pool_bytes(self, capacity: int, length: int) -> tuple[int, int]:
        """Of the state, and at most of a push's input and outputs."""
        streams = self.model.streams()
        packed, state = streams.packed, streams.keeping(self.plans).state_bytes(capacity)
        results = [
            output.item_result(output.rows(length + packed.least_window + packed.shortest))
            for output in packed.outputs
        ]
        given = (
            length
            * packed.row_size
            * self.model.dense_call().program.source.inputs[0].type.dtype.itemsize
        )
        return state, capacity * (given + sum(math.prod(d) * t.itemsize for d, _, t in results))

    def _most_items(self, packed: RaggedProgram, length: int) -> int:
        capacity = self.plans.capacity(packed.program)
        chunks, each = packed.in_chunks(length)
        return min(capacity // packed.packer.units(each), packed.most_items) // chunks

    def _in_chunks(self, length: int) -> tuple[int, int]:
        return self.packed.in_chunks(length) if self.packed else (1, length)

    def _input(self, batch: int, length: int) -> ArrayView:
        spec = self.model.interface.source
        columns = spec.columns or (1 if self.packed else self.width or spec.width or length)
        dims = spec.dims_of(Shape(batch, length, columns, spec.channels or 1))
        if math.prod(dims) > _MOST_VALUES:
            raise LimitError(
                f"{self.model.name}: an input of shape {dims} has over {_MOST_VALUES} values, the "
                "limit for an audit."
            )
        strides = spec.result_strides(dims) if self.is_channels_last else arrays.dense_strides(dims)
        return ArrayView(
            arrays.ArrayAdapter(), None, arrays.HOST, 0, (dims, strides, self.source_dtype, True)
        )


def callers_of(plans: MemoryEstimator, model: Model, width: int | None) -> list[Caller]:
    """A packed plan serves any input. That of images depends on the input's order and dtype."""
    if model.interface.has_time:
        return [Caller(plans, model, width, model.dtype, False)]
    return [
        Caller(plans, model, width, dtype, is_channels_last)
        for dtype in dict.fromkeys((model.dtype, dtypes.FLOAT32))
        for is_channels_last in (False, True)
    ]
