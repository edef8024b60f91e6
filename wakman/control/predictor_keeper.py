"""Keeps what a server's predictor has learned in a file, so that a restart begins warm."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from wakman.cache.pool import Pool
from wakman.control.log import logger
from wakman.errors import WakmanError
from wakman.files import expand_home
from wakman.predictor.file import copy_predictor, load_predictor, releases_in, save_predictor
from wakman.predictor.predictor import Predictor
from wakman.predictor.scores import summarize


class PredictorKeeper:
    """`pools` gives the live pool, if we manage it, and then the shadows. No fault is fatal."""

    def __init__(self, file: str, pools: Callable[[], Iterable[Pool]]) -> None:
        self._path, self._pools = Path(expand_home(file)) if file else None, pools
        self._is_loaded = self._is_refused = False
        self._problem = ""

    def load(self) -> None:
        if self._path is None:
            return
        if not self._predictors():
            self._warn(f"{self._path} is not used, since return_time is not among the arms")
            return
        try:
            if self._path.exists():
                for predictor in self._predictors():
                    if not predictor.releases():  # An arm may have a file of its own.
                        load_predictor(predictor, self._path)
                        self._is_loaded = True
                logger.info("wakman starts from the predictor in %s.", self._path)
        except (WakmanError, OSError) as error:
            self._is_refused = True  # It may be another file of the user's, or a newer release's.
            self._warn(f"{error}. It starts cold, and leaves that file as it is")

    def share(self) -> None:
        """Start each new predictor from the one that has seen most."""
        for predictor in (predictors := self._predictors()):
            if not predictor.releases():
                copy_predictor(max(predictors, key=Predictor.releases), predictor)

    def save(self) -> None:
        """One that has started over does not replace a file that has seen more."""
        if self._path is None or self._is_refused:
            return
        try:
            stored = releases_in(self._path) if self._path.exists() else 0
            if newer := [each for each in self._predictors() if each.releases() > stored]:
                save_predictor(newer[0], self._path)
                self._problem = ""
        except (WakmanError, OSError) as error:
            self._warn(str(error))

    def report(self) -> dict[str, Any] | None:
        predictors = self._predictors()
        if not (predictors or self._path):
            return None
        kept = {"file": self._path and str(self._path), "loaded": self._is_loaded}
        scores = summarize(predictors[0].scores.sums) if predictors else {}
        return {**kept, "problem": self._problem, **scores}

    def _predictors(self) -> list[Predictor]:
        listeners = (each for pool in self._pools() for each in pool.listeners)
        return [each for each in listeners if isinstance(each, Predictor) and each.sees_all()]

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            logger.warning("wakman's predictor: %s.", problem)
        self._problem = problem
