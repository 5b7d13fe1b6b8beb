"""Runs any JAX function of scalars as a lockstep program, one chain for each set of arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import lockstep


@dataclasses.dataclass(frozen=True)
class Apply(lockstep.Program):
    function: object
    arity: int

    def start(self, chain):
        arguments = [chain.buffer(f"in{i}")[0] for i in range(self.arity)]
        shapes = jax.tree.leaves(jax.eval_shape(self.function, *arguments))
        return arguments, [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    def advance(self, chain, state):
        return (state[0], jax.tree.leaves(self.function(*state[0]))), np.False_

    def finish(self, chain, state):
        for i, result in enumerate(state[1]):
            chain.buffer(f"out{i}").write(0, list(jnp.ravel(result)))
        return np.False_


def apply(function, *columns, engine="fused"):
    shapes, tree = jax.tree.flatten(jax.eval_shape(function, *[column[0] for column in columns]))
    inputs = {f"in{i}": np.asarray(column)[None, :, None] for i, column in enumerate(columns)}
    outputs = {
        f"out{i}": lockstep.Output(s.size, np.int8 if s.dtype == bool else s.dtype)
        for i, s in enumerate(shapes)
    }
    program, n = Apply(function, len(columns)), len(columns[0])
    arrays = lockstep.run(program, inputs, outputs, 1, n, engine=engine).arrays
    return tree.unflatten(
        np.asarray(arrays[f"out{i}"]).reshape(n, *s.shape).astype(s.dtype)
        for i, s in enumerate(shapes)
    )
