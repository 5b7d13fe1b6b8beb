"""The numbers of a run that goes on from a final state: what carries over, and what is new."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxsim.errors import ModelError
from jaxsim.network import Network
from jaxsim.network.arguments import Grid, make_grid
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import as_floats, is_traced
from jaxsim.network.overrides import in_use
from jaxsim.results.final import Final


def _rows(final: Final, array: Value) -> Value:
    return array.reshape(math.prod(final.swept.shape), final.n, array.shape[-1])


def _only_for_counts(network: Network) -> set[str]:
    """The species, and the parameters that do nothing but set their starting counts."""
    structure = network.structure
    formulas = (formula for name, formula in network.assigned if name in structure.species_index)
    behind = structure.names_read(*formulas)
    return {*network.species, *(behind and behind - in_use(structure, dict(network.assigned)))}


def first_grid(
    network: Network,
    final: Final,
    params: Mapping[str, Any],
    sweep: Mapping[str, Any],
    per_chain: Mapping[str, Value],
    n: int,
) -> Grid:
    """The numbers, as if nothing had happened since the very first start."""
    if final.species != network.species:
        raise ModelError("initial= is the final state of a network with other species.")
    earlier = final.swept.axes
    final.swept.check_order(sweep)
    for name in sorted({*sweep, *per_chain} & _only_for_counts(network)):
        new, old = (
            as_floats(sweep.get(name, ()), f"The sweep values of {name!r}"),
            earlier.get(name),
        )
        if old is None or not (is_traced(new, old) or np.array_equal(new, old)):
            raise ModelError(
                f"The counts come from initial=, so sweep= and per_chain= cannot set {name!r}. "
                f"To change it on the way, use js.Event(at=..., set={{{name!r}: ...}})."
            )
    for name, formula in network.assigned:
        if name in params and not final.first_counts and network.structure.reads_counts(formula):
            raise ModelError(
                f"The formula of {name!r} would read the very first counts, which initial= does "
                f"not hold. To use the final ones, pass per_chain={{{name!r}: final[...]}}."
            )
    shape = tuple(map(np.size, (sweep or earlier).values()))
    if final.swept.shape not in ((), shape) or final.n not in (1, n):
        raise ModelError(
            f"initial= holds {final.n} chains at {final.swept.shape or 1} sweep points, which "
            f"cannot go on as {n} at {shape or 1}. Leave out n= and sweep= to keep them."
        )
    counts = {name: x.reshape(-1, final.n) for name, x in final.first_counts.items()}
    labels = () if sweep else earlier.keys() & {*params, *per_chain}
    return make_grid(network, sweep or earlier, per_chain, n, labels, counts)


def overruled(network: Network, grid: Grid, params: Mapping[str, Any], n: int) -> dict[str, Value]:
    """For the record, as if they were per chain: the values in place of those along an axis."""
    names = (name for name in grid.axes if name in params and name not in network.extras)
    values = {name: network.values[network.structure.param_index[name]] for name in names}
    return {name: array_module(x).broadcast_to(x, (n,)) for name, x in values.items()}


def carried(network: Network, final: Final, grid: Grid, overridden: Collection[str]) -> Grid:
    """With the final counts, and the parameters that events have changed."""
    values, index = grid.values, network.structure.param_index
    xp, touched = array_module(values, final.changed), _rows(final, final.touched)
    for place, name in enumerate(final.changing):
        if name in index and name not in overridden and name not in network.extras:
            is_it = (np.arange(len(index)) == index[name]) & touched[..., [place]]
            values = xp.where(is_it, _rows(final, final.changed)[..., [place]], values)
    return Grid(grid.axes, values, _rows(final, final.amounts))


def counts_behind_params(network: Network, grid: Grid, n: int) -> Value:
    """The starting counts as (*sweep, n, species), if the formula of a parameter reads any."""
    structure = network.structure
    formulas = (formula for name, formula in network.assigned if name in structure.param_index)
    if not structure.reads_counts(*formulas):
        return None
    rows = math.prod(grid.shape), n, len(network.species)
    return array_module(grid.amounts).broadcast_to(grid.amounts, rows).reshape(*grid.shape, n, -1)


def remembered(
    network: Network, earlier: Final | None, grid: Grid, changed: Value, touched: Value
) -> tuple[tuple[str, ...], Value, Value]:
    """The parameters that events can change, their values, and whether each was ever set.

    They include those that only an earlier run had the events for.
    """
    own, index = network.structure.changing_params, network.structure.param_index
    if earlier is None:
        return own, changed, touched
    left = [x for x in earlier.changing if x in index and x not in (*own, *network.extras)]
    names = (*own, *left)
    if left:
        xp, shape = array_module(changed, grid.values), (*changed.shape[:-1], len(left))
        rows = math.prod(grid.shape), *shape[-2:]
        values = xp.broadcast_to(grid.values[..., [index[name] for name in left]], rows)
        changed = xp.concatenate([changed, values.reshape(shape)], -1)
        touched = array_module(touched).concatenate([touched, np.zeros(shape, bool)], -1)
    for place, name in enumerate(earlier.changing):
        touched = touched | ((np.array(names, str) == name) & earlier.touched[..., [place]])
    return names, changed, touched
