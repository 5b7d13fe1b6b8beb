"""`statistics`: an ensemble reduced as it runs, in pieces that can be checkpointed."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from jaxsim.ensemble.batches import summed
from jaxsim.ensemble.checkpoint import Checkpoint
from jaxsim.ensemble.histograms import Range, first_range, requested, widened
from jaxsim.ensemble.integrated import integrated
from jaxsim.ensemble.progress import Progress, progress_bar
from jaxsim.ensemble.readout import Column, columns_for, readout_for
from jaxsim.ensemble.starts import Law, Starts
from jaxsim.ensemble.study import Options, Study, prepare
from jaxsim.ensemble.sums import Sums
from jaxsim.errors import ModelError
from jaxsim.lockstep import resources, share_of
from jaxsim.lockstep.unstable import is_tracing
from jaxsim.master.starts import with_counts_behind
from jaxsim.network import Network
from jaxsim.network.arguments import check_network
from jaxsim.network.functions import Value, array_module
from jaxsim.network.overrides import named
from jaxsim.ode import ODE
from jaxsim.results.room import check_room
from jaxsim.results.statistics import Histogram, Statistics, pairs

Group = str | Sequence[str]
# Firings in a piece for each device: some seconds' worth. Pieces go by work and not by the clock,
# so that every process of a distributed run cuts them alike.
_PIECE_FIRINGS = {"cpu": 2e9, "gpu": 5e11}
_CHAIN_OVERHEAD = 20  # what a saved time costs, in firings


def statistics(
    net: Network,
    times: Any,
    *,
    save: str | Iterable[str] | None = None,
    histogram: str | Iterable[Group] | Mapping[Any, Any] | None = None,
    size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Statistics:
    """What `simulate` would give for means, covariances and histograms, without keeping paths.

    Memory does not depend on `n`. It takes the arguments of `simulate`, and:

    Args:
        histogram: names, or tuples of them for joint histograms, to answer `pmf` and `quantile`
            for. Their ranges are found as the run goes, unless a dictionary gives their sizes.
        size: the number of bins from 0 for every histogram, which jit and vmap need.
        checkpoint: a file to record progress in. The same call goes on from where it was.

    >>> stats = js.statistics(js.models.schlogl(), 1.0, n=10_000, seed=0, histogram=["X"])
    >>> stats.quantile("X", 0.5).shape
    (101,)
    """
    study, starts = _prepared(net, times, options)
    sizes = requested(histogram, size)
    names = [column.name for column in columns_for(study.network, save)]
    missing = [name for group in sizes for name in group if name not in names]
    columns = columns_for(study.network, [*names, *missing] if missing else save)
    if isinstance(study.method, ODE):
        if checkpoint is not None:
            raise ModelError("The rate equations are solved in one go, so there is no checkpoint.")
        return _of_solutions(study, columns, sizes)
    return study.with_room(lambda own: _sampled(own, starts, columns, sizes, checkpoint))


def _sampled(
    study: Study, starts: Starts | None, columns: tuple[Column, ...], sizes: Any, checkpoint: Any
) -> Statistics:
    run = _Run(study, Sums(readout_for(study.system(), columns), tuple(sizes)), starts)
    if is_tracing():
        if checkpoint is not None or None in sizes.values():
            raise ModelError(
                "Under jit or vmap, a histogram needs size=, and there is no checkpoint."
            )
        ranges = [Range.from_zero(own) for own in sizes.values() if own]
        return run.piece(range(study.n), run.pilot().centre, ranges, None)[0]
    law = starts._asdict() if starts else {}
    store = Checkpoint(checkpoint, study, run.inputs | law, (run.observer.order, sizes))
    with progress_bar(study.progress, study.points * study.n) as progress:
        return _in_pieces(run, sizes, store, progress)


def _prepared(net: Network, times: Any, options: Mapping[str, Any]) -> tuple[Study, Starts | None]:
    """Starts from a distribution are left to be drawn as they are needed."""
    law = options.get("initial")
    if not isinstance(law, Law):
        return prepare(net, times, options), None
    sweep = named(options.get("sweep"), "sweep") or getattr(law, "sweep", None)
    net = with_counts_behind(check_network(net), law)
    study = prepare(net, times, {**options, "initial": None, "sweep": sweep})
    starts = Starts.of(study.network, law, study.grid, study.per_chain, study.t0)
    grid = study.grid._replace(amounts=starts.amounts(study.key, study.first_chain, 1))
    return dataclasses.replace(study, grid=grid), starts


def _of_solutions(
    study: Study, columns: tuple[Column, ...], sizes: Mapping[Any, Any]
) -> Statistics:
    """The rate equations are solved once for each set of numbers, however many chains have it."""
    distinct = max(study.grid.values.shape[1], study.grid.amounts.shape[1])
    run, copies = (
        integrated(dataclasses.replace(study, n=distinct), columns, None),
        study.n / distinct,
    )
    xp = array_module(run.reals)
    values = xp.moveaxis(run.reals, (-3, -2), (-1, -2))  # (*sweep, times, names, chains)
    centre = values.mean(-1)
    offsets, (a, b) = values - centre[..., None], pairs(len(columns))
    return Statistics(
        times=study.times,
        centre=centre,
        powers=copies * xp.stack([(offsets**power).sum(-1) for power in range(1, 5)], -1),
        products=copies * (offsets[..., a, :] * offsets[..., b, :]).sum(-1),
        reached=copies * (~xp.isnan(values).all(-2)).sum(-1),
        firings=np.zeros(study.grid.shape),
        histograms=tuple(
            Histogram(xp.round(study.n * run.pmf(*names, size=size)), names, (0,) * len(names))
            for names, size in sizes.items()
        ),
        pieces=xp.array([[0, 0, study.first_chain, study.n]], np.int64),
        origin=run.origin,
        order=run.names,
        n=study.n,
    )


class _Run:
    def __init__(self, study: Study, observer: Sums, starts: Starts | None) -> None:
        self.study, self.observer, self.system = study, observer, observer.readout.system
        self.inputs, self.starts = study.inputs(self.system), starts

    def pilot(self) -> Statistics:
        """A few chains, to centre the sums on and to size the histograms by."""
        study = self.study
        chains = range(
            min(study.n, max(8, min(study.n // 100, 1024) * bool(self.observer.histograms)))
        )
        origin = np.zeros((1, study.times.shape[-1], len(self.observer.order)))
        single = [Range.from_zero((1,) * len(own)) for own in self.observer.histograms]
        rough, _ = self.piece(chains, origin, single, None)
        xp = array_module(rough.powers)
        mean = rough.powers[..., 0] / xp.maximum(rough.reached[..., None], 1)
        whole = np.arange(mean.shape[-1]) < len(self.observer.readout.names[0])
        centre = xp.nan_to_num(xp.where(whole, xp.round(mean), mean), posinf=0.0, neginf=0.0)
        return dataclasses.replace(rough, centre=centre, powers=rough.about(centre)[0])

    def piece(
        self, chains: range, centre: Value, ranges: Sequence[Range], progress: Progress | None
    ) -> tuple[Statistics, list[Value]]:
        """These chains' statistics, and for each histogram how far they strayed outside it."""
        study, observer = self.study, self.observer
        times, names = study.times.shape[-1], len(observer.order)
        outputs = observer.outputs(times, [own.sizes for own in ranges])
        size = 8.0 * study.points * sum(output.width for output in outputs.values())
        check_room(size * (1 + resources.thread_count()), "The sums", "Save fewer times or names.")
        inputs = self.inputs | {"centres": centre.reshape(-1, 1, times * names)}
        for number, own in enumerate(ranges):
            inputs[f"ranges.{number}"] = np.array([own.lows, own.sizes], float).T.reshape(1, 1, -1)
        arrays, engine = summed(study, observer, self.starts, inputs, outputs, progress, chains)
        lead = *study.grid.shape, times
        sums, xp = arrays["sums"].reshape(*lead, -1), array_module(arrays["sums"], study.key)
        tallies = [arrays[f"histogram.{k}"].reshape(*lead, -1) for k in range(len(ranges))]
        found = Statistics(
            times=study.times,
            centre=xp.broadcast_to(
                centre.reshape(-1, times, names), (study.points, times, names)
            ).reshape(*lead, names),
            powers=sums[..., 1 : 1 + 4 * names].reshape(*lead, names, 4),
            products=sums[..., 1 + 4 * names :],
            reached=sums[..., 0],
            firings=arrays["firings"].reshape(study.grid.shape),
            histograms=tuple(
                Histogram(tally[..., :-1].reshape(*lead, *own.sizes), group, own.lows)
                for tally, own, group in zip(tallies, ranges, observer.histograms, strict=True)
            ),
            pieces=xp.array(
                [[*study.key, study.first_chain + chains.start, len(chains)]], np.int64
            ),
            origin=study.origin(engine),
            order=observer.order,
            n=len(chains),
        )
        return found, [tally[..., -1].max() for tally in tallies]


def _in_pieces(
    run: _Run, sizes: Mapping[tuple[str, ...], Any], store: Checkpoint, progress: Progress | None
) -> Statistics:
    study, total = run.study, store.load()
    if total is not None and total.n == study.n:
        return total
    pilot = run.pilot()
    ranges = [
        first_range(pilot, names) if own is None else Range.from_zero(own)
        for names, own in sizes.items()
    ]
    devices = resources.devices()
    work = pilot.firings.sum() / pilot.n + _CHAIN_OVERHEAD * pilot.reached.size
    most = max(1, int(_PIECE_FIRINGS.get(devices[0].platform, 1e10) * len(devices) / work))
    most = max(most, -(-256 // study.points))
    if store.path is None and all(own.given for own in ranges):
        most = study.n
    species = study.network.structure.species_index
    while (done := total.n if total else 0) < study.n:
        # Early pieces are short, so that a kill or a narrow histogram wastes little.
        length = most if most == study.n else min(most, max(most // 64, 3 * done, 1))
        chains = range(done, min(done + length, study.n))
        report = share_of(progress, chains, study.n)
        piece, outside = run.piece(chains, pilot.centre, ranges, report)
        if report:
            report(1.0)
        strayed = [k for k, own in enumerate(ranges) if not own.given and outside[k] != 0]
        for k in strayed:
            names = run.observer.histograms[k]
            ranges[k] = widened(names, ranges[k], outside[k], not set(names) <= set(species))
        if not strayed:
            trimmed = (
                own if r.given else own.trimmed()
                for own, r in zip(piece.histograms, ranges, strict=True)
            )
            piece = dataclasses.replace(piece, histograms=tuple(trimmed))
            total = piece if total is None else total.extended(piece)
            store.save(total)
    assert total is not None
    return total
