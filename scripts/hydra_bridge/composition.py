"""Composes a verb's arguments and the YAML files into typed settings."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from wakman.conf.schema import LEARNERS, SERVING_DEFAULTS
from wakman.errors import WakmanError, one_line, require_extra, unknown
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import outer_key
from wakman.extensions import load_extensions
from wakman.files import expand_home
from wakman.names import ARM_SETS
from wakman.scripts.hydra_bridge.errors import plain_errors
from wakman.scripts.hydra_bridge.grammar import (
    GROUPS,
    MULTIRUN,
    PATHS,
    quoted,
    uninterpolated,
    with_quoted_arms,
)
from wakman.scripts.hydra_bridge.store import register
from wakman.traffic.generating.workload import ADDED_WORKLOADS, BUILT_IN_WORKLOADS, MIX_NAME

_LAUNCHER = "hydra/launcher"
_HYDRAS_OUT = ("hydra.run.dir", "hydra.sweep.dir")
_OTHER_CHOICES = {"workload": ["a mix such as 70-0-30"], "arms": ["a list such as [lru,arc]"]}
_OPTIONAL_LISTS = ("seeds", "pool_factors", "cases")
_OWN_TRAFFIC = (
    *("workload", "trace", "experiment", "cache.tokens", "cache_spread", "timing.costs"),
    *("cache.gib", "cache.blocks"),
    *("load.users", "load.scale", "load.seconds", "load.warm_up_seconds", "engine.model"),
    "engine.url",
)
_SUITES = ("serving", "serving-random")
_FREE_FORM = ("engine.options.", "parameters.", "workload.parameters.", "timing.costs.")


class Composition(NamedTuple):
    """A composition is a verb's invocation, and what a sweep needs besides."""

    invocation: Invocation[Any]
    swept: list[str]
    """These words are what an experiment sweeps, less what the command line has settled."""
    launcher: DictConfig


def compose_verb(verb: str, arguments: Sequence[str]) -> Composition:
    """Compose and check a verb's settings, and load the extensions that they name."""
    given, search_path = _split(arguments)
    typed = set(given)
    paths = {key: given.pop(key) for key in PATHS if key in given}
    has_workload = any(outer_key(key) == "workload" for key in given)
    if verb == "train" and given.get("arms") == "serving":
        is_own = any(key.startswith(_OWN_TRAFFIC) for key in typed)
        if not is_own and given.get("timing", "batched") == "batched":
            given["workload"] = "serving-random"
        elif "experiment" not in typed:  # Admission works in no other timing.
            given.setdefault("timing", "batched")
    register(verb)
    with plain_errors(), initialize_config_module("wakman.conf", version_base="1.3"):
        plain = compose(verb, search_path, return_hydra_config=True)
        groups = _choose_groups(plain, given, search_path)
        config = _compose(verb, groups, given, list(paths))
        if verb == "train" and _names_admission(config.arms):
            _store_serving_defaults(config, plain)
            config = _compose(verb, [*groups, "learner_defaults=_serving"], given, list(paths))
        if "workload" in typed and "trace" in config:
            config.trace = None  # An experiment's trace gives way to a typed workload.
        _set_paths(config, paths)
        if has_workload and config.get("trace"):
            raise WakmanError("give either trace or workload, not both")
        with open_dict(config):
            hydra = config.pop("hydra")
        swept = _swept(hydra.sweeper, typed)
        load_extensions(config.get("extensions", ()))
        if "workload.name" not in typed:
            _check_added_workload(given.get("workload.name"), plain, search_path)
        settings: Any = OmegaConf.to_object(config)
        values = _values(config)
        with open_dict(plain):
            del plain["hydra"]
        changed = set(_changed_keys(values, _values(plain)))
    workload = getattr(settings, "workload", None)
    if workload and workload.suite and "workload" in typed and workload.name in ADDED_WORKLOADS:
        return compose_verb(verb, arguments)  # We have only now learned that it is an extension's.
    if {key for key in changed if outer_key(key) == "workload"} == {"workload.name"}:
        _check_label(settings.workload.name, hydra.runtime.choices.workload)
    invocation = Invocation(verb, arguments, settings, values, typed | changed)
    return Composition(invocation, swept, hydra.launcher)


def _names_admission(arms: Any) -> bool:
    """The arms cannot be parsed yet, since extensions may register some of them."""
    names = (arm.get("policy") if isinstance(arm, DictConfig) else arm for arm in arms or ())
    return any(re.search(r"\+\s*[A-Za-z]", str(name)) for name in names)


def _store_serving_defaults(config: DictConfig, plain: DictConfig) -> None:
    """Make them a layer beneath the experiment, and leave what a learner's own file changes."""
    learner: Any = OmegaConf.get_type(config.agent)
    layer = OmegaConf.create()
    for key, value in SERVING_DEFAULTS[learner.name].items() if learner in LEARNERS else ():
        default = getattr(learner if "." in key else plain, key.removeprefix("agent."))
        if OmegaConf.select(config, key) == default:
            OmegaConf.update(layer, key, value)
    ConfigStore.instance().store("_serving", layer, "learner_defaults", "_global_")


def _values(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def _changed_keys(values: dict[str, Any], defaults: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        default = defaults.get(key)
        if isinstance(value, dict) and isinstance(default, dict):
            yield from (f"{key}.{inner}" for inner in _changed_keys(value, default))
        elif value != default:
            yield key


def _swept(sweeper: DictConfig, settled: set[str]) -> list[str]:
    swept = {str(key).lstrip("+"): values for key, values in (sweeper.get("params") or {}).items()}
    if outputs := {"out", *_HYDRAS_OUT}.intersection(swept):
        raise WakmanError(f"{outputs.pop()} cannot be swept: each job gets a folder in out")
    return [f"{key}={values}" for key, values in swept.items() if key not in settled]


def _check_added_workload(name: str | None, plain: DictConfig, search_path: list[str]) -> None:
    if name in _SUITES and name not in ADDED_WORKLOADS:
        raise WakmanError(f"workload={name} is for compare and train")
    if name and name not in ADDED_WORKLOADS:
        options = [*_options("workload", plain, search_path), *ADDED_WORKLOADS]
        raise unknown("workload", name, [*options, *_OTHER_CHOICES["workload"], "or a .yaml file"])


def _check_label(name: str, chosen: str) -> None:
    """Refuse a built-in workload's name on the unchanged traffic of another."""
    if name in BUILT_IN_WORKLOADS and name != chosen and name not in ADDED_WORKLOADS:
        raise WakmanError(f"workload.name is only a label; write workload={name} for that traffic")


def _compose(verb: str, groups: list[str], given: dict[str, str], paths: list[str]) -> DictConfig:
    # Arms are one value, so the command line's replace an experiment's, and are not merged in.
    others = [choice for choice in groups if not choice.startswith("arms=")]
    defaults = compose(verb, others)
    for key in [*given, *paths]:
        if not key.startswith("hydra.launcher."):
            _check_key(defaults, key)
        is_term = key.startswith("timing.costs.")
        if is_term and given.get("timing.costs", defaults.timing.costs) != "reference":
            raise WakmanError(f"{key} changes the reference costs, and no others")
    overrides = [_override(defaults, key, value) for key, value in given.items() if key != "arms"]
    config = compose(verb, others + overrides, return_hydra_config=True)
    if "arms" in given:
        config.arms = OverridesParser.create().parse_override(f"arms={given['arms']}").value()
    elif others != groups:
        config.arms = compose(
            verb, [each for each in groups if not each.startswith("experiment=")]
        ).arms
    if isinstance(arms := config.get("arms"), DictConfig):
        if list(arms) != ["policies"]:
            raise WakmanError("a file of arms must hold one key, policies, with their list")
        config.arms = arms.policies
    elif isinstance(arms, str) and arms in ARM_SETS:
        config.arms = list(ARM_SETS[arms])
    return config


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    given, search_path = {}, []
    words = iter(arguments)
    for word in words:
        key, equals, value = word.partition("=")
        if key in ("--config-dir", "-cd"):
            folder = Path(expand_home(value if equals else next(words, ""))).resolve()
            if not folder.is_dir():
                raise WakmanError(f"--config-dir: there is no folder at {folder}")
            search_path = [f"hydra.searchpath=[{quoted(f'file://{folder}')}]"]
        elif key in MULTIRUN:
            raise WakmanError("--multirun works with compare and train, and without --cfg")
        elif key.startswith("-"):
            raise unknown("option", key, ["--help", "--cfg", "--config-dir", "--multirun"])
        elif not equals or not value:
            raise WakmanError(f"expected KEY=VALUE, not {word!r}")
        else:
            given["out" if key in _HYDRAS_OUT else key.lstrip("+")] = with_quoted_arms(key, value)
    return given, search_path


def _choose_groups(plain: DictConfig, given: dict[str, str], search_path: list[str]) -> list[str]:
    """Take the choices of config groups out of `given`, and return them as overrides."""
    if MIX_NAME.fullmatch(given.get("workload", "")):
        given["workload.mixes"], given["workload"] = given["workload"], "paper20"
    overrides = list(search_path)
    for group in (*GROUPS, _LAUNCHER):
        if group not in given or group not in plain.hydra.runtime.choices:
            continue
        choice, options = given.pop(group), _options(group, plain, search_path)
        if group == _LAUNCHER and choice.startswith("submitit"):
            require_extra("submitit", "slurm", choice)
        if choice.endswith((".yaml", ".yml")):
            package = "_global_" if group == "experiment" else None
            ConfigStore.instance().store("_file", _read_yaml(Path(choice)), group, package)
            overrides.append(f"{group}=_file")
        elif group == "arms" and (choice in ARM_SETS or choice.startswith("[")):
            given[group] = choice
        elif group == "workload" and choice in _SUITES and not _takes_suite(choice, plain):
            given["workload.name"] = choice  # An extension may have had that name before we did.
        elif choice in options:
            overrides.append(f"{group}={choice}")
        elif group == "workload" and choice.isidentifier():  # An extension may register it.
            given["workload.name"] = choice
        else:
            raise unknown(
                group, choice, [*options, *_OTHER_CHOICES.get(group, ()), "or a .yaml file"]
            )
    return overrides


def _takes_suite(name: str, plain: DictConfig) -> bool:
    return "timing" in plain and name not in ADDED_WORKLOADS


def _options(group: str, plain: DictConfig, search_path: list[str]) -> list[str]:
    loader, verb = GlobalHydra.instance().config_loader(), plain.hydra.job.config_name
    options = loader.get_group_options(group, config_name=verb, overrides=search_path)
    return [option for option in options if not option.startswith("_")]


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


def _check_key(config: Any, key: str) -> None:
    parts = key.split(".")
    for depth, part in enumerate(parts):
        prefix = "".join(f"{outer}." for outer in parts[:depth])
        if prefix in _FREE_FORM:
            return
        if not isinstance(config, DictConfig):
            raise WakmanError(f"unknown key {key!r}; {prefix[:-1]} has no keys within it")
        if part not in list(config):
            raise unknown("key", key, [f"{prefix}{name!s}" for name in config])
        config = config[part]


def _override(defaults: DictConfig, key: str, value: str) -> str:
    if key.startswith(_FREE_FORM):
        return f"++{key}={value}"
    if key.startswith("hydra."):
        return f"{'++' if key.count('.') > 2 else ''}{key}={value}"
    *outer, name = key.split(".")
    parent = reduce(getattr, outer, defaults)
    # A distribution's fields take a number or a list, so only plain lists get their brackets.
    is_list = isinstance(parent[name], ListConfig) and len(outer) < 2
    if (is_list or key in _OPTIONAL_LISTS) and not value.startswith("[") and value != "null":
        value = f"[{value}]"
    return f"{key}={value}"


def _set_paths(config: DictConfig, typed: dict[str, str]) -> None:
    """Set each path as typed, and expand `~`, as no shell does after `=` or in a YAML file."""
    for key in PATHS:
        path = _unquoted(typed[key]) if key in typed else OmegaConf.select(config, key)
        if key in typed or str(path).startswith("~"):
            OmegaConf.update(config, key, path and uninterpolated(expand_home(path)))


def _unquoted(path: str) -> str | None:
    if len(path) > 2 and path[0] == path[-1] and path[0] in "'\"":  # Hydra's users quote paths.
        return path[1:-1]
    return None if path == "null" else path
