"""Seconds to load BioNetGen networks, against bngsim.

python benchmarks/loading.py FILE.net ...
"""

import argparse
import time
from pathlib import Path

import bngsim

import jaxsim as js


def timed(load, path):
    start = time.perf_counter()
    model = load(str(path))
    return model, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    print(f"{'model':14}{'reactions':>10}{'jaxsim':>9}{'bngsim':>9}{'ratio':>8}")
    for path in parser.parse_args().files:
        network, ours = timed(js.load, path)
        _, theirs = timed(bngsim.Model.from_net, path)
        size = len(network.reactions)
        print(f"{path.stem:14}{size:10,}{ours:9.3f}{theirs:9.3f}{theirs / ours:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
