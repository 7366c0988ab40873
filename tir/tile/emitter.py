"""TileLang's helper for writing a GEMM from `ldmatrix` and `mma.sync`, on tiles of 16 x 16 for each warp."""

from typing import Any

from tir.errors import TirError
from tir.ir import Buffer, Expr
from tir.ir.target import WARP_SIZE
from tir.script import namespace as T
from tir.script.language.types import dtype_of

_SIDE = 16
_K_BYTES = 32
_OUTPUTS = _SIDE * _SIDE // WARP_SIZE  # Of one tile, in each lane.


class TensorCoreIntrinEmitter:
    """Warps are numbered down the block's tile first. Each keeps its operands and its accumulator in local buffers."""

    def __init__(
        self, a_dtype: Any = "float16", b_dtype: Any = "float16", accum_dtype: Any = "float16",
        a_transposed: bool = False, b_transposed: bool = False, block_row_warps: int = 2, block_col_warps: int = 2,
        warp_row_tiles: int = 16, warp_col_tiles: int = 16, chunk: int = 16, reduce_k: int = 1,
        num_elems_per_byte: int = 1, is_m_first: bool | None = False,
    ) -> None:  # fmt: skip
        if reduce_k != 1 or num_elems_per_byte != 1 or is_m_first:
            raise TirError("the emitter takes only the defaults of `reduce_k`, `num_elems_per_byte` and `is_m_first`")
        operand = dtype_of(a_dtype)
        if operand.bits != 16 and (a_transposed or not b_transposed):
            raise TirError(f"ldmatrix cannot transpose {operand}", hint="store A as (M, K), and B as (N, K)")
        self.a_transposed, self.b_transposed, self.chunk = a_transposed, b_transposed, chunk
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_rows, self.warp_cols = warp_row_tiles // _SIDE, warp_col_tiles // _SIDE
        self.threads = WARP_SIZE * block_row_warps * block_col_warps
        self.micro_size_x = self.micro_size_y = _SIDE
        self.micro_size_k = _K_BYTES * 8 // operand.bits
        self.local_size_a = self.local_size_b = _SIDE * self.micro_size_k // WARP_SIZE
        self.local_size_out = _OUTPUTS
        self._form = f"m16n8k{self.micro_size_k}" + ".tf32" * (operand == "float32")

    def _position(self) -> tuple[Expr, Expr, Expr]:
        """The lane, and the first row and column of tiles that its warp has."""
        thread = T.get_thread_binding()
        warp = thread // WARP_SIZE
        row, column = warp % self.block_row_warps, warp // self.block_row_warps % self.block_col_warps
        return thread % WARP_SIZE, row * self.warp_rows, column * self.warp_cols

    def _load(self, local: Any, shared: Buffer, row: Expr, half: Expr, ki: Any, is_k_major: bool) -> None:
        """Each lane names the row and the half of k that it has in one of the four 8 x 8 matrices."""
        k = ki * self.micro_size_k + half * (self.micro_size_k // 2)
        source = shared[row, k] if is_k_major else shared[k + row % 8, row // 8 * 8]
        T.evaluate(T.ldmatrix(local, source, 4, not is_k_major))

    def ldmatrix_a(self, A_local: Buffer, A_shared: Buffer, ki: Any) -> None:
        lane, first, _ = self._position()
        with T.unroll(self.warp_rows) as i:
            row = (first + i) * _SIDE + lane % 16
            self._load(A_local[i * self.local_size_a], A_shared, row, lane // 16, ki, not self.a_transposed)

    def ldmatrix_b(self, B_local: Buffer, B_shared: Buffer, ki: Any) -> None:
        lane, _, first = self._position()
        with T.unroll(self.warp_cols) as j:
            row = (first + j) * _SIDE + lane // 16 * 8 + lane % 8
            self._load(B_local[j * self.local_size_b], B_shared, row, lane // 8 % 2, ki, self.b_transposed)

    def mma(self, A_local: Buffer, B_local: Buffer, C_local: Buffer) -> None:
        with T.unroll(self.warp_rows) as i, T.unroll(self.warp_cols * 2) as j:
            accumulator = C_local[i * self.warp_cols * _OUTPUTS + j * (_OUTPUTS // 2)]
            a, b = A_local[i * self.local_size_a], B_local[j * (self.local_size_b // 2)]
            T.evaluate(T.mma(accumulator, a, b, self._form))

    def stmatrix(self, C_local: Buffer, C_buf: Buffer, pid_m: Any = 0, pid_n: Any = 0) -> None:
        """To a matrix, at the block (`pid_m`, `pid_n`), or to four axes: the tile's place, and that within the tile."""
        lane, first_row, first_column = self._position()
        with T.unroll(self.warp_rows) as i, T.unroll(self.warp_cols) as j, T.unroll(_OUTPUTS) as e:
            tile_row = pid_m * self.block_row_warps * self.warp_rows + first_row + i
            tile_column = pid_n * self.block_col_warps * self.warp_cols + first_column + j
            row, column = lane // 4 + e // 2 % 2 * 8, e // 4 * 8 + lane % 4 * 2 + e % 2
            flat = [tile_row * _SIDE + row, tile_column * _SIDE + column]
            place = flat if len(C_buf.shape) == 2 else [tile_row, tile_column, row, column]
            T.buffer_store(C_buf, C_local[(i * self.warp_cols + j) * _OUTPUTS + e], place)
