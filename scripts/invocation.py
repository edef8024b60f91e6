"""Reads a verb's arguments with Hydra, and puts what is wrong with them in a line."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from wakman.conf import schema
from wakman.errors import WakmanError, unknown
from wakman.traffic.workload import MIX_NAME

_GROUPS = ("workload", "cache", "timing", "engine", "agent")
_PATHS = ("out", "trace", "log", "model", "run", "init", "selector", "engine.model", "engine.url")
_OPTIONAL_LISTS = ("seeds",)
_FREE_FORM = "engine.options."


class Invocation:
    """`settings` is the verb's dataclass from `conf/schema.py`, filled in and checked."""

    def __init__(self, verb: str, arguments: Sequence[str]) -> None:
        self.verb, self.arguments = verb, list(arguments)
        given, search_path = _split(arguments)
        self._given = set(given)
        # Hydra's grammar would misread a path with a comma, a bracket or an equals sign.
        paths = {key: given.pop(key) for key in _PATHS if key in given}
        if "trace" in paths and any(key.split(".")[0] == "workload" for key in given):
            raise WakmanError("give either trace or workload, not both")
        schema.register()
        with _plain_errors(), initialize_config_module("wakman.conf", version_base="1.3"):
            groups = _choose_groups(verb, given, search_path)
            defaults = compose(verb, groups)
            for key in [*given, *paths]:
                _check_key(defaults, key)
            config = compose(verb, groups + [_override(defaults, *item) for item in given.items()])
            for key, path in paths.items():
                OmegaConf.update(config, key, _literal_path(path))
            self.settings: Any = OmegaConf.to_object(config)
            self._config = config

    def gave(self, key: str) -> bool:
        return key in self._given

    def set_default(self, key: str, value: Any) -> None:
        """Change a setting, unless the user gave it or chose its group."""
        *outer, name = key.split(".")
        if not self._given.intersection([key, *outer]):
            OmegaConf.update(self._config, key, value)
            setattr(reduce(getattr, outer, self.settings), name, value)

    def as_yaml(self) -> str:
        return OmegaConf.to_yaml(self._config, resolve=True)


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    given, search_path = {}, []
    words = iter(arguments)
    for word in words:
        key, equals, value = word.partition("=")
        if key in ("--config-dir", "-cd"):
            folder = Path(value if equals else next(words, "")).expanduser().resolve()
            if not folder.is_dir():
                raise WakmanError(f"--config-dir: there is no folder at {folder}")
            search_path = [f"hydra.searchpath=['file://{folder}']"]
        elif key.startswith("-"):
            raise unknown("option", key, ["--help", "--cfg", "--config-dir"])
        elif not equals or not value:
            raise WakmanError(f"expected KEY=VALUE, not {word!r}")
        else:
            given[key.lstrip("+")] = value
    return given, search_path


def _choose_groups(verb: str, given: dict[str, str], search_path: list[str]) -> list[str]:
    """Take the choices of config groups out of `given`, and return them as overrides."""
    if MIX_NAME.fullmatch(given.get("workload", "")):
        given["workload.mixes"], given["workload"] = given["workload"], "paper20"
    hydra = compose(verb, search_path, return_hydra_config=True).hydra
    loader = GlobalHydra.instance().config_loader()
    overrides = list(search_path)
    for group in _GROUPS:
        if group not in given or group not in hydra.runtime.choices:
            continue
        choice = given.pop(group)
        options = loader.get_group_options(group, config_name=verb, overrides=search_path)
        options = [option for option in options if not option.startswith("_")]
        if choice.endswith((".yaml", ".yml")):
            ConfigStore.instance().store("_file", _read_yaml(Path(choice)), group=group)
            choice = "_file"
        elif choice not in options:
            mix = ["a mix such as 70-0-30"] if group == "workload" else []
            raise unknown(group, choice, [*options, *mix, "or a .yaml file"])
        overrides.append(f"{group}={choice}")
    return overrides


def _read_yaml(path: Path) -> DictConfig:
    try:
        content = yaml.safe_load(path.expanduser().read_bytes())
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise WakmanError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise WakmanError(f"{path} must hold keys with their values")
    return OmegaConf.create(content)


def _check_key(config: Any, key: str) -> None:
    parts = key.split(".")
    for depth, part in enumerate(parts):
        prefix = "".join(f"{outer}." for outer in parts[:depth])
        if prefix == _FREE_FORM:
            return
        if not isinstance(config, DictConfig):
            raise WakmanError(f"unknown key {key!r}; {prefix[:-1]} has no keys within it")
        if part not in list(config):
            raise unknown("key", key, [f"{prefix}{name!s}" for name in config])
        config = config[part]


def _override(defaults: DictConfig, key: str, value: str) -> str:
    if key.startswith(_FREE_FORM):
        return f"++{key}={value}"
    *outer, name = key.split(".")
    parent = reduce(getattr, outer, defaults)
    # A distribution's fields take a number or a list, so only plain lists get their brackets.
    is_list = isinstance(parent[name], ListConfig) and len(outer) < 2
    if (is_list or key in _OPTIONAL_LISTS) and not value.startswith("[") and value != "null":
        value = f"[{value}]"
    return f"{key}={value}"


def _literal_path(path: str) -> str | None:
    if path == "null":
        return None
    if len(path) > 2 and path[0] == path[-1] and path[0] in "'\"":  # Quoted for Hydra's sake.
        path = path[1:-1]
    return (str(Path(path).expanduser()) if path[0] == "~" else path).replace("${", r"\${")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise WakmanError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    outermost = str(error).strip().split("\n")[0]
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        if re.search(r"See https://hydra\S+grammar", str(error)):
            return f"cannot parse {getattr(error, 'override', 'a value')}; write a list as [a,b]"
        return " ".join(str(error).split())[:300] or outermost
    if isinstance(cause, ConfigKeyError) and cause.object_type is not None:
        return str(unknown("key", cause.full_key, getattr(cause.object_type, "__match_args__", ())))
    return f"{cause.full_key or outermost}: {str(cause).splitlines()[0]}"
