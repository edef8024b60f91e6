"""Puts what Hydra and OmegaConf find wrong in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from wakman.errors import WakmanError, unknown


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise WakmanError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    outermost = str(error).strip().split("\n")[0]
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override}; write a list as [a,b]"
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return " ".join(str(error).split())[:300] or outermost
    if isinstance(cause, ConfigKeyError) and cause.object_type is not None:
        return str(unknown("key", cause.full_key, getattr(cause.object_type, "__match_args__", ())))
    return f"{cause.full_key or outermost}: {str(cause).splitlines()[0]}"
