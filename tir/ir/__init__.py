"""The intermediate representation. `__all__` is public, and the other names here are for the compiler's own use.

The files import in one order: dtype, node, meaning, intrinsics, expr, buffer, stmt and function define the IR; ops,
math_ops and indexing build it; tiles adds the tile operations; traversal, printer and serialization go through it; and
methods joins all to the nodes.
"""

from tir.ir import checks as checks
from tir.ir import math_ops as math_ops
from tir.ir import methods as methods
from tir.ir import mma as mma
from tir.ir import philox as philox
from tir.ir import ptx as ptx
from tir.ir import tiles as tiles
from tir.ir.buffer import AddressOf, Buffer, BufferLoad, BufferRegion, Range, new_buffer
from tir.ir.dtype import (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HANDLE, INT32, INT64, UINT8, UINT32, UINT64, VOID, DType,
)  # fmt: skip
from tir.ir.equality import assert_structural_equal, structural_equal
from tir.ir.expr import (
    EQ, GE, GT, LE, LT, NE, Add, And, Binary, Broadcast, Call, Cast, Choice, Compare, Conditional, Div, Division, Expr,
    FloatImm, FloorDiv, FloorMod, FunctionCall, IntImm, Let, Max, Min, Mod, Mul, Not, Or, Ramp, Select, Shuffle,
    StringImm, Sub, Var,
)  # fmt: skip
from tir.ir.function import IRModule, PrimFunc
from tir.ir.node import Node
from tir.ir.stmt import (
    Allocate, AllReduce, Assert, Attr, AxisKind, Bind, Block, BlockAxis, Break, BufferStore,
    CheckArgument, Constant, Continue, DeclBuffer, DeviceRegion, Evaluate, For, ForKind, If, Jump, LaunchKernel,
    LaunchThread, MatchBuffer, Reducer, Return, Seq, Stmt, Storage, ThreadAxis, While, allocate, seq,
)  # fmt: skip
from tir.ir.stmt import BLOCK_AXES as BLOCK_AXES
from tir.ir.stmt import GRID_AXES as GRID_AXES
from tir.ir.stmt import serial_loop as serial_loop
from tir.ir.target import Target
from tir.ir.traversal import Rewriter, Visitor, rewrite, substitute, walk, with_fresh_symbols
from tir.ir.traversal import ScopeVisitor as ScopeVisitor
from tir.ir.traversal import Symbol as Symbol

__all__ = [
    "BFLOAT16", "BOOL", "EQ", "FLOAT16", "FLOAT32", "FLOAT64", "GE", "GT", "HANDLE", "INT32", "INT64", "LE", "LT", "NE",
    "UINT8", "UINT32", "UINT64", "VOID", "Add", "AddressOf", "AllReduce", "Allocate", "And", "Assert", "Attr",
    "AxisKind", "Binary", "Bind", "Block", "BlockAxis", "Break", "Broadcast", "Buffer", "BufferLoad", "BufferRegion",
    "BufferStore", "Call", "Cast", "CheckArgument", "Choice", "Compare", "Conditional", "Constant", "Continue", "DType",
    "DeclBuffer", "DeviceRegion", "Div", "Division", "Evaluate", "Expr", "FloatImm", "FloorDiv", "FloorMod", "For",
    "ForKind", "FunctionCall", "IRModule", "If", "IntImm", "Jump", "LaunchKernel", "LaunchThread", "Let", "MatchBuffer",
    "Max", "Min", "Mod", "Mul", "Node", "Not", "Or", "PrimFunc", "Ramp", "Range", "Reducer", "Return", "Rewriter",
    "Select", "Seq", "Shuffle", "Stmt", "Storage", "StringImm", "Sub", "Target", "ThreadAxis", "Var", "Visitor",
    "While", "allocate", "assert_structural_equal", "new_buffer", "rewrite", "seq", "structural_equal", "substitute",
    "walk", "with_fresh_symbols",
]  # fmt: skip
