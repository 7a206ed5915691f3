"""The arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

import dnnwrap

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name from `dnnwrap models`, or a YAML file.")
]
Weights = Annotated[
    str | None, typer.Option(help="A safetensors or npz file, a folder, hf:org/repo, or random.")
]
Prefix = Annotated[
    str | None, typer.Option(help="What stands before the keys, where a checkpoint has several.")
]
DType = Annotated[str, typer.Option(help="float32, float16 or bfloat16.")]
Width = Annotated[int | None, typer.Option(help="For a model of images; the length by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_RUNTIME_FLAGS: dict[str, tuple[type, str]] = {
    "config": (str, "A YAML file of settings, or a shipped one by name. Flags override it."),
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "workspace_limit": (str, "The most scratch that one candidate may use, such as 64MiB."),
    "arena_size": (str, "Arena memory to allocate at the start."),
    "arena_limit": (str, "The cap on intermediates plus workspace."),
    "tune": (str, "heuristic, measure or search."),
    "providers": (str, "Some of cudnn, kernels and numpy, with commas between."),
    "allow_tf32": (bool, "Let float32 run as TF32."),
    "max_plans": (int, "The size of the plan cache."),
    "cache_dir": (str, "The folder that holds the tuning store."),
}


def with_runtime(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each setting, and call it with the runtime that they describe."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        settings = {name: arguments.pop(name) for name in _RUNTIME_FLAGS}
        config = settings.pop("config")
        make = (
            dnnwrap.Runtime
            if config is None
            else functools.partial(dnnwrap.Runtime.from_yaml, config)
        )
        with make(**settings) as runtime:
            command(runtime=runtime, **arguments)

    own = [
        each for each in inspect.signature(command).parameters.values() if each.name != "runtime"
    ]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text)],
        )
        for name, (kind, text) in _RUNTIME_FLAGS.items()
    ]
    wrapped.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return wrapped
