"""Puts the schemas, and the choices that have no YAML file, into Hydra's config store."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf

from wakman.conf.schema import LEARNERS, SCHEMAS, SERVING_DEFAULTS
from wakman.engines.settings import ENGINES
from wakman.experiments.report.tracking import MODES
from wakman.names import ARM_SETS
from wakman.traffic.generating.workload import BUILT_IN_WORKLOADS, Workload
from wakman.traffic.timing import TIMINGS

SUITES = [name for name, fields in BUILT_IN_WORKLOADS.items() if "suite" in fields]
"""The workloads that have YAML files, since they also choose a timing and arms."""


def register(verb: str) -> dict[str, Any]:
    """Store a verb's schema and choices, and return the schema's defaults as nested dictionaries.

    Only one schema is stored at a time, since Hydra copies the whole store whenever it composes.
    """
    store, schema = ConfigStore.instance(), _writable(OmegaConf.structured(SCHEMAS[verb]))
    defaults: Any = OmegaConf.to_container(schema)
    for learner in LEARNERS if verb == "train" else ():
        # These keys stay open until the arms are known, which decide their defaults.
        agent = OmegaConf.structured(learner)
        for key in SERVING_DEFAULTS[learner.name]:
            (agent if "." in key else schema)[key.removeprefix("agent.")] = MISSING
        store.store(learner.name, agent, group="agent")
    store.store("schema", schema)
    for name in BUILT_IN_WORKLOADS.keys() - SUITES if "workload" in defaults else ():
        changes = differences(asdict(Workload(name)), defaults["workload"])
        store.store(name, _nested(dict(changes)), group="workload")
    for name in ARM_SETS:
        store.store(name, {"arms": name}, group="arms", package="_global_")
    for group, key, names in (
        ("timing", "name", TIMINGS),
        ("engine", "name", ENGINES),
        ("wandb", "mode", MODES),
    ):
        for name in names:
            store.store(name, {key: name}, group=group)
    return defaults


def differences(values: Mapping[str, Any], others: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key whose value the `others` lack, with that value."""
    for key, value in values.items():
        other = others.get(key, MISSING)
        if isinstance(value, dict) and isinstance(other, dict):
            yield from ((f"{key}.{inner}", item) for inner, item in differences(value, other))
        elif value != other:
            yield key, value


def _nested(keys: Mapping[str, Any]) -> DictConfig:
    node = OmegaConf.create()
    for key, value in keys.items():
        OmegaConf.update(node, key, value)
    return node


def _writable(node: DictConfig) -> DictConfig:
    """Let Hydra merge into a schema. OmegaConf makes the node of a frozen dataclass read-only."""
    OmegaConf.set_readonly(node, None)
    for _, inner in node.items_ex(resolve=False):
        if isinstance(inner, DictConfig):
            _writable(inner)
    return node
