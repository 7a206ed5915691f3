"""Checking any candidate's result against its tasks, run one at a time by the plainest engines."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.base.errors import DeviceError
from dnnwrap.lowering.protocols import NO_SLOT, Backend, Candidate, Executable, Launch, Rejected
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.tuning.benchmark_inputs import BenchmarkInputs, deviation, specified_rows

_TRUSTED_ENGINE = "direct"
_CHUNKS, _CHUNK, _END_CHUNK = 48, 4096, 32768  # in values; faults gather at the ends
_NANS = 4
_TOLERANCES = {dtypes.FLOAT32: 1e-5, dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 1.6e-2}
_TF32_TOLERANCE = 2e-3
_OUTLIER = 16  # tolerances, for any one value: a mean hides a few that are plain wrong
_INTEGER_BIAS = 1 << 25  # too large for a sum in float32 to stay exact
_CONSTANTS = ("weight", "bias", "mean", "scale", "shift", "statistics")
_ADDED = ("residual", "positions")

Array = NDArray[Any]


class Wrong(Rejected):
    """A candidate ran, and its result is not the reference's."""


class Check:
    """It takes over a trial's inputs. The links need memory only while it is being made."""

    def __init__(
        self, backend: Backend, inputs: BenchmarkInputs, workspace: int, allow_tf32: bool
    ) -> None:
        self._backend = backend
        self._inputs = inputs
        problem = inputs.problem
        self._x, self._y = problem[0].operands["x"], problem[-1].y
        self._tolerance = max(
            tolerance(problem, allow_tf32), *(t.op.rounding_error for t in problem)
        )

        rows, (_, row_stride, *_) = specified_rows(problem), inputs.tensors[-1]["y"].strides
        size = math.prod(self._y.shape)
        is_prefix = row_stride * self._y.shape.rows == size
        self._chunks = _spread(rows * row_stride if is_prefix else size)
        indices = np.concatenate([np.arange(each.start, each.stop) for each in self._chunks])
        self._is_specified = indices // row_stride % self._y.shape.rows < rows
        self._nans = self._sources_of(indices[self._is_specified])

        self._fill_inputs()
        with ExitStack() as owner:
            reference = _reference(backend, owner, inputs, workspace)
            owner.callback(backend.synchronize)
            self._expected = self._sample(reference, workspace=0)
            with self._nans_in_x():
                self._expected_with_nans = self._sample(reference, workspace=0)

    def vet(self, executable: Executable, launch: Launch, workspace: int) -> None:
        """Raise Wrong unless `launch` computes the problem."""
        inputs = self._inputs
        if not self._expected.size:
            raise Rejected("the trial is too small to hold an output that could be checked")
        try:
            found = self._sample(launch, workspace)
            self._compare(found, self._expected, "it leaves outputs unwritten, or makes NaN")
            if self._sample(launch, workspace, poison=0x3C).tobytes() != found.tobytes():
                raise Wrong("two runs give different bits")
            if self._nans:
                with self._nans_in_x():
                    found = self._sample(launch, workspace)
                self._compare(found, self._expected_with_nans, "it loses or spreads NaN")
            if executable.verify:
                try:
                    executable.verify(inputs.tensors, inputs.workspace_slot, inputs.addresses)
                except Rejected as rejection:
                    raise Wrong(str(rejection)) from None
                self._fill_inputs()  # which are the verifier's to overwrite
        except DeviceError:
            self._fill_inputs()  # it may have written anywhere, and the next must not be blamed
            raise

    def _compare(self, found: Array, expected: Array, about_nan: str) -> None:
        if expected.dtype.kind == "i":
            if (found != expected).any():
                raise Wrong("its integers are not exact")
            return
        with np.errstate(all="ignore"):
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            if (np.isnan(found) != np.isnan(expected)).any():
                raise Wrong(about_nan)
            is_finite = np.isfinite(expected)
            errors, sizes = np.abs(found - expected)[is_finite], np.abs(expected[is_finite])
            if not errors.size:
                return
            scale = max(_root_mean_square(sizes), 0.5)
            if not _root_mean_square(errors) <= self._tolerance * scale:
                raise Wrong(f"its error is over {self._tolerance:.2g}")
            if (errors > _OUTLIER * self._tolerance * np.maximum(sizes, scale)).any():
                raise Wrong(f"an output's error is over {_OUTLIER * self._tolerance:.2g}")

    def _sample(self, launch: Launch, workspace: int, poison: int = 0xFF) -> Array:
        """Run on memory that holds nothing of use. All ones are NaN in every float type."""
        backend, inputs, size = self._backend, self._inputs, self._y.dtype.itemsize
        scratch = [(inputs.addresses[inputs.workspace_slot], workspace)]
        scratch += [
            (address, task.operands[role].nbytes)
            for task, role, address in self._operands(
                *{each for task in inputs.problem for each in task.op.scratch}
            )
        ]
        for address, nbytes in scratch:
            if count := nbytes // dtypes.FLOAT32.itemsize:
                backend.fill_random(address, count, dtypes.FLOAT32, 1.0)
        parts = {
            inputs.y_address + chunk.start * size: np.full(len(chunk) * size, poison, np.uint8)
            for chunk in self._chunks
            if chunk
        }
        for address, part in parts.items():
            backend.write(address, part)
        launch(inputs.addresses, backend.stream)
        for address, part in parts.items():
            backend.read(address, part, backend.stream)
        sample = np.concatenate([np.empty(0, np.uint8), *parts.values()])
        return sample.view(self._y.dtype)[self._is_specified]

    def _operands(self, *roles: str) -> Iterator[tuple[Task[Any], str, int]]:
        inputs = self._inputs
        for task, tensors in zip(inputs.problem, inputs.tensors, strict=True):
            for role in roles:
                if role in tensors:
                    yield task, role, inputs.addresses[tensors[role].slot]

    def _fill_inputs(self) -> None:
        """A trial's operands of one size are equal, which would hide taking one for another."""
        rng = np.random.default_rng(0)
        for task, role, address in self._operands(*_CONSTANTS):
            shape, dtype, *_ = task.operands[role]
            values: Array
            if dtype.kind == "i":
                bound = min(-np.iinfo(dtype).min, _INTEGER_BIAS)
                values = rng.integers(-bound, bound, shape)
            else:
                values = rng.standard_normal(shape, np.float32) * deviation(task, role)
            self._backend.write(address, values.astype(dtype))
        for number, (task, role, address) in enumerate(self._operands(*_ADDED), start=2):
            shape, dtype, *_ = task.operands[role]
            self._backend.fill_random(address, math.prod(shape), dtype, 1 / number)
        x = self._x
        self._backend.fill_random(self._inputs.x_address, math.prod(x.shape), x.dtype, 1.0)

    def _sources_of(self, outputs: Array) -> list[int]:
        """The addresses of a few values of x that these outputs read, so that a NaN there shows."""
        inputs, x, y = self._inputs, self._x, self._y
        if x.dtype.kind == "i" or not outputs.size:
            return []
        addresses = set()
        for number, at in enumerate(np.linspace(0, outputs.size - 1, _NANS, dtype=int)):
            axes = zip(inputs.tensors[-1]["y"].strides, y.shape, strict=True)
            index = [int(outputs[at]) // stride % size for stride, size in axes]
            for task in reversed(inputs.problem):
                for axis, window in enumerate(task.op.windows(), start=1):
                    first = index[axis] * window.stride - window.before
                    taps = range(first, first + window.extent, window.dilation)
                    inside = [tap for tap in taps if 0 <= tap < task.shape[axis]] or [0]
                    index[axis] = inside[number % len(inside)]
            index[3] = index[3] * x.shape.channels // y.shape.channels  # in the same group
            offset = int(np.dot(index, inputs.tensors[0]["x"].strides))
            addresses.add(inputs.x_address + offset * x.dtype.itemsize)
        return sorted(addresses)

    @contextmanager
    def _nans_in_x(self) -> Iterator[None]:
        backend, dtype = self._backend, self._x.dtype
        saved = {address: np.empty(1, dtype) for address in self._nans}
        for address, value in saved.items():
            backend.read(address, value, backend.stream)
            backend.write(address, np.full(1, np.nan, dtype))
        try:
            yield
        finally:
            for address, value in saved.items():
                backend.write(address, value)


def can_check(problem: Problem) -> bool:
    """It must have one result, and dense operands of the roles that a check fills."""
    known = {"x", "y", "table", *_CONSTANTS, *_ADDED}
    return not problem[-1].op.is_in_place and not any(
        task.pitches or task.op.is_side_output or {*task.operands} - known - {*task.op.scratch}
        for task in problem
    )


def _spread(size: int) -> list[range]:
    """All of a small tensor, and else its two ends and chunks between them."""
    middle = size - 2 * _END_CHUNK
    if middle <= _CHUNKS * _CHUNK:
        return [range(size)]
    # Even steps could meet the same part of every row or tile.
    rng, share = np.random.default_rng(0), middle // _CHUNKS
    starts = _END_CHUNK + share * np.arange(_CHUNKS) + rng.integers(0, share - _CHUNK + 1, _CHUNKS)
    chunks = (range(start, start + _CHUNK) for start in starts)
    return [range(_END_CHUNK), *chunks, range(size - _END_CHUNK, size)]


def _root_mean_square(values: Array) -> float:
    return math.sqrt(np.square(values).mean())


def tolerance(problem: Problem, allow_tf32: bool) -> float:
    """For the root mean square of the errors, on values near one."""
    allowed = [_TOLERANCES.get(task.y.dtype, 0.0) for task in problem]
    if allow_tf32 and any(task.op.convolves and task.dtype == dtypes.FLOAT32 for task in problem):
        allowed.append(_TF32_TOLERANCE)
    return max(allowed)


def _reference(
    backend: Backend, owner: ExitStack, inputs: BenchmarkInputs, workspace: int
) -> Launch:
    """The trial's tasks one at a time, with memory for the links between them."""
    links: list[int] = []
    launches = []
    for task, by_role in zip(inputs.problem, inputs.tensors, strict=True):
        tensors = dict(by_role)
        for role in ("x", "y"):
            if role in tensors and tensors[role].slot == NO_SLOT:
                if role == "y" and "x" in tensors:  # a task without an x works in place
                    links.append(backend.allocate(owner, task.y.nbytes))
                tensors[role] = tensors[role]._replace(slot=len(inputs.addresses) + len(links) - 1)
        executable = _trusted(backend, owner, task, workspace).build(owner)
        launches.append(executable.bind([tensors], inputs.workspace_slot))

    def launch_all(addresses: Sequence[int], stream: int) -> None:
        for launch in launches:
            launch([*addresses, *links], stream)

    return launch_all


def _trusted(backend: Backend, owner: ExitStack, task: Task[Any], workspace: int) -> Candidate:
    """From any provider, whichever of them the settings allow to compete."""
    found: list[Candidate] = []
    for provider in backend.providers:
        if not task.op.convolves:
            found += provider.candidates((task,), workspace)
        elif plain := provider.lookup(owner, (task,), _TRUSTED_ENGINE, workspace):
            found.append(plain)
    if not found:
        raise DeviceError(
            f"{backend.name} has no reference for {task}, so a search cannot check its "
            "candidates. Use tune='measure'."
        )
    return min(found, key=attrgetter("priority"))
