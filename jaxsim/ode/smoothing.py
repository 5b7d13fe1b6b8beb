"""Rewrites roots and powers so that their slopes at 0 are finite."""

import numpy as np

from jaxsim.network.expression import ONE, ZERO, Call, Expression, Number, call, product


def smooth_at_zero(node: Expression, steepest: float = 0.0) -> Expression:
    """The same values, with `steepest` for infinite slopes at 0, which make derivatives NaN."""
    match node:
        case Call("sqrt", (base,)):
            root = call("sqrt", call("where", base, base, ONE))
            return call("where", base, root, product(Number(steepest), base) if steepest else ZERO)
        case Call("pow", (_, Number(power))) if power.is_integer():
            return node
        case Call("pow", (base, power)):
            edge = call("not", power)
            if steepest:
                is_root = call("and", call("gt", power, ZERO), call("lt", power, ONE))
                edge = call("where", is_root, product(Number(steepest), base), edge)
            edge = call("where", call("eq", power, ONE), base, edge)
            edge = call("where", call("lt", power, ZERO), Number(np.inf), edge)
            return call("where", base, call("pow", call("where", base, base, ONE), power), edge)
        case Call("hill" | "repress" as name, (x, half, power)):
            raised = smooth_at_zero(call("pow", call("div", x, half), power), steepest)
            return call(name, raised, ONE, ONE)
    return node
