"""Derivatives of an integration, forward and reverse, with their own error control.

A `while_loop` has only forward derivatives. So all of them are taken forward, as a Jacobian, and a
product with that is what JAX transposes for `grad`. The cost grows with the number of inputs.

Tangents here are a pytree like their values, with None for each leaf that does not move.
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

from jaxsim.errors import ModelError
from jaxsim.network.functions import Value

# From inputs and their tangents in several directions: the outputs, and their tangents likewise.
Sloped = Callable[[Any, Any], tuple[Any, Any]]
_DIRECTIONS = "jaxsim_directions"


def worst(errors: Value, scales: Value) -> Value:
    """The largest error, in units of its scale. Infinite if any is not a number."""
    ratios = jnp.where(jnp.isfinite(errors + scales), jnp.abs(errors) / scales, jnp.inf)
    return stop_gradient(jnp.max(ratios, initial=0.0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def error_with_tangents(error: Value, y: Value, scales: Value, rtol: float, joint: bool) -> Value:
    """`worst`, of the tangents too: a solution at rest allows long steps, and they may not.

    It is `joint` under `along_each`, where all directions take the same steps.
    """
    return worst(error, scales)


@error_with_tangents.defjvp
def _include_tangents(rtol: float, joint: bool, primals: tuple, tangents: tuple) -> tuple:
    (error, _, scales), (d_error, d_y, _) = primals, tangents
    sizes = jnp.nan_to_num(jnp.abs(d_y), posinf=0.0)
    d_scales = 10 * (scales + rtol * (sizes + 1e-4 * jnp.max(sizes, initial=0.0)))
    own = worst(jnp.where(jnp.isfinite(d_error), d_error, 0.0), d_scales)
    found = jnp.maximum(worst(error, scales), jax.lax.pmax(own, _DIRECTIONS) if joint else own)
    return found, jnp.zeros_like(found)


def _is_float(leaf: Value) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def floats_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, tree)


def forward(function: Callable[[Any], Any], inputs: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, for pytrees that also hold whole numbers."""

    def of_moving(moving: Any) -> tuple[Any, Any]:
        outputs = function(jax.tree.map(lambda x, new: x if new is None else new, inputs, moving))
        return floats_of(outputs), outputs

    moving = jax.tree.map(lambda x, tangent: None if tangent is None else x, inputs, tangents)
    _, slopes, outputs = jax.jvp(of_moving, (moving,), (tangents,), has_aux=True)
    return outputs, slopes


def along_each(function: Callable[[Any], Any]) -> Sloped:
    along = functools.partial(forward, function)
    return jax.vmap(along, (None, 0), (None, 0), axis_name=_DIRECTIONS)


def _with_rule(function: Callable[[Any], Any], rule: Callable[[Any, Any], tuple]) -> Callable:
    """`function`, with the derivatives that `rule` gives in the manner of `forward`."""

    def given(leaf: Value, tangent: Value) -> Value | None:
        return tangent if type(tangent) is not SymbolicZero and _is_float(leaf) else None

    def whole(leaf: Value, slope: Value | None) -> Value:
        return np.zeros(jnp.shape(leaf), jax.dtypes.float0) if slope is None else slope

    def jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        outputs, slopes = rule(primals[0], jax.tree.map(given, primals[0], tangents[0]))
        return outputs, jax.tree.map(whole, outputs, slopes)

    combined = jax.custom_jvp(lambda inputs: function(inputs))
    combined.defjvp(jvp, symbolic_zeros=True)
    return combined


def with_derivatives_of(general: Callable[[Any], Any], fast: Callable[[Any], Any]) -> Callable:
    """`fast`, except when it is differentiated: then `general`, which gives the same results."""
    combined = _with_rule(fast, functools.partial(forward, general))

    def run(inputs: Any) -> Any:
        # In a loop of one turn the rule survives `grad` of a `scan`, where JAX 0.10 drops it.
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(combined, inputs))
        return jax.lax.while_loop(
            lambda c: c[0], lambda _: (False, combined(inputs)), (True, blank)
        )[1]

    return run


def _marked(marks: Any, tangents: Any) -> np.ndarray:
    """The places, among all the numbers that move, of those that are marked."""
    if marks is None:
        return np.zeros(0, int)
    moving = jax.tree.map(lambda mark, tangent: None if tangent is None else mark, marks, tangents)
    return np.flatnonzero(np.concatenate([*map(np.ravel, jax.tree.leaves(moving))]))


def differentiable(
    solve: Callable[[Any], Any], sloped: Sloped, apart: Any = None, moved: Any = None
) -> Callable[[Any], Any]:
    """`solve`, with derivatives in both modes.

    Those in the inputs that `apart` marks, a pytree like them, are taken at `moved(inputs)`.
    """

    def rule(inputs: Any, tangents: Any) -> tuple[Any, Any]:
        moving = jax.tree.map(lambda x, tangent: None if tangent is None else x, inputs, tangents)
        point, unravel = ravel_pytree(moving)
        if not point.size:
            raise ModelError(
                "A propensity function closes over the value that is differentiated. Make it a "
                "parameter (a pytree will do), and read it from p."
            )
        # Each input moves by its own size, so that the solution's tolerances suit its derivatives.
        sizes = stop_gradient(jnp.where(jnp.isfinite(point) & (point != 0), jnp.abs(point), 1.0))
        directions = jax.vmap(unravel)(jnp.diag(sizes))
        outputs, slopes = sloped(inputs, directions)
        if (rows := _marked(apart, tangents)).size:
            own = sloped(moved(inputs), jax.tree.map(lambda x: x[rows], directions))[1]
            slopes = jax.tree.map(lambda every, some: every.at[rows].set(some), slopes, own)
        weights = ravel_pytree(tangents)[0] / sizes
        return outputs, jax.tree.map(lambda slope: jnp.tensordot(weights, slope, 1), slopes)

    return _with_rule(solve, rule)
