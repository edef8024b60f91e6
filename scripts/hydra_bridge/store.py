"""Puts the schemas, and the choices that have no YAML file, into Hydra's config store."""

from hydra.core.config_store import ConfigStore

from wakman.conf.schema import LEARNERS, SCHEMAS
from wakman.experiments.report.tracking import MODES
from wakman.names import ARM_SETS


def register(verb: str) -> None:
    """Store just this verb's schema, since Hydra copies the whole store whenever it composes."""
    store = ConfigStore.instance()
    store.store("schema", SCHEMAS[verb])
    for learner in LEARNERS if verb == "train" else ():
        store.store(learner.name, learner, group="agent")
    for name in ARM_SETS:
        store.store(name, {"arms": name}, group="arms", package="_global_")
    for mode in MODES:
        store.store(mode, {"mode": mode}, group="wandb")
