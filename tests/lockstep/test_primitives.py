"""Every primitive that the fused engine lowers, against XLA."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lockstep_support import apply

import jaxsim as js
from jaxsim.lockstep import arrays, elementary, elementwise, unstable

rng = np.random.default_rng(0)
SPECIAL = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 64.0, 65.0, 709.0, 711.0, 2.0**31, 2.0**53, 2.0**63]
SPECIAL += [2.0**64, 1e-30, 1e22, 1e300, np.inf]
SPECIAL = np.array([*SPECIAL, *(-x for x in SPECIAL), np.nan])
REALS = np.concatenate(
    [SPECIAL, rng.normal(size=500), 30 * rng.normal(size=500), np.exp(60 * rng.normal(size=500))]
)


def pairs(special, ordinary):
    left, right = np.array(list(itertools.product(special, special)), special.dtype).T
    return np.append(left, ordinary), np.append(right, rng.permutation(ordinary))


def agree(function, *columns, rtol=0.0, atol=0.0):
    expected = jax.jit(jax.vmap(function))(*columns)
    for (path, want), got in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(apply(function, *columns)), strict=True
    ):
        if want.dtype.kind == "f":
            floor = max(atol, 4 * float(np.finfo(want.dtype).tiny))  # XLA flushes subnormals to 0
            np.testing.assert_allclose(got, want, rtol, floor, err_msg=str(path))
        else:
            np.testing.assert_array_equal(got, want, err_msg=str(path))


def each(*names):
    return lambda *x: {name: getattr(lax, name)(*x) for name in names}


COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne", "max", "min"
INTEGERS = [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
TYPES = [*INTEGERS, np.float32, np.float64, np.bool_]


def conversions(x):
    return {np.dtype(to).name: lax.convert_element_type(x, to) for to in TYPES}


def exact_reals(x, y):
    return [
        each("neg", "abs", "sign", "floor", "ceil", "round", "is_finite", "square")(x),
        each("add", "sub", "mul", *COMPARISONS)(x, y),
        conversions(x),
        [jnp.searchsorted(np.array([-1, 0, 2], x.dtype), x, side) for side in ("left", "right")],
        [
            jnp.unstack(jnp.stack([x, y])),
            jnp.round(x),
            lax.clamp(-x, y, x),
            lax.stop_gradient(x),
            jnp.copy(x),
        ],
        jnp.where(x == x, lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"), 0),
    ]


def whole_numbers(x, y):
    shifts = "shift_left", "shift_right_logical", "shift_right_arithmetic"
    return [
        each("neg", "sign", "bitwise_not", "population_count", "clz")(x),
        each("add", "sub", "mul", "div", "rem", "bitwise_and", "bitwise_or", "bitwise_xor")(x, y),
        each(*shifts, *COMPARISONS)(x, y),
        conversions(x),
        [jnp.abs(x), x**3, lax.select_n((y & 1).astype(np.int32) + (x > y), x, y, x + y)],
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_operations_on_reals(dtype):
    with np.errstate(over="ignore"):
        x, y = (column.astype(dtype) for column in pairs(SPECIAL, REALS[:1000]))
    agree(exact_reals, x, y)
    few_ulps = 8 * float(np.finfo(dtype).eps)
    agree(lambda x, y: [x / y, lax.sqrt(x), x**5, x**-2, x**0], x, y, rtol=few_ulps)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_operations_on_whole_numbers(dtype):
    limits = np.iinfo(dtype)
    special = np.array([0, 1, 2, 7, 8, 31, 32, 63, 64, limits.max, limits.min], dtype)
    special = np.append(special, -special)
    ordinary = rng.integers(limits.min, limits.max, 200, dtype)
    agree(whole_numbers, *pairs(special, ordinary))


def test_a_float_of_two_words():
    low, high = REALS.view(np.uint32).reshape(-1, 2).T
    np.testing.assert_array_equal(apply(elementary.float_of_words, high, low), REALS)


def test_a_whole_number_of_a_float():
    wholes = np.array([0, 1, -1, 2**31, -(2**40), 2**53 - 1])
    np.testing.assert_array_equal(apply(elementary.whole_number, 1.0 * wholes), wholes)


def test_operations_on_truth_values():
    def logic(x, y):
        x, y = x > 0, y > 0
        return [~x, x & y, x | y, x ^ y, each(*COMPARISONS)(x, y), conversions(x)]

    agree(logic, *pairs(np.array([0, 1]), np.array([1])))


UNARY = sorted((set(elementary.FUNCTIONS) & set(dir(lax))) - {"pow", "rem", "atan2"})


@pytest.mark.parametrize("name", UNARY)
def test_elementary_functions(name):
    # Near their zeros these lose relative accuracy in any library.
    atol = {"lgamma": 2e-13, "sin": 1e-15, "cos": 1e-15, "tan": 1e-15}.get(name, 0.0)
    agree(getattr(lax, name), REALS, rtol=3e-13, atol=atol)


def test_elementary_functions_of_two_arguments():
    agree(each("pow", "atan2", "rem"), *pairs(SPECIAL, REALS), rtol=3e-13)


def test_elementary_functions_of_float32():
    agree(each("exp", "log", "tanh"), REALS[40:1000].astype(np.float32), rtol=1e-5)


def test_whole_powers_are_exact():
    base, exponent = pairs(np.arange(12.0), np.array([2.0]))
    np.testing.assert_array_equal(apply(lax.pow, base, exponent), base**exponent)


def shapes(x, i):
    v = x * np.array([1.0, -2.0, 3.0, 0.5, 3.0, 7.0]) + jnp.arange(6.0)
    m = v.reshape(2, 3)
    return [
        [m.T, m[::-1, 1:], v[::2], jnp.tile(v, 2), jnp.stack([v, -v], 1), list(m), m[0, 1]],
        [jnp.concatenate([m, m], 1), jnp.split(v, [1, 4]), jnp.broadcast_to(v, (2, 6))],
        [lax.pad(m, 0.5, [(1, 0, 1), (-1, 2, 0)]), lax.optimization_barrier((x, i))],
        [m.sum(0), m.prod(), m.max(1), m.min(), (m > 0).all(1), (m > 0).any(), m.argmax(1)],
        [v.argmin(), m.cumsum(1), v.cumprod(), lax.cummax(m, 1, True), lax.cummin(v)],
        [m @ m.T, v @ v, jnp.einsum("ij,ij->i", m, m), jax.nn.softmax(v)],
        [v[i], m[i % 2, i], m[:, i], v[jnp.array([i, 2, -i])], v.at[i].get(mode="fill")],
        [jnp.take_along_axis(m, jnp.array([[i], [1]]), 1), lax.dynamic_slice(v, [i], [2])],
        [v.at[i].set(9.0), m.at[:, i].add(1.0), v.at[i].mul(2.0), v.at[i].subtract(2.0)],
        [v.at[i].min(0.0), v.at[jnp.array([i, 1])].max(4.0, mode="clip")],
        [lax.dynamic_update_slice(v, v[:2], [i]), jax.grad(lambda x: x * x + jnp.tanh(x))(x)],
    ]


def test_small_arrays():
    x = np.append(rng.normal(size=38), [np.nan, 0.0])
    agree(shapes, x, np.arange(-20, 20), rtol=1e-13, atol=1e-14)


def control_flow(x, i):
    def collatz(carry):
        n, steps = carry
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return [
        lax.while_loop(lambda carry: carry[0] > 1, collatz, (i, 0)),
        lax.switch(i % 4, [jnp.negative, jnp.square, lambda x: x, lambda x: 2.0], x),
        lax.fori_loop(0, 5, lambda k, total: total + k * x, 0.0),
        lax.fori_loop(0, i, lambda k, total: total + lax.fori_loop(0, k, jnp.add, 0), 0),
        lax.scan(lambda total, term: (total + term * x, total), 0.0, jnp.arange(4.0), reverse=True),
        jax.checkpoint(jax.nn.relu)(x),
        jnp.interp(x, np.array([-1.0, 0.0, 2.0]), np.array([3.0, 1.0, 5.0])),
        jax.scipy.stats.gamma.logpdf(x, 2.5),
    ]


def test_control_flow_differs_from_lane_to_lane():
    agree(control_flow, rng.normal(size=70), np.arange(-5, 65), rtol=1e-12, atol=1e-14)


def test_these_tests_reach_every_rule():
    def primitives(jaxpr):
        for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield equation.primitive.name
            expanded = filter(None, [unstable.called_jaxpr(equation)])
            for inner in (*expanded, *jax.extend.core.jaxprs_in_params(equation.params)):
                yield from primitives(inner)

    cases = [(exact_reals, 1.0, 1.0), (whole_numbers, 1, 1), (shapes, 1.0, 1), (lax.sqrt, 1.0)]
    reached = {name for f, *args in cases for name in primitives(jax.make_jaxpr(f)(*args))}
    rules = {*elementwise.RULES, *arrays.REARRANGING, *arrays.COMPUTING}
    # The first three are our own functions; not every release of JAX has the others.
    assert rules - reached <= {"multiply_add", "float_of_words", "whole_number", "stack", "unstack"}


def test_another_primitive_is_named_and_runs_on_vmap():
    def middle(x):
        return jnp.sort(jnp.stack([x, -x, x * x]))[1]

    x = np.array([2.0, -3.0])
    with pytest.raises(js.ModelError, match="'sort'"):
        apply(middle, x)
    with pytest.warns(js.EngineWarning, match="'sort'") as caught:
        results = [apply(middle, x, engine="auto") for _ in range(2)]
    assert len(caught) == 1
    np.testing.assert_array_equal(results, [[2, 3]] * 2)


def test_log2():
    powers = np.arange(-1000.0, 1000.0)
    np.testing.assert_allclose(apply(jnp.log2, 2**powers), powers, rtol=1e-15)
    agree(jnp.log2, REALS, rtol=1e-14)
