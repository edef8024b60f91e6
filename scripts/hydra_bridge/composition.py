"""Composes a request and the YAML files into a verb's typed settings, in one pass of Hydra."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from wakman.conf.schema import ADMITTING, EVOLVED, LEARNERS, SERVING_DEFAULTS, STEERING, Train
from wakman.conf.words import GROUPS, PATHS, Typed, quoted, uninterpolated, words_of
from wakman.errors import WakmanError, one_line, require_extra, unknown
from wakman.experiments.runs.folder import find_selector
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import outer_key
from wakman.extensions import load_extensions
from wakman.files import expand_home
from wakman.names import ARM_SETS
from wakman.scripts.hydra_bridge.errors import plain_errors
from wakman.scripts.hydra_bridge.grammar import HYDRAS_OUT, Request, parsed
from wakman.scripts.hydra_bridge.store import SUITES, differences, register
from wakman.selection import LearnedControl, load_selector
from wakman.traffic.generating.workload import (
    ADDED_WORKLOADS,
    BUILT_IN_WORKLOADS,
    MIX_NAME,
    Workload,
)

_SWEEP_GROUPS = ("experiment", "hydra/launcher", "hydra/sweeper", "hydra/sweeper/sampler")
_PLUGIN_KEYS = ("hydra.launcher.", "hydra.sweeper.")
_EXTRAS = {"submitit": "slurm", "optuna": "optuna"}
_OTHER_CHOICES = {"workload": ["a mix such as 70-0-30"], "arms": ["a list such as [lru,arc]"]}
_OPTIONAL_LISTS = ("seeds", "scenarios", "pool_factors", "cases")
_OWN_TRAFFIC = (
    *("workload", "trace", "experiment", "cache.tokens", "cache_spread", "timing.costs"),
    *("cache.gib", "cache.blocks"),
    *("load.users", "load.scale", "load.seconds", "load.warm_up_seconds", "engine.model"),
    "engine.url",
)
_FREE_FORM = (
    "engine.options.",
    "parameters.",
    "workload.parameters.",
    "timing.costs.",
    "tenant_weights.",
)
_YAML = (".yaml", ".yml")


class Composition(NamedTuple):
    """A verb's invocation, and what a sweep needs besides."""

    invocation: Invocation[Any]
    sweep: dict[str, str]
    """The text of each key that an experiment sweeps, unless the request has settled that key."""
    hydra: DictConfig
    """A config with just Hydra's own node, which names the sweeper and the launcher."""


def compose_request(request: Request) -> Composition:
    """Compose and check a verb's settings, and load the extensions that they name."""
    with plain_errors():
        defaults = register(request.verb)
        config, keys = _compose(request, defaults)
        hydra = _pop_hydra(config)
        settings: Any = OmegaConf.to_object(config)
    if "workload" in defaults:
        _check_label(settings.workload, hydra.hydra.runtime.choices.workload)
    if "agent" in defaults:
        if type(settings.agent) not in LEARNERS:
            raise WakmanError("a file of an agent must begin with defaults: [ppo], or another one")
        defaults["agent"] = asdict(type(settings.agent)())
    options = ["--config-dir", request.config_dir] if request.config_dir is not None else []
    invocation = Invocation(
        verb=request.verb,
        arguments=[*words_of(keys), *options],
        settings=settings,
        asked=(values := asdict(settings)),
        typed=frozenset(keys),
        changed=frozenset(key for key, _ in differences(values, defaults)),
        trace=request.trace,
    )
    return Composition(invocation, _experiments_sweep(hydra, keys), hydra)


def compose_sweep(request: Request) -> tuple[dict[str, str], DictConfig]:
    """Return all that a request sweeps, and Hydra's node. Other keys may suit only some jobs."""
    keys = {
        key: value
        for key, value in request.keys.items()
        if outer_key(key) in ("experiment", "hydra")
    }
    with plain_errors():
        config, _ = _compose(replace(request, keys=keys, objects={}), register(request.verb))
        hydra, asked = _pop_hydra(config), request.sweep or {}
        return {**asked, **_experiments_sweep(hydra, {**request.keys, **asked})}, hydra


def _compose(request: Request, defaults: Mapping[str, Any]) -> tuple[DictConfig, dict[str, Any]]:
    """Return the config, and the request's keys with those that its objects have added."""
    values, groups = dict(request.keys), [group for group in GROUPS if group in defaults]
    groups += _SWEEP_GROUPS if "engine" in defaults else ()
    choices = _implied_choices(request, defaults) | {
        group: str(values.pop(group)) for group in groups if group in values and group != "arms"
    }
    with initialize_config_module("wakman.conf", version_base="1.3"):
        _choose_workload(request, choices, values)
        overrides = [_choice(request, group, name) for group, name in choices.items()]
        config = compose(request.verb, _search_path(request) + overrides, return_hydra_config=True)
        if "arms" in config:
            config.arms = _arms(request, values.pop("arms", config.arms))
        if "agent" in config:
            if config.agent.name == "ppo" and _learner_of_controller(values.get("init")):
                config.env = STEERING
            _fill_learners_defaults(config)
        composed: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, list(request.objects)))
        of_objects = dict(differences(request.objects, composed))
        if "workload" in request.keys and "trace" in config:
            config.trace = None  # An experiment's trace gives way to a typed workload.
        for key, value in (of_objects | values).items():
            _set(config, key, value)
        for key in PATHS:  # No shell expands `~` after `=` or in a YAML file.
            if str(path := OmegaConf.select(config, key)).startswith("~"):
                OmegaConf.update(config, key, uninterpolated(expand_home(path)))
        if config.get("trace") and "workload" in map(outer_key, request.keys):
            raise WakmanError("give either trace or workload, not both")
        load_extensions(config.get("extensions", ()))
        name = None if "workload.name" in request.keys else values.get("workload.name")
        if name and name not in ADDED_WORKLOADS:
            raise _unknown_choice(request, "workload", name)
    added = {key: value for key, value in of_objects.items() if key not in request.keys}
    return config, {**request.keys, **added}


def _implied_choices(request: Request, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return the groups that training with admission chooses, unless the request does."""
    if request.verb != "train":
        return {}
    keys, learner = request.keys, _learner_of_controller(request.keys.get("init"))
    agent = str(keys.get("agent", learner))
    bases = _read_yaml(Path(agent)).get("defaults") if agent.endswith(_YAML) else [agent]
    is_evolved = any(each.name in (bases or ()) for each in EVOLVED)
    if learner or is_evolved or keys.get("env") in (STEERING, ADMITTING):
        return {"arms": "serving", **({"agent": learner} if learner else {})} | _batched(
            request, defaults
        )
    return _batched(request, defaults) if keys.get("arms") == "serving" else {}


def _learner_of_controller(init: Any) -> str | None:
    """Return the learner that goes on from `init`, if that is a controller."""
    with suppress(
        WakmanError
    ):  # The verb says what is wrong with the file, with extensions loaded.
        selector = init and load_selector(find_selector(expand_home(str(init))))
        if isinstance(selector, LearnedControl):
            learner = selector.provenance.get("learner")
            return learner if learner in SERVING_DEFAULTS else "scorer"
    return None


def _batched(request: Request, defaults: Mapping[str, Any]) -> dict[str, str]:
    named = [*request.keys, *dict(differences(request.objects, defaults))]
    is_own = any(key.startswith(_OWN_TRAFFIC) for key in named)
    if not is_own and request.keys.get("timing", "batched") == "batched":
        return {"workload": "serving-random"}
    return {} if "experiment" in named else {"timing": "batched"}  # Admission needs that timing.


def _choose_workload(request: Request, choices: dict[str, str], values: dict[str, Any]) -> None:
    """Turn the choice of a mix, or of a workload that an extension may register, into a key."""
    name = choices.get("workload", "")
    if MIX_NAME.fullmatch(name):
        choices["workload"] = Workload.name
        values["workload.mixes"] = [name]
    elif name in SUITES and request.verb == "bench":
        raise WakmanError(f"workload={name} is for compare and train")
    elif name.isidentifier() and name not in _options(request, "workload"):
        values["workload.name"] = choices.pop("workload")


def _choice(request: Request, group: str, name: str) -> str:
    """Return the override that chooses a group's option, or a file in its place."""
    if group.startswith("hydra/") and (plugin := name.partition("_")[0]) in _EXTRAS:
        require_extra(plugin, _EXTRAS[plugin], f"{group}={name}")
    if name.endswith(_YAML):
        package = "_global_" if group == "experiment" else None
        ConfigStore.instance().store("_file", _read_yaml(Path(name)), group, package)
        return f"{group}=_file"
    if name not in _options(request, group):
        raise _unknown_choice(request, group, name)
    return f"{group}={name}"


def _arms(request: Request, arms: Any) -> Any:
    """Return a list of arms. It replaces an experiment's whole, so Hydra must not merge it."""
    if isinstance(arms, str):
        if arms in ARM_SETS:
            return list(ARM_SETS[arms])
        if arms.startswith("["):
            return parsed("arms", arms)
        if not arms.endswith(_YAML) and arms not in _options(request, "arms"):
            raise _unknown_choice(request, "arms", arms)
        is_file = arms.endswith(_YAML)
        arms = _read_yaml(Path(arms if is_file else f"{request.config_dir}/arms/{arms}.yaml"))
    if not isinstance(arms, DictConfig):
        return uninterpolated(arms)
    if list(arms) != ["policies"]:
        raise WakmanError("a file of arms must hold one key, policies, with their list")
    return arms.policies


def _fill_learners_defaults(config: DictConfig) -> None:
    """Give the keys that no file has set the defaults that suit the arms."""
    # The arms cannot be parsed yet, since extensions may register some of them.
    arms = config.arms if isinstance(config.arms, ListConfig) else ()
    names = (arm.get("policy") if isinstance(arm, DictConfig) else arm for arm in arms)
    admits = any(re.search(r"\+\s*[A-Za-z]", str(name)) for name in names)
    learner: Any = OmegaConf.get_type(config.agent)
    for key, value in SERVING_DEFAULTS[learner.name if learner in LEARNERS else "ppo"].items():
        node, schema = (config.agent, learner) if "." in key else (config, Train)
        if OmegaConf.is_missing(node, name := key.removeprefix("agent.")):
            node[name] = value if admits or learner in EVOLVED else getattr(schema, name)


def _set(config: DictConfig, key: str, value: Any) -> None:
    _check_key(config, key)
    costs = config.timing.costs if key.startswith("timing.costs.") else "reference"
    if isinstance(costs, str) and costs != "reference":
        raise WakmanError(f"{key} changes the reference costs, and no others")
    # A distribution's fields take a number or a list, so only plain lists get their brackets.
    is_list = key in _OPTIONAL_LISTS or (
        key.count(".") < 2
        and not key.startswith(_FREE_FORM)
        and isinstance(OmegaConf.select(config, key, throw_on_resolution_failure=False), ListConfig)
    )
    if not isinstance(value, Typed):
        value = uninterpolated([value] if is_list and not isinstance(value, list | None) else value)
    elif key in PATHS:
        is_quoted = len(value) > 2 and value[0] == value[-1] and value[0] in "'\""
        value = None if value == "null" else uninterpolated(value[1:-1] if is_quoted else value)
    else:
        is_bare = is_list and not value.startswith("[") and value != "null"
        value = parsed(key, f"[{value}]" if is_bare else value)
    with open_dict(config):  # A free-form key is new to the config.
        OmegaConf.update(config, key, value)


def _check_key(config: Any, key: str) -> None:
    parts = key.split(".")
    for depth, part in enumerate(parts):
        prefix = "".join(f"{outer}." for outer in parts[:depth])
        if prefix in _FREE_FORM or (prefix.startswith(_PLUGIN_KEYS) and depth > 2):
            return
        if depth:
            config = config[parts[depth - 1]]
        if not isinstance(config, DictConfig):
            raise WakmanError(f"unknown key {key!r}; {prefix[:-1]} has no keys within it")
        names = [str(name) for name in config if name != "hydra"]
        if part not in names and not (depth == 0 and key.startswith(_PLUGIN_KEYS)):
            raise unknown("key", key, [f"{prefix}{name}" for name in names])


def _check_label(workload: Workload, chosen: str) -> None:
    """Refuse a built-in workload's name on the unchanged traffic of another."""
    name = workload.name
    is_other = name in BUILT_IN_WORKLOADS and workload != Workload(name)
    if is_other and not workload.parameters and replace(workload, name=chosen) == Workload(chosen):
        raise WakmanError(f"workload.name is only a label; write workload={name} for that traffic")


def _pop_hydra(config: DictConfig) -> DictConfig:
    with open_dict(config):
        return OmegaConf.create({"hydra": config.pop("hydra")})


def _experiments_sweep(config: DictConfig, settled: Mapping[str, Any]) -> dict[str, str]:
    params = config.hydra.sweeper.get("params") or {}
    swept = {str(key).lstrip("+"): str(values) for key, values in params.items()}
    if outputs := {"out", *HYDRAS_OUT}.intersection(swept):
        raise WakmanError(f"{outputs.pop()} cannot be swept: each job gets a folder in out")
    return {key: values for key, values in swept.items() if key not in settled}


def _search_path(request: Request) -> list[str]:
    if request.config_dir is None:
        return []
    folder = Path(expand_home(request.config_dir)).resolve()
    return [f"hydra.searchpath=[{quoted(uninterpolated(f'file://{folder}'))}]"]


def _options(request: Request, group: str) -> list[str]:
    options = (
        GlobalHydra.instance()
        .config_loader()
        .get_group_options(group, config_name=request.verb, overrides=_search_path(request))
    )
    return [option for option in options if not option.startswith("_")]


def _unknown_choice(request: Request, group: str, name: str) -> WakmanError:
    added = ADDED_WORKLOADS if group == "workload" else ()
    choices = [*_options(request, group), *added, *_OTHER_CHOICES.get(group, ())]
    return unknown(group, str(name), [*choices, "or a .yaml file"])


def _read_yaml(path: Path) -> DictConfig:
    try:
        content = yaml.safe_load(Path(expand_home(path)).read_bytes())
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise WakmanError(f"{path} is not valid YAML: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise WakmanError(f"{path} must hold keys with their values")
    return OmegaConf.create(content)
