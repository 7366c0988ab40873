"""The workloads as unscheduled functions. A size is a number, or a variable for a symbolic build."""

import math

from tir.script import T


def add(n, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((n,), dtype), B: T.Buffer((n,), dtype), Out: T.Buffer((n,), dtype)):
        for i in range(n):
            with T.block("add"):
                v = T.axis.spatial(n, i)
                Out[v] = A[v] + B[v]

    return main


def bias_gelu(m, n, dtype="float16"):
    @T.prim_func
    def main(X: T.Buffer((m, n), dtype), Bias: T.Buffer((n,), dtype), Out: T.Buffer((m, n), dtype)):
        Y = T.alloc_buffer((m, n), "float32")
        for i, j in T.grid(m, n):
            with T.block("bias"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = T.Cast("float32", X[vi, vj]) + T.Cast("float32", Bias[vj])
        for i, j in T.grid(m, n):
            with T.block("gelu"):
                vi, vj = T.axis.remap("SS", [i, j])
                y = Y[vi, vj]
                Out[vi, vj] = 0.5 * y * (1 + T.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))

    return main


def softmax(m, n, dtype="float16"):
    @T.prim_func
    def main(X: T.Buffer((m, n), dtype), Out: T.Buffer((m, n), dtype)):
        Max = T.alloc_buffer((m,), "float32")
        Exp = T.alloc_buffer((m, n), "float32")
        Sum = T.alloc_buffer((m,), "float32")
        for i, k in T.grid(m, n):
            with T.block("max"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Max[vi] = T.min_value("float32")
                Max[vi] = T.max(Max[vi], T.Cast("float32", X[vi, vk]))
        for i, j in T.grid(m, n):
            with T.block("exp"):
                vi, vj = T.axis.remap("SS", [i, j])
                Exp[vi, vj] = T.exp(T.Cast("float32", X[vi, vj]) - Max[vi])
        for i, k in T.grid(m, n):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Sum[vi] = 0
                Sum[vi] += Exp[vi, vk]
        for i, j in T.grid(m, n):
            with T.block("divide"):
                vi, vj = T.axis.remap("SS", [i, j])
                Out[vi, vj] = Exp[vi, vj] / Sum[vi]

    return main


def layer_norm(m, n, dtype="float16"):
    @T.prim_func
    def main(
        X: T.Buffer((m, n), dtype), W: T.Buffer((n,), dtype), B: T.Buffer((n,), dtype), Out: T.Buffer((m, n), dtype)
    ):
        Sum = T.alloc_buffer((m,), "float32")
        Centred = T.alloc_buffer((m, n), "float32")
        Squares = T.alloc_buffer((m,), "float32")
        for i, k in T.grid(m, n):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Sum[vi] = 0
                Sum[vi] += T.Cast("float32", X[vi, vk])
        for i, j in T.grid(m, n):
            with T.block("centre"):
                vi, vj = T.axis.remap("SS", [i, j])
                Centred[vi, vj] = T.Cast("float32", X[vi, vj]) - Sum[vi] / T.Cast("float32", n)
        for i, k in T.grid(m, n):
            with T.block("squares"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Squares[vi] = 0
                Squares[vi] += Centred[vi, vk] * Centred[vi, vk]
        for i, j in T.grid(m, n):
            with T.block("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                scale = T.rsqrt(Squares[vi] / T.Cast("float32", n) + 1e-5)
                Out[vi, vj] = Centred[vi, vj] * scale * T.Cast("float32", W[vj]) + T.Cast("float32", B[vj])

    return main


def rms_norm(m, n, dtype="float16"):
    @T.prim_func
    def main(X: T.Buffer((m, n), dtype), W: T.Buffer((n,), dtype), Out: T.Buffer((m, n), dtype)):
        Squares = T.alloc_buffer((m,), "float32")
        for i, k in T.grid(m, n):
            with T.block("squares"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Squares[vi] = 0
                Squares[vi] += T.Cast("float32", X[vi, vk]) * T.Cast("float32", X[vi, vk])
        for i, j in T.grid(m, n):
            with T.block("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                scale = T.rsqrt(Squares[vi] / T.Cast("float32", n) + 1e-5)
                Out[vi, vj] = T.Cast("float32", X[vi, vj]) * scale * T.Cast("float32", W[vj])

    return main


def transpose(m, n, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((m, n), dtype), Out: T.Buffer((n, m), dtype)):
        for i, j in T.grid(n, m):
            with T.block("transpose"):
                vi, vj = T.axis.remap("SS", [i, j])
                Out[vi, vj] = A[vj, vi]

    return main


def row_sum(m, n, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((m, n), dtype), Out: T.Buffer((m,), dtype)):
        Sum = T.alloc_buffer((m,), "float32")
        for i, k in T.grid(m, n):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Sum[vi] = 0
                Sum[vi] += T.Cast("float32", A[vi, vk])
        for i in range(m):
            with T.block("round"):
                vi = T.axis.spatial(m, i)
                Out[vi] = Sum[vi]

    return main


def column_sum(m, n, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((m, n), dtype), Out: T.Buffer((n,), dtype)):
        Sum = T.alloc_buffer((n,), "float32")
        for j, k in T.grid(n, m):
            with T.block("sum"):
                vj, vk = T.axis.remap("SR", [j, k])
                with T.init():
                    Sum[vj] = 0
                Sum[vj] += T.Cast("float32", A[vk, vj])
        for i in range(n):
            with T.block("round"):
                vi = T.axis.spatial(n, i)
                Out[vi] = Sum[vi]

    return main


def full_sum(n, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((n,), dtype), Out: T.Buffer((), dtype)):
        for k in range(n):
            with T.block("sum"):
                vk = T.axis.reduce(n, k)
                with T.init():
                    Out[()] = 0
                Out[()] += A[vk]

    return main


def gemv(m, n, dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((m, n), dtype), X: T.Buffer((n,), dtype), Out: T.Buffer((m,), dtype)):
        Sum = T.alloc_buffer((m,), "float32")
        for i, k in T.grid(m, n):
            with T.block("dot"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Sum[vi] = 0
                Sum[vi] += T.Cast("float32", A[vi, vk]) * T.Cast("float32", X[vk])
        for i in range(m):
            with T.block("round"):
                vi = T.axis.spatial(m, i)
                Out[vi] = Sum[vi]

    return main


def matmul(m, n, k, dtype="float32"):
    @T.prim_func
    def main(A: T.Buffer((m, k), dtype), B: T.Buffer((k, n), dtype), Out: T.Buffer((m, n), dtype)):
        for i, j, r in T.grid(m, n, k):
            with T.block("matmul"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    Out[vi, vj] = 0
                Out[vi, vj] += A[vi, vr] * B[vr, vj]

    return main


def linear(m, n, k, dtype="bfloat16"):
    @T.prim_func
    def main(A: T.Buffer((m, k), dtype), B: T.Buffer((n, k), dtype), Out: T.Buffer((m, n), dtype)):
        Sum = T.alloc_buffer((m, n), "float32")
        for i, j, r in T.grid(m, n, k):
            with T.block("matmul"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    Sum[vi, vj] = 0
                Sum[vi, vj] += T.Cast("float32", A[vi, vr]) * T.Cast("float32", B[vj, vr])
        for i, j in T.grid(m, n):
            Out[i, j] = Sum[i, j]

    return main


def linear_gelu(m, n, k, dtype="bfloat16"):
    @T.prim_func
    def main(
        A: T.Buffer((m, k), dtype),
        B: T.Buffer((n, k), dtype),
        Bias: T.Buffer((n,), dtype),
        Out: T.Buffer((m, n), dtype),
    ):
        for i, j in T.grid(m, n):
            y = T.Cast("float32", Bias[j])
            for r in range(k):
                y += T.Cast("float32", A[i, r]) * T.Cast("float32", B[j, r])
            Out[i, j] = 0.5 * y * (1 + T.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))

    return main
