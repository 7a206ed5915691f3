"""ONNX files from a few lines of text, and onnxruntime's results for them."""

import ast
import re

import numpy as np
import onnx
import onnxruntime

WEIGHTS = {
    **{"k": (6, 6, 3), "k4": (6, 6, 4), "grouped": (6, 2, 3), "k2d": (4, 1, 3, 2)},
    **{"image": (4, 3, 3, 3), "up": (3, 2, 3, 4), "m": (6, 6), "head": (5, 4), "flat": (28, 5)},
    **{"v": (6,), "u": (6,), "c": (6, 1), "two": (2,), "five": (5,), "table": (1, 6, 99)},
}
_LITERAL = re.compile(r"(?<=[(,]) *(\[+[^\]]*\]+|-?\d[\d.e-]*)(?=[,)][^>]*$)", re.MULTILINE)


def parsed(text, x="float[N, 6, T] x", outputs="y", opset=20, dtype=np.float32):
    """The text is in ONNX's own syntax. An input may also be a number, a list or of WEIGHTS."""
    stored, rng = {}, np.random.default_rng(0)

    def named(found):
        value = np.array(ast.literal_eval(found[1]))
        stored[name := f"n{len(stored)}"] = value.astype(dtype if "." in found[1] else np.int64)
        return name

    body = _LITERAL.sub(named, text.replace("; ", "\n"))
    for name, shape in WEIGHTS.items():
        if re.search(rf"\b{name}\b", body):
            values = rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, 0.4, shape)
            stored[name] = values.astype(dtype)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g ({x}) => ({outputs}) {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in stored.items())
    return model


def written(folder, text, *arguments, **options):
    onnx.save(parsed(text, *arguments, **options), folder / "g.onnx")
    return folder / "g.onnx"


def session(model):
    """Of a path or of bytes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def alone(model, items):
    """The last output for each item, from a batch of its own."""
    runner = session(model)
    return [runner.run(None, {runner.get_inputs()[0].name: x[None]})[-1][0] for x in items]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
