"""The helpers for narrow types: their definitions, their conversions, and the instructions on packed values."""

# The instruction only saturates. Where e5m2 overflows, its infinity is the code after that of the largest value.
_OVERFLOWS = {"e4m3": "", "e5m2": "\n  y += (fabsf(x.lane[0]) >= 61440.0f) + ((fabsf(x.lane[1]) >= 61440.0f) << 8);"}

# Each rounds as float32 followed by a cast does, and `.rn` keeps ptxas from contracting it. sm_80 has only an FMA for
# bfloat16, which is given 1, -1 or -0 as its third value.
_ARITHMETIC = {
    **{f"{name}_half{x}": f"{name}.rn.f16{x} %0, %1, %2;" for name in ("add", "sub", "mul") for x in ("", "x2")},
    **{
        f"{name}_bfloat{x}": f"{{ .reg .b{n} c; mov.b{n} c, 0x{c * (n // 16)}; fma.rn.bf16{x} %0, {args}; }}"
        for name, c, args in (("add", "3f80", "%2, c, %1"), ("sub", "bf80", "%2, c, %1"), ("mul", "8000", "%1, %2, c"))
        for x, n in (("", 16), ("x2", 32))
    },
    # PTX's own min and max drop a NaN, and order the zeros.
    **{
        f"{name}_{kind}x2": f"{{ .reg .b32 m; set.{test}.u32.{suffix}x2 m, %1, %2; lop3.b32 %0, m, %1, %2, 0xca; }}"
        for name, test in (("min", "lt"), ("max", "gt"))
        for kind, suffix in (("half", "f16"), ("bfloat", "bf16"))
    },
}

HELPERS: dict[str, str] = {
    "half": """
struct half { unsigned short bits; };
__device__ inline float to_float(half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ inline half to_half(float x) { half y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
""",
    "bfloat": """
struct bfloat { unsigned short bits; };
__device__ inline float to_float(bfloat x) { float y; asm("mov.b32 %0, {0, %1};" : "=f"(y) : "h"(x.bits)); return y; }
__device__ inline bfloat to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
  bfloat y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y;
#else
  unsigned u = __float_as_uint(x);
  return {(unsigned short)((x != x ? u | 0x400000 : u + 0x7fff + (u >> 16 & 1)) >> 16)};
#endif
}
""",
    # Before sm_89 only the struct is used, since `legalize_arithmetic` writes the conversions out.
    **{
        name: f"""
struct {name} {{ unsigned char bits; }};
// Without the words, NVRTC would split each register into its bytes, and join them again.
template <int N> struct vec<{name}, N> {{
  using W = typename word<N % 4 ? 2 - N % 2 : 4>::type;
  union {{ {name} lane[N]; W words[N / sizeof(W)]; }};
}};
__device__ inline vec<half, 2> {name}x2_to_halfx2(vec<{name}, 2> x) {{
  unsigned y; asm("cvt.rn.f16x2.{name}x2 %0, %1;" : "=r"(y) : "h"(bit_cast<unsigned short>(x)));
  return bit_cast<vec<half, 2>>(y);
}}
__device__ inline vec<{name}, 2> floatx2_to_{name}x2(vec<float, 2> x) {{
  unsigned short y;
  asm("cvt.rn.satfinite.{name}x2.f32 %0, %2, %1;" : "=h"(y) : "f"(x.lane[0]), "f"(x.lane[1]));{overflow}
  return bit_cast<vec<{name}, 2>>(y);
}}
__device__ inline float to_float({name} x) {{ return to_float({name}x2_to_halfx2({{{{x}}}}).lane[0]); }}
__device__ inline {name} to_{name}(float x) {{ return floatx2_to_{name}x2({{{{x}}}}).lane[0]; }}
"""
        for name, overflow in _OVERFLOWS.items()
    },
    **{
        name: f"""
template <class V> __device__ inline V {name}(V a, V b) {{
  {word} y;
  asm("{instruction}"
      : "={letter}"(y) : "{letter}"(bit_cast<{word}>(a)), "{letter}"(bit_cast<{word}>(b)));
  return bit_cast<V>(y);
}}
"""
        for name, instruction in _ARITHMETIC.items()
        for word, letter in [("unsigned", "r") if name.endswith("x2") else ("unsigned short", "h")]
    },
    **{
        f"dp4a_{a}_{b}": f"""
template <class A, class B, class T> __device__ inline T dp4a_{a}_{b}(A a, B b, T sum) {{
  asm("dp4a.{a}32.{b}32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bit_cast<unsigned>(a)), "r"(bit_cast<unsigned>(b)));
  return sum;
}}
"""
        for a in "su"
        for b in "su"
    },
    "store_nibble": """
// Another thread may store the other half of the byte, and atomics take whole words. No bit changes twice, so that
// several threads can store the same value.
template <bool IsAtomic> __device__ inline void store_nibble(unsigned char* p, bool is_high, unsigned code) {
  if constexpr (IsAtomic) {
    const unsigned byte = (unsigned long long)p & 3, shift = byte * 8 + is_high * 4;
    atomicAnd((unsigned*)(p - byte), ~((code ^ 15) << shift));
    atomicOr((unsigned*)(p - byte), code << shift);
  } else {
    *p = is_high ? (*p & 15) | code << 4 : (*p & 240) | code;
  }
}
""",
}

# The functions that come with each type's definition.
DEFINED_WITH = {
    **{f"to_{name}": name for name in ("half", "bfloat", *_OVERFLOWS)},
    **{function: name for name in _OVERFLOWS for function in (f"{name}x2_to_halfx2", f"floatx2_to_{name}x2")},
}
