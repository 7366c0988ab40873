"""The small device functions that generated code may use. A module carries only those that it does use.

There are no CUDA headers here: NVRTC comes without them, and compiles faster without them.
"""

import re

from tir.codegen.cuda import mma, narrow, ptx

HELPERS: dict[str, str] = {
    "bit_cast": """
template <class To, class From> __device__ inline To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
""",
    "word": """
template <int Bytes> struct word;
template <> struct word<1> { using type = unsigned char; };
template <> struct word<2> { using type = unsigned short; };
template <> struct word<4> { using type = unsigned; };
template <> struct word<8> { using type = unsigned long long; };
template <> struct word<16> { using type = uint4; };
""",
    "bundle": """
template <int Bytes> struct bundle : word<Bytes> {};
template <> struct bundle<8> { using type = uint2; };  // As one integer, it would be put together byte by byte.
""",
    "vec": """
template <class T, int N> struct vec { T lane[N]; };
""",
    **narrow.HELPERS,
    "load_vector": """
// One instruction of up to 16 bytes. The address is aligned to that size.
template <int N, class T> __device__ inline vec<T, N> load_vector(const T* p) {
  return bit_cast<vec<T, N>>(*(const typename bundle<N * sizeof(T)>::type*)p);
}
""",
    "load_once": """
// The same for data that nothing writes meanwhile, and that is the first to leave the caches.
template <int N, class T> __device__ inline vec<T, N> load_once(const T* p) {
  typename word<N * sizeof(T)>::type x;
  if constexpr (sizeof x == 16)
    asm("ld.global.cs.nc.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(p));
  else if constexpr (sizeof x == 8) asm("ld.global.cs.nc.b64 %0, [%1];" : "=l"(x) : "l"(p));
  else if constexpr (sizeof x == 4) asm("ld.global.cs.nc.b32 %0, [%1];" : "=r"(x) : "l"(p));
  else if constexpr (sizeof x == 2) asm("ld.global.cs.nc.b16 %0, [%1];" : "=h"(x) : "l"(p));
  else x = *(const unsigned char*)p;
  return bit_cast<vec<T, N>>(x);
}
""",
    "store_vector": """
template <int N, class T> __device__ inline void store_vector(T* p, vec<T, N> x) {
  using W = typename bundle<N * sizeof(T)>::type;
  *(W*)p = bit_cast<W>(x);
}
""",
    "store_global": """
// 16 bytes. Written as an assignment, the store is taken apart, and not always put together again.
template <int N, class T> __device__ inline void store_global(T* p, vec<T, N> x) {
  const uint4 w = bit_cast<uint4>(x);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" :: "l"(p), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w) : "memory");
}
""",
    **{
        f"wrap_{name}": f"""
template <class T> __device__ inline T wrap_{name}(T a, T b) {{
  using U = typename word<sizeof(T)>::type;
  return (T)((U)a {symbol} (U)b);
}}
"""
        for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "fail_check": """
// Where a trap is inlined, ptxas makes no use of the registers that setmaxnreg adds, and spills.
template <class = void> __device__ __noinline__ void trap_kernel() { __trap(); }

// Leave the failure for the host, and end this thread. If others may be waiting for it, end the whole kernel.
// There is no fence between the stores, since ptxas gives a kernel with one slower atomics.
template <bool Trap>
__device__ inline void fail_check(volatile long long* mailbox, int number, long long a, long long b) {
  mailbox[2 * number] = a;
  mailbox[2 * number + 1] = b;
  mailbox[0] = number;
  if constexpr (Trap) { __threadfence_system(); trap_kernel(); }
  asm volatile("exit;");
  __builtin_unreachable();
}
""",
    "opaque": """
// Keeps what a cold path computes from x out of the hot path, where it would hold registers.
template <class T> __device__ inline T opaque(T x) {
  if constexpr (sizeof(T) == 4) asm volatile("" : "+r"(x));
  return x;
}
""",
    "check_index": """
// S is a signed type that holds each operand.
template <bool Trap, class S, class T>
__device__ inline T check_index(long long* mailbox, int number, T index, S extent, S count = 1) {
  const S first = index;
  if (count > 0 && (first < 0 || first >= extent)) fail_check<Trap>(mailbox, number, opaque(first), opaque(extent));
  if (count > 1 && count > extent - first) fail_check<Trap>(mailbox, number, opaque(extent), opaque(extent));
  return index;
}
""",
    "clamp_index": """
// The index, or 0 if it is out of bounds. `greatest` is for a check after the loop: a negative index counts as huge.
template <class S, class T> __device__ inline T clamp_index(S& greatest, T index, S extent, S count = 1) {
  using U = typename word<sizeof(S)>::type;
  greatest = max((U)greatest, (U)(S)index);
  return (U)(S)index <= (U)(extent - count) ? index : 0;
}
""",
    "check_divisor": """
template <bool Trap, class T> __device__ inline T check_divisor(long long* mailbox, int number, T divisor) {
  if (__builtin_expect(divisor == 0, 0)) fail_check<Trap>(mailbox, number, 0, 0);
  return divisor;
}
""",
    # `a > b ? x : y` and `a >= b ? x : y`, for a choice between the floats that are compared. From C++, NVVM makes
    # max.f32 of it if one is a constant, which loses the sign of zero. Given an ordered setp, ptxas drops the test
    # where it knows that `a` is not negative and `b` is, and so picks a NaN. The negated, unordered form avoids both.
    **{
        f"select_{name}": "".join(
            f"""
__device__ inline {kind} select_{name}({kind} a, {kind} b, {kind} x, {kind} y) {{
  asm("{{ .reg .pred p; setp.{negation}.{suffix} p, %1, %2; selp.{suffix} %0, %4, %3, p; }}"
      : "={register}"(x) : "{register}"(a), "{register}"(b), "{register}"(x), "{register}"(y));
  return x;
}}"""
            for kind, suffix, register in (("float", "f32", "f"), ("double", "f64", "d"))
        )
        for name, negation in (("gt", "leu"), ("ge", "ltu"))
    },
    **{
        f"is_{name}": "".join(
            f"""
__device__ inline bool is_{name}({kind} a, {kind} b) {{
  int result;
  asm("{{ .reg .pred p; setp.{negation}.{suffix} p, %1, %2; selp.s32 %0, 0, 1, p; }}"
      : "=r"(result) : "{register}"(a), "{register}"(b));
  return result;
}}"""
            for kind, suffix, register in (("float", "f32", "f"), ("double", "f64", "d"))
        )
        for name, negation in (("gt", "leu"), ("ge", "ltu"))
    },
    "float_min": """
template <class T> __device__ inline T float_min(T a, T b) { return select_gt(b, a, a, b); }
""",
    "float_max": """
template <class T> __device__ inline T float_max(T a, T b) { return select_gt(a, b, a, b); }
""",
    "minimum": """
template <class T> __device__ inline T minimum(T a, T b) { return a < b ? a : b; }
""",
    "maximum": """
template <class T> __device__ inline T maximum(T a, T b) { return a > b ? a : b; }
""",
    **{
        f"{name}_or_nan": f"""
__device__ inline double {name}_or_nan(double a, double b) {{ return a != a || b != b ? a + b : f{name}(a, b); }}
__device__ inline float {name}_or_nan(float a, float b) {{
#if __CUDA_ARCH__ >= 800
  float y; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
#else
  return a != a || b != b ? a + b : f{name}f(a, b);
#endif
}}
"""
        for name in ("min", "max")
    },
    "absolute": """
template <class T> __device__ inline T absolute(T a) { return a < 0 ? wrap_sub((T)0, a) : a; }
""",
    "atomic_update": """
template <class T, class F> __device__ inline T atomic_update(T* p, T x, F combine) {
  using W = typename word<sizeof(T)>::type;
  W seen = *(volatile W*)p, expected;
  do {
    expected = seen;
    seen = atomicCAS((W*)p, expected, bit_cast<W>(combine(bit_cast<T>(expected), x)));
  } while (seen != expected);
  return bit_cast<T>(seen);
}
""",
    "load_acquire": """
template <class T> __device__ inline T load_acquire(const T* p) {
  typename word<sizeof(T)>::type x;
  if constexpr (sizeof(T) == 4) asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(x) : "l"(p) : "memory");
  else asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(x) : "l"(p) : "memory");
  return bit_cast<T>(x);
}
""",
    "store_release": """
template <class T> __device__ inline void store_release(T* p, T value) {
  auto x = bit_cast<typename word<sizeof(T)>::type>(value);
  if constexpr (sizeof(T) == 4) asm volatile("st.release.gpu.b32 [%0], %1;" :: "l"(p), "r"(x) : "memory");
  else asm volatile("st.release.gpu.b64 [%0], %1;" :: "l"(p), "l"(x) : "memory");
}
""",
    **ptx.HELPERS,
    **mma.HELPERS,
}
_FAMILIES = ptx.FAMILIES | mma.FAMILIES


def is_helper(name: str) -> bool:
    is_listed = name in HELPERS or name in narrow.DEFINED_WITH or name == "to_float"
    return is_listed or any(pattern.fullmatch(name) for pattern in _FAMILIES)


def definitions_for(code: str) -> list[str]:
    """The helpers that `code` needs, each after those that it needs itself."""
    needed: list[str] = []
    words = set(re.findall(r"\w+", re.sub(r'"[^"]*"', "", code)))  # A string has no quote in it.
    words |= {name for function, name in narrow.DEFINED_WITH.items() if function in words}
    made = {
        name: make(name, *match.groups())
        for pattern, make in _FAMILIES.items()
        for name in sorted(words)
        if (match := pattern.fullmatch(name))
    }
    for name, text in reversed((HELPERS | made).items()):
        if name in words:
            needed.append(text.strip())
            words.update(re.findall(r"\w+", re.sub(r"//.*", "", text)))
    return needed[::-1]
