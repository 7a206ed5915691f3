"""What a checkpoint's own configuration says about a model, by the table in the model's file."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.importers.yaml.config_table import PARTS, Rule, spelled
from dnnwrap.importers.yaml.model_file import ModelFile
from dnnwrap.io.checkpoints.configs import ABSENT, Config
from dnnwrap.io.checkpoints.hub import HubError
from dnnwrap.io.checkpoints.lazy import Checkpoint

_IGNORE = "To ignore the configuration, pass checkpoint_config=False, or --no-checkpoint-config."


@dataclass
class Findings:
    params: dict[str, Any] = field(default_factory=dict)  # those that differ from the model's
    causes: dict[str, str] = field(default_factory=dict)  # the setting behind each of them
    # A setting of the features matters only to audio: arrays still give the right result.
    audio_refusal: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return ", and ".join(dict.fromkeys(self.causes[name] for name in self.params))

    def blamed(self) -> AbstractContextManager[None]:
        return checks.blamed(self.summary) if self.params else nullcontext()


def consult(file: ModelFile, checkpoint: Checkpoint) -> Findings:
    found, params = Findings(), dict(file.params)
    configs = _configs(file.config_rules, checkpoint, found.warnings)
    for rule in file.config_rules:
        config = configs.get(rule.file)
        if config is None:
            continue
        value = config.get(rule.path)
        setting = f"sets {rule.path} to {spelled(value)}"
        if value is ABSENT:
            if not (rule.has_default and config.has_parent(rule.path)):
                continue
            setting = f"leaves {rule.path} at its default"
        try:
            changes = rule.params_for(value, params)
        except InputError as error:
            if rule.part != "features":
                raise InputError(f"{config.name} {setting}, {error} {_IGNORE}") from None
            found.audio_refusal = found.audio_refusal or (  # it is pickled, so it has no path
                f"the checkpoint's {rule.file} {setting}, {error} Pass the checkpoint's own "
                f"features, as arrays or .npy. {_IGNORE}"
            )
        else:
            params |= changes
            found.causes |= dict.fromkeys(changes, f"{config.name} {setting}")
    found.params = {
        name: params[name] for name in found.causes if params[name] != file.params[name]
    }
    return found


def _configs(rules: list[Rule], checkpoint: Checkpoint, warnings: list[str]) -> dict[str, Config]:
    if checkpoint.find_config is None:
        return {}
    configs, unfetched = {}, {}
    for name in dict.fromkeys(rule.file for rule in rules):
        try:
            if config := checkpoint.find_config(name):
                configs[name] = config
        except HubError as error:
            unfetched[name] = error
        except InputError as error:
            if not checkpoint.shares_folder:
                raise InputError(f"{error} {_IGNORE}") from None
            warnings.append(f"a configuration beside the weights is ignored: {error}")
    # A part's files stand in for each other, and a cache seldom knows which the repository lacks.
    for part in reversed(PARTS):
        names = [rule.file for rule in rules if rule.part == part]
        causes = [unfetched[name] for name in names if name in unfetched]
        if causes and not configs.keys() & names:
            warnings.append(
                "the checkpoint's configuration could not be fetched, so the model's own "
                f"parameters stand in for it: {causes[0]}"
            )
            break
    return configs
