"""Small networks that the field tests its methods on."""

from typing import Any

from jaxsim.network import Network


def birth_death(**values: Any) -> Network:
    """Constant production and first-order decay; stationary, X is Poisson with mean k/gamma.

    >>> js.models.birth_death(k=20.0).params
    {'k': 20.0, 'gamma': 1.0}
    """
    lines = """
        0 -> X  @ k
        X -> 0  @ gamma
    """
    return Network(lines, {"k": 10.0, "gamma": 1.0}).with_values(values)


def gene_expression(**values: Any) -> Network:
    """Transcription and translation; stationary, P has mean 400 and Fano factor 9.

    >>> js.models.gene_expression().species
    ('M', 'P')
    """
    lines = """
        0 -> M      @ km
        M -> M + P  @ kp
        M -> 0      @ gm
        P -> 0      @ gp
    """
    return Network(lines, {"km": 2.0, "kp": 2.0, "gm": 0.2, "gp": 0.05}).with_values(values)


def telegraph(**values: Any) -> Network:
    """A gene that switches on and off; stationary, its mRNA M is Poisson-Beta distributed.

    >>> js.models.telegraph(km=50.0).species
    ('Off', 'On', 'M')
    """
    lines = """
        Off <-> On    @ k_on, k_off
        On -> On + M  @ km
        M -> 0        @ gm
    """
    params = {"k_on": 0.5, "k_off": 0.5, "km": 30.0, "gm": 1.0}
    return Network(lines, params, {"Off": 1}).with_values(values)


def schlogl(**values: Any) -> Network:
    """Schlögl's bistable autocatalysis, with modes at X = 6 and X = 66.

    >>> js.models.schlogl(k4=2.0, X=5).initial
    {'X': 5.0}
    """
    lines = """
        2 X -> 3 X  @ k1
        3 X -> 2 X  @ k2
        0 -> X      @ k3
        X -> 0      @ k4
    """
    return Network(lines, {"k1": 0.15, "k2": 0.0015, "k3": 20.0, "k4": 3.5}, {"X": 25}).with_values(
        values
    )


def sir(**values: Any) -> Network:
    """An epidemic from one case among 1,000 susceptibles, with R0 = 3.

    >>> js.models.sir().params
    {'beta': 0.003, 'nu': 1.0}
    """
    lines = """
        S + I -> 2 I  @ beta
        I -> R        @ nu
    """
    return Network(lines, {"beta": 0.003, "nu": 1.0}, {"S": 1000, "I": 1}).with_values(values)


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
