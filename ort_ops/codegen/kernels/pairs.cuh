// Arithmetic on the two 16-bit floats in a register, for sm_80 and later.

namespace op {

template <class T> DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
#ifdef __CUDA_ARCH__
  if constexpr (same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  T halves[2];
  for (int n = 0; n < 2; ++n)
    halves[n] = convert<T>(fmaf(widen(unpack<T>(a, n)), widen(unpack<T>(b, n)), widen(unpack<T>(c, n))));
  return pack<u32>(halves);
#endif
}

constexpr u32 SIGN_PAIR = 0x80008000;

template <class T> DEVICE u32 negate_pairs(u32 a) { return a ^ SIGN_PAIR; }
template <class T> DEVICE u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs<T>(a, b, SIGN_PAIR); }
template <class T> DEVICE u32 add_pairs(u32 a, u32 b) {
  constexpr u32 ONE = T::BIAS << T::MANTISSA;
  return multiply_add_pairs<T>(a, ONE << 16 | ONE, b);
}
template <class T> DEVICE u32 subtract_pairs(u32 a, u32 b) { return add_pairs<T>(a, negate_pairs<T>(b)); }

}  // namespace op
