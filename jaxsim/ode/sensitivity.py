"""Derivatives of an integration, forward and reverse, with their own error control.

A `while_loop` has only forward derivatives. So all of them are taken forward, as a Jacobian, and a
product with that is what JAX transposes for `grad`. The cost grows with the number of inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

from jaxsim.network.functions import Value

_DIRECTIONS = "jaxsim_directions"


def _worst(errors: Value, scales: Value) -> Value:
    ratios = jnp.where(jnp.isfinite(errors + scales), jnp.abs(errors) / scales, jnp.inf)
    return stop_gradient(jnp.max(ratios, initial=0.0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def error_with_tangents(estimate: Value, y: Value, scales: Value, rtol: float) -> Value:
    """The worst error of a step. A solution at rest allows long steps; its derivatives may not."""
    return _worst(estimate, scales)


@error_with_tangents.defjvp
def _include_tangents(rtol: float, primals: tuple, tangents: tuple) -> tuple[Value, Value]:
    (estimate, _, scales), (d_estimate, d_y, _) = primals, tangents
    sizes = jnp.nan_to_num(jnp.abs(d_y), posinf=0.0)
    d_scales = 10 * (scales + rtol * (sizes + 1e-4 * jnp.max(sizes, initial=0.0)))
    own = _worst(jnp.nan_to_num(d_estimate, posinf=0.0, neginf=0.0), d_scales)
    error = jnp.maximum(_worst(estimate, scales), jax.lax.pmax(own, _DIRECTIONS))
    return error, jnp.zeros_like(error)


def _is_float(leaf: Value) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _moving_leaves(tree: Any, tangents: Any) -> tuple[list, list, Callable[[list], Any]]:
    """The leaves that have tangents, those tangents, and a way to put other leaves in."""
    (leaves, shape), pushed = jax.tree.flatten(tree), jax.tree.leaves(tangents)
    live = [i for i, x in enumerate(pushed) if type(x) is not SymbolicZero and _is_float(leaves[i])]

    def rebuilt(others: list) -> Any:
        moved = dict(zip(live, others, strict=True))
        return jax.tree.unflatten(shape, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in live], [pushed[i] for i in live], rebuilt


def with_derivatives_of(general: Callable[[Any], Any], fast: Callable[[Any], Any]) -> Callable:
    """`fast`, except when it is differentiated: then `general`, which gives the same results."""

    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        live, pushed, rebuilt = _moving_leaves(primals[0], tangents[0])
        return jax.jvp(lambda live: general(rebuilt(live)), (live,), (pushed,))

    combined = jax.custom_jvp(lambda inputs: fast(inputs))
    combined.defjvp(rule, symbolic_zeros=True)
    return combined


def differentiable(solve: Callable[[Any, bool], Any]) -> Callable[[Any], Any]:
    """`solve(inputs, False)`, differentiated through `solve(inputs, True)`."""

    @jax.custom_jvp
    def solved(inputs: Any) -> Any:
        return solve(inputs, False)

    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        live, pushed, rebuilt = _moving_leaves(primals[0], tangents[0])
        point, unravel = ravel_pytree(live)

        def from_point(point: Value) -> Any:
            return solve(rebuilt(unravel(point)), True)

        def along(direction: Value) -> tuple[Any, list[Value | None]]:
            outputs, slopes = jax.jvp(from_point, (point,), (direction,))
            return outputs, [x if _is_float(x) else None for x in jax.tree.leaves(slopes)]

        # Each input moves by its own size, so that the solution's tolerances suit its derivatives.
        sizes = stop_gradient(jnp.where(jnp.isfinite(point) & (point != 0), jnp.abs(point), 1.0))
        directions = jnp.diag(sizes)
        outputs, slopes = jax.vmap(along, out_axes=(None, 0), axis_name=_DIRECTIONS)(directions)
        weights = ravel_pytree(pushed)[0] / sizes
        results, shape = jax.tree.flatten(outputs)
        return outputs, jax.tree.unflatten(
            shape,
            [
                np.zeros(jnp.shape(result), jax.dtypes.float0)
                if slope is None
                else jnp.tensordot(weights, slope, 1)
                for result, slope in zip(results, slopes, strict=True)
            ],
        )

    solved.defjvp(rule, symbolic_zeros=True)
    return solved
