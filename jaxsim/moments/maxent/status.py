"""Why the maximum-entropy closure failed, in words."""

import jax.numpy as jnp
import numpy as np

from jaxsim.master.events import Schedule
from jaxsim.master.process import Process
from jaxsim.moments.maxent.support import MOST_LEAK, Outcome
from jaxsim.network.functions import Value
from jaxsim.network.structure import Structure

# Below the statuses of events.
UNSOLVED, BAD_RATE, CUT_OFF, SEVERAL_CLASSES, OTHER_STATES = range(-10, -15, -1)


def status_of(solved: Value, bad_rate: Value, leaks: Value) -> Value:
    status = jnp.where(solved, jnp.where(leaks.sum() > MOST_LEAK, CUT_OFF, 0), UNSOLVED)
    return jnp.where(bad_rate, BAD_RATE, status).astype(np.int32)


def explain(structure: Structure, outcome: Outcome) -> str:
    status, face = int(outcome.status), int(np.argmax(outcome.leaks))
    when = "At rest, " if np.isinf(outcome.t) else f"At t = {float(outcome.t):.6g}, "
    if status == CUT_OFF and face < 2 * len(structure.species):
        return when + (
            f"the bounds cut off real probability: {outcome.leaks.sum():.2g} of it is at the "
            f"{('lower', 'upper')[face % 2]} limit of {structure.species[face // 2]!r}. Widen "
            "bounds=, or leave them out of a call without jit or vmap to have them found."
            + " If they were left out, there may be no stationary law."
            * bool(np.isinf(outcome.t))
        )
    messages = {
        UNSOLVED: "the maximum-entropy closure did not converge. Try a lower order, narrower "
        "bounds=, or js.master.",
        SEVERAL_CLASSES: "the model is in one of several closed sets of states, such as absorbing "
        "ones, and no steady-state equation says in which. Use js.master.stationary, or "
        "js.moments.solve up to a long time.",
        OTHER_STATES: "other reactions can fire than in the middle of the sweep. Solve this point "
        "alone, or without jit, vmap and grad.",
    }
    messages[BAD_RATE] = messages[CUT_OFF] = (
        "a propensity is negative or not a number at a state that can be reached, or the initial "
        "counts are not whole. js.master names the reaction and the state."
    )
    if status in messages:
        return when + messages[status]
    return when + Schedule(Process(structure), {}).explain(status, int(outcome.event))
