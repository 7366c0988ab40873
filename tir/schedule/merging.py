"""Loop fusion in the classical sense, which TVM calls merging: one loop runs the bodies of several."""

import itertools
from collections.abc import Sequence

from tir.ir import For, Stmt, ops, seq, substitute
from tir.schedule.concurrency import checked
from tir.schedule.dependences import carrying_loops, conflicting, hidden_effect
from tir.schedule.loops import require_plain
from tir.schedule.scheduled_func import Refusal, ScheduledFunc, common_path, loops_in, nest


def merge(program: ScheduledFunc, loops: Sequence[For]) -> tuple[ScheduledFunc, For]:
    """
    for i in range(8):    ->    for i_m in range(8):
        B[i] = A[i]                 B[i_m] = A[i_m]
    for j in range(8):              C[i_m] = B[i_m]
        C[j] = B[j]

    The loops around them are merged too. The result stands where the last of the given loops did.
    """
    refuse: Refusal = Refusal("merge " + " and ".join(f"`{loop.var}`" for loop in loops), loops[0])
    shared = common_path(*map(program.path, loops))
    paths = [program.path(loop)[len(shared) :] for loop in loops]
    if len(set(loops)) < max(len(loops), 2) or not all(paths):
        refuse("it needs two or more loops, of which none is inside another")
    stmts: Sequence[Stmt] = getattr(shared[-1], "body", seq()).stmts
    chains, poly = [loops_in(path) for path in paths], program.algebra.poly
    for path, chain in zip(paths, chains, strict=True):
        if path[0] not in stmts or len(chain) < len(path) or any(len(loop.body) > 1 for loop in chain[:-1]):
            refuse(f"something other than a perfect nest of loops is around `{chain[-1].var}`", at=chain[-1])
        if len(chain) != len(chains[0]):
            refuse("they are not equally deep in their nests", at=chain[-1])
        for loop, model in zip(chain, chains[0], strict=True):
            require_plain(loop, refuse)
            if (poly(loop.start), poly(loop.stop)) != (poly(model.start), poly(model.stop)):
                refuse(f"`{loop.var}` and `{model.var}` have different bounds", at=loop)
    tops = [path[0] for path in paths]
    places = [stmts.index(top) for top in tops]
    crossed = stmts[min(places) : max(places) + 1]
    if (effect := hidden_effect(seq(crossed))) is not None:
        refuse("the code around them has side effects other than buffer stores", at=effect)
    order = [new for old in crossed for new in (tops if old is tops[-1] else () if old in tops else (old,))]
    for first, second in itertools.combinations(crossed, 2):
        if order.index(first) > order.index(second):
            for site, _ in conflicting(program.sites_in(first), program.sites_in(second)):
                refuse(f"that would reverse a dependence on `{site.name}`", at=site.path[-1])

    merged, _ = program.cloned_loops(chains[0], "_m")
    bodies = [
        substitute(
            chain[-1].body, {old.var: ops.cast(old.var.dtype, new.var) for old, new in zip(chain, merged, strict=True)}
        )
        for chain in chains
    ]
    result = program.edited({top: nest(merged, seq(bodies)) if top is tops[-1] else seq() for top in tops})
    merged = [result.loop(loop) for loop in merged]
    sites = [[site for stmt in body for site in result.sites_in(stmt)] for body in bodies]
    for these, those in itertools.combinations(sites, 2):
        for a, b in conflicting(these, those):
            if carrying_loops(result, a, b, merged):
                refuse(
                    f"an iteration of one may use `{a.name}` where another iteration of the next does", at=b.path[-1]
                )
    return checked(program, result, refuse), merged[-1]
