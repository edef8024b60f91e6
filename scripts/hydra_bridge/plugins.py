"""Runs Hydra's sweepers, such as Optuna, and its launchers, such as joblib or Slurm."""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from joblib import cpu_count
from omegaconf import DictConfig, open_dict

from wakman.conf.words import Typed, uninterpolated
from wakman.errors import WakmanError, one_line
from wakman.scripts.hydra_bridge.grammar import point_of, sweep_words

BEST_TRIAL = "optimization_results.yaml"

Item = TypeVar("Item")
RunPoints = Callable[[list[dict[str, Typed]]], Sequence[float | None]]
"""Runs a job for each point of a sweep, and returns their objectives, with None for a failure."""


class _FailedJobError(Exception):
    """The result of a job that failed, which a sweeper raises once it has seen too many."""


def is_search(config: DictConfig) -> bool:
    """Tell whether the sweeper chooses its jobs by the objectives of the earlier ones."""
    return not config.hydra.sweeper._target_.endswith(".BasicSweeper")


def run_sweeper(
    config: DictConfig, sweep: Mapping[str, str], run_points: RunPoints, typed: Mapping[str, Any]
) -> bytes | None:
    """Let the sweeper choose points until it ends, and return its file on the best one, if any."""
    config = deepcopy(config)
    settings = config.hydra.sweeper
    if "params" in settings:
        settings.params = None  # `sweep` has them, less those that the request has settled.
    if "max_batch_size" in settings:
        settings.max_batch_size = None  # Every job of a grid is checked before the first starts.
    if "direction" in settings and "hydra.sweeper.direction" not in typed:
        settings.direction = "maximize"
    if (sampler := settings.get("sampler")) and "seed" in sampler and sampler.seed is None:
        sampler.seed = 0  # The same command then asks for the same jobs, and so resumes.
    with TemporaryDirectory() as scratch:
        config.hydra.sweep.dir = scratch
        try:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=_context(), task_function=lambda config: None, config=config
            )
            logging.getLogger("optuna").setLevel(logging.WARNING)  # The sweep tells its progress.
            # Optuna's plugin keeps its launcher in an inner sweeper.
            getattr(sweeper, "sweeper", sweeper).launcher = cast(Any, _Points(run_points))
            sweeper.sweep(sweep_words(sweep))
        except _FailedJobError:
            return None
        except WakmanError:
            raise
        except (HydraException, ValueError, NotImplementedError) as error:
            raise WakmanError(f"the sweeper failed: {one_line(error)}") from error
        best = Path(scratch, BEST_TRIAL)
        return best.read_bytes() if best.exists() else None


def launch(
    function: Callable[[Item], int],
    items: Sequence[Item],
    config: DictConfig,
    scratch: Path,
    workers: int | None,
) -> list[int]:
    """Return the function's results in order. The launcher keeps its own files in `scratch`."""
    config = deepcopy(config)
    config.hydra.sweep.dir = uninterpolated(str(scratch))
    if config.hydra.launcher.get("n_jobs") == -1:
        config.hydra.launcher.n_jobs = min(workers or cpu_count(), len(items))
    if "batch_size" in config.hydra.launcher:
        config.hydra.launcher.batch_size = 1
    try:
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=_context(),
            task_function=partial(_call, function, list(items)),
            config=config,
        )
        returns = launcher.launch([[str(index)] for index in range(len(items))], 0)
        return [job.return_value for job in returns]
    except Exception as error:  # joblib and submitit each raise kinds of their own.
        cause = one_line(error)
        raise WakmanError(f"the launcher failed; finished jobs are kept: {cause}") from error


class _Points:
    """A sweeper's launcher. It hands the points to the sweep, which launches the unfinished."""

    def __init__(self, run_points: RunPoints) -> None:
        self._run_points = run_points

    def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        returns = [JobReturn(overrides=words, status=JobStatus.COMPLETED) for words in batch]
        objectives = self._run_points(list(map(point_of, batch)))
        for job, objective in zip(returns, objectives, strict=True):
            job.return_value = objective
            if objective is None:
                job.status, job.return_value = JobStatus.FAILED, _FailedJobError("a job failed")
        return returns


class _Composed:
    """A plugin's config loader. Our jobs are composed already, so it just passes their words on."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> Any:
        with open_dict(config := deepcopy(master_config)):
            config.words = uninterpolated(sweep_overrides)
        return config


def _context() -> HydraContext:
    return HydraContext(cast(Any, _Composed()), Callbacks())


def _call(function: Callable[[Item], int], items: Sequence[Item], config: DictConfig) -> int:
    return function(items[int(config.words[0])])
