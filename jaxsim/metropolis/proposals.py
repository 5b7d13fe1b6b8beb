"""How a chain proposes its next position."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim import lockstep
from jaxsim.errors import ModelError
from jaxsim.lockstep import Buffer, Scalar
from jaxsim.lockstep.elementary import multiply_add, polynomial
from jaxsim.lockstep.random import Stream, exponential, word
from jaxsim.metropolis.traced import Traced, trace
from jaxsim.network.functions import Value, array_module
from jaxsim.network.inputs import as_floats, is_traced

MOST_DENSE = 100  # dimensions, beyond which the default proposal learns only variances
_MOST_UNROLLED = 6
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(7)]


class Adaptive(NamedTuple):
    """The default proposal: a Gaussian step whose covariance is learnt during warm-up.

    `covariance` is a first guess at that of the target.

    >>> proposal = js.metropolis.Adaptive([[4.0, 1.9], [1.9, 1.0]])
    """

    covariance: Any = None


class Proposal(NamedTuple):
    """A move of your own: `draw(key, x)` returns the proposed point.

    `log_density(y, x)` is that of proposing y from x; None means that the move is symmetric.
    With `noise="normal"`, `draw` gets standard normals shaped like x in place of a key, which
    lets it run on the fused engine. Both functions also get `args`.

    >>> import jax.numpy as jnp
    >>> scaling = js.metropolis.Proposal(
    ...     lambda z, x: x * jnp.exp(z), lambda y, x: -jnp.log(y).sum(), noise="normal"
    ... )
    """

    draw: Callable[..., Any]
    log_density: Callable[..., Any] | None = None
    noise: str = "key"
    args: tuple[Any, ...] = ()


def next_key(stream: Stream) -> tuple[Stream, Value]:
    stream, first = word(stream)
    stream, second = word(stream)
    return stream, jax.random.wrap_key_data(jnp.stack([first, second]), impl="threefry2x32")


def example_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


@jax.jit
def _normal_pair(stream: Stream) -> tuple[Stream, list[Scalar]]:
    """Both of Box and Muller's normals, in float32. Each is exactly as likely as its negative."""
    stream, energy = exponential(stream)
    stream, bits = word(stream)
    radius = jnp.sqrt(np.float32(2) * energy.astype(np.float32))
    odd = (bits | np.uint32(1)).astype(np.int32)
    angle = odd.astype(np.float32) * np.float32(math.pi / 2**32)
    signed = lax.bitcast_convert_type(radius, np.uint32) ^ (bits << np.uint32(31))
    cosine = lax.bitcast_convert_type(signed, np.float32) * polynomial(angle * angle, _COSINE)
    return stream, [radius * angle * polynomial(angle * angle, _SINE), cosine]


def _normals(stream: Stream, count: int, wanted: Callable[[Scalar], Scalar]) -> tuple[Stream, Any]:
    """Normals, 0 where not `wanted`. Many are drawn in a loop, and left in the "noise" too."""

    def pair(first: Scalar, stream: Stream) -> tuple[Stream, list[Scalar]]:
        stream, both = _normal_pair(stream)
        return stream, [jnp.where(wanted(first + i), z, 0) for i, z in enumerate(both)]

    def store(index: Scalar, stream: Stream) -> Stream:
        stream, both = pair(2 * index, stream)
        Buffer("noise").write(2 * index, both)
        return stream

    if count > _MOST_UNROLLED:
        stream = lockstep.for_range(0, (count + 1) // 2, store, stream)
        return stream, Buffer("noise").read_array(0, count).astype(float)
    drawn = []
    for first in range(0, count, 2):
        stream, both = pair(first, stream)
        drawn += both
    return stream, jnp.stack(drawn[:count]).astype(float)


# (stream, position, factor, which axes may move) -> stream, proposed, log of Hastings's ratio
Move = Callable[[Stream, Value, Buffer, Callable[[Scalar], Scalar]], tuple[Stream, Value, Scalar]]


@dataclasses.dataclass(frozen=True)
class GaussianStep:
    """x + z @ factor for standard normals z, or x + z * factor if the factor is not `dense`."""

    dense: bool

    def factor_size(self, dimensions: int) -> int:
        return dimensions**2 if self.dense else dimensions

    def bound(self, chain: lockstep.Chain) -> Move:
        def move(stream: Stream, x: Value, factor: Buffer, wanted: Any) -> Any:
            d = len(x)
            stream, z = _normals(stream, d, wanted)

            def add_row(j: Scalar, y: Value) -> Value:
                weight = Buffer("noise")[j].astype(float) if d > _MOST_UNROLLED else z[j]
                return multiply_add(factor.read_array(j * d, d), weight, y)

            if not self.dense:
                return stream, multiply_add(factor.read_array(0, d), z, x), None
            if d > _MOST_UNROLLED:
                return stream, lockstep.for_range(0, d, add_row, x), None
            for j in range(d):
                x = add_row(j, x)
            return stream, x, None

        return move


@dataclasses.dataclass(frozen=True)
class OwnStep:
    """A user's `Proposal`."""

    function: Traced
    keyed: bool

    def factor_size(self, dimensions: int) -> int:
        return 1

    def bound(self, chain: lockstep.Chain) -> Move:
        function = self.function.bound(chain)

        def move(stream: Stream, x: Value, factor: Buffer, wanted: Any) -> Any:
            stream, noise = next_key(stream) if self.keyed else _normals(stream, len(x), wanted)
            y, log_ratio = function(noise, x)
            return stream, jnp.where(wanted(0), y, x), jnp.where(wanted(0), log_ratio, 0.0)

        return move


class Choice(NamedTuple):
    """What `proposal=` comes to."""

    step: GaussianStep | OwnStep
    factor: Value
    inputs: dict[str, Value]


def _own(proposal: Proposal, shape: tuple[int, ...]) -> Choice:
    if proposal.noise not in ("key", "normal"):
        raise ModelError(f"A Proposal's noise is 'key' or 'normal', not {proposal.noise!r}.")
    keyed = proposal.noise == "key"

    def move(noise: Value, flat: Value, *args: Any) -> tuple[Value, Value]:
        x = flat.reshape(shape)
        drawn = proposal.draw(noise if keyed else noise.reshape(shape), x, *args)
        y, log_ratio = drawn if isinstance(drawn, tuple) and len(drawn) == 2 else (drawn, 0.0)
        y = jnp.asarray(y, float)
        if y.size != x.size:
            raise ModelError(
                f"The proposal returns the shape {y.shape} for a point of shape {shape}. "
                "It must return the new point, or that and the log of q(x | y) / q(y | x)."
            )
        y = y.reshape(shape)
        if proposal.log_density is not None:
            log_ratio = proposal.log_density(x, y, *args) - proposal.log_density(y, x, *args)
        return y.ravel(), jnp.sum(jnp.asarray(log_ratio, float))

    point = np.zeros(math.prod(shape))
    examples = example_key() if keyed else point, point
    function, inputs = trace("proposal", move, examples, proposal.args, proposal[:2])
    return Choice(OwnStep(function, keyed), np.zeros(1), inputs)


def _gaussian(spread: Any, d: int) -> Choice:
    spread = as_floats(spread, "proposal, unless it is a function, a Proposal or Adaptive,")
    if spread.shape not in ((), (d,), (d, d)):
        raise ModelError(
            f"proposal has the shape {spread.shape}. In {d} dimensions, give one standard "
            f"deviation, {d} of them, or a {d} x {d} covariance."
        )
    xp = array_module(spread)
    if spread.ndim < 2:
        if not is_traced(spread) and not np.all((spread > 0) & (spread < np.inf)):
            raise ModelError(f"A proposal's step must be positive and finite, not {spread}.")
        return Choice(GaussianStep(False), xp.broadcast_to(spread, (d,)), {})
    if not is_traced(spread):
        scale = np.sqrt(np.abs(np.outer(spread.diagonal(), spread.diagonal()))) + 1e-300
        symmetric = np.isfinite(spread).all() and np.allclose(spread / scale, spread.T / scale)
        if not (symmetric and np.linalg.eigvalsh(spread / scale)[0] > 1e-15):
            raise ModelError("A proposal's covariance must be symmetric and positive definite.")
    return Choice(GaussianStep(True), xp.linalg.cholesky(spread).T, {})


def choose(proposal: Any, shape: tuple[int, ...]) -> Choice:
    d = math.prod(shape)
    if isinstance(proposal, Proposal) or callable(proposal):
        return _own(proposal if isinstance(proposal, Proposal) else Proposal(proposal), shape)
    if not isinstance(proposal, Adaptive):
        return _gaussian(proposal, d)
    guess = proposal.covariance
    if guess is None:
        guess = np.eye(d) if d <= MOST_DENSE else 1.0
    elif np.ndim(guess) != 2:
        raise ModelError(f"Adaptive takes a {d} x {d} covariance matrix.")
    choice = _gaussian(guess, d)
    return choice._replace(factor=choice.factor * 2.38 / math.sqrt(d))
