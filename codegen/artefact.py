"""All that compiling makes, and its form in bytes, which the cache, exported files and pickles share.

docs/deployment.md describes the format of an exported file.
"""

import functools
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tir.errors import Span, TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.serialization import Positions, flatten, flatten_spans, restore, restore_spans
from tir.runtime.abi import ResultKind
from tir.runtime.cache import OFF, write_atomically
from tir.runtime.fingerprint import fingerprint
from tir.runtime.signature import Failure, FailureKind, Signature
from tir.transforms.base import PassContext

Sections = dict[str, bytes]

FORMAT = 1

MAGIC = b"\x89TIRMOD\n"
_HEAD = struct.Struct("<8sIQ32s")  # The magic, the format, and the size and SHA-256 of the rest.
EXPORT_AGAIN = "copy it again, or export it again"
_SECTION_HEAD = struct.Struct("<16sQ")  # The name, padded with zeros, and the size.


class FlatModule(IRModule):
    """A program as the table that the cache knows it by. A build that is cached never has to make its nodes."""

    def __init__(self, program: IRModule) -> None:
        positions = Positions()
        self.table, self.attrs = json.dumps(flatten(program, positions), check_circular=False), program.attrs
        self.spans, self.functions = positions.spans, program.functions

    @staticmethod
    def of(program: IRModule) -> "FlatModule":
        return program if isinstance(program, FlatModule) else FlatModule(program)

    @functools.cached_property
    def functions(self) -> dict[str, PrimFunc]:  # type: ignore[override]
        program: IRModule = restore(json.loads(self.table), self.spans)
        return program.functions

    def __getstate__(self) -> tuple[Any, ...]:
        return self.table, flatten_spans(self.spans), self.attrs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.table, self.spans, self.attrs = state[0], restore_spans(state[1]), state[2]


class Recipe(NamedTuple):
    """What `build` was asked for."""

    program: IRModule
    target: Target
    fast_math: bool
    has_own_passes: bool  # A PassContext added or disabled some, so the rest does not say how to repeat it.
    line_info: bool = False  # The cubin holds the program's source positions.

    @staticmethod
    def in_context(program: IRModule, target: Target, fast_math: bool, line_info: bool | None = None) -> "Recipe":
        context = PassContext.current()
        if line_info is None:
            line_info = os.environ.get("TIR_LINE_INFO", "").strip().lower() not in OFF
        has_own_passes = bool(context.add_passes or context.disabled_pass)
        return Recipe(program, target, fast_math, has_own_passes, bool(line_info) and target.device == "cuda")


class EntryPoint(NamedTuple):
    signature: Signature
    symbol: str
    public_name: str
    has_unscheduled_fallback: bool  # Its schedule is automatic, and the original loops allow aliasing.


class Artefact(NamedTuple):
    """A compiled program that is tied to no process: it holds no address."""

    entries: Sequence[EntryPoint]
    failures: Sequence[Failure]
    rules: Mapping[str, str]
    host_source: str
    host_object: bytes
    imports: Sequence[str]
    device_source: str
    kernels: Mapping[str, str]  # The symbol of each.
    cubin: bytes
    lowered: IRModule | None  # What "cuda-sim" runs in place of a cubin.
    scheduled: IRModule | None = None  # It spares the dry run of "cuda-sim" a second scheduling, and is not stored.
    warnings: Sequence[tuple[str, Span | None]] = ()  # Stored, so that a build from the cache gives them too.

    def to_sections(self, positions: Positions, known: int = 0) -> Sections:
        """The first `known` of the source positions are left out, for the reader to supply."""
        records = {
            "entries": self.entries,
            "failures": [(kind.name, text, positions.number(span), at) for kind, text, span, at in self.failures],
            "rules": self.rules,
            "warnings": [(text, positions.number(span)) for text, span in self.warnings],
            "imports": self.imports,
            "kernels": self.kernels,
            "lowered": self.lowered and flatten(self.lowered, positions),
        }
        return {
            "records": to_json(records),
            "positions": to_json(flatten_spans(positions.spans[known:])),
            "host.ll": to_utf8(self.host_source),
            "host.o": self.host_object,
            "device.cu": to_utf8(self.device_source),
            "device.cubin": self.cubin,
        }

    @staticmethod
    def from_sections(sections: Sections, spans: Sequence[Span]) -> "Artefact":
        """`spans` are the positions that were left out, and then `spans_in(sections)`."""
        records = json.loads(sections["records"])
        return Artefact(
            entries=[
                EntryPoint(Signature(name, tuple(parameters), ResultKind(result), tuple(written)), *rest)
                for (name, parameters, result, written), *rest in records["entries"]
            ],
            failures=[
                Failure(FailureKind[kind], text, None if number is None else spans[number], at)
                for kind, text, number, at in records["failures"]
            ],
            rules=records["rules"],
            host_source=from_utf8(sections["host.ll"]),
            host_object=sections["host.o"],
            imports=records["imports"],
            device_source=from_utf8(sections["device.cu"]),
            kernels=records["kernels"],
            cubin=sections["device.cubin"],
            lowered=records["lowered"] and restore(records["lowered"], spans),
            warnings=[(text, None if at is None else spans[at]) for text, at in records.get("warnings", ())],
        )


def spans_in(sections: Sections) -> list[Span]:
    return restore_spans(json.loads(sections["positions"]))


def pack(sections: Sections) -> bytes:
    parts = [_SECTION_HEAD.pack(name.encode(), len(data)) + data for name, data in sections.items()]
    return zlib.compress(b"".join(parts), level=1)


def unpack(packed: bytes) -> Sections:
    data, sections, offset = zlib.decompress(packed), {}, 0
    while offset < len(data):
        name, size = _SECTION_HEAD.unpack_from(data, offset)
        offset += _SECTION_HEAD.size + size
        sections[name.rstrip(b"\0").decode()] = data[offset - size : offset]
    return sections


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


def to_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def from_utf8(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


@entry_point
def write_file(recipe: Recipe, artefact: Artefact, path: str | os.PathLike[str]) -> None:
    name, data = file_name(path), to_bytes(recipe, artefact)
    if name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(name)):
        raise TirError(f"cannot export to {name!r}: it is not a plain file", hint="give the name of the file to write")
    try:
        # A file that was private stays so.
        mode = os.stat(name).st_mode & 0o777 if os.path.exists(name) else 0o666
        write_atomically(os.path.realpath(name), data, mode, is_durable=True)
    except OSError as error:
        raise TirError(f"cannot export to {name!r}: {error.strerror}") from None


@entry_point
def to_bytes(recipe: Recipe, artefact: Artefact) -> bytes:
    manifest = {
        "target": recipe.target.to_dict(),
        "fast_math": recipe.fast_math,
        "own_passes": recipe.has_own_passes,
        "built_with": fingerprint(),
    }
    positions = Positions()
    sections = {
        "manifest": to_json(manifest),
        "script": to_utf8(recipe.program.script()),
        "program": to_json(flatten(recipe.program, positions)),
    }
    body = pack(sections | artefact.to_sections(positions))
    return _HEAD.pack(MAGIC, FORMAT, len(body), hashlib.sha256(body).digest()) + body


def file_name(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise TirError(f"expected the path of a file, but got {path!r:.80}")
    return name


def checked_body(data: bytes, what: str) -> bytes:
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise TirError(
            f"{what} is {'not a tir module' if data else 'empty'}", hint="tir.load reads what module.export writes"
        )
    if len(data) < _HEAD.size:
        raise TirError(f"{what} is truncated: it ends within its header", hint=EXPORT_AGAIN)
    (_, version, size, checksum), body = _HEAD.unpack_from(data), data[_HEAD.size :]
    if version != FORMAT:
        raise TirError(f"{what} has format {version}, and this tir reads format {FORMAT}", hint="upgrade tir")
    if len(body) < size:
        raise TirError(f"{what} is truncated: it has {len(data):,} of {_HEAD.size + size:,} bytes", hint=EXPORT_AGAIN)
    if len(body) != size or hashlib.sha256(body).digest() != checksum:
        raise TirError(f"{what} is damaged: its checksum does not match", hint=EXPORT_AGAIN)
    return body
