"""Sums by index and runs of indices, which tables of states are made of."""

import jax.numpy as jnp
import numpy as np

from jaxsim.network.functions import Value, array_module


def summed(index: Value, weights: Value, size: int) -> Value:
    """The total weight at each index. An index of `size` is left out."""
    if array_module(index, weights) is np:
        return np.bincount(index, weights, size)[:size]
    return jnp.zeros(size, weights.dtype).at[index].add(weights, mode="drop")


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where runs of these lengths begin, if they are laid end to end."""
    return lengths.cumsum() - lengths


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Runs that count up from `firsts`, end to end."""
    return np.arange(lengths.sum()) + np.repeat(firsts - offsets(lengths), lengths)
