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
    params = {"k1": 0.15, "k2": 0.0015, "k3": 20.0, "k4": 3.5}
    return Network(lines, params, {"X": 25}).with_values(values)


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


def michaelis_menten(**values: Any) -> Network:
    """An enzyme E that turns substrate S into product P, through the complex C.

    The product turns back into substrate at rate k4, so that there is a stationary law to test
    moment closures on; `k4=0` gives the textbook's one-way reaction. The values are our choice.

    >>> js.models.michaelis_menten(k4=0.0, S=300).species
    ('S', 'E', 'C', 'P')
    """
    lines = """
        S + E <-> C  @ k1, k2
        C -> E + P   @ k3
        P -> S       @ k4
    """
    params = {"k1": 0.2, "k2": 1.0, "k3": 1.0, "k4": 1.0}
    return Network(lines, params, {"S": 10, "E": 10}).with_values(values)


def lotka_volterra(**values: Any) -> Network:
    """Predators and their prey, which cycle about 1,000 of each with a period near 6.5.

    The values are our choice. Noise widens the cycles until one species dies out, typically after
    about a hundred. If that is the predator, the prey multiply without bound and the chain fails.

    >>> js.models.lotka_volterra().initial
    {'Prey': 1000.0, 'Predator': 500.0}
    """
    lines = """
        Prey -> 2 Prey                 @ birth
        Prey + Predator -> 2 Predator  @ predation
        Predator -> 0                  @ death
    """
    params = {"birth": 1.0, "predation": 0.001, "death": 1.0}
    return Network(lines, params, {"Prey": 1000, "Predator": 500}).with_values(values)
