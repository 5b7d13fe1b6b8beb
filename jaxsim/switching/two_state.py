"""`rates`: the two-state reduction of a bistable network."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from jaxsim.ensemble.study import Study, prepare, whole_number
from jaxsim.errors import ModelError
from jaxsim.network import Network
from jaxsim.network.arguments import check_network, given_options
from jaxsim.network.conditions import parse_condition
from jaxsim.network.expression import TIME, Number, call, show
from jaxsim.network.inputs import Input
from jaxsim.results import Final
from jaxsim.switching.hosting import Options, check_effort, on_host
from jaxsim.switching.kernel import Course, dials
from jaxsim.switching.legs import Legs, Plan
from jaxsim.switching.outcomes import SwitchingRates
from jaxsim.switching.sojourns import FEWEST, FEWEST_CHAINS, HIGH, LOW, Census, Verdict

_NEVER = np.array([1e100])


def rates(
    net: Network,
    low: str,
    high: str,
    *,
    rtol: float = 0.01,
    budget: float = 1e10,
    n: int | None = None,
    **options: Unpack[Options],
) -> SwitchingRates:
    """The rates at which a network switches between two states, by simulation.

    A chain counts as low from when it meets `low` until it meets `high`, and then as high. `up` is
    one over the mean length of a stay in low, and `down` of one in high. A rate that is too slow to
    measure is NaN, with a `TooFewEvents` warning. The other arguments are those of `js.simulate`.

    Args:
        low, high: conditions that mark the two states, and never hold together.
        initial: as for `js.simulate`, or a list of starts, such as one in each state.
        rtol: the relative standard error to stop at, if an eighth of the budget reaches it.
        budget: the most work at one point of a sweep, counted in firings of a small network.
        n: the most chains to run side by side; by default 512.

    >>> found = js.switching.rates(js.models.schlogl(), "X < 20", "X > 60", seed=0, rtol=0.05)
    >>> bool(17 < 1 / found.up < 26)
    True
    """
    check_effort(rtol, budget)
    structure = check_network(net).structure
    sets = parse_condition(structure, low, "low="), parse_condition(structure, high, "high=")
    given = given_options(options, Options.__annotations__)
    study = prepare(
        net, _NEVER, given | _starts(net, given.get("initial"), n), "js.switching.rates"
    )
    _check_unchanging(study, sets)
    away = [call("ne", *dials(1), Number(float(side))) for side in (LOW, HIGH)]
    crossing = call("or", call("and", sets[0], away[0]), call("and", sets[1], away[1]))
    course = Course(study.system().structure, 1, crossing, sets)

    def plan(legs: Legs, point: int) -> Plan:
        return Census(legs.starts(point), rtol, budget, not given.get("per_chain")).plan()

    table, engine = on_host(study, course, study.n, plan, _doubts, 9)
    return SwitchingRates(
        rates=table[..., 0:2],
        standard_errors=table[..., 2:4],
        transitions=table[..., 4:6].astype(int),
        from_start=table[..., 6:8] == Verdict.FROM_START,
        firings=table[..., 8][()],
        origin=study.origin(engine),
        low=show(sets[0]),
        high=show(sets[1]),
    )


def _starts(net: Network, initial: Any, n: Any) -> dict[str, Any]:
    if n is None:
        n = initial.n if isinstance(initial, Final) and initial.n > 1 else 512
    n = whole_number(n, "The number of chains, n,", FEWEST_CHAINS)
    if not isinstance(initial, list | tuple):
        return {"initial": initial, "n": n}
    if not initial or not all(isinstance(start, Mapping) for start in initial):
        raise ModelError("A list in initial= holds dictionaries, as in [{'X': 5}, {'X': 80}].")
    starts = [net.replace(initial=start).initial for start in initial]
    names = dict.fromkeys(name for start in initial for name in start)
    return {
        "per_chain": {name: [starts[i % len(starts)][name] for i in range(n)] for name in names},
        "initial": None,
        "n": n,
    }


def _check_unchanging(study: Study, sets: tuple[Any, Any]) -> None:
    structure, extras = study.network.structure, study.network.extras
    causes = [f"the input {name!r}" for name, own in extras.items() if isinstance(own, Input)]
    causes += [repr(event) for event in structure.events if event.at is not None]
    laws = [formula for step in structure.reactions for formula in step.expressions()]
    triggers = [event.when for event in structure.events if event.when is not None]
    if TIME in structure.nodes([*laws, *triggers, *sets]) or study.system().varying:
        causes.append("a formula that reads t")
    for cause in causes:
        raise ModelError(
            f"Switching rates are those of a model that stays the same, and {cause} changes this "
            "one. Give it constant values (sweep= takes several), or use js.first_passage."
        )


def _doubts(legs: Legs, table: np.ndarray) -> list[str]:
    transitions, verdicts, sentences = table[:, 4:6], table[:, 6:8], []
    for side, (name, state) in enumerate((("up", "low"), ("down", "high"))):
        if (few := verdicts[:, side] == Verdict.TOO_FEW).any():
            seen = int(transitions[few, side].max())
            sentences.append(
                f"Too few transitions to estimate `{name}`{legs.where(few)}, so it is NaN: "
                f"{seen:,} were seen, and it takes {FEWEST} or more with no stay left unfinished. "
                f"Raise budget=, start chains in the {state} state with initial=, or use "
                "js.switching.rare."
            )
        if (absorbed := verdicts[:, side] == Verdict.ABSORBED).any():
            sentences.append(
                f"Too few transitions to estimate `{name}`{legs.where(absorbed)}, so it is NaN: "
                f"some chains came to rest for ever after the {state} state."
            )
        if (unmixed := verdicts[:, side] == Verdict.UNMIXED).any():
            sentences.append(
                f"`{name}` has no one value{legs.where(unmixed)}, so it is NaN: some chains switch "
                "faster than others throughout, as a slow hidden variable would make them. Raise "
                "budget=, or hold that variable fixed."
            )
        if (one_way := verdicts[:, side] == Verdict.FROM_START).any():
            sentences.append(
                f"With no way back{legs.where(one_way)}, `{name}` is timed from each chain's "
                f"first moment in the {state} state."
            )
    return sentences
