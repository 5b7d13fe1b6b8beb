"""Seconds to load BioNetGen networks, against bngsim. Each is the best of five.

python benchmarks/loading.py FILE.net ...
"""

import argparse
import functools
from pathlib import Path

import bngsim
from common import best

import jaxsim as js


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    print(f"{'model':14}{'reactions':>10}{'jaxsim':>9}{'bngsim':>9}{'ratio':>8}")
    for path in parser.parse_args().files:
        network, ours = best(functools.partial(js.load, path), 5)
        _, theirs = best(functools.partial(bngsim.Model.from_net, str(path)), 5)
        size = len(network.reactions)
        print(f"{path.stem:14}{size:10,}{ours:9.4f}{theirs:9.4f}{theirs / ours:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
