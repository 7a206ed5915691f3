"""Small ONNX graphs, against onnxruntime."""

import pickle

import numpy as np
import pytest

import dnnwrap as dw
from tests.onnx_files import alone, normal, session, written
from tests.reference import assert_close

LENGTH = "s = Shape(x); t = Gather(s, 2); n = Cast<to=1>(t); "
CENTRED = "a = ReduceMean(x, [2]); d = Sub(x, a); q = Mul(d, d); w = ReduceMean(q, [2]); "
MASK = (
    LENGTH + "i = Slice(s, [0], [1]); ones = ConstantOfShape<value=float[1] {1}>(i); "
    "ends = Mul(ones, n); each = Unsqueeze(ends, [1, 2]); r = Range(0.0, n, 1.0); "
    "inside = Less(r, each); mask = Cast<to=1>(inside); "
)
BRANCHES = (
    "y = If<then_branch = t () => (float[] p) { p = Relu(x) }, else_branch = e () => (float[] q) "
    "{ q = Neg(x) }>(z)"
)
UNARY = "Relu Tanh Sigmoid HardSwish HardSigmoid Mish Gelu Elu Selu Celu Softplus LeakyRelu Erf Abs"
GRAPHS = {
    **{op: f"y = {op}(x)" for op in UNARY.split()},
    "settings": "a = Elu<alpha=0.5>(x); b = Selu<alpha=2.0, gamma=3.0>(a); y = Celu<alpha=2.0>(b)",
    "functions": "a = Sin(x); b = Exp(a); d = Sqrt(b); e = Log(d); f = Cos(e); y = Reciprocal(f)",
    "numbers": "a = Sub(2.0, x); b = Pow(a, 2); d = Add(b, 1.5); e = Div(3.0, d); y = Pow(2.0, e)",
    "weights": "a = Sub(c, x); b = Div(a, c); y = PRelu(b, c)",
    "many": "a = Tanh(x); b = Max(c, x, a); d = Min(x, 0.3); e = Sum(a, b, d); y = Mean(e, x, c)",
    "clips": "a = Clip(x, -0.2, 0.3); b = Clip(x, , 0.1); d = Clip(b, -3.402e38); y = Add(a, d)",
    "where": "z = Less(x, 0.25); a = Tanh(x); y = Where(z, a, 2.0)",
    "uneven pads": "y = Conv<pads=[3, 0], strides=[2], dilations=[2]>(x, k, v)",
    "groups": "y = Conv<group=3>(x, grouped)",
    **{
        f"{op} {pad}": f'y = {op}<auto_pad="{pad}", strides=[{stride}]>(x, k4)'
        for op, stride in (("Conv", 1), ("ConvTranspose", 3))
        for pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "same with a stride": 'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, k4)',
    "same pool": 'y = MaxPool<auto_pad="SAME_UPPER", strides=[2], kernel_shape=[2]>(x)',
    "transposed": "y = ConvTranspose<strides=[3], pads=[1, 2], output_padding=[2]>(x, k4, v)",
    "ceil": "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 0], ceil_mode=1>(x)",
    **{
        f"average {n}": f"y = AveragePool<kernel_shape=[3], pads=[2, 1], count_include_pad={n}>(x)"
        for n in (0, 1)
    },
    **{m: f'y = Pad<mode="{m}">(x, [3, 1], , [-1])' for m in ("constant", "reflect", "edge")},
    "pad to a multiple": LENGTH + "a = Neg(t); b = Mod(a, 320); d = Unsqueeze(b, [0]); "
    "p = Concat<axis=0>([0, 0, 0, 0, 0], d); y = Pad(x, p)",
    "slices": "y = Slice(x, [-4, 1], [9223372036854775807, -2], [1, 2])",
    "slice by the length": LENGTH + "a = Sub(t, [3]); y = Slice(x, [0], a, [2])",
    "gather": "y = Gather<axis=1>(x, -2)",
    "split": "a, b, d = Split<axis=1>(x, [1, 3, 2]); y = Concat<axis=-2>(d, a, b)",
    "sequence": "a = Tanh(x); s = SequenceConstruct(x, a); y = SequenceAt(s, -1)",
    "matmul": "a = Transpose<perm=[0, 2, 1]>(x); b = MatMul(a, m); d = Add(v, b); y = Add(d, u)",
    "gemm": "a = GlobalAveragePool(x); b = Flatten(a); y = Gemm<alpha=0.5, beta=2.0>(b, m, v)",
    "batch norm": "y = BatchNormalization<epsilon=0.1>(x, v, u, u, v)",
    "instance norm": "y = InstanceNormalization(x, v, u)",
    "group norm": "a = Reshape(x, [0, 2, -1]); b = InstanceNormalization(a, two, [0.5, 2.0]); "
    "s = Shape(x); d = Reshape(b, s); y = Mul(d, c)",
    "one group": "a = Reshape(x, [0, 1, -1]); b = InstanceNormalization(a, [1.0], [0.0]); "
    "s = Shape(x); d = Reshape(b, s); e = Add(d, c); y = Mul(e, c)",
    "layer norm": "a = Transpose<perm=[0, 2, 1]>(x); y = LayerNormalization(a, v, u)",
    "variance": LENGTH + CENTRED + "b = Mul(w, n); e = Sub(n, 1.0); f = Div(b, e); y = Sqrt(f)",
    "squeeze-excite": "a = GlobalAveragePool(x); s = Shape(x); b = Expand(a, s); y = Mul(b, x)",
    "positions": "s = Shape<start=2>(x); p = Slice(table, [0], s, [2]); y = Add(x, p)",
    "masked mean": MASK + "a = ReduceSum(mask, [2]); w = Div(mask, a); b = Mul(w, x); "
    "y = ReduceSum<keepdims=0>(b, [2])",
    "masked softmax": MASK + "z = Equal(mask, 0.0); a = Where(z, -99.0, x); "
    "w = Softmax(a); b = Mul(w, x); y = ReduceSum(b, [2])",
    "weight norm": "n = ReduceL2(k, [1, 2]); w = Div(k, n); y = Conv(x, w)",
    "a branch on a size": "s = Shape<start=1, end=2>(x); z = Equal(s, [5]); " + BRANCHES,
    "casts": "a = Cast<to=1>(x); b = CastLike(2, a); d = Dropout(a); y = Mul(d, b)",
    "another rank": "a = Mul(x, [[[[2.0]]]]); y = Transpose<perm=[1, 0, 2, 3]>(a)",
    "nearly gelu": "a = Div(x, 1.42); b = Erf(a); d = Add(b, 1.0); e = Mul(x, d); y = Mul(e, 0.5)",
    "another's gate": "a = Tanh(x); b = Sigmoid(a); y = Mul(x, b)",
}


def assert_all_close(found, expected, dtype="float32"):
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, dtype)


@pytest.mark.parametrize("name", GRAPHS)
def test_each_item_gets_onnxruntimes_values_for_it_alone(name, runtime, tmp_path):
    path, items = written(tmp_path, GRAPHS[name]), [normal(6, n, seed=n) for n in (26, 11, 12)]
    model, expected = dw.load(path, runtime=runtime), alone(path, items)
    assert_all_close(model(items), expected)
    model.save(tmp_path)
    assert_all_close(dw.load(tmp_path / "model.yaml", runtime=runtime)(items), expected)


def test_constants_fold_by_the_files_own_opset(tmp_path):
    text = "a = Unsqueeze<axes=[0]>(c); b = Squeeze<axes=[0]>(a); y = Mul(x, b)"
    path, x = written(tmp_path, text, opset=11), normal(6, 6)
    assert_all_close(dw.load(path, device="cpu")([x]), alone(path, [x]))


SPELLED = {
    "gelu": "a = Div(h, 1.4142135); b = Erf(a); d = Add(b, 1.0); e = Mul(h, d); y = Mul(e, 0.5)",
    "gelu_tanh": "a = Pow(h, 3.0); b = Mul(0.044715, a); d = Add(h, b); e = Mul(0.7978846, d); "
    "f = Tanh(e); g = Add(1.0, f); i = Mul(0.5, h); y = Mul(i, g)",
    "silu": "a = Sigmoid(h); y = Mul(a, h)",
    "mish": "a = Softplus(h); b = Tanh(a); y = Mul(h, b)",
    "hardswish": "a = HardSigmoid<alpha=0.16666667>(h); y = Mul(h, a)",
}


@pytest.mark.parametrize("name", SPELLED)
def test_an_activation_that_is_spelled_out_is_its_convolutions_own(name, tmp_path):
    path, x = written(tmp_path, f"g0 = Conv(x, k); h = Add(g0, c); {SPELLED[name]}"), normal(6, 9)
    model = dw.load(path, device="cpu")
    assert_all_close(model([x]), alone(path, [x]))
    _pack, node, _unpack = model.dense_call().program.graph.nodes
    assert node.epilogue.activation == name


AXES = {
    "float[N, T, 8] x": "a = Unsqueeze(x, [1]); b = Conv<strides=[2, 1]>(a, k2d); "
    "d = Transpose<perm=[0, 2, 1, 3]>(b); e = Reshape(d, [0, 0, -1]); y = MatMul(e, flat)",
    "float[N, 1, 8, T] x": 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(x, k2d)',
    "float[1, T, 6] x": "a = Transpose<perm=[0, 2, 1]>(x); b = Conv(a, k); "
    "y = Reshape(b, [1, 6, -1])",
    "float[N, T, C] x": "a = Transpose<perm=[0, 2, 1]>(x); y = Conv(a, k)",
}


@pytest.mark.parametrize("x", AXES)
def test_time_is_the_dynamic_axis_that_the_weights_allow(x, runtime, tmp_path):
    path, dims = written(tmp_path, AXES[x], x), x[6:-3].split(", ")[1:]
    items = [normal(*(int({"T": n, "C": 6}.get(d, d)) for d in dims)) for n in (13, 20)]
    assert_all_close(dw.load(path, runtime=runtime)(items), alone(path, items))


def test_time_axis_settles_what_the_file_does_not(tmp_path):
    path, x = written(tmp_path, "y = Conv(x, k)", "float[1, 6, 20] x"), normal(2, 6, 20)
    with pytest.raises(dw.InputError, match=r"shape \(1, 6, 20\).* time_axis= \(--time-axis\)"):
        dw.load(path)
    with pytest.warns(UserWarning, match="a length of 20 alone"):
        model = dw.load(path, time_axis=-1, device="cpu")
    y, lengths = model(x, [20, 9])
    assert lengths == [18, 7]
    assert_close(y[1, :, :7], alone(path, x)[1][:, :7])
    for axis, message in ((0, "The batch comes first"), (1, "at the Conv"), (True, "an integer")):
        with pytest.raises(dw.InputError, match=message):
            dw.load(path, time_axis=axis)


IMAGES = [
    "a = MaxPool<kernel_shape=[11, 10]>(x); y = Flatten(a)",
    "y = ConvTranspose<strides=[2, 3], output_shape=[22, 29]>(x, up)",
    'a = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, image); '
    "b = AveragePool<kernel_shape=[6, 5]>(a); d = Reshape(b, [2, 4]); y = Gemm<transB=1>(d, head)",
]


@pytest.mark.parametrize("text", IMAGES)
def test_images_keep_a_size_that_the_file_fixes(text, runtime, tmp_path):
    path, x = written(tmp_path, text, "float[2, 3, 11, 10] x"), normal(2, 3, 11, 10)
    model, [expected] = dw.load(path, runtime=runtime), session(path).run(None, {"x": x})
    model.save(tmp_path)
    saved = dw.load(tmp_path / "model.yaml", runtime=runtime)
    for each in (model, saved, pickle.loads(pickle.dumps(model))):
        assert_close(each(x[1:]), expected[1:])
        with pytest.raises(dw.InputError, match="height axis is 10, but it must be 11"):
            each(x[:, :, 1:])
        with pytest.raises(dw.InputError, match="width axis is 9, but it must be 10"):
            each(x[..., 1:])
    assert dw.audit(path).worst.length == 11


HALVES = {
    "float16": ("float16", "y = Conv(x, k)"),
    "float16 within": ("float", "a = Cast<to=10>(x); b = Conv(a, k); y = Cast<to=1>(b)"),
    "float32 after it": ("float16", "a = Conv(x, k); b = Cast<to=1>(a); y = Exp(b)"),
}


@pytest.mark.parametrize("name", HALVES)
def test_the_dtype_is_the_one_that_the_file_computes_in(name, runtime, tmp_path):
    (given, text), dtype = HALVES[name], name.split()[0]
    path = written(tmp_path, text, f"{given}[N, 6, T] x", dtype=np.float16)
    x = normal(6, 20).astype("float16").astype("float32" if given == "float" else given)
    for model, wanted in (
        (dw.load(path, runtime=runtime), dtype),
        (dw.load(path, None, "fp32", runtime), "float32"),
    ):
        [y] = model([x])
        assert y.dtype == wanted
        assert_close(y, alone(path, [x])[0], "float16")


def test_float64_is_narrowed_only_when_asked(tmp_path):
    path = written(tmp_path, "y = Neg(x)", "double[N, 6, T] x")
    with pytest.raises(dw.InputError, match="computes in float64"):
        dw.load(path)
    assert dw.load(path, dtype="float32", device="cpu")(np.ones((1, 6, 2))).sum() == -12


REFUSED = {
    "at the CumSum that gives 'y', dnnwrap lacks that op": "y = CumSum(x, 2)",
    "its input depends on the length": 'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, k)',
    "follows a reshape that splits": "a = Reshape(x, [0, 2, 3, -1]); y = Relu(a)",
    "does not fit every length": "y = Reshape(x, [0, 6, 20])",
    "weights or its settings depend on the input": "y = MatMul(x, x)",
    "not over time alone": "y = ReduceMean(x, [0])",
    "other than zeros": "y = Pad(x, [0, 0, 1, 0, 0, 1], 1.0)",
    "it has a step": "y = Slice(x, [0], [99], [1], [2])",
    "other than to reach a multiple": "y = Slice(x, [0], [100000], [2])",
    "gives int64": "y = Cast<to=7>(x)",
    "gives sizes": "y = Shape(x)",
    "unexpected keyword argument 'novel'": "y = Conv<novel=1>(x, k)",
    "branches on the input or on its size": LENGTH + "z = Greater(t, 2); " + BRANCHES,
    "branches on the input": LENGTH + "z = Less(t, 480000); " + BRANCHES,
    "padding depends on the input's size": LENGTH + "a = Sub([4], t); b = Max(a, [0]); "
    "p = Concat<axis=0>([0, 0], b, [0, 0, 0]); y = Pad(x, p)",
    "looks for one size": LENGTH + "z = Equal(t, 3000); " + BRANCHES,
    "it branches": "s = Shape<end=1>(x); z = Equal(s, [1]); " + BRANCHES,
    "takes for channels": "y = Slice(x, [0], [64], [0])",
    "finite numbers": "z = Greater(x, 0.0); a = Div(-1.0, 0.0); y = Where(z, x, a)",
    "padding is negative": 'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[1], strides=[4]>(x)',
    "is negative": 'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[4]>(x, k)',
    "both dilations": 'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3], dilations=[2]>(x)',
    "an earlier op has taken": "a = ReduceMean(x, [2]); b = Sub(x, a); d = Unsqueeze(b, [1]); "
    "y = Conv(d, k2d)",
    "a number that depends|only within a pooling": LENGTH + "y = Div(x, n)",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_wrong_at_some_length_is_refused(message, tmp_path):
    with pytest.raises(dw.InputError, match=message):
        dw.load(written(tmp_path, REFUSED[message]))
