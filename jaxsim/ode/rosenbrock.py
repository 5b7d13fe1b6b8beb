"""Rodas5P, G. Steinebach's (2023) L-stable Rosenbrock method of order 5.

diffrax's stiff solvers run a Newton iteration in every stage, and do not fit in a fused kernel.
This one factorises once a step, and then solves a fixed number of linear systems.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value
from jaxsim.ode.leg import Attempt, Leg, Norm, Solver, growth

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
_STAGES = len(_NODES)


def _newest_first(rows: list[list[float]]) -> np.ndarray:
    return np.array([row[::-1] + [0.0] * (_STAGES - 1 - len(row)) for row in rows])


_TABLE = np.column_stack([_NODES, _DRIFTS, _newest_first(_A), _newest_first(_C)])


class Rodas5P(Solver):
    def step(self, leg: Leg, t0: Value, t1: Value, y: Value, memory: Any, norm: Norm) -> Attempt:
        h, algebra, start = t1 - t0, leg.algebra, leg.point(t0, y)
        per_h = 1.0 / h
        factors, drift = algebra.factors(*start, per_h / _GAMMA), h * algebra.drift(*start)

        def stage(carry: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
            number, earlier, _ = carry
            row = jax.lax.dynamic_index_in_dim(_TABLE, number, keepdims=False)
            a, c = jnp.sum(row[2:].reshape(2, -1, 1) * earlier, axis=1)
            slope = leg.rates(t0 + row[0] * h, y + a) + per_h * c + row[1] * drift
            new = algebra.solve(factors, slope)
            return number + 1, jnp.concatenate([new[None], earlier[:-1]]), a

        # A loop, so that the equations are compiled once and not eight times.
        first = np.uint32(0), jnp.zeros((_STAGES - 1, len(y))), y
        _, stages, a = jax.lax.while_loop(lambda carry: carry[0] < _STAGES, stage, first)
        y1 = y + (a + stages[0])
        error = norm(stages[0], y1)
        return Attempt(y1, error, growth(error, 5))
