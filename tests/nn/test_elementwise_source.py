"""What `elementwise` makes of a source, and what it says of a wrong one."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.sources import AXPBY

X = np.float32([1, 2])
T = "template <typename T> "


@pytest.fixture
def cpu(tmp_path):
    with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (T + "T my _kernel(T x) { return x; }", {}, "a name without spaces"),
        (T + "Tmy_kernel(T x) { return x; }", {}, "a return type"),
        (T + "f(T x) { return x; }", {}, "a return type"),
        ("float f(float x) { return x; }", {}, "needs a template"),
        (T + "T f(T x) { return x; } int g() { return 1; }", {}, "needs a template"),
        (T + "T f(T x) { return x;", {}, "braces"),
        (T + "T f(T x) { return x; } } {", {}, "braces"),
        (T + "T f(T x) { return x; } /* and", {}, "never closed"),
        (T + "T f(T x { return x; }", {}, "never closed"),
        (T + "T f(T x);", {}, "must end with a function"),
        (T + "T f(T x) { return x; }\0", {}, "null"),
        ("", {}, "must be text"),
        (X, {}, "must be text"),
        (T + "T f() { return 1; }", {}, "1 to 8 inputs"),
        (T + "T f(T a) { return a; }", {"a": 1}, "1 to 8 inputs"),
        (T + f"T f({', '.join(['T'] * 9)}) {{ return 1; }}", {}, "1 to 8 inputs"),
        (T + "T f(T x) { return x; }", {"num_outputs": 2}, "Make it void"),
        (T + "void f(T x, T& y, T& z) {}", {}, "exactly 1 T& parameters, but it has 2"),
        (T + "void f(T& y, T x) {}", {}, "must end with"),
        (T + "void f(T x, T& y) {}", {"num_outputs": 9}, "limit of 8"),
        (T + "void f(T x, T& y) {}", {"num_outputs": 0}, "at least 1"),
        (T + "T f(T a, T x) { return a; }", {"a": 1}, "would go to the parameter 'x'"),
        ("template <class T, class U = T> T f(T x, U a) { return a; }", {"a": 1}, "one type"),
        (AXPBY, {"a": 1}, "would go to the parameter 'b'"),
        (AXPBY, {"a": 1, "b": "2"}, "an int, a float or a bool"),
        (AXPBY, {"a": 1, "b": 2**63}, "past 64 bits"),
        *((AXPBY, {name: 1}, f"cannot be named '{name}'") for name in ("out", "dtype", "runtime")),
    ],
)
def test_a_wrong_source_fails_at_creation(source, options, message):
    with pytest.raises(dw.InputError, match=message):
        dw.elementwise(source, **options)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("template<class V>\r\ninline V f (const V& x,V a)\r\n{ return x - a; };\r\n", {"a": 3}),
        ("\ufeff// }é\n" + T + "__device__ T f(T x /* , T y */) { return x - '\\3'; } // {", {}),
        ("#define OPEN {\n" + T + 'T f(T x) { return x - (sizeof "}}"); }', {}),
        (T + "T f(T x, T a = 3) { return x - a; }", {}),
        (T + "T f(T x, T a, T b) { return x - a + b; }", {"b": 1, "a": 4}),
        (T + "T f(T x, T a, T b) { return x - a + b; }", {"first": 4, "second": 1}),
        (
            T + "T f(T x, int source, bool self) { return x - source * self; }",
            {"source": 3, "self": 2},
        ),
        (T + "long long f(T x) { return x - 1'000 + 997; }", {}),
        (T + "std::conditional_t<true, T, int> f(T x) { return x - 3; }", {}),
        (T + "void f(const T& x, T a, T &y) { y = x - a; }", {"a": np.int8(3)}),
    ],
)
def test_spellings(host_compiler, cpu, source, options):
    assert dw.elementwise(source, **options)(X, runtime=cpu).tolist() == [-2, -1]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((X,), {}, "takes 2 inputs, not 1"),
        ((X, X, 2), {}, "scalars by keyword"),
        ((X, 2.0), {}, "expected a NumPy"),
        ((X, dw.Graph().tensor([2])), {}, "all arrays, or all"),
        ((X, np.ones(3)), {}, r"\(2,\), \(3,\) cannot be broadcast"),
        ((X, X.astype(np.uint16)), {}, "dtype uint16"),
        ((X, X), {"alpha": 1}, "no scalar 'alpha'"),
        ((X, X), {"a": X}, "Pass an array as an input"),
        ((X, X), {"dtype": "float8"}, "unknown dtype"),
        ((X, X * 1j), {"dtype": "float32"}, "imaginary"),
        ((X, X), {"out": np.empty(2)}, "must be float32 of shape"),
        ((X, X), {"out": [X.copy(), X.copy()]}, "must hold 1 arrays"),
        ((X, X), {"out": np.broadcast_to(X, 2)}, "read-only"),
        ((X, X), {"out": X[::-1]}, "overlaps an input"),
        ((X, X), {"runtime": "cpu"}, "must be a dnnwrap.Runtime"),
    ],
)
def test_a_wrong_call(cpu, inputs, options, message):
    with pytest.raises(dw.InputError, match=message):
        dw.elementwise(AXPBY, a=1, b=1, runtime=cpu)(*inputs, **options)
    assert X.tolist() == [1, 2]


def test_it_compiles_once_for_each_type_and_the_store_keeps_that(host_compiler, cpu, tmp_path):
    axpby = dw.elementwise(AXPBY, a=1, b=1, runtime=cpu)
    for a in (2, 2.5, True):
        assert axpby(X[:, None], X.astype(np.float16), a=a)[1, 0] == 2 * a + 1
    [group] = cpu.store.contents()
    assert (group.about, group.entries) == ("axpby for the CPU", 1)
    with dw.Runtime("cpu", cache_dir=tmp_path) as again, pytest.MonkeyPatch.context() as patch:
        patch.delattr("subprocess.run")
        assert dw.elementwise(AXPBY, a=5, b=0)(X, X, runtime=again).tolist() == [5, 10]


@pytest.mark.parametrize("named", ["", "absent++"])
def test_without_a_compiler(cpu, monkeypatch, tmp_path, named):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", named)
    with pytest.raises(dw.DeviceError, match=r"axpby needs a C\+\+ compiler.*Install g\+\+"):
        dw.elementwise(AXPBY, a=1, b=1)(X, X, runtime=cpu)
    graph = dw.Graph()
    x = graph.tensor_like(X)
    [y] = cpu.build(graph, [graph.add(graph.mul(x, x), 0.5)]).execute({x: X})
    assert y.tolist() == [1.5, 4.5]


def test_an_activation_has_one_input_and_is_for_floats():
    with pytest.raises(dw.InputError, match="one input and one output, but axpby has 2 and 1"):
        dw.Conv1d(1, 1, 1, activation=dw.elementwise(AXPBY, a=1, b=1))
    x, same = np.ones((1, 1, 1), np.int8), dw.elementwise(T + "T f(T x) { return x; }")
    with pytest.raises(dw.InputError, match="no integer result"):
        dw.conv1d(x, x, activation=same)
