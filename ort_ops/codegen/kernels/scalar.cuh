// The element types, conversions between them, and the scalar functions that expressions call.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { typedef u8 type; };
template <> struct Unsigned<2> { typedef u16 type; };
template <> struct Unsigned<4> { typedef u32 type; };
template <> struct Unsigned<8> { typedef u64 type; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::type;

// How a narrow float spends its top codes: as IEEE does, on one NaN a sign, or with one NaN in place of -0.
enum Specials { IEEE, FINITE, FINITE_UNSIGNED_ZERO };

// A float of 8 or 16 bits. It is only ever moved or converted, so it is held as its bits.
template <class Storage, int MANTISSA_BITS, int EXPONENT_BIAS, Specials KIND> struct Narrow {
  Storage bits;
  static constexpr int MANTISSA = MANTISSA_BITS, BIAS = EXPONENT_BIAS;
  static constexpr Specials SPECIALS = KIND;
  static constexpr u32 SIGN = 1u << (8 * sizeof(Storage) - 1);
  static constexpr u32 INFINITE = SIGN - (1u << MANTISSA);
  static constexpr u32 LARGEST = KIND == IEEE ? INFINITE - 1 : KIND == FINITE ? SIGN - 2 : SIGN - 1;
  static constexpr u32 QUIET_NAN = KIND == IEEE ? INFINITE | 1u << (MANTISSA - 1) : LARGEST + 1;
};
typedef Narrow<u16, 10, 15, IEEE> f16;
typedef Narrow<u16, 7, 127, IEEE> bf16;
typedef Narrow<u8, 3, 7, FINITE> e4m3fn;
typedef Narrow<u8, 3, 8, FINITE_UNSIGNED_ZERO> e4m3fnuz;
typedef Narrow<u8, 2, 15, IEEE> e5m2;
typedef Narrow<u8, 2, 16, FINITE_UNSIGNED_ZERO> e5m2fnuz;

// A bool as it lies in memory, where any byte but 0 is true.
struct b8 {
  u8 bits;
  DEVICE explicit operator bool() const { return bits != 0; }
};
DEVICE b8 truth(bool value) { return {value}; }

template <class T> constexpr bool is_narrow = false;
template <class S, int M, int B, Specials K> constexpr bool is_narrow<Narrow<S, M, B, K>> = true;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_float = is_real<T> || is_narrow<T>;

template <class T> DEVICE Bits<T> to_bits(T x) {
  if constexpr (same<T, f32>) return __float_as_uint(x);
  else if constexpr (same<T, f64>) return __double_as_longlong(x);
  else if constexpr (is_narrow<T> || same<T, b8>) return x.bits;
  else return x;
}

template <class T> DEVICE T from_bits(u64 bits) {
  if constexpr (same<T, f32>) return __uint_as_float((u32)bits);
  else if constexpr (same<T, f64>) return __longlong_as_double((i64)bits);
  else if constexpr (is_narrow<T> || same<T, b8>) return {(Bits<T>)bits};
  else return (T)bits;
}

DEVICE f32 power_of_two(int exponent) { return from_bits<f32>((u32)(exponent + 127) << 23); }

template <class T> DEVICE f32 widen(T x) {
  if constexpr (same<T, bf16>) return from_bits<f32>((u32)x.bits << 16);
#ifdef __CUDA_ARCH__
  if constexpr (same<T, f16>) {
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
    return result;
  }
#endif
  const u32 magnitude = x.bits & (T::SIGN - 1);
  // Multiplying moves the exponent to float32's bias, and normalises a subnormal.
  u32 bits = to_bits(from_bits<f32>(magnitude << (23 - T::MANTISSA)) * power_of_two(127 - T::BIAS));
  if (magnitude > T::LARGEST) bits = T::SPECIALS == IEEE && magnitude == T::INFINITE ? 0x7f800000 : 0x7fc00000;
  if (T::SPECIALS == FINITE_UNSIGNED_ZERO && x.bits == T::SIGN) return from_bits<f32>(0x7fc00000);
  return from_bits<f32>(bits | (x.bits & T::SIGN ? 0x80000000 : 0));
}

// Rounds to nearest even. Only the 8-bit types saturate.
template <class T, bool SATURATE> DEVICE T narrow(f32 x) {
#if __CUDA_ARCH__ >= 800
  // The two-value instructions, with a zero for the other value. Given the one-value ones, ptxas 13.0 pairs them up
  // by itself, and in a long kernel was seen to mix up two lanes as it did so.
  if constexpr (sizeof(T) == 2) {
    u32 pair;
    if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
    else asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
    return from_bits<T>(pair);
  }
#elif defined(__CUDA_ARCH__)
  if constexpr (same<T, f16>) {
    u16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
    return {result};
  }
#endif
  constexpr int DROPPED = 23 - T::MANTISSA;
  const u32 magnitude = to_bits(x) & 0x7fffffff;
  const u32 rounded = (magnitude + (magnitude >> DROPPED & 1) + (1u << (DROPPED - 1)) - 1) >> DROPPED;
  // Adding a float whose last place is one subnormal step makes the hardware round to that step.
  const f32 anchor = power_of_two(DROPPED + 1 - T::BIAS);
  u32 code = magnitude < to_bits(power_of_two(1 - T::BIAS)) ? to_bits(from_bits<f32>(magnitude) + anchor) - to_bits(anchor)
                                                            : rounded - ((127 - T::BIAS) << T::MANTISSA);
  if (code > T::LARGEST) code = SATURATE && sizeof(T) == 1 ? T::LARGEST : T::LARGEST + 1;
  if (magnitude > 0x7f800000) code = T::QUIET_NAN;
  const bool negative = to_bits(x) >> 31 && !(T::SPECIALS == FINITE_UNSIGNED_ZERO && code == 0);
  return from_bits<T>(negative ? code | T::SIGN : code);
}

// Rounds toward zero and saturates, as the hardware's conversions do. NaN gives 0, which theirs promise only from
// float32 to 32 bits. ptxas 13 forgets that, and drops a comparison that would keep a NaN from them. So the NaN is found
// and cleared by its bits.
template <class To, class From> DEVICE To truncate(From x) {
  constexpr bool SIGNED = (To)-1 < (To)1, SINGLE = same<From, f32>;
  constexpr Bits<From> INFINITE = (Bits<From>)(SINGLE ? 0x7f800000 : 0x7ff0000000000000);
  if constexpr (sizeof(To) == 8 || !SINGLE) {
    const Bits<From> bits = to_bits(x), is_nan = (INFINITE - (bits << 1 >> 1)) >> (8 * sizeof(From) - 1);
    x = from_bits<From>(bits & (is_nan - 1));
  }
  if constexpr (sizeof(To) == 8 && SIGNED) return SINGLE ? __float2ll_rz(x) : __double2ll_rz(x);
  else if constexpr (sizeof(To) == 8) return SINGLE ? __float2ull_rz(x) : __double2ull_rz(x);
  else if constexpr (same<To, u32>) return SINGLE ? __float2uint_rz(x) : __double2uint_rz(x);
  else {
    constexpr i32 HIGH = (1ull << (8 * sizeof(To) - SIGNED)) - 1, LOW = SIGNED ? ~HIGH : 0;
    const i32 wide = SINGLE ? __float2int_rz(x) : __double2int_rz(x);
    return wide < LOW ? LOW : wide > HIGH ? HIGH : wide;
  }
}

namespace op {

template <class To, class From, bool SATURATE = true> DEVICE To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<From, b8>) return from_bits<To>(x ? to_bits(convert<To>(1)) : 0);
  else if constexpr (same<To, b8> && is_narrow<From>)
    return truth(From::SPECIALS == FINITE_UNSIGNED_ZERO ? x.bits : x.bits & (From::SIGN - 1));
  else if constexpr (is_narrow<From>) return convert<To, f32, SATURATE>(widen(x));
  else if constexpr (same<To, b8>) return truth(x != 0);
  else if constexpr (is_narrow<To>) return narrow<To, SATURATE>((f32)x);
  else if constexpr (is_real<From> && !is_real<To>) return truncate<To>(x);
  else return (To)x;
}

// `convert`, with a NaN turned into the quiet NaN of its sign, so that every device gives the same bits.
template <class To, class From, bool SATURATE = true> DEVICE To cast(From x) {
  const To result = convert<To, From, SATURATE>(x);
  if constexpr (is_float<From> && is_float<To>) {
    bool is_nan, negative = to_bits(x) >> (8 * sizeof(From) - 1);
    if constexpr (is_narrow<From>) {
      is_nan = widen(x) != widen(x);
      negative &= From::SPECIALS != FINITE_UNSIGNED_ZERO;
    } else {
      is_nan = x != x;
    }
    Bits<To> quiet;
    if constexpr (is_narrow<To>) quiet = To::QUIET_NAN;
    else quiet = (Bits<To>)(same<To, f32> ? 0x7fc00000 : 0x7ff8000000000000);
    return from_bits<To>(is_nan ? quiet | (Bits<To>)negative << (8 * sizeof(To) - 1) : to_bits(result));
  }
  return result;
}

template <class To, class From> DEVICE To cast_unsaturated(From x) { return cast<To, From, false>(x); }

// Integers wrap around, which C++ promises of unsigned ones only.
#define WRAPPING(name, symbol)                                       \
  template <class T> DEVICE T name(T a, T b) {                       \
    if constexpr (is_real<T>) return a symbol b;                     \
    else if constexpr (sizeof(T) == 8) return (u64)a symbol (u64)b;  \
    else return (T)((u32)a symbol (u32)b);                           \
  }
WRAPPING(add, +)
WRAPPING(subtract, -)
WRAPPING(multiply, *)

// With its rounding spelled out, a product is never fused into a sum.
#ifdef __CUDA_ARCH__
#define HALF(name, instruction)                                                             \
  DEVICE f16 name(f16 a, f16 b) {                                                           \
    asm(instruction ".rn.f16 %0, %1, %2;" : "=h"(a.bits) : "h"(a.bits), "h"(b.bits));       \
    return a;                                                                               \
  }
#else
#define HALF(name, instruction) \
  DEVICE f16 name(f16 a, f16 b) { return convert<f16>(name(widen(a), widen(b))); }
#endif
HALF(add, "add")
HALF(subtract, "sub")
HALF(multiply, "mul")

template <class T> DEVICE T negate(T x) {
  if constexpr (is_real<T>) return -x;
  else return subtract<T>(0, x);
}

// Dividing an integer by 0, or the lowest one by -1, gives whatever the GPU gives a stock kernel. A host would trap.
template <class T> DEVICE bool traps(T divisor) {
#ifndef __CUDA_ARCH__
  if constexpr (!is_real<T>) return divisor == 0 || (divisor < 0 && divisor == (T)-1);
#endif
  return false;
}

template <class T> DEVICE T divide(T a, T b) { return traps(b) ? negate(a) : (T)(a / b); }

template <class T> DEVICE T fmod(T a, T b) {
  if constexpr (is_real<T>) return ::fmod(a, b);
  else return traps(b) ? 0 : (T)(a % b);
}

template <class T> DEVICE T absolute(T x) {
  if constexpr (is_real<T>) return ::fabs(x);
  else return x < 0 ? negate(x) : x;
}

template <class T> DEVICE T sign(T x) { return (T)((x > 0) - (x < 0)); }
template <class T> DEVICE T relu(T x) { return x < 0 ? 0 : x; }

// Of a float or a signed integer.
template <class T> DEVICE T highest() {
  if constexpr (is_real<T>) return from_bits<f32>(0x7f800000);
  else return (T)(~0ull >> (65 - 8 * sizeof(T)));
}

DEVICE i32 ordinal(f32 x) {
  const i32 magnitude = to_bits(x) & 0x7fffffff;
  return to_bits(x) >> 31 ? -magnitude : magnitude;
}

// A NaN wins.
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#define LIBRARY(name)                            \
  DEVICE f32 name(f32 x) { return name##f(x); }  \
  DEVICE f64 name(f64 x) { return ::name(x); }
LIBRARY(sqrt)
LIBRARY(exp)
LIBRARY(log)
LIBRARY(log1p)
LIBRARY(sin)
LIBRARY(cos)
LIBRARY(tan)
LIBRARY(tanh)
LIBRARY(erf)
LIBRARY(floor)
LIBRARY(ceil)
LIBRARY(rint)
DEVICE f32 power(f32 a, f32 b) { return powf(a, b); }
DEVICE f64 power(f64 a, f64 b) { return ::pow(a, b); }

// These take a few instructions each. With the library's functions, float16 kernels are bound by their arithmetic.
DEVICE f32 rough_exp2(f32 x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

DEVICE f32 rough_exp(f32 x) { return rough_exp2(x * 1.44269504f); }

DEVICE f32 rough_sigmoid(f32 x) {
  x = rough_exp(-x) + 1;
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// The polynomial is a fit of the tail's base-2 logarithm for |x| up to 6, and keeps falling from there.
DEVICE f32 rough_normal_cdf(f32 x) {
  constexpr f32 TERMS[] = {5.7887602e-5f, -9.0455799e-4f, 8.4183887e-3f, -5.3801131e-2f, -0.4586027f, -1.1512011f, -1};
  f32 exponent = -1.6288246e-6f;
  UNROLL for (u32 n = 0; n < 7; ++n) exponent = fmaf(exponent, fabsf(x), TERMS[n]);
  const f32 tail = rough_exp2(exponent);
  return x < 0 ? tail : 1 - tail;
}

template <class T> DEVICE b8 less(T a, T b) { return truth(a < b); }
template <class T> DEVICE b8 less_equal(T a, T b) { return truth(a <= b); }
template <class T> DEVICE b8 equal(T a, T b) { return truth(a == b); }
DEVICE b8 equal(b8 a, b8 b) { return truth((bool)a == (bool)b); }

#define BITWISE(name, symbol)                                        \
  template <class T> DEVICE T name(T a, T b) { return a symbol b; }  \
  DEVICE b8 name(b8 a, b8 b) { return truth((bool)a symbol (bool)b); }
BITWISE(bit_and, &)
BITWISE(bit_or, |)
BITWISE(bit_xor, ^)
template <class T> DEVICE T bit_not(T x) { return ~x; }
DEVICE b8 bit_not(b8 x) { return truth(!x); }

template <class T> DEVICE T select(b8 condition, T a, T b) { return from_bits<T>(condition ? to_bits(a) : to_bits(b)); }

DEVICE i64 from_the_front(i64 index, i64 extent) { return index < 0 ? index + extent : index; }
DEVICE b8 inside(i64 index, i64 extent) { return truth((u64)index < (u64)extent); }

}  // namespace op

// How a reduction combines values, and whether a value that comes twice changes its result.
#define FOLD(name, start, counts_copies)                                          \
  struct Fold_##name {                                                            \
    static constexpr bool COUNTS_COPIES = counts_copies;                          \
    template <class T> static DEVICE T identity() { return start; }               \
    template <class T> static DEVICE T apply(T a, T b) { return op::name(a, b); } \
  };
FOLD(add, 0, true)
FOLD(multiply, 1, true)
FOLD(minimum, op::highest<T>(), false)
FOLD(maximum, op::subtract<T>(-1, op::highest<T>()), false)
