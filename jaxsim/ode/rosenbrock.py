"""Rodas5P, an L-stable Rosenbrock method of order 5, as a diffrax solver.

The method is G. Steinebach's (2023). diffrax's own stiff solvers run a Newton iteration in every
stage; this one factorises once a step and has no inner loop.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.ode.linear import Solve

_GAMMA = 0.21193756319429014
# fmt: off
_SIXTH = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946]
_A = [
    [],
    [3.0],
    [2.849394379747939, 0.45842242204463923],
    [-6.954028509809101, 2.489845061869568, -10.358996098473584],
    [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
    _SIXTH,
    [*_SIXTH, 1.0],
    [*_SIXTH, 1.0, 1.0],
]
_C = [
    [],
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471],
    [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662],
    [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627],
]
_NODES = [0.0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
          1.0, 1.0, 1.0]
_DRIFTS = [_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
           2.325825639765069, 0.0, 0.0, 0.0]
# fmt: on


def _square(rows: list[list[float]]) -> np.ndarray:
    return np.array([row + [0.0] * (len(rows) - len(row)) for row in rows])


def _combined(weights: Any, stages: Any, like: Any) -> Any:
    if not isinstance(like, tuple):
        return jnp.sum(weights[:, None] * stages, axis=0)
    pairs = list(zip(weights, stages, strict=True))
    return tuple(sum(weight * stage[i] for weight, stage in pairs) for i in range(len(like)))


class Rodas5P(diffrax.AbstractAdaptiveSolver):
    """`factorise(t, y, args, shift)` gives a function that solves (shift*I - df/dy) x = b."""

    factorise: Callable[[Value, Any, Any, Value], Solve]

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        return 5

    def init(self, terms: Any, t0: Value, t1: Value, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Value, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self,
        terms: Any,
        t0: Value,
        t1: Value,
        y0: Any,
        args: Any,
        solver_state: Any,
        made_jump: Any,
    ) -> tuple:
        h = t1 - t0
        per_h = 1.0 / h
        solve = self.factorise(t0, y0, args, per_h / _GAMMA)
        drift = jax.jvp(lambda t: terms.vf(t, y0, args), (t0,), (h,))[1]
        drift = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), slope, 0.0), drift)

        def stage(earlier: Any, a: Any, c: Any, node: Value, weight: Value) -> tuple[Any, Any]:
            y = jax.tree.map(jnp.add, y0, _combined(a, earlier, y0))
            parts = terms.vf(t0 + node * h, y, args), _combined(c, earlier, y0), drift
            return y, solve(jax.tree.map(lambda f, k, d: f + per_h * k + weight * d, *parts))

        if isinstance(y0, tuple):
            stages: list[Any] = []
            for row in zip(_A, _C, _NODES, _DRIFTS, strict=True):
                y, last = stage(stages, *row)
                stages.append(last)
        else:  # a loop, so that the equations are compiled once and not eight times

            def next_stage(carry: tuple, row: tuple) -> tuple[tuple, None]:
                y, last = stage(carry[0], *row[1:])
                return (carry[0].at[row[0]].set(last), y, last), None

            rows = np.arange(8), _square(_A), _square(_C), np.array(_NODES), np.array(_DRIFTS)
            (_, y, last), _ = jax.lax.scan(next_stage, (jnp.zeros((8, len(y0))), y0, y0), rows)
        y1 = jax.tree.map(jnp.add, y, last)
        return y1, last, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful
