"""How well chains have mixed. Traces have the shape (..., chains, draws)."""

import numpy as np

from jaxsim.network.functions import Value, array_module

MOST_RHAT = 1.05
LEAST_ESS = 100
_BLOCK = 1 << 20  # values transformed at once


class MixingWarning(UserWarning):
    """Chains have not mixed, so what they hold is not yet a sample of their target."""


def _halves(traces: Value) -> tuple[Value, Value]:
    half = traces.shape[-1] // 2
    return traces[..., :half], traces[..., -half:]


def _variances(traces: Value) -> tuple[Value, Value]:
    """Within half-chains, and in all (Gelman and others, Bayesian Data Analysis, 11.4)."""
    xp, halves = array_module(traces), _halves(traces)
    draws = halves[0].shape[-1]
    within = sum((half - half[..., :1]).var(-1, ddof=1).mean(-1) for half in halves) / 2
    between = xp.concatenate([half.mean(-1) for half in halves], -1).var(-1, ddof=1)
    return within, within * (draws - 1) / draws + between


def split_rhat(traces: Value) -> Value:
    """Near 1 if the halves of all chains agree; inf if nothing moved, NaN with under 4 draws."""
    xp = array_module(traces)
    if traces.shape[-1] < 4:
        return xp.full(traces.shape[:-2], np.nan)
    within, total = _variances(traces)
    return xp.where(within > 0, xp.sqrt(total / xp.where(within > 0, within, 1)), np.inf)


def _autocovariance(traces: Value) -> Value:
    """At each lag, summed over the chains."""
    xp, (*_, chains, draws) = array_module(traces), traces.shape
    length, rows = 2 << (draws - 1).bit_length(), max(1, _BLOCK * chains // traces.size)
    power = 0.0
    for first in range(0, chains, rows) if xp is np else [None]:
        block = traces if first is None else traces[..., first : first + rows, :]
        spectrum = xp.fft.rfft(block - block.mean(-1, keepdims=True), length)
        power += (spectrum.real**2 + spectrum.imag**2).sum(-2)
    return xp.fft.irfft(power, length)[..., :draws] / draws


def autocorrelation_time(traces: Value) -> Value:
    """1 + 2 (rho_1 + rho_2 + ...), by Geyer's initial monotone sequence on half-chains.

    NaN if nothing varies or there are under 4 draws.
    """
    xp, (*lead, chains, draws) = array_module(traces), traces.shape
    if draws < 4:
        return xp.full(lead, np.nan)
    within, total = (variance[..., None] for variance in _variances(traces))
    covariance = sum(map(_autocovariance, _halves(traces))) / (2 * chains)
    rho = 1 - (within - covariance) / xp.where(total > 0, total, 1)
    rho = xp.where(np.arange(draws // 2) == 0, 1.0, rho)
    pairs = rho[..., : draws // 4 * 2].reshape(*lead, -1, 2).sum(-1)
    time = 2 * xp.maximum(xp.minimum.accumulate(pairs, axis=-1), 0).sum(-1) - 1
    return xp.where(total[..., 0] > 0, xp.maximum(time, 1 / np.log10(chains * draws + 10)), np.nan)


def effective_size(traces: Value) -> Value:
    """How many independent draws would give as good a mean."""
    return traces.shape[-2] * traces.shape[-1] / autocorrelation_time(traces)


def thinned(traces: Value) -> Value:
    """Few enough draws to judge mixing at no cost to speak of."""
    chains, draws = traces.shape[-2:]
    wanted = max(16, min(2048, (1 << 15) // chains))
    few = traces[..., :: max(1, draws // wanted)]
    return np.ascontiguousarray(few) if isinstance(few, np.ndarray) else few
