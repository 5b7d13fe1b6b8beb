"""A file that holds the statistics of the chains done so far."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.ensemble.study import Study
from jaxsim.errors import ModelError
from jaxsim.results import storage
from jaxsim.results.statistics import Statistics


class Checkpoint:
    """Does nothing if `path` is None. The file is an ordinary result, which `js.open` reads."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        study: Study,
        inputs: Mapping[str, Any],
        kept: Any,
    ) -> None:
        self.path = None if path is None else storage.check_destination(path)
        if path is None:
            return
        structure = study.network.structure
        words = str(study.network), structure.events, structure.definitions, study.method, study.n
        digest = hashlib.sha256(repr((words, study.on_failure, kept, _python_laws(study))).encode())
        for name in sorted(inputs):
            digest.update(repr((name, inputs[name].shape)).encode())
            digest.update(np.ascontiguousarray(inputs[name]).data)
        self.study = digest.hexdigest()

    def load(self) -> Statistics | None:
        if self.path is None or not self.path.exists():
            return None
        remedy = "It has been left as it is: choose another path, or delete it."
        try:
            found = storage.read(self.path)
        except ModelError as error:
            raise ModelError(f"The checkpoint cannot be used. {error} {remedy}") from None
        if getattr(found, "study", None) != self.study:
            raise ModelError(
                f"{self.path} is not a checkpoint of this study: its model, numbers, times, n, "
                f"seed, method or saved names differ. {remedy}"
            )
        return found

    def save(self, so_far: Statistics) -> None:
        if self.path is not None and jax.process_index() == 0:
            dataclasses.replace(so_far, study=self.study).save(self.path)


def _python_laws(study: Study) -> list[str]:
    """What Python propensities give at a few states, since their text is not known."""
    network = study.network
    if not network.structure.has_python:
        return []
    counts = np.random.default_rng(0).integers(0, [[3], [30], [1000]], (3, len(network.species)))
    rates = network.propensities(counts, np.linspace(study.t0, study.times[-1], 3))
    return [f"{rate:.9g}" for rate in np.ravel(rates)]
