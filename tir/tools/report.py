"""The page that `tir explain` writes. It has no script and loads nothing, and all text in it is escaped."""

import ast
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from tir.codegen.module import target_text
from tir.errors import TirError
from tir.ir import Expr, IRModule, Target, ops
from tir.tools.listings import KernelUsage, describe_kernels, device_side, host_side, ptx_and_log
from tir.tools.tile_tables import tile_tables
from tir.tools.trace import LoweringTrace, PassRun

_CONTEXT_LINES = 3
_LONGEST_OPEN = 60  # A larger difference starts folded, so that the passes can be surveyed.

_STYLE = """
:root { color-scheme: light; --line: #d8dde3; --faint: #5f6b77; --panel: #f6f8fa; }
body { font: 15px/1.45 system-ui, sans-serif; color: #1c232b; max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; }
h1 { margin: 0; font-size: 1.6rem; overflow-wrap: anywhere; }
h2 { margin: 1.5rem 0 .5rem; font-size: 1.15rem; }
p, .quiet, th { color: var(--faint); }
p { margin: .3rem 0; }
a { color: #0a58b5; }
details { border: 1px solid var(--line); border-radius: 6px; margin: .35rem 0; overflow: hidden; }
summary { cursor: pointer; padding: .3rem .7rem; background: var(--panel); }
.figures { float: right; font-variant-numeric: tabular-nums; }
.figures > * { display: inline-block; text-align: right; min-width: 3rem; }
.figures .time { min-width: 5.5rem; }
.figures meter { width: 6rem; margin-left: 1rem; }
.more { color: #14692e; }
.less { color: #b3202c; }
pre { font: 12.5px/1.5 ui-monospace, monospace; margin: 0; padding: .4rem 0; overflow-x: auto; }
pre > * { display: block; padding: 0 .7rem 0 3.2rem; text-indent: -2.5rem; white-space: pre-wrap; min-height: 1.5em;
  overflow-wrap: anywhere; text-decoration: none; }
pre > ::before { content: "  "; }
ins { background: #e3f8e7; }
ins::before { content: "+ "; }
del { background: #feebea; }
del::before { content: "- "; }
.gap { background: #eaf3fd; color: var(--faint); }
.error { border: 1px solid #b3202c; border-radius: 6px; margin-top: 1rem; }
.error > * { white-space: pre; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25rem .7rem; border-bottom: 1px solid var(--line); }
th { font-weight: normal; }
th, td:not(:nth-child(3)) { white-space: nowrap; }
"""


def render(trace: LoweringTrace, name: str, file: str, fast_math: bool) -> tuple[str, TirError | None]:
    """The page, and the error at which it stops short, if any."""
    from pygments.formatters import HtmlFormatter

    error, results = trace.error, list[str]()
    if trace.lowered:
        try:
            results += _results(trace.module, trace.lowered, trace.target, fast_math)
        except TirError as failure:
            error = failure
    target = target_text(trace.target)
    changes, total = sum(run.is_change for run in trace.runs), sum(run.seconds for run in trace.runs)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{escape(name)}: tir explain</title>",
        f"<style>{_STYLE}{chr(10).join(HtmlFormatter().get_token_style_defs('pre'))}</style>",
        f"<h1>{escape(name)}</h1>",
        f"<p>{escape(file)} for {escape(target)}. {changes} of {len(trace.runs)} passes change it, in {_time(total)}.",
        ' <a href="#result">Skip to the result</a></p>' if results else "</p>",
        f'<pre class="error"><span>{escape(str(error))}</span></pre>' if error else "",
        _folded("The program", _listing(trace.module.script(), "python")),
        "<h2>Passes</h2>",
        *_passes(trace.runs),
        *_tiles(trace.runs),
        *results,
        "</html>\n",
    ]
    return "\n".join(parts), error


def _passes(runs: Sequence[PassRun]) -> Iterator[str]:
    longest = max((run.seconds for run in runs), default=0)
    for is_change, group in itertools.groupby(runs, key=lambda run: run.is_change):
        members = list(group)
        if not is_change:
            rows = _table(("Pass", "Time"), [(escape(run.label), _time(run.seconds)) for run in members])
            names = escape(", ".join(run.label for run in members))
            figures = _figures("", sum(run.seconds for run in members), longest)
            yield _folded(f'{figures}<span class="quiet">No change: {names}</span>', rows)
            continue
        for run in members:
            lines, added, removed = _difference(run.before, run.after)
            counts = f'<span class="more">+{added}</span><span class="less">&minus;{removed}</span>'
            summary = f"{_figures(counts, run.seconds, longest)}<b>{escape(run.label)}</b>"
            yield _folded(summary, lines, is_open=added + removed <= _LONGEST_OPEN)


def _figures(counts: str, seconds: float, longest: float) -> str:
    bar = f'<meter max="{longest:.6f}" value="{seconds:.6f}"></meter>'
    return f'<span class="figures">{counts}{bar}<span class="time">{_time(seconds)}</span></span>'


def _difference(before: str, after: str) -> tuple[str, int, int]:
    """The changed lines among their neighbours, with how many came and went."""
    old, new = before.split("\n"), after.split("\n")
    # A line that only moves into or out of a loop is the same line.
    matcher = difflib.SequenceMatcher(None, [line.strip() for line in old], [line.strip() for line in new])
    if matcher.a == matcher.b:  # type: ignore[attr-defined]
        matcher.set_seqs(old, new)
    rows: list[str] = []
    added = removed = shown = 0
    for hunk in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        if skipped := hunk[0][3] - shown:
            rows.append(f'<span class="gap">{skipped} unchanged line{"s" * (skipped != 1)}</span>')
        for kind, old_start, old_end, new_start, shown in hunk:
            if kind == "equal":
                rows += _highlighted(new[new_start:shown], "python")
                continue
            rows += _highlighted(old[old_start:old_end], "python", "del")
            rows += _highlighted(new[new_start:shown], "python", "ins")
            added, removed = added + shown - new_start, removed + old_end - old_start
    return f"<pre>{''.join(rows)}</pre>", added, removed


def _tiles(runs: Sequence[PassRun]) -> Iterator[str]:
    for before, run in itertools.pairwise(runs):
        if run.label == "LowerTileOps" and (tables := list(tile_tables(before.result, run.result))):
            yield '<h2 id="tiles">Tiles</h2>'
            for title, headings, rows in tables:
                yield f"<p>{escape(title)}</p>{_table(headings, [map(escape, row) for row in rows])}"


def _results(module: IRModule, lowered: IRModule, target: Target, fast_math: bool) -> Iterator[str]:
    yield '<h2 id="result">Result</h2>'
    code, host = device_side(lowered), host_side(module, target, fast_math)
    if code.symbols:
        try:
            ptx, log = ptx_and_log(code, target, fast_math)
        except TirError as error:
            ptx = log = ""
            yield f"<p>Registers and PTX are unknown: {escape(str(error))}</p>"
        kernels = describe_kernels(lowered, code, log)
        headings = ("Kernel", "Rule", "Grid", "Block", "Registers", "Spills", "Shared memory")
        yield _table(headings, [row for kernel in kernels for row in _kernel_rows(kernel)])
        for kernel in kernels:
            yield _folded(f"<b>{escape(kernel.symbol)}</b>", _listing(kernel.code, "cuda"), is_open=True)
        yield _folded("All the CUDA", _listing(code.text, "cuda"))
        if ptx:
            yield _folded("PTX", _listing(ptx, "text"))
    elif host.rules:
        yield _table(("Loop nest", "Rule"), [map(escape, nest) for nest in host.rules.items()])
    yield _folded("The lowered program", _listing(lowered.script(), "python"))
    yield _folded("Host code (LLVM IR)", _listing(host.host_source, "llvm"))


def _kernel_rows(kernel: KernelUsage) -> Iterator[Iterable[str]]:
    shapes = [(_shape(each.grid), _shape(each.block), _shared(kernel, each.shared_bytes)) for each in kernel.launches]
    registers = "unknown" if kernel.registers is None else str(kernel.registers)
    spills = "unknown" if kernel.spilled_bytes is None else f"{kernel.spilled_bytes:,} B"
    for grid, block, shared in dict.fromkeys(shapes) or [("not launched", "", f"{kernel.static_shared_bytes:,} B")]:
        yield map(escape, (kernel.symbol, kernel.rule or "as written", grid, block, registers, spills, shared))


def _shape(extents: Sequence[Expr]) -> str:
    return f"({', '.join(map(_formula, extents))})"


def _formula(size: Expr) -> str:
    """Without the casts between integers, which would bury it."""
    return ast.unparse(ast.parse(re.sub(r'T\.(Cast\("int\d+", |int\d+\()', "(", str(size))))


def _shared(kernel: KernelUsage, dynamic: Expr) -> str:
    if (size := ops.constant_value(dynamic)) is not None:
        return f"{kernel.static_shared_bytes + size:,} B"
    return f"{kernel.static_shared_bytes:,} + {_formula(dynamic)} B".removeprefix("0 + ")


def _time(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms"


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scrolls"><table><tr>{head}</tr>{body}</table></div>'


def _folded(summary: str, body: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{summary}</summary>{body}</details>"


def _listing(text: str, language: str) -> str:
    return f"<pre>{''.join(_highlighted(text.rstrip().split(chr(10)), language))}</pre>"


def _highlighted(lines: Sequence[str], language: str, tag: str = "span") -> list[str]:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import get_lexer_by_name

    text = "".join(f"{line}\n" for line in lines)
    marked = highlight(text, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True)) if lines else ""
    return [f"<{tag}>{line}</{tag}>" for line in marked.split("\n")[:-1]]
