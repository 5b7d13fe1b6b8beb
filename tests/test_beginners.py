"""A beginner's slips. Each message must say what to do."""

import re
from pathlib import Path

import pytest

import jaxsim as js
from jaxsim.cli.commands import main

GENE = js.models.gene_expression()
LINES = {
    "A -> B": "add '@ constant'",
    "A -> B, k": "The rate comes last, after '@'",
    "A => B @ k": "as in 'A + B -> C @ k'",
    "A -> B -> C @ k": "one reaction a line",
    "A -> B @ k; B -> C @ k": "one reaction a line",
    "A -> B @ k\nk = 1": "Give values in params=",
    "A -> B @ K": "Did you mean 'k'?",
    "A -> B @ 0,5": "decimals with a point",
    "A -> B @ k*A": "write 'A -> B ; k*A'",
    "A -> B ; k*[A]": "without brackets",
    "A -> B ; np.exp(A)": "without a module's name",
    "A -> B ; 1 if A > 1 else 0": "where(condition, a, b)",
    "A -> B ; A > 1 & B < 1": "'and' or 'or'",
    "A -> B ; 1 \u2212 k": "type '-'",
    "A -> B ; hill(A, 2)": "hill(x, K, n)",
    "A -> B @ k // fast": "starts with '#'",
    "A, B -> C @ k": "Join species with '+'",
    "model.xml": "js.load(path)",
}
CALLS = {
    "Give its count in initial=": lambda: js.Network("A -> B @ 1", {"A": 10}),
    "such as initial={'A': 100}": lambda: js.Network("A -> B @ 1", initial=[10, 0]),
    "Did you mean 'params'?": lambda: js.Network("A -> B @ k", parameters={"k": 1}),
    "with no unit": lambda: js.Network("A -> B @ k", {"k": "1e-3 per s"}),
    "a formula in t": lambda: js.Network("A -> B @ k", {"k": lambda t: t}),
    "js.Steps": lambda: js.Network("A -> B @ k", {"k": {0: 1, 5: 2}}),
    "write params={'km': ...}": lambda: GENE.replace(km=3),
    "such as seed=0": lambda: js.simulate(GENE, 10),
    "js.models.sir()": lambda: js.simulate(js.models.sir, 10, seed=0),
    "the first argument": lambda: js.simulate(10, GENE, seed=0),
    "js.TauLeap()": lambda: js.simulate(GENE, 10, seed=0, method="tau-leap"),
    "Set it with initial=": lambda: js.simulate(GENE, 10, seed=0, params={"M": 1}),
    "use sweep=": lambda: js.simulate(GENE, 10, seed=0, params={"km": [1, 2]}),
    "For one value, use params=": lambda: js.simulate(GENE, 10, seed=0, sweep={"km": 3}),
    "generate_network()": lambda: js.load("model.bngl"),
    "in js.models": lambda: js.load("gene_expression"),
    "Compare with '=='": lambda: js.master.first_passage(GENE, "P = 10", 10),
    "condition comes before": lambda: js.master.first_passage(GENE, 10, "P > 10"),
    "such as 'P >= 80'": lambda: js.master.first_passage(GENE, lambda x: x > 1, 10),
    "use js.master.solve": lambda: js.master.stationary(GENE, 100.0),
    "by name: bounds=": lambda: js.master.solve(GENE, 10, {"P": (0, 100)}),
    "params={'km': ...}": lambda: js.simulate(GENE, 10, seed=0, km=3),
    "to_pandas().to_csv": lambda: js.simulate(GENE, 10, seed=0).save("run.csv"),
    "Make an Event for each": lambda: js.Event(at=[1, 2], set={"M": 0}),
    "Compare it": lambda: js.first_passage(GENE, "P", 10, seed=0),
    "Ask for .mean('P')": lambda: js.open(Path(__file__).parent / "results/format1/law.nc")["P"],
    "Leave it out": lambda: js.master.solve(GENE, 10, seed=0),
}
COMMANDS = {
    "run gene_expression": "required: --until",
    "run gene_expression --until 10": "such as --seed 0",
    "run gene_expresion --until 10 --seed 0": "Did you mean 'gene_expression'?",
    "run model.bngl --until 10 --seed 0": "load the .net file",
    "run gene_expression --until 10 --seed 0 --set Km=3": "Did you mean 'km'?",
    "run gene_expression --until 10 --seed 0 --sweep km=1:5": "FIRST:LAST:COUNT",
    "run gene_expression --until 10 --seed 0 --method langevin": "add --dt",
    "run gene_expression --until 10 --seed 0 -o out.xlsx": ".nc or .csv",
    "run gene_expression --until 10 --seed 0 --set M=0.5": "--method ode",
    "run gene_expression --until 10 --seed 0 --set km=1,kp=2": "once for each name",
    "run gene_expression --until 10 --seed 0 --method ssa": "Gillespie's is direct",
    "master gene_expression --bounds P=900": "LOW:HIGH",
}


@pytest.mark.parametrize("line", LINES)
def test_reaction_lines(line):
    with pytest.raises(js.ModelError, match=re.escape(LINES[line])):
        js.Network(line, {"k": 1.0})


@pytest.mark.parametrize("advice", CALLS)
def test_calls(advice):
    with pytest.raises(js.ModelError, match=re.escape(advice)):
        CALLS[advice]()


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert COMMANDS[command] in capsys.readouterr().err


def test_a_lookalike_of_the_empty_set_is_no_species():
    assert js.Network("Ø -> A @ 1").species == ("A",)
