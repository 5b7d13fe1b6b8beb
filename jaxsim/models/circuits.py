"""Gene circuits that remember or oscillate."""

from math import log
from typing import Any

from jaxsim.network import Network


def toggle_switch(**values: Any) -> Network:
    """Two genes that repress each other, bistable at (X, Y) = (373, 27) and (27, 373).

    Two molecules of Y bind the free gene Dx and silence it as Cx, and likewise for X and Dy. With
    fast binding, dX/dt = g/(1 + Y^2 k_on/k_off) - k X, which is bistable if g/k exceeds
    2 sqrt(k_off/k_on). The classroom values, `k_on=5e-6, k_off=0.2`, lie exactly on that border.
    (Their binding constant is quoted as 1e-5, in the convention with a factor 1/2.)

    >>> js.models.toggle_switch().params
    {'g': 40.0, 'k': 0.1, 'k_on': 0.0001, 'k_off': 1.0}
    """
    lines = """
        Dx -> Dx + X      @ g
        Dy -> Dy + Y      @ g
        X -> 0            @ k
        Y -> 0            @ k
        Dx + 2 Y <-> Cx   @ k_on, k_off
        Dy + 2 X <-> Cy   @ k_on, k_off
    """
    params = {"g": 40.0, "k": 0.1, "k_on": 1e-4, "k_off": 1.0}
    return Network(lines, params, {"Dx": 1, "Cy": 1, "X": 300, "Y": 200}).with_values(values)


def yeast_switch(**values: Any) -> Network:
    """GFP and CFP in mutual inhibition, driven by galactose (GAL) and methionine (METH).

    GAL turns on the transcription of GFP's mRNA, METH turns off that of CFP's, and each protein
    blocks the other's translation. With both inputs GFP wins, and with neither CFP. With GAL alone
    the switch is bistable: it keeps its state, and from the start CFP wins, being translated
    faster. `remove_GFP` and `remove_CFP` are rates of active removal, which may vary in time like
    the inputs.

    The equations and values are our choice, with time in minutes and 1 as an input's full dose.

    >>> js.models.yeast_switch(METH=js.Steps({0: 1.0, 300: 0.0})).initial
    {'M_GFP': 1.0, 'GFP': 1.0, 'M_CFP': 1.0, 'CFP': 1.0}
    """
    lines = """
        0 -> M_GFP            @ lambda1*hill(GAL, K1, n)
        M_GFP -> M_GFP + GFP  @ lambda2*repress(CFP, K2, n)
        0 -> M_CFP            @ lambda3*repress(METH, K3, n)
        M_CFP -> M_CFP + CFP  @ lambda4*repress(GFP, K4, n)
        M_GFP -> 0            @ gm
        M_CFP -> 0            @ gm
        GFP -> 0              @ gp + remove_GFP
        CFP -> 0              @ gp + remove_CFP
    """
    params = {"GAL": 1.0, "METH": 1.0, "remove_GFP": 0.0, "remove_CFP": 0.0}
    params |= {"lambda1": 1.0, "lambda2": 0.5, "lambda3": 1.0, "lambda4": 0.8}
    params |= {"K1": 0.1, "K2": 50.0, "K3": 0.1, "K4": 50.0, "n": 2.0, "gm": 0.1, "gp": 0.005}
    initial = dict.fromkeys(["M_GFP", "GFP", "M_CFP", "CFP"], 1)
    return Network(lines, params, initial).with_values(values)


def repressilator(**values: Any) -> Network:
    """Elowitz and Leibler's (2000) ring of three repressors, with time in minutes.

    Protein P1 (LacI) represses mRNA M2, P2 (TetR) represses M3, and P3 (cI) represses M1. The
    values are those of BioModels entry BIOMD0000000012: half-lives of 2 and 10 minutes, and 20
    proteins a transcript.

    >>> sorted(js.models.repressilator().species)
    ['M1', 'M2', 'M3', 'P1', 'P2', 'P3']
    """
    lines = """
        0 -> M1        @ leak + km*repress(P3, K, n)
        0 -> M2        @ leak + km*repress(P1, K, n)
        0 -> M3        @ leak + km*repress(P2, K, n)
        M1 -> M1 + P1  @ kp
        M2 -> M2 + P2  @ kp
        M3 -> M3 + P3  @ kp
        M1 -> 0        @ gm
        M2 -> 0        @ gm
        M3 -> 0        @ gm
        P1 -> 0        @ gp
        P2 -> 0        @ gp
        P3 -> 0        @ gp
    """
    params = {"leak": 0.03, "km": 29.97, "K": 40.0, "n": 2.0}
    params |= {"kp": 10 * log(2), "gm": log(2) / 2, "gp": log(2) / 10}
    return Network(lines, params, {"M2": 20}).with_values(values)


def vilar(**values: Any) -> Network:
    """The genetic oscillator of Vilar, Kueh, Barkai and Leibler (2002), with time in hours.

    An activator A binds its own gene (Da, bound Dpa) and that of a repressor R (Dr, Dpr), which
    captures it in the complex C. Ma and Mr are the two mRNAs.

    >>> len(js.models.vilar().reactions)
    16
    """
    lines = """
        Da + A <-> Dpa   @ gamma_a, theta_a
        Dr + A <-> Dpr   @ gamma_r, theta_r
        Da -> Da + Ma    @ alpha_a
        Dr -> Dr + Mr    @ alpha_r
        Dpa -> Dpa + Ma  @ alpha_pa
        Dpr -> Dpr + Mr  @ alpha_pr
        Ma -> Ma + A     @ beta_a
        Mr -> Mr + R     @ beta_r
        A + R -> C       @ gamma_c
        C -> R           @ delta_a
        Ma -> 0          @ delta_ma
        Mr -> 0          @ delta_mr
        A -> 0           @ delta_a
        R -> 0           @ delta_r
    """
    binding = {"gamma_a": 1.0, "theta_a": 50.0, "gamma_r": 1.0, "theta_r": 100.0, "gamma_c": 2.0}
    making = {"alpha_a": 50.0, "alpha_r": 0.01, "alpha_pa": 500.0, "alpha_pr": 50.0}
    making |= {"beta_a": 50.0, "beta_r": 5.0}
    decay = {"delta_a": 1.0, "delta_r": 0.2, "delta_ma": 10.0, "delta_mr": 0.5}
    return Network(lines, binding | making | decay, {"Da": 1, "Dr": 1}).with_values(values)
