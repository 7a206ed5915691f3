import pytest

import dnnwrap as dw


@pytest.fixture(scope="module")
def cpu():
    with dw.Runtime("cpu") as runtime:
        yield runtime


@pytest.fixture
def traces(monkeypatch):
    """The modules that have been traced."""
    from dnnwrap.torch.aten import tracing  # which needs PyTorch

    seen, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda m, *rest: seen.append(m) or trace(m, *rest))
    return seen
