"""The networks that are timed, each with its end time."""

import jaxsim as js


def ring(size):
    """Three reactions a species: hops both ways, and a reaction between distant species."""

    def x(i):
        return f"X{i % size}"

    lines = [
        f"{x(i)} <-> {x(i + 1)} @ 1, 0.5\n{x(i)} + {x(i + 7)} -> {x(i + 3)} + {x(i + 11)} @ 0.04"
        for i in range(size)
    ]
    return js.Network(lines, initial={x(i): 20 for i in range(size)})


def gene_ring(size):
    """Two reactions a species: a Hill law represses the next, and an enzyme degrades each."""
    lines = [
        f"0 -> X{i} ; v/(1 + (X{(i - 1) % size}/K)^n)\nX{i} -> 0 ; w*X{i}/(Km + X{i})"
        for i in range(size)
    ]
    params = {"v": 40, "K": 20, "n": 2, "w": 60, "Km": 40}
    return js.Network(lines, params, {f"X{i}": 20 for i in range(size)})


TOGGLE = js.Network(
    """
    Dx -> Dx + X     @ g
    Dy -> Dy + Y     @ g
    X -> 0           @ k
    Y -> 0           @ k
    Dx + 2 Y <-> Cx  @ on, off
    Dy + 2 X <-> Cy  @ on, off
    """,
    params={"g": 40.0, "k": 0.1, "on": 5e-6, "off": 0.2},
    initial={"Dx": 1, "Cy": 1, "X": 300, "Y": 200},
)
EXACT = {
    "gene": (js.models.gene_expression(), 200.0),
    "sir": (js.models.sir(beta=3e-5, nu=0.1, S=9990, I=10), 250.0),
    "schlogl": (js.models.schlogl(), 10.0),
    "toggle": (TOGGLE, 100.0),
    "vilar": (js.models.vilar(), 10.0),
    "ring40": (ring(40), 3.0),
}
DIMER_DECAY = js.Network(
    "S1 -> 0 @ 1\n2 S1 -> S2 @ 0.001\nS2 -> 2 S1 @ 0.5\nS2 -> S3 @ 0.04", initial={"S1": 100_000}
)
TELEGRAPH = js.Network(
    "Off <-> On @ 0.5, 0.5\nOn -> On + P @ 2e5\nP -> 0 @ 1", initial={"On": 1, "P": 100_000}
)
