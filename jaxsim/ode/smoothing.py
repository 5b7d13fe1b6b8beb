"""Rewrites roots and powers so that their slopes at 0 are finite."""

import numpy as np

from jaxsim.network.expression import ONE, ZERO, Call, Expression, Number, call


def smooth_at_zero(node: Expression) -> Expression:
    """The same values, without the infinite slopes at 0 that would turn derivatives into NaN."""
    match node:
        case Call("sqrt", (base,)):
            return call("where", base, call("sqrt", call("where", base, base, ONE)), ZERO)
        case Call("pow", (_, Number(power))) if power.is_integer():
            return node
        case Call("pow", (base, power)):
            edge = call("where", call("eq", power, ONE), base, call("not", power))
            edge = call("where", call("lt", power, ZERO), Number(np.inf), edge)
            return call("where", base, call("pow", call("where", base, base, ONE), power), edge)
        case Call("hill" | "repress" as name, (x, half, power)):
            raised = smooth_at_zero(call("pow", call("div", x, half), power))
            return call(name, raised, ONE, ONE)
    return node
