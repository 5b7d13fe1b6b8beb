"""The lac operon of E. coli, induced by lactose or by its analogue TMG."""

from collections.abc import Iterable
from typing import Any

from jaxsim.network import Network

_GENE = """
    transcription: 0 -> M  @ omega*(gamma_0 + alpha_M*(1 + {bound})/(K + {bound}))
    M -> M + B             @ alpha_B*exp(-mu*tau_B)
    M -> M + P             @ alpha_P*exp(-mu*(tau_B + tau_P))
    M -> 0                 @ gamma_M + mu
    B -> 0                 @ gamma_B + mu
    P -> 0                 @ gamma_P + mu
"""
_GENE_PARAMS = {
    "mu": 0.0226,
    "alpha_M": 9.97e-4,
    "gamma_0": 7.25e-7,
    "K": 7200.0,
    "K_1": 25200.0,
    "alpha_B": 0.0166,
    "alpha_P": 10.0,
    "gamma_M": 0.411,
    "gamma_B": 8.33e-4,
    "gamma_P": 0.65,
    "tau_M": 0.1,
    "tau_B": 2.0,
    "tau_P": 0.83,
}
_MOLECULES_PER_MM_IN_A_FEMTOLITRE = 602_214.0


def lac_operon(**values: Any) -> Network:
    """Yildirim and Mackey's (2003) lac operon, bistable for L_e from 0.028 to 0.062 mM.

    The mRNA M makes β-galactosidase B and permease P. P carries lactose L in from outside (L_e),
    and B turns it into allolactose A, which lifts the repression of M.

    The constants are those of BioModels entry BIOMD0000000065, in mM and minutes. Its three delays
    are left out but for the dilution during them, which keeps its steady states. Species are
    counts: `omega` molecules make 1 mM, and the observables `M_mM`, `B_mM` and so on are
    concentrations. Our choices are a cell of 1 fL, which starts empty, in L_e = 0.04.

    An induced cell fires millions of reactions a minute: use `js.ODE()`, or
    `js.Hybrid(["P", "L", "A"])`.

    >>> js.models.lac_operon(L_e=0.08).species
    ('M', 'B', 'P', 'L', 'A')
    """
    sugar = """
        uptake: 0 -> L      ; alpha_L*P*L_e/(K_Le + L_e)
        export: L -> 0      ; beta_L1*P*L/(K_L1*omega + L)
        conversion: L -> A  ; alpha_A*B*L/(K_L*omega + L)
        cleavage: A -> 0    ; beta_A*B*A/(K_A*omega + A)
        L -> 0              @ gamma_L + mu
        A -> 0              @ gamma_A + mu
    """
    params = {"L_e": 0.04, "omega": _MOLECULES_PER_MM_IN_A_FEMTOLITRE}
    params |= {"alpha_L": 2880.0, "K_Le": 0.26, "beta_L1": 2650.0, "K_L1": 1.81, "gamma_L": 0.0}
    params |= {"alpha_A": 17600.0, "K_L": 0.97, "beta_A": 21500.0, "K_A": 1.95, "gamma_A": 0.52}
    return _operon("A", sugar, params, "MBPLA").with_values(values)


def lac_tmg(**values: Any) -> Network:
    """The lac operon induced by TMG, in a cell small enough to switch by chance both ways.

    TMG (T inside, T_e outside) lifts the repression itself and is not digested, so B only reports.
    The outline is that of Halász, Julius, Kumar and Pappas (2007); the equations and values are our
    choice. They are those of `lac_operon`, in the same units, with T carried in like lactose and
    acting and leaking away like allolactose. Export is five times weaker, which makes it bistable
    for T_e from 0.0069 to 0.0152 mM. The cell holds 0.1 fL, and starts empty.

    Its noise comes from the few mRNAs, which suits `js.Hybrid(["B", "P", "T"])`.

    >>> js.models.lac_tmg(T_e=0.01).species
    ('M', 'B', 'P', 'T')
    """
    inducer = """
        uptake: 0 -> T  ; alpha_T*P*T_e/(K_Te + T_e)
        export: T -> 0  ; beta_T*P*T/(K_T*omega + T)
        T -> 0          @ gamma_T + mu
    """
    params = {"T_e": 0.0076, "omega": 0.1 * _MOLECULES_PER_MM_IN_A_FEMTOLITRE}
    params |= {"alpha_T": 2880.0, "K_Te": 0.26, "beta_T": 530.0, "K_T": 1.81, "gamma_T": 0.52}
    return _operon("T", inducer, params, "MBPT").with_values(values)


def _operon(inducer: str, lines: str, params: dict[str, float], species: Iterable[str]) -> Network:
    """The gene under `inducer`, whose own reactions are `lines`."""
    gene = _GENE.format(bound=f"K_1*(exp(-mu*tau_M)*{inducer}/omega)^2")
    concentrations = {f"{name}_mM": f"{name}/omega" for name in species}
    return Network(gene + lines, params | _GENE_PARAMS, observables=concentrations)
