"""Our tables against the header that ships with the installed cuDNN."""

import re
from pathlib import Path

import pytest

from dnnwrap.backends.cuda.cudnn import abi, library


@pytest.fixture(scope="module")
def header():
    text = (Path(library.load().path).parent.parent / "include" / "cudnn_graph.h").read_text()
    text = re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED_ENUM", "", text, flags=re.DOTALL)
    values = {}
    for body in re.findall(r"enum\s*\w*\s*\{(.*?)\}", text, flags=re.DOTALL):
        number = -1
        for name, given in re.findall(r"(CUDNN_\w+)\s*(?:=\s*([^,]+))?", body):
            number = (
                int(given) if given.strip().isdigit() else values.get(given.strip(), number + 1)
            )
            values[name] = number
    return values


@pytest.mark.parametrize(
    "table", [each for each in vars(abi).values() if "CUDNN_" in (each.__doc__ or "")]
)
def test_every_value_is_the_headers(header, table):
    pattern = re.match(r"[A-Z_*]+", table.__doc__).group()
    for name, member in table.__members__.items():
        assert getattr(member, "code", member) == header[pattern.replace("*", name)], name
