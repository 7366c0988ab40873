"""The helpers for narrow floats: their types, their conversions, and the instructions that work on a pair of them."""

# The instruction only saturates. Where e5m2 overflows, its infinity is the code after that of the largest value.
_OVERFLOWS = {"e4m3": "", "e5m2": "\n  y += (fabsf(x.lane[0]) >= 61440.0f) + ((fabsf(x.lane[1]) >= 61440.0f) << 8);"}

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
}

# The functions that come with each type's definition.
DEFINED_WITH = {
    **{f"to_{name}": name for name in ("half", "bfloat", *_OVERFLOWS)},
    **{function: name for name in _OVERFLOWS for function in (f"{name}x2_to_halfx2", f"floatx2_to_{name}x2")},
}
