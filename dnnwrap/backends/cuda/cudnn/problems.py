"""The problems that cuDNN is asked about. This loads no library."""

from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.conv import Conv


def task_of(problem: Problem) -> Task[Conv] | None:
    """None unless one operation graph can hold the whole problem.

    Statistics are left out: cuDNN's vary from run to run, though no numerical note says so.
    """
    task = only(problem, Conv)
    if task is None or task.epilogue.activation is None:
        return task
    return task if pointwise_mode(task) else None


def pointwise_mode(task: Task[Conv]) -> str | None:
    """The name of its activation's, if cuDNN has one."""
    name = task.epilogue.activation
    return ACTIVATIONS[name].cudnn if isinstance(name, str) else None
