"""A program on packed items, with what a call needs to know of it."""

from dnnwrap.execution.calls.ends import Output
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.ir.receptive_field import longest_span
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.passes.extents import receptive_fields


class PackedProgram:
    def __init__(self, program: Program) -> None:
        assert program.packer is not None
        self.program, self.packer, graph = program, program.packer, program.source
        self.fields = receptive_fields(graph)
        # What a pass gathers is its first output, and no array of the caller's.
        specs = [IOSpec("gathered", "NC", ()), *program.io[len(graph.inputs) :]]
        self.outputs = [
            Output(program, spec, value.type, field)
            for spec, value, field in zip(
                specs[-len(graph.outputs) :], graph.outputs, self.fields, strict=True
            )
        ]
        self.shortest, self.longest = program.shortest[0], program.longest
        self.least_window = longest_span(self.fields)
        self.frame = program.packed_signature(1).tensors[0].shape
        self.row_size = self.frame.columns * self.frame.channels
        self._signatures: dict[int, Signature] = {}

    def signature(self, units: int) -> Signature:
        bucket = self.packer.bucket(units)
        found = self._signatures.get(bucket)
        return found or self._signatures.setdefault(bucket, self.program.packed_signature(bucket))

    def plan(self, plans: PlanSource[P], units: int) -> P:
        plan = plans.get(self.program, self.signature(units))
        assert plan is not None  # no micro-batch is larger than the capacity
        return plan

    def longest_item(self, plans: PlanSource[P]) -> int:
        """That runs whole."""
        capacity = plans.capacity(self.program)
        return self.packer.longest_item(capacity) if capacity else -1
