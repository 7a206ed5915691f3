"""An item's result, and the files that hold one."""

import io
import re
import zipfile
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.lowering.io_spec import IOSpec, rearranged
from dnnwrap.nn.interface import Interface

Result = NDArray[Any] | dict[str, NDArray[Any]]  # by name where a model has several outputs


def arrays(result: Result) -> list[NDArray[Any]]:
    return list(result.values()) if isinstance(result, dict) else [result]


def shape(result: Result) -> Any:
    return {k: y.shape for k, y in result.items()} if isinstance(result, dict) else result.shape


def of_each(interface: Interface, batch: Result) -> list[Result]:
    outputs = arrays(batch)  # indexed so that an item with no axes is still an array
    return [interface.named([y[n, ...] for y in outputs]) for n in range(len(outputs[0]))]


def suffixes(interface: Interface) -> list[str]:
    """Of the files that can hold its results, the usual one first."""
    if len(interface.results) > 1:
        return [".npz"]
    return [".npy", ".wav"] if interface.results[0].sample_rate else [".npy"]


def as_arrays(result: Result) -> list[memoryview]:
    """The parts of a .npy file, or for several outputs a .npz. Neither has bfloat16."""
    content = io.BytesIO()
    if isinstance(result, dict):
        with zipfile.ZipFile(content, "w") as archive:  # np.savez keeps some names for itself
            for name, each in result.items():
                archive.writestr(zipfile.ZipInfo(f"{_member(name)}.npy"), b"".join(as_arrays(each)))
        return [content.getbuffer()]
    dtype = dtypes.FLOAT32 if result.dtype == dtypes.BFLOAT16 else result.dtype
    values = np.asarray(result, dtype, order="C")
    # np.save would copy the values twice.
    np.lib.format.write_array_header_1_0(content, np.lib.format.header_data_from_array_1_0(values))
    return [content.getbuffer(), values.reshape(-1).data]


def _member(name: str) -> str:
    """An output's name as one that is no path."""
    return re.sub(r"[^\w.-]", lambda found: quote(found[0], safe=""), name)


def as_wav(result: NDArray[Any], spec: IOSpec) -> memoryview:
    """In float32, which rounds and clips nothing."""
    import soundfile

    content = io.BytesIO()
    samples = rearranged(result, spec.axes[1:], "HC").astype(np.float32, order="C")
    soundfile.write(content, samples, spec.sample_rate, "FLOAT", format="WAV")
    return content.getbuffer()
