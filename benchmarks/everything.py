"""Times each public function beside its fastest peer, and prints the worst ratio first.

    taskset -c 0 python benchmarks/everything.py [CASE ...] [--chart FILE.png]

Ratios are the peer's time over that of our later calls. The first call and the command are those of
the small job, and the command is a whole process.
"""

import argparse
import math
import sys
import warnings
from typing import NamedTuple

import jax
from cases import CASES
from common import best, process_seconds, settled, timed


class Row(NamedTuple):
    name: str
    peer: str
    small: float  # ratios
    large: float
    first: float  # seconds
    later: float
    jitted: float
    command: float

    @property
    def worst(self):
        return min(self.small, self.large)


def later_and_ratio(job):
    """The two take turns, so that a busy spell of the machine slows both."""
    ours, theirs = [], []
    for _ in range(3):
        result, seconds = settled(lambda: job.ours(0))
        ours.append(seconds)
        theirs.append(job.peer_seconds(result))
    return min(ours), min(theirs) / min(ours)


def measure(name):
    job, jitted, command = CASES[name](1), math.nan, math.nan
    first = timed(lambda: job.ours(0))[1]
    later, small = later_and_ratio(job)
    if job.jit:
        compiled = jax.jit(job.ours)
        jitted = best(lambda: compiled(0), 4)[1]
    if job.command:
        command = process_seconds("-m", "jaxsim", *job.command.split(), repeats=1)
    large = later_and_ratio(CASES[name](10))[1]
    return Row(name, job.peer, small, large, first, later, jitted, command)


def table_line(row):
    numbers = *row[2:5], 1e3 * row.later, 1e3 * row.jitted, row.command
    cells = ["" if math.isnan(x) else f"{float(f'{x:.2g}'):g}" for x in numbers]
    return "| " + " | ".join([row.name.replace("_", " "), row.peer, *cells]) + " |"


def chart(rows, path):
    from matplotlib.figure import Figure

    labels = [f"{row.name.replace('_', ' ')} ({row.peer})" for row in rows]
    ax = Figure(figsize=(7, 1 + 0.25 * len(rows)), layout="constrained").subplots()
    ax.semilogx([row.small for row in rows], labels, "o", mfc="none", label="small job")
    ax.semilogx([row.large for row in rows], labels, "s", color="black", label="10 times as large")
    ax.axvline(1, color="0.5")
    ax.grid(color="0.9")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("times as fast as the peer, once compiled")
    ax.legend(loc="lower right")
    ax.figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--chart")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")  # these runs are short, and some say so
    for name in options.cases or CASES:
        rows.append(measure(name))
        print(table_line(rows[-1]), file=sys.stderr, flush=True)
    rows.sort(key=lambda row: row.worst)
    heads = "Small", "10 times", "First call, s", "Later, ms", "Under `jit`, ms", "Command, s"
    print("| Function | Peer | " + " | ".join(heads) + " |\n" + "| --- " * 8 + "|")
    print(*map(table_line, rows), sep="\n")
    if options.chart:
        chart(rows, options.chart)


if __name__ == "__main__":
    main()
