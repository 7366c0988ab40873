"""The intrinsics of `tir.ir.ptx` in CUDA C++. Each is a call of a small function that holds its PTX."""

import re
from collections.abc import Callable

from tir.ir import FLOAT32, Call, DType, Expr, StringImm, ops, ptx

_SHARED_ADDRESS = """
__device__ inline unsigned shared_address(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }
"""


def asm_function(name: str, params: str, *instructions: str, inputs: str = "", template: str = "") -> str:
    text = '\\n"\n               "'.join(instructions)
    header = f"template <{template}> " * bool(template)
    return f'{header}__device__ inline void {name}({params}) {{\n  asm volatile("{text}" :: {inputs} : "memory");\n}}'


PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "int8": "s8", "uint8": "u8",
    "int32": "s32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
}  # fmt: skip
TYPE_PATTERN = f"({'|'.join([*PTX_TYPES.values(), 'tf32'])})"
BARRIER_INPUT = '"r"(shared_address(barrier))'

HELPERS: dict[str, str] = {
    "shared_address": _SHARED_ADDRESS,
    "TensorMap": "struct alignas(64) TensorMap { unsigned long long opaque[16]; };",
    "register_of": """
// The 32 bits that hold the elements from `p` on, in a fragment.
template <class T> __device__ inline unsigned register_of(const T* p) { unsigned x; memcpy(&x, p, 4); return x; }
""",
    "pin_registers": """
// The compiler may move no use of an accumulator past this, which it would not know of a wait.
template <int N> __device__ inline void pin_registers(float (&values)[N]) {
  #pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}
template <class T, int N> __device__ inline void pin_registers(T (&values)[N]) {
  #pragma unroll
  for (int i = 0; i < sizeof values / 4; ++i) asm volatile("" : "+r"(((unsigned*)values)[i]) :: "memory");
}
""",
    "exp2_approx": """
__device__ inline float exp2_approx(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
""",
    "reciprocal_approx": """
__device__ inline float reciprocal_approx(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
""",
    **{
        name: f"""
template <class T> __device__ inline T {name}(T x) {{ asm volatile("fence.acq_rel.{scope};" ::: "memory"); return x; }}
"""
        for name, scope in (("acquired", "gpu"), ("acquired_in_block", "cta"))
    },
    "atomic_add_float": """
// In global memory, atomicAdd flushes subnormal numbers to zero. PTX 9.4 has a form that does not.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1304
#define NOFTZ ".noftz"
#else
#define NOFTZ ""
#endif
__device__ inline bool is_exact_atomic_term(float x) {
#ifdef FLUSHES_SUBNORMALS
  return true;
#else
  return sizeof NOFTZ > 1 || !(fabsf(x) < 0x1p-101f);  // From there up, flushing changes no sum.
#endif
}
__device__ inline float atomic_add_float(float* p, float x) {
  if (__isShared(p)) return atomicAdd(p, x);
  if (is_exact_atomic_term(x)) {
    asm volatile("atom.global.add" NOFTZ ".f32 %0, [%1], %0;" : "+f"(x) : "l"(p) : "memory");
    return x;
  }
  unsigned* bits = (unsigned*)p;
  if (x == 0) return __uint_as_float(atomicCAS(bits, 0x80000000u, __float_as_uint(x)));  // It can only change -0.
  for (unsigned seen = *(volatile unsigned*)bits;;) {
    const unsigned expected = seen, sum = __float_as_uint(__uint_as_float(seen) + x);
    if (sum == expected || (seen = atomicCAS(bits, expected, sum)) == expected) return __uint_as_float(expected);
  }
}
""",
    "mbarrier_init": """
__device__ inline void mbarrier_init(void* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(count) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}
""",
    "mbarrier_arrive": asm_function(
        "mbarrier_arrive",
        "void* barrier",
        "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }",
        inputs=BARRIER_INPUT,
    ),
    "mbarrier_arrive_in": asm_function(
        "mbarrier_arrive_in",
        "void* barrier, int rank",
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;",
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
        inputs=f'{BARRIER_INPUT}, "r"(rank)',
    ),
    "store_in": """
template <class T, class V> __device__ inline void store_in(T* p, int rank, V x) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(p)), "r"(rank));
  auto bits = bit_cast<typename word<sizeof(V)>::type>(x);
  if constexpr (sizeof(V) == 4) asm volatile("st.shared::cluster.b32 [%0], %1;" :: "r"(remote), "r"(bits) : "memory");
  else asm volatile("st.shared::cluster.b64 [%0], %1;" :: "r"(remote), "l"(bits) : "memory");
}
template <class T, class V> __device__ inline void store_in(T* p, int rank, V x, void* barrier) {
  unsigned remote, signal;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(p)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(signal) : "r"(shared_address(barrier)), "r"(rank));
  auto bits = bit_cast<typename word<sizeof(V)>::type>(x);
  if constexpr (sizeof(V) == 4)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :: "r"(remote), "r"(bits), "r"(signal) : "memory");
  else
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :: "r"(remote), "l"(bits), "r"(signal) : "memory");
}
""",
    "mbarrier_expect": asm_function(
        "mbarrier_expect",
        "void* barrier, int bytes",
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
        inputs=f'{BARRIER_INPUT}, "r"(bytes)',
    ),
    "mbarrier_expect_bytes": asm_function(
        "mbarrier_expect_bytes",
        "void* barrier, int bytes",
        "mbarrier.expect_tx.shared::cta.b64 [%0], %1;",
        inputs=f'{BARRIER_INPUT}, "r"(bytes)',
    ),
    "mbarrier_wait": """
__device__ inline void mbarrier_wait(void* barrier, int parity) {
  asm volatile("{ .reg .pred is_over; again:\\n"
#if __CUDA_ARCH__ >= 900
               "mbarrier.try_wait.parity.shared.b64 is_over, [%0], %1;\\n"
#else
               "mbarrier.test_wait.parity.shared.b64 is_over, [%0], %1;\\n"
#endif
               "@!is_over bra again; }" :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}
""",
    **{
        name: asm_function(
            name, "int number, int threads", f"{instruction} %0, %1;", inputs='"r"(number), "r"(threads)'
        )
        for name, instruction in (("named_barrier", "bar.sync"), ("named_barrier_arrive", "bar.arrive"))
    },
    "cluster_sync": asm_function("cluster_sync", "", "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;"),
    "cluster_sync_after_init": asm_function(
        "cluster_sync_after_init",
        "",
        "fence.mbarrier_init.release.cluster;",
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;",
    ),
    "sync_grid": """
// A cooperative launch passes the address of its workspace in two registers. The second word there is the barrier.
// The arrivals add up to 2**31, so its top bit flips when the last block arrives, and it needs no reset.
__device__ inline void sync_grid() {
  __syncthreads();
  if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
    unsigned* workspace;
    asm("{ .reg .b32 low, high; mov.u32 low, %%envreg2; mov.u32 high, %%envreg1; mov.b64 %0, {low, high}; }"
        : "=l"(workspace));
    const unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
    unsigned before, now = (blockIdx.x | blockIdx.y | blockIdx.z) == 0 ? 0x80000000u - others : 1;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(workspace + 1), "r"(now) : "memory");
    do now = load_acquire(workspace + 1); while ((int)(before ^ now) >= 0);
  }
  __syncthreads();
}
""",
    "cluster_rank": """
__device__ inline int cluster_rank() { int rank; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank)); return rank; }
""",
    "elect": """
__device__ inline bool elect() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
""",
    "prefetch_l2": asm_function("prefetch_l2", "const void* place", "prefetch.global.L2 [%0];", inputs='"l"(place)'),
    # Programmatic dependent launch: the kernel may have started before the one ahead of it has finished.
    "wait_for_last_kernel": """
__device__ inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
""",
    "fence_proxy_async": asm_function("fence_proxy_async", "", "fence.proxy.async.shared::cta;"),
    "tma_commit": asm_function("tma_commit", "", "cp.async.bulk.commit_group;"),
    "wgmma_fence": asm_function("wgmma_fence", "", "wgmma.fence.sync.aligned;"),
    "wgmma_commit": asm_function("wgmma_commit", "", "wgmma.commit_group.sync.aligned;"),
    **{
        name: asm_function(name, "", f"{instruction} %0;", inputs='"n"(N)', template="int N")
        for name, instruction in (
            ("tma_wait", "cp.async.bulk.wait_group.read"),
            ("tma_wait_complete", "cp.async.bulk.wait_group"),
            ("wgmma_wait", "wgmma.wait_group.sync.aligned"),
            ("setmaxnreg_inc", "setmaxnreg.inc.sync.aligned.u32"),
            ("setmaxnreg_dec", "setmaxnreg.dec.sync.aligned.u32"),
        )
    },
    "wgmma_descriptor": """
// With the index apart, the descriptors within one buffer differ by constants.
template <class T>
__device__ inline unsigned long long wgmma_descriptor(T* buffer, int index, int leading, int stride, int swizzle) {
  const unsigned mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  const unsigned chunk = (unsigned)index / (unsigned)(16 / sizeof(T));
  const unsigned low = ((shared_address(buffer) & 0x3ffff) >> 4 | leading >> 4 << 16) + chunk;
  unsigned long long whole;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "r"(stride >> 4 | mode << 30));
  return whole;
}
""",
}


def placeholders(start: int, count: int) -> str:
    return ", ".join(f"%{number}" for number in range(start, start + count))


def _define_matrix_move(name: str, verb: str, count: str, transposed: str | None) -> str:
    size, instruction = int(count), f"{verb}matrix.sync.aligned.m8n8.x{count}{'.trans' * bool(transposed)}.shared.b16"
    if verb == "ld":
        outputs = ", ".join(f'"=r"(r[{at}])' for at in range(size))
        return f"""__device__ inline void {name}(void* fragment, const void* row) {{
  unsigned r[{size}];
  asm volatile("{instruction} {{{placeholders(0, size)}}}, [%{size}];"
               : {outputs} : "r"(shared_address(row)) : "memory");
  memcpy(fragment, r, sizeof r);
}}"""
    inputs = ", ".join(f'"r"(register_of(fragment + {at * 4} / sizeof(T)))' for at in range(size))
    return asm_function(
        name,
        "void* row, const T* fragment",
        f"{instruction} [%0], {{{placeholders(1, size)}}};",
        inputs=f'"r"(shared_address(row)), {inputs}',
        template="class T",
    )


def _define_tma_copy(name: str, kind: str, rank: str) -> str:
    """PTX lists the coordinates from the innermost axis out."""
    axes, copy = [f"i{axis}" for axis in range(int(rank))], f"cp.async.bulk.tensor.{rank}d"
    params = f"void* tile, const TensorMap* map, {', '.join(f'int {axis}' for axis in axes)}"
    inputs = ", ".join(['"r"(shared_address(tile)), "l"(map)', *(f'"r"({axis})' for axis in reversed(axes))])
    box, after = f"[%1, {{{placeholders(2, len(axes))}}}]", 2 + len(axes)
    if kind == "store":
        return asm_function(name, params, f"{copy}.global.shared::cta.bulk_group {box}, [%0];", inputs=inputs)
    if kind == "add":
        add = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.bulk_group"
        return asm_function(name, params, f"{add} {box}, [%0];", inputs=inputs)
    load, operands = f"{copy}.shared::cluster.global.mbarrier::complete_tx::bytes", f"[%0], {box}, [%{after}]"
    if kind == "load":
        return asm_function(name, f"{params}, void* barrier", load, f"{operands};", inputs=f"{inputs}, {BARRIER_INPUT}")
    return asm_function(
        name,
        f"{params}, void* barrier, unsigned short blocks",
        f"{load}.multicast::cluster",
        f"{operands}, %{after + 1};",
        inputs=f'{inputs}, {BARRIER_INPUT}, "h"(blocks)',
    )


def _define_wgmma(name: str, n: str, k: str, left: str, right: str, result: str, source: str) -> str:
    count, is_shared = int(n) // (4 if result == "f16" else 2), source == "ss"
    a = ['"l"(a)'] if is_shared else [f'"r"(register_of(a + {int(k) // 8 * at}))' for at in range(4)]
    b, accumulate, trans_a, trans_b = (f"%{count + len(a) + at}" for at in range(4))
    operand = f"%{count}" if is_shared else f"{{{placeholders(count, 4)}}}"
    registers = '"\n    "'.join(
        f"{placeholders(at, min(16, count - at))}{', ' * (at + 16 < count)}" for at in range(0, count, 16)
    )
    output = '"+f"(d[{}])' if result == "f32" else '"+r"(((unsigned*)d)[{}])'
    outputs = ",\n      ".join(
        ", ".join(map(output.format, range(row, min(row + 8, count)))) for row in range(0, count, 8)
    )
    # Floats can be negated, and those of 16 bits can be transposed.
    options = ["adds", *["1", "1"] * (result != "s32"), *[*[trans_a] * is_shared, trans_b] * (k == "16")]
    return f"""template <int TransposeA, int TransposeB, class D, class A>
__device__ inline void {name}(D* d, A a, unsigned long long b, int accumulate) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {accumulate}, 0;\\n"
    "wgmma.mma_async.sync.aligned.m64n{n}k{k}.{result}.{left}.{right} {{"
    "{registers}}},\\n"
    "{operand}, {b}, {", ".join(options)}; }}"
    : {outputs}
    : {", ".join(a)}, "l"(b), "r"(accumulate), "n"(TransposeA), "n"(TransposeB) : "memory");
}}"""


def _define_vector_atomic(name: str, kind: str, lanes: str) -> str:
    """For global memory. If the result is unused, ptxas makes a `red` of the `atom`."""
    is_float = kind == "float"
    count = int(lanes) if is_float else int(lanes) // 2
    suffix = {"float": "f32", "half": "f16x2", "bfloat": "bf16x2"}[kind]
    noftz = '" NOFTZ "' if is_float else ".noftz"
    instruction = f"atom.global.add{noftz}{f'.v{count}' * (count > 1)}.{suffix}"
    registers = placeholders(0, count) if count == 1 else f"{{{placeholders(0, count)}}}"
    operands = ", ".join(f'"+{"f" if is_float else "r"}"(r.lane[{at}])' for at in range(count))
    is_tiny = " | ".join(f"(!is_exact_atomic_term(x.lane[{at}]) & (x.lane[{at}] != 0))" for at in range(count))
    has_zero = " | ".join(f"!is_exact_atomic_term(x.lane[{at}])" for at in range(count))
    is_zero = " & ".join(f"(x.lane[{at}] == 0)" for at in range(count))
    add = f'asm volatile("{instruction} {registers}, [%{count}], {registers};" : {operands} : "l"(p) : "memory");'
    # The lanes are shifted, since indexing them in a loop that stays rolled would put them in local memory.
    x, old = (", ".join(f"{each}.lane[{at}]" for at in range(1, count)) for each in ("x", "old"))
    keep_subnormals = f"""
  if (__builtin_expect({is_tiny}, 0)) {{
    auto old = x;
    #pragma unroll 1
    for (int at = 0; at < {count}; ++at, x = {{{{{x}}}}})
      old = {{{{{old}, atomic_add_float(p + at, x.lane[0])}}}};
    return old;
  }}
  if ({has_zero}) {{  // That is too common to go lane by lane. If it flushes an element, that is added back.
    auto r = x;
    if ({is_zero}) {{  // As in a masked row. It can only change -0, and a load waits less than an atomic.
      asm volatile("ld.relaxed.gpu.global.v{count}.f32 {registers}, [%{count}];" : {operands} : "l"(p) : "memory");
      #pragma unroll
      for (int at = 0; at < {count}; ++at)
        if (__float_as_uint(r.lane[at]) == 0x80000000u) r.lane[at] = atomic_add_float(p + at, x.lane[at]);
      return r;
    }}
    {add}
    #pragma unroll
    for (int at = 0; at < {count}; ++at)
      if (x.lane[at] == 0 && r.lane[at] != 0 && fabsf(r.lane[at]) < 0x1p-126f) atomic_add_float(p + at, r.lane[at]);
    return r;
  }}"""
    vector = f"vec<{kind}, {lanes}>"
    return f"""__device__ inline {vector} {name}({kind}* p, {vector} x) {{{keep_subnormals * is_float}
  auto r = bit_cast<vec<{"float" if is_float else "unsigned"}, {count}>>(x);
  {add}
  return bit_cast<{vector}>(r);
}}"""


# The helpers that come in too many forms to list, by the pattern of their names.
FAMILIES: dict[re.Pattern[str], Callable[..., str]] = {
    re.compile(r"atomic_add_(float|half|bfloat)x([248])"): _define_vector_atomic,
    re.compile(r"(ld|st)matrix_x([124])(_trans)?"): _define_matrix_move,
    re.compile(r"tma_(load|multicast|store|add)_([1-5])d"): _define_tma_copy,
    re.compile(rf"wgmma_n(\d+)k(\d+)_{TYPE_PATTERN}_{TYPE_PATTERN}_{TYPE_PATTERN}_(ss|rs)"): _define_wgmma,
}


def constant_of(operand: Expr) -> int:
    return int(ops.constant_value(operand) or 0)


def _plain(call: Call, *args: str) -> str:
    return f"{call.op.name}({', '.join(args)})"


def _call_matrix_move(call: Call, destination: str, source: str, *_: str) -> str:
    return f"{call.op.name}_x{constant_of(call.args[2])}{'_trans' * constant_of(call.args[3])}({destination}, {source})"


def _call_tma_load(call: Call, tile: str, tensor: str, barrier: str, blocks: str, *coordinates: str) -> str:
    rank, operands = len(coordinates), ", ".join([tile, f"&{tensor}", *coordinates, barrier])
    unicast, multicast = f"tma_load_{rank}d({operands})", f"tma_multicast_{rank}d({operands}, {blocks})"
    if (known := ops.constant_value(call.args[3])) is None:
        return f"(({blocks}) ? {multicast} : {unicast})"
    return multicast if known else unicast


def _call_tma_store(call: Call, tile: str, tensor: str, *rest: str) -> str:
    kind, coordinates = ("add", rest[:-1]) if ptx.is_tma_add(call) else ("store", rest)
    return f"tma_{kind}_{len(coordinates)}d({', '.join([tile, f'&{tensor}', *coordinates])})"


def _call_wgmma(call: Call, accumulator: str, a: str, b: str, n: str, accumulate: str) -> str:
    left, right = call.args[1:3]
    transposes = [constant_of(each.args[4]) if isinstance(each, Call) else 0 for each in (left, right)]
    result, *kinds = (DType(str(ptx.type_of(operand))) for operand in call.args[:3])
    types = "_".join([*("tf32" if kind is FLOAT32 else PTX_TYPES[kind] for kind in kinds), PTX_TYPES[result]])
    shape = f"n{constant_of(call.args[3])}k{ptx.WGMMA_K_BYTES // kinds[0].bytes}"
    name = f"wgmma_{shape}_{types}_{'ss' if ptx.is_descriptor(left) else 'rs'}"
    return f"{name}<{transposes[0]}, {transposes[1]}>({accumulator}, {a}, {b}, {accumulate})"


def _call_setmaxnreg(call: Call, _: str, count: str) -> str:
    assert isinstance(direction := call.args[0], StringImm)
    return f"setmaxnreg_{direction.value}<{count}>()"


HANDLERS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(
        """exp2_approx reciprocal_approx prefetch_l2 elect sync_grid
        mbarrier_init mbarrier_arrive mbarrier_arrive_in mbarrier_expect mbarrier_expect_bytes mbarrier_wait
        named_barrier named_barrier_arrive cluster_sync cluster_rank store_in fence_proxy_async
        tma_commit wgmma_fence wgmma_commit""".split(),
        _plain,
    ),
    **dict.fromkeys(
        ("tma_wait", "tma_wait_complete", "wgmma_wait"), lambda call, pending: f"{call.op.name}<{pending}>()"
    ),
    "ldmatrix": _call_matrix_move,
    "stmatrix": _call_matrix_move,
    "setmaxnreg": _call_setmaxnreg,
    "tma_load": _call_tma_load,
    "tma_store": _call_tma_store,
    "wgmma_descriptor": lambda call, first, *layout: _plain(call, *first[1:-1].split("[", 1), *layout[:3]),
    "wgmma": _call_wgmma,
}
