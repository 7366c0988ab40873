"""Check many random programs, and print the seed and the script of each that fails."""

import argparse
import collections
import faulthandler
import functools
import gc
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait

import tir
from tests.properties import tensor_programs, updates
from tests.properties.affine_programs import AffineProgram
from tests.properties.comparison import Disagreement, check_program, step
from tests.properties.faults import RiskyProgram
from tests.properties.float_programs import FloatProgram
from tests.properties.generator import program_from_seed
from tests.properties.reduction import reduce_program, script_of
from tests.properties.tile_programs import TileProgram
from tests.support import has_gpu

TARGETS = ["interpret", "llvm", "cuda-sim", "cuda"]
_MAX_STAGES = 24
_SECONDS_FOR_A_PROGRAM = 300
_KINDS_HELP = """language (the default): any construct, on every target, against the interpreter.
For the others, the seeds take turns at the targets.
risky: the same, with indices that may be out of bounds and divisors that may be zero.
affine: loops over arrays of unrelated sizes, which must fail exactly where the interpreter does.
floats: reductions, norms and products, with NaN, infinities, large offsets and empty axes, against intervals.
integers: gathers, shifts and reductions, against NumPy.
updates: loops that overwrite what others read, against the loops as written.
tiles: tile kernels, on each architecture of the simulator, against the interpreter."""


def parse_options(arguments):
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    add = parser.add_argument
    add("--kind", choices=KINDS, default="language", help=_KINDS_HELP)
    add("--count", type=int, default=1000, help="how many programs (default: 1000)")
    add("--seed", type=int, default=0, help="the first program's seed; the others count up from it (default: 0)")
    add("--targets", nargs="+", choices=TARGETS, default=["llvm", "cuda-sim"], help="(default: llvm cuda-sim)")
    add("--workers", type=int, default=1, help="how many processes (default: 1)")
    add("--seconds", type=float, default=float("inf"), help="start no program after this time")
    add("--stages", choices=["none", "one", "all"], default="one", help="which to round-trip (default: one)")
    add("--short", action="store_true", help="make four programs in five short ones, which saves a third of the time")
    add("--reduce", action="store_true", help="cut each failing script down before printing it")
    options = parser.parse_args(arguments)
    if options.count < 1 or options.workers < 1:
        parser.error("--count and --workers must be at least 1")
    if "interpret" in options.targets and options.kind != "language":
        parser.error(f"the interpreter is no target for --kind {options.kind}")
    if "cuda" in options.targets and not has_gpu():
        print('There is no GPU, so "cuda" is only compiled.')
    return options


# A kind of program has a `script`, and a `check` that gives the rules which scheduled it, or raises Disagreement.
# `shown` is the script to print for that failure.


class _Language:
    def __init__(self, seed, options):
        one = slice(seed % _MAX_STAGES, None, _MAX_STAGES)
        stages = {"none": slice(0), "one": one, "all": slice(None)}[options.stages]
        self._program = program_from_seed(seed, draws=5 if options.short and seed % 5 else 1)
        self._check = functools.partial(check_program, targets=options.targets, stages=stages)
        self.script = self._program.threaded

    def check(self):
        self._check(self._program)
        return ()

    def shown(self, failure, is_reduced):
        if not is_reduced:
            return script_of(self._program, failure)
        targets = [target for target in TARGETS if target == failure.step.split()[0]] or ["interpret"]
        return reduce_program(self._program, failure, functools.partial(self._check, targets=targets))


class _OnOneTarget:
    def __init__(self, seed, options):
        self._seed, self._target = seed, options.targets[seed % len(options.targets)]
        self._program = self._make()
        self.script = self._program.text

    def check(self):
        with step(self._target):
            return [(self._target, rule) for rule in ["all", *(self._rules() or ["none"])]]

    def shown(self, failure, is_reduced):
        return self.script


class _Floats(_OnOneTarget):
    def _make(self):
        return FloatProgram(self._seed, self._target)

    def _rules(self):
        return self._program.check()

    def shown(self, failure, is_reduced):
        return self._program.cut_down().text if is_reduced else self.script


class _Integers(_OnOneTarget):
    def _make(self):
        return tensor_programs.Program(self._seed, 20_000 if self._target == "cuda-sim" else 3_000_000)

    def _rules(self):
        return set(self._program.check(self._target).rules.values())


class _Updates(_OnOneTarget):
    def _make(self):
        return updates.Updates(self._seed)

    def _rules(self):
        return ["some rule"] if updates.check(self._seed, [self._target]) else []


class _Risky(_OnOneTarget):
    def _make(self):
        return RiskyProgram(self._seed, self._target)

    def _rules(self):
        return self._program.check()


class _Affine(_Risky):
    def _make(self):
        return AffineProgram(self._seed, self._target)


class _Tiles(_Risky):
    def _make(self):
        return TileProgram(self._seed, self._target)


KINDS = {
    "language": _Language,
    "risky": _Risky,
    "affine": _Affine,
    "floats": _Floats,
    "integers": _Integers,
    "updates": _Updates,
    "tiles": _Tiles,
}


def outcome_of(seed, options):
    """What is wrong with the program of this seed, or "" if nothing is, and each target with a rule that it used."""
    program = KINDS[options.kind](seed, options)
    try:
        return "", program.check()
    except Disagreement as failure:
        return f"{failure}\n{program.shown(failure, options.reduce)}", ()


def _work(connection, options):
    faulthandler.enable()
    gc.set_threshold(50_000)  # A build makes many nodes and few cycles.
    tir.set_num_threads(2)  # The workers fill the cores.
    while (seed := connection.recv()) is not None:
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_PROGRAM, exit=True)
        connection.send(outcome_of(seed, options))


class _Worker:
    """A process of its own, so that a crash or a hang is a failure of one seed, and the run goes on."""

    def __init__(self, options):
        # A process that has used CUDA cannot be forked.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._options = options
        self._process = context.Process(target=_work, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()

    def fileno(self):
        return self.connection.fileno()

    def start(self, seed):
        self.seed = seed
        self.connection.send(seed)

    def outcome(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            script = KINDS[self._options.kind](self.seed, self._options).script
            return f"the process ended with status {self._process.exitcode}\n{script}", ()

    def stop(self):
        if self._process.is_alive():
            self.connection.send(None)
        self._process.join()


def outcomes(options):
    """Each seed with its report and its rules, as they come."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    deadline, idle, busy = time.monotonic() + options.seconds, [], []
    seeds = list(range(options.seed, options.seed + options.count))[::-1]
    while busy or (seeds and time.monotonic() < deadline):
        while seeds and len(busy) < options.workers and time.monotonic() < deadline:
            busy.append(idle.pop() if idle else _Worker(options))
            busy[-1].start(seeds.pop())
        for worker in wait(busy) if busy else ():
            busy.remove(worker)
            report, rules = worker.outcome()
            yield worker.seed, report, rules
            # After a fault in a kernel, every later CUDA call of the process fails too.
            if report.startswith(("cuda:", "the process ended")):
                worker.stop()
            else:
                idle.append(worker)
    for worker in idle:
        worker.stop()


def main(arguments=None):
    options, started, done, failed = parse_options(arguments), time.monotonic(), 0, []
    counts = collections.defaultdict(collections.Counter)
    for done, (seed, report, rules) in enumerate(outcomes(options), 1):
        for target, rule in rules:
            counts[target][rule] += 1
        if report:
            failed.append(seed)
            print(f"FAILED seed {seed}: {report}", flush=True)
        if done % 500 == 0:
            print(f"{done} programs, {len(failed)} failed, {time.monotonic() - started:.0f} s", flush=True)
    for target, rules in sorted(counts.items()):
        print(f"Passed on {target}:", ", ".join(f"{rule} {count}" for rule, count in rules.most_common()))
    print(f"Done: {done} programs on {', '.join(options.targets)} in {time.monotonic() - started:.0f} s.", end=" ")
    print(f"These seeds failed: {' '.join(map(str, sorted(failed)))}" if failed else "None failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
