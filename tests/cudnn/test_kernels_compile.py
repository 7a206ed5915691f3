"""NVRTC compiles every kernel for every supported generation, with no GPU."""

import io
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from cuda.core import Program

import dnnwrap as dw
from dnnwrap.backends.cuda.compiler import Kernel, compile_kernel, cuda_core
from dnnwrap.backends.cuda.driver import USUAL_STACK_BYTES, DeviceFacts
from dnnwrap.backends.cuda.kernels import args, probe, provider
from dnnwrap.backends.cuda.kernels.reduce import checksum
from dnnwrap.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from dnnwrap.base.promotion import ELEMENTS
from dnnwrap.io.features import PRESETS
from dnnwrap.ir.expression import Expr, sin
from dnnwrap.ir.frontier import Frontier
from dnnwrap.ir.graph import Epilogue, Graph
from dnnwrap.ir.types import MemoryFormat, Shape, TensorType
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.tasks import Task
from dnnwrap.nn.layers.formula import Formula
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.audio.resample import Resample
from dnnwrap.ops.audio.stats import FeatureStats
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.elementwise import StridedLoop
from dnnwrap.ops.movement import Copy, FillHalo, Pack, Unpack
from dnnwrap.ops.norms import BatchNorm, GroupNorm, LayerNorm, PartialStats, RmsNorm
from dnnwrap.ops.padding import MODES, Pad, Padding
from dnnwrap.ops.pointwise import Extent, Glu, Pointwise
from dnnwrap.ops.pooling import AvgPool, MaxPool
from dnnwrap.ops.reductions import ItemStats, Statistics
from dnnwrap.ops.streams import GatherTaps, KeepRows
from tests import sources
from tests.formulas import FORMULAS

FRAMES, WIDE = Shape(1, 100, 80, 1), Shape(1, 100, 1, 256)
STEM, FULL = Conv(1, 256, Window(3, 2), Window(3, 2)), Epilogue(True, True, "relu")

KERNELS = Path(provider.__file__).parent
SOURCES = sorted(KERNELS.rglob("*.cu"))
H100 = DeviceFacts("H100", (9, 0), 80 << 30, 132, 227 << 10)


def tensor_core_problems():
    """A large batch in float16, and a small one in bfloat16."""
    for dtype, rows in ((FLOAT16, 32768), (BFLOAT16, 128)):
        stem = Task(
            STEM, FRAMES._replace(rows=rows), dtype, Epilogue(True, False, "relu"), alignment=4
        )
        linear, y = replace(stem, epilogue=Epilogue()), stem.y.shape
        padded = Conv(256, 256, *[Window(3, 2, 1, 1, 1)] * 2)
        dense = Task(padded, y, dtype, Epilogue(True, False, "gelu"), alignment=2)
        gaps = Task(FillHalo(), y, dtype, alignment=2, rule=LengthRule())
        yield stem, gaps, dense
        depthwise = replace(dense, op=replace(padded, groups=256))
        yield stem, gaps, depthwise
        pointwise = replace(dense, shape=dense.y.shape, op=Conv(256, 256), alignment=1)
        yield stem, gaps, depthwise, pointwise
        yield linear, Task(GroupNorm(256, 8, 1e-5), y, dtype, FULL, alignment=2, rule=LengthRule())
        yield linear, Task(LayerNorm(256, 1e-5), y, dtype, FULL)
        yield dense, Task(Statistics(), dense.y.shape, dtype)
        yield dense, Task(Unpack(positions=True), dense.y.shape, dtype, alignment=1)
        yield depthwise, pointwise
    narrow = Conv(64, 64, *[Window(3, 1, 1, 1, 1)] * 2)
    yield (Task(narrow, Shape(8, 100, 40, 64), FLOAT16, FULL),)
    yield (Task(Conv(24, 40), WIDE._replace(channels=24), BFLOAT16, FULL),)
    yield (Task(Conv(256, 24, Window(3), may_sum_in_float16=True), WIDE, FLOAT16, FULL),)
    yield (Task(Conv(3, 5, Window(3)), WIDE._replace(channels=3), INT8, FULL),)


def narrow_problems(packed):
    x = Shape(1, 1 << 16, 1, 96)
    snake = Pointwise((sin(Expr("x") * Expr("x1")),), (Extent.CHANNEL,))
    between = Task(snake, x, FLOAT16), Task(FillHalo(), x, FLOAT16, **packed)
    conv = Task(Conv(96, 96, Window(7, 1, 3, 9, 9)), x, FLOAT16, Epilogue(True), alignment=2)
    yield *between, conv, *between, replace(conv, epilogue=FULL), *between
    pad = Task(Pad(Padding(1, 1), mode="reflect"), x, BFLOAT16, **packed)
    yield pad, Task(Conv(96, 96, Window(3)), pad.y.shape, BFLOAT16, alignment=2)
    last = replace(conv, op=replace(conv.op, out_channels=1))
    yield last, Task(Unpack(), last.y.shape, FLOAT16, alignment=2)
    for is_weighted in (False, True):
        pool = Task(ItemStats(True, True, is_weighted), x, FLOAT16, items=4, **packed)
        yield replace(conv, op=Conv(96, 96)), pool


def network_problems():
    packed = {"alignment": 2, "rule": LengthRule(0, 1, 2, LengthRule(1, 2))}
    steps = (sin(Expr("x") * Expr("x1")) + Expr("x2"), Expr("t0") * Expr("x3"))
    gate = Pointwise(steps, tuple(Extent)[::-1], is_side_output=True)
    for dtype in (FLOAT32, FLOAT16):
        tail = Task(gate, WIDE, dtype, items=4, **packed), Task(FillHalo(), WIDE, dtype, **packed)
        yield tail
        for inputs in (1, 256):
            yield Task(Conv(inputs, 256), WIDE._replace(channels=inputs), dtype, FULL), *tail
        yield (Task(RmsNorm(256, 1e-5), WIDE, dtype),)
        yield (Task(ItemStats(), WIDE, dtype),)
        yield (Task(ItemStats(True, True, True), WIDE, dtype, items=4, **packed),)
    yield from narrow_problems(packed)
    graph, formula = Graph(), Formula(" + ".join(FORMULAS), 256, FLOAT32)
    formula.add_to(graph, "formula", graph.input(TensorType(FLOAT32, channels=256)))
    yield (Task(graph.nodes[0].op, WIDE, FLOAT32),)
    yield (Task(ItemStats(False, True, is_partial=True), WIDE, BFLOAT16, items=1, **packed),)
    yield from ((Task(Pad(Padding(1, 2), mode=mode), WIDE, FLOAT16, **packed),) for mode in MODES)


def audio_problems():
    def chained(ops, columns=1):
        shape, dtype, rule, tasks = Shape(1, 2560, columns, 1), FLOAT32, LengthRule(), []
        for op in ops:
            tasks.append(Task(op, shape, dtype, alignment=640, rule=rule))
            (shape, dtype, *_), rule = tasks[-1].y, rule.then(op.rules()[0])
        return tuple(tasks)

    odd, largest = {"fft_size": 801, "window_size": 801}, {"fft_size": 8192, "window_size": 8192}
    recipes = [PRESETS[name] for name in ("kaldi_fbank", "whisper", "icefall")]
    recipes += [replace(PRESETS["nemo"], remove_dc=True, **sizes) for sizes in (odd, largest)]
    endings = [Copy(FLOAT16, normalize=True), FillHalo()], [Unpack()]
    for number, recipe in enumerate(recipes):
        yield chained([Pack(), recipe.ops(80).log_mel, *endings[number % 2]][number > 2 :])
    for rate in (8000, 44100):
        yield chained([Pack(), Resample.between(rate, 16000, "soxr")])
    for op in (FeatureStats("variance", is_partial=True), FeatureStats("maximum")):
        yield from (chained([op], 80), chained([op.application, Copy(BFLOAT16)], 80))


def stream_problems():
    yield (Task(KeepRows(), FRAMES, FLOAT32),)
    final, modes = Frontier(LengthRule()), ("zeros", "reflect", "replicate", "symmetric")
    layouts = (WIDE, FLOAT16), (WIDE, FLOAT32), (WIDE._replace(channels=3), BFLOAT16)
    for mode, (shape, dtype) in zip(modes, cycle(layouts)):
        op = GatherTaps(Window(3), 1, mode, 0.0, LengthRule(), final, final, history=2)
        yield (Task(op, shape, dtype, alignment=2, rule=LengthRule()),)
    for dtype, width in ((FLOAT16, 256), (BFLOAT16, 512)):
        x, packed = WIDE._replace(channels=width), {"alignment": 1, "rule": LengthRule()}
        pad = GatherTaps(Window(before=3), 1, "zeros", 0.0, LengthRule(), final, final)
        gated = Task(Conv(width, 2 * width), x, dtype, Epilogue(True), alignment=1)
        first = (Task(each, x, dtype, **packed) for each in (Pack(), pad))
        yield *first, gated, Task(Glu(), gated.y.shape, dtype)
        taps = Task(replace(pad, window=Window(15), history=14), x, dtype, **packed)
        depthwise = Conv(width, width, Window(15, 15), groups=width)
        yield (
            taps,
            Task(depthwise, taps.y.shape, dtype, Epilogue(True), alignment=15),
            Task(LayerNorm(width, 1e-5), x, dtype, Epilogue(activation="silu")),
            replace(gated, op=Conv(width, width)),
            Task(Unpack(), x, dtype, alignment=1),
        )


def strided_loop(function, metas):
    return Task(StridedLoop.over(function, metas), Shape(1, 1, 1, 1), metas[0][2])


def user_problems():
    custom = Epilogue(True, False, dw.elementwise(sources.CLASHING, BIAS=True).function)
    yield (Task(Conv(256, 256, Window(3)), WIDE, FLOAT32, custom),)
    for *others, last in list(tensor_core_problems())[:5]:
        yield *others, replace(last, epilogue=custom)
    mathematics = dw.elementwise(sources.of_each(sources.MATHEMATICS), len(sources.MATHEMATICS))
    axpby, mixed = dw.elementwise(sources.AXPBY, a=1, b=1), ((4, 1), (1, 0), ELEMENTS["bool"], True)
    for dtype in ELEMENTS.values():
        dense = ((4, 32), (32, 1), dtype, True)
        yield (strided_loop(axpby.function, [dense, mixed, dense]),)
        if dtype.name in ("int32", "float32", "float64"):
            yield (strided_loop(dw.elementwise(sources.DIALECT).function, [dense] * 2),)
        if dtype.name in ("int8", "float16", "complex64"):
            yield (strided_loop(mathematics.function, [((3,), (2,), dtype, False)] * 8),)


def all_problems():
    problems = [(Task(Conv(256, 256, Window(3)), WIDE, FLOAT32, FULL),)]
    problems += [(Task(Copy(FLOAT32), WIDE, FLOAT32, Epilogue(activation=a)),) for a in ACTIVATIONS]
    problems += [(Task(GroupNorm(256, 1, 1e-5), WIDE, FLOAT16),)]
    problems += [(Task(PartialStats(256, 256, 1e-5), WIDE, FLOAT16, alignment=1),)]
    problems += [
        (Task(Copy(dtype, source=MemoryFormat.PLANAR), WIDE, INT8),) for dtype in (INT8, INT32)
    ]
    problems += [(Task(Conv(256, 256, groups=2), WIDE, INT8, FULL),)]
    for dtype in (FLOAT32, FLOAT16, BFLOAT16):
        conv, pack = (
            Task(STEM, FRAMES, dtype, FULL),
            Task(Pack(normalize=True), FRAMES, dtype, alignment=4, rule=LengthRule()),
        )
        problems += [(conv,), (Task(Copy(dtype), FRAMES, FLOAT64), conv), (pack, conv), (pack,)]
        problems += [
            (Task(FillHalo(), WIDE, dtype, alignment=1, rule=LengthRule()),),
            (Task(Unpack(positions=True), WIDE, dtype, FULL, alignment=1),),
        ]
        problems += [
            (Task(Copy(dtype, source=MemoryFormat.PLANAR, normalize=True), WIDE, dtype, FULL),)
        ]
        ops = (Glu(), BatchNorm(256), LayerNorm(256, 1e-5), MaxPool(Window(3)), Pad())
        problems += [(Task(AvgPool(Window(3, 1, 1, 1, 1)), WIDE, dtype, FULL, 2, LengthRule()),)]
        problems += [(Task(op, WIDE, dtype, FULL),) for op in ops]
        problems += [
            (Task(Conv(256, 256, Window(3), groups=256), WIDE, dtype, FULL),),
            (Task(GroupNorm(256, 8, 1e-5), WIDE, dtype, FULL, alignment=4, rule=LengthRule()),),
        ]
        problems += [(Task(Pack(), Shape(1, 640, 1, 1), dtype, alignment=320, rule=LengthRule()),)]
    problems += tensor_core_problems()
    problems += [
        (Task(Statistics(), Shape(8, 100, 80, 24), dtype),) for dtype in (FLOAT32, BFLOAT16)
    ]
    problems += [*network_problems(), *audio_problems(), *stream_problems(), *user_problems()]
    return problems


@cache
def kernels():
    dtypes = (INT8, FLOAT32, FLOAT16, BFLOAT16)
    found = [probe.kernel(name, dtype, FULL) for dtype in dtypes for name in ("fill", "sample")]
    found.append(checksum.kernel())
    offers = [offer for problem in all_problems() for offer in provider.offers(problem, H100)]
    return dict.fromkeys(found + [each.kernel for offer in offers for each in offer.passes])


def test_the_list_covers_every_global_function():
    entry = re.compile(r"__global__\s+void\s+(?:PIPELINED\s+|__launch_bounds__\(.*?\)\s+)?(\w+)\(")
    declared = {(path, name) for path in SOURCES for name in entry.findall(path.read_text())}
    assert len(declared) == sum(path.read_text().count("__global__") for path in SOURCES)
    assert {(kernel.path, kernel.function) for kernel in kernels()} == declared
    assert all(kernel.checks for kernel in kernels())


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_every_kernel_waits_for_the_one_before_it(source):
    _, *bodies = source.read_text().split("__global__")
    triggers = "true" if source.stem == "upload" else "triggers"  # it is never a last pass
    for body in bodies:
        assert f"\n  wait_for_prior_grid({triggers});" in body.partition("return")[0]


def test_the_list_covers_every_family_and_each_offer_is_found_by_its_name():
    kernel_provider, offered = provider.KernelProvider(None, H100), set()
    for problem in all_problems():
        for offer in provider.offers(problem, H100):
            found = kernel_provider.lookup(ExitStack(), problem, offer.engine, offer.workspace)
            assert (found.engine, found.workspace) == (offer.engine, offer.workspace)
            offered.add(offer.engine.partition("(")[0])
    assert sorted(offered) == sorted(family.name for family in provider.FAMILIES)


def test_engine_names_keep_the_spelling_that_is_stored():
    kernel_provider = provider.KernelProvider(None, H100)
    problem = (Task(Conv(256, 256, Window(3)), WIDE, FLOAT16),)
    engine = "hopper_gemm(pixels=128, channels=64, warpgroups=2, teams=2, stages=4, parts=1)"
    assert kernel_provider.lookup(ExitStack(), problem, engine, 0).engine == engine
    assert kernel_provider.space(problem, engine)
    assert kernel_provider.space(problem, "unpack(steps=1)") is None
    for unknown in (engine.replace("pixels", "block_m"), engine[:-1], "hopper_gemm", "direct()"):
        assert kernel_provider.lookup(ExitStack(), problem, unknown, 0) is None


@pytest.fixture
def remarks(monkeypatch):
    """The assembler's, on each of our own compiles, so that none has to be repeated for them."""
    core, logs = cuda_core(), []

    def program(source, language, options):
        real = Program(source, language, replace(options, ptxas_options="-v"))
        logs.append(io.StringIO())
        return SimpleNamespace(compile=partial(real.compile, logs=logs[-1]))

    monkeypatch.setattr(core, "Program", program)
    return logs


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_every_kernel_compiles_and_keeps_its_stack_and_its_overlap(remarks, source, architecture):
    variants = [kernel for kernel in kernels() if kernel.path == source]
    for kernel in (each for each in variants if architecture == "sm_90" or not each.is_specific):
        cubin = compile_kernel(kernel, architecture)
        assert cubin.startswith(b"\x7fELF")
        assert kernel.function.encode() in cubin
        said = remarks[-1].getvalue()
        # A larger frame would make the driver enlarge the stack of every thread.
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", said))) <= USUAL_STACK_BYTES
        # Where it doubts that wgmmas may overlap, it only remarks on it, and each waits.
        assert "Potential Performance Loss" not in said


def test_a_compile_error_carries_the_compilers_message(tmp_path):
    (tmp_path / "bad.cu").write_text("__global__ void f() { undeclared_name(); }")
    with pytest.raises(dw.DeviceError, match="undeclared_name"):
        compile_kernel(Kernel.of(tmp_path / "bad.cu", "f", {}), "sm_90")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("count value", "Args has another size in Python"),
        ("count value last extra", "Args has another size in Python"),
        ("value count last", r"Args\.value has another offset in Python"),
        ("count value renamed", 'has no member "renamed"'),
    ],
)
def test_arguments_that_differ_from_the_c_struct_do_not_compile(tmp_path, members, message):
    source = tmp_path / "f.cu"
    source.write_text(
        f'#include "{KERNELS}/include/common.cuh"\n'
        "struct Args { i64 count; double value; i64 last; };\n"
        'extern "C" __global__ void f(const Args args) {}\n'
    )

    def compiled(names):
        layout = NamedTuple("Args", [(name, int) for name in names.split()])
        return compile_kernel(args.kernel(source, "f", layout, {}), "sm_90")

    assert compiled("count value last")
    with pytest.raises(dw.DeviceError, match=message):
        compiled(members)


@pytest.mark.parametrize(
    ("function", "macro", "message"),
    [
        ("pack", "HEADER_WORDS", "the header differs from segment_table.py's"),
        ("pack", "SEGMENT_WORDS", "Segment differs from segment_table.py's"),
        ("separable", "SHARED_BYTES", "too little shared memory"),
        ("tensor_gemm", "SHARED_BYTES", "too little shared memory"),
    ],
)
def test_a_size_that_python_gets_wrong_does_not_compile(function, macro, message):
    kernel = next(each for each in kernels() if each.function == function)
    macros = tuple((name, value - 1 if name == macro else value) for name, value in kernel.macros)
    with pytest.raises(dw.DeviceError, match=message):
        compile_kernel(replace(kernel, macros=macros), "sm_90")


def test_an_error_in_a_users_function_is_told_against_their_lines():
    source = "\ntemplate <typename T> T broken(T x) {\n  return x + undeclared;\n}"
    epilogue = Epilogue(activation=dw.elementwise(source).function)
    [offer] = provider.offers((Task(Copy(FLOAT16), WIDE, FLOAT16, epilogue),), H100)
    with pytest.raises(dw.InputError, match=r'broken\.cpp\(3\): error: .*"undeclared"') as caught:
        compile_kernel(offer.passes[0].kernel, "sm_90")
    assert "   3 |   return x + undeclared;" in str(caught.value)


@pytest.mark.parametrize("body", sources.UNRETURNED)
def test_a_missing_return_is_an_error(body):
    function = dw.elementwise(f"template <typename T> T f(T x) {{ {body} }}").function
    [offer] = provider.offers((strided_loop(function, [((1,), (1,), FLOAT32, True)] * 2),), H100)
    with pytest.raises(dw.InputError, match=r"f\.cpp\(1\): error.*return"):
        compile_kernel(offer.passes[0].kernel, "sm_90")


def test_a_new_process_can_make_its_first_compiles_in_many_threads():
    program = """
import time
from concurrent.futures import ThreadPoolExecutor
from dnnwrap.backends.cuda.compiler import compile_kernel
from dnnwrap.backends.cuda.kernels.ragged import upload

def staggered(index):
    time.sleep(index / 100)
    return compile_kernel(upload.of("x").kernel, "sm_90")[1:4].decode()

print(*set(ThreadPoolExecutor(32).map(staggered, range(32))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "ELF\n"
