"""The arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import typer

import dnnwrap
from dnnwrap.base import strict_yaml
from dnnwrap.importers.loading import is_onnx

Command = Callable[..., None]
Load = functools.partial[dnnwrap.Model]  # takes runtime=
SampleRate = Annotated[
    int | None,
    typer.Option(metavar="HZ", help="Start from audio at this rate. Lengths are samples."),
]
Width = Annotated[int | None, typer.Option(help="For a model of images; the length by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_RUNTIME_FLAGS: dict[str, tuple[type, str]] = {
    "config": (str, "A YAML file of settings, or default or low-memory. Flags override it."),
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "workspace_limit": (str, "The most scratch that one engine may use. By default 64MiB."),
    "arena_size": (str, "Arena memory to allocate at the start."),
    "arena_limit": (str, "The cap on intermediates plus workspace. By default 2GiB."),
    "tune": (str, "heuristic, measure (the default) or search."),
    "search_trials": (int, "Settings of knobs that a search tries for each problem."),
    "search_log": (str, "The file in which a search logs its trials, and resumes from."),
    "providers": (str, "Some of cudnn, kernels and numpy, with commas between."),
    "allow_tf32": (bool, "Let float32 run as TF32."),
    "max_plans": (int, "The size of the plan cache."),
    "cache_dir": (str, "The folder that holds the tuning store."),
}


def _flag(name: str, kind: Any, default: Any, text: str, *spellings: str, **rest: Any) -> Parameter:
    option = typer.Option(*spellings, help=text, **rest)
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _replacing(
    command: Command, name: str | None, added: list[Parameter], wrapped: Command
) -> Command:
    """Show Typer the command's parameters, with these in place of the one that is named."""
    own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
    first = [each for each in added if each.kind is not Parameter.KEYWORD_ONLY]
    merged = [*first, *own, *added[len(first) :]]
    functools.update_wrapper(wrapped, command)
    wrapped.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in merged}
    return wrapped


def _runtime_flags() -> list[Parameter]:
    return [_flag(name, kind | None, None, text) for name, (kind, text) in _RUNTIME_FLAGS.items()]


def with_settings(command: Command) -> Command:
    """Give a command a flag for each setting, and call it with their values and no runtime."""

    def wrapped(**arguments: Any) -> None:
        settings = {name: arguments.pop(name) for name in _RUNTIME_FLAGS}
        command(settings=settings, **arguments)

    return _replacing(command, "settings", _runtime_flags(), wrapped)


def with_runtime(command: Command) -> Command:
    """Give a command a flag for each setting, and call it with the runtime that they describe."""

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

    return _replacing(command, "runtime", _runtime_flags(), wrapped)


def with_search(command: Command) -> Command:
    """Give a command that has `with_runtime` short flags for a search. Each of them starts one."""
    added = [
        _flag("search", bool, False, "Search over the engines' knobs: --tune search.", "--search"),
        _flag("trials", int | None, None, "Short for --search --search-trials N.", metavar="N"),
        _flag("log", str | None, None, "Short for --search --search-log FILE.", metavar="FILE"),
    ]

    def wrapped(search: bool, trials: int | None, log: str | None, **arguments: Any) -> None:
        if search or trials is not None or log is not None:
            flag = "--search" if search else "--log" if trials is None else "--trials"
            for short, name, value in (
                (flag, "tune", "search"),
                ("--trials", "search_trials", trials),
                ("--log", "search_log", log),
            ):
                if value is not None and arguments[name] not in (None, value):
                    raise dnnwrap.InputError(
                        f"{short} contradicts --{name.replace('_', '-')} {arguments[name]}. "
                        "Give only one of them."
                    )
                arguments[name] = arguments[name] if value is None else value
        command(**arguments)

    return _replacing(command, None, added, wrapped)


def with_model(default_weights: str | None) -> Callable[[Command], Command]:
    """Give a command MODEL and the flags of `load`, and call it with a function that loads it."""
    named = typer.Argument(
        metavar="MODEL",
        help="A name from `dnnwrap models`, a YAML or ONNX file, or a saved folder.",
    )
    added = [
        Parameter("model", Parameter.POSITIONAL_OR_KEYWORD, annotation=Annotated[str, named]),
        _flag("weights", str | None, default_weights, "A file, a folder, hf:org/repo, or random."),
        _flag(
            "prefix", str | None, None, "How the keys start, where a checkpoint has several copies."
        ),
        _flag("cmvn", str | None, None, "A CMVN file, in WeNet's JSON or Kaldi's text."),
        _flag("param", list[str] | None, None, "Set a model's parameter.", metavar="NAME=VALUE"),
        _flag("dtype", str | None, None, "float32, float16 or bfloat16. By default, the model's."),
        _flag("trust_source", bool, False, "Let the model file's C++ run.", "--trust-source"),
        _flag("checkpoint_config", bool, True, "Follow the checkpoint's own configuration."),
        _flag(
            "input_tensor",
            list[str] | None,
            None,
            "Start an ONNX model at this tensor.",
            metavar="NAME",
        ),
        _flag(
            "output_tensor",
            list[str] | None,
            None,
            "End an ONNX model at this tensor, or at several.",
            metavar="NAME",
        ),
        _flag("time_axis", int | None, None, "Which axis of an ONNX model's input is time."),
    ]

    def decorate(command: Command) -> Command:
        def wrapped(**arguments: Any) -> None:
            given = {each.name: arguments.pop(each.name) for each in added}
            given["params"] = dict(map(_assignment, given.pop("param") or ()))
            given["inputs"], given["outputs"] = map(given.pop, ("input_tensor", "output_tensor"))
            if is_onnx(given["model"]) and given["weights"] == default_weights:
                given["weights"] = None
            command(load=functools.partial(dnnwrap.load, **given), **arguments)

        return _replacing(command, "load", added, wrapped)

    return decorate


def at_rate(model: dnnwrap.Model, sample_rate: int | None) -> dnnwrap.Model:
    return model if sample_rate is None else model.from_audio(sample_rate)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise dnnwrap.InputError(f"--param must be NAME=VALUE, such as width=512, not {text!r}.")
    return name.strip(), strict_yaml.value(value, f"--param {name}")
