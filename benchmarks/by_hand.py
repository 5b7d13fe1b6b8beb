"""Peers for the jobs that no library does: what a user would write with SciPy or Numba."""

import numpy as np
from master_equation import generator
from scipy import optimize

import jaxsim as js


def toggle_rates(z, g):
    """Of the toggle switch, with the two promoters' totals taken out."""
    x, y, dx, dy = z
    on_x, on_y = 1e-4 * dx * y * y - (1 - dx), 1e-4 * dy * x * x - (1 - dy)
    return g * dx - 0.1 * x - 2 * on_y, g * dy - 0.1 * y - 2 * on_x, -on_x, -on_y


def toggle_roots(g):
    starts = np.random.default_rng(0).uniform(size=(32, 4)) * [10 * g, 10 * g, 1, 1]
    return [optimize.root(toggle_rates, start, g).x for start in starts]


def toggle_diagram(diagram, limits):
    """Searches at nine values, then solves at each point of the branches from the one before."""
    found = [toggle_roots(g) for g in np.linspace(*limits, 9)]
    for branch in diagram.branches:
        states = np.stack([branch[name] for name in ("X", "Y", "Dx", "Dy")], 1)
        for g, guess in zip(branch.values[1:], states, strict=False):
            root = optimize.root(toggle_rates, guess, g)
            slopes = np.zeros((4, 4))
            slopes[np.triu_indices(4)] = root.r  # the solver's own Jacobian, as Q and R
            found.append(np.linalg.eigvals(root.fjac.T @ slopes))
    return found


def central_differences(net, spacing, tops):
    """The Fokker-Planck matrix and the start, for first-order reactions, from 0 to `tops`."""
    lines = []
    for step, change in zip(net.reactions, net.stoichiometry.T, strict=True):
        constant = float(net.scope(net.amounts).number(step.constant))
        law = "*".join([repr(constant), *(f"{spacing}*{name}" for name, _ in step.reactants)])
        lost, made = (" + ".join(np.compress(s * change > 0, net.species)) or 0 for s in (-1, 1))
        lines.append(f"{lost} -> {made} ; {law}*{(spacing**-2 + 1 / spacing) / 2}")
        lines.append(f"{made} -> {lost} ; {law}*{(spacing**-2 - 1 / spacing) / 2}")
    walk = js.Network(lines, initial={name: x / spacing for name, x in net.initial.items()})
    return generator(walk, {name: (0, round(top / spacing)) for name, top in tops.items()})


def random_walk(loss, start, width, steps):
    """Metropolis in one dimension."""
    random, draws, level = np.random.default_rng(0), [start], loss(start)
    for _ in range(steps):
        proposed = draws[-1] + width * random.normal()
        accepted = (new := loss(proposed)) < level + random.exponential()
        draws.append(proposed if accepted else draws[-1])
        level = new if accepted else level
    return np.array(draws[1:])


def predators_by_euler(random, constants, start, dt, paths):
    """The Langevin equation of the Lotka-Volterra model, for Numba to compile."""
    for path in paths:
        prey, predators = path[0] = start
        for saved in path[1:]:
            for _ in range(round(0.05 / dt)):
                born, eaten, dead = constants[0] * prey, constants[1] * prey, constants[2]
                born, eaten, dead = born * dt, eaten * predators * dt, dead * predators * dt
                born += np.sqrt(born) * random.standard_normal()
                eaten += np.sqrt(eaten) * random.standard_normal()
                dead += np.sqrt(dead) * random.standard_normal()
                prey, predators = max(prey + born - eaten, 0.0), max(predators + eaten - dead, 0.0)
            saved[0], saved[1] = prey, predators
