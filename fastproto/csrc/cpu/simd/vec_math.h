// exp, log, tanh and its derivative, on vectors. NaN goes through all but log.
//
// tanh and its derivative take several vectors at once and advance them in step: one evaluation is a chain of
// some 40 cycles, longer than the CPU looks ahead.
#pragma once

#include "simd/vec.h"

namespace fastproto::ISA {

// exp(x) = power * (1 + fraction), with `power` a power of two.
template <class V>
struct Exponential {
  V power, fraction;
};

// For x <= 0. Results too small for a normal number are 0.
template <class V>
INLINE Exponential<V> split_exp(V x) {
  using T = Lane<V>;
  constexpr bool WIDE = sizeof(T) == 8;
  constexpr int MANTISSA = WIDE ? 52 : 23, BIAS = WIDE ? 1023 : 127, DEGREE = WIDE ? 13 : 7;
  // ln 2 in two parts, the first with trailing zeros so that its product with n is exact.
  constexpr T LN2_HIGH = 0.693145751953125, LN2_LOW = 1.42860682030941723212e-6;
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr T ROUNDER = T(3) * T(Index(1) << (MANTISSA - 1)) + BIAS;
  x = larger(splat(T(-BIAS * 0.6931471805599453)), x);
  const V rounded = fma(x, splat(T(1.4426950408889634)), splat(ROUNDER)), n = rounded - ROUNDER;
  const V r = fma(n, splat(-LN2_LOW), fma(n, splat(-LN2_HIGH), x));
  double factorial = 1;
  UNROLL for (int i = 2; i <= DEGREE; ++i) factorial *= i;
  V series = splat(T(1 / factorial));
  UNROLL for (int i = DEGREE; i > 1; --i) series = fma(series, r, splat(T(1 / (factorial /= i))));
  using Unsigned = Vec<std::conditional_t<WIDE, uint64_t, uint32_t>>;
  return {V(Unsigned(rounded) << MANTISSA), series * r};
}

template <class V>
INLINE V exp_nonpositive(V x) {
  const auto [power, fraction] = split_exp(x);
  return fma(power, fraction, power);
}

// For a positive normal x = m · 2^n with m in [√½, √2): log m = 2 atanh((m - 1) / (m + 1)), whose series is short
// there.
template <class V>
INLINE V log_positive(V x) {
  using T = Lane<V>;
  constexpr int MANTISSA = sizeof(T) == 8 ? 52 : 23, DEGREE = sizeof(T) == 8 ? 21 : 9;
  const Bits<V> n = (Bits<V>(x) - Bits<V>(splat(T(0.7071067811865476)))) >> MANTISSA;
  const V m = V(Bits<V>(x) - (n << MANTISSA)), z = (m - 1) / (m + 1);
  V series = splat(T(2) / DEGREE);
  UNROLL for (int i = DEGREE - 2; i > 0; i -= 2) series = fma(series, z * z, splat(T(2) / i));
  return fma(__builtin_convertvector(n, V), splat(T(0.6931471805599453)), series * z);
}

// add_tanh sums tanh(x) / TANH_SCALE. Scaling the finished sum saves two multiplications an element.
template <class T>
constexpr T TANH_SCALE = sizeof(T) == 4 ? T(0.0173796024) : T(1);

// x P(x²) / Q(x²) with monic quartics: a minimax fit on [0, 8.7], within 3 eps of tanh after rounding.
template <int N>
INLINE void add_tanh(Vec<float> (&total)[N], Vec<float> (&x)[N]) {
  constexpr float P[] = {1510.60193f, 253189.359f, 9642230.f, 71954424.f};
  constexpr float Q[] = {415.635742f, 32470.1309f, 584424.375f, 1250539.25f};
  Vec<float> square[N], numerator[N], denominator[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = larger(splat(-8.7f), smaller(splat(8.7f), x[i]));
  UNROLL for (int i = 0; i < N; ++i) square[i] = x[i] * x[i];
  UNROLL for (int i = 0; i < N; ++i) {
    numerator[i] = square[i] + P[0];
    denominator[i] = square[i] + Q[0];
  }
  UNROLL for (int k = 1; k < 4; ++k) {
    UNROLL for (int i = 0; i < N; ++i) {
      numerator[i] = fma(numerator[i], square[i], splat(P[k]));
      denominator[i] = fma(denominator[i], square[i], splat(Q[k]));
    }
  }
  UNROLL for (int i = 0; i < N; ++i) total[i] = fma(x[i], numerator[i] / denominator[i], total[i]);
}

template <int N>
INLINE void add_tanh(Vec<double> (&total)[N], Vec<double> (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    const auto [power, fraction] = split_exp(-2 * abs(x[i]));
    const Vec<double> expm1 = fma(power, fraction, power - 1);
    total[i] += times_sign(-expm1 / (expm1 + 2), x[i]);
  }
}

template <class V, int N>
INLINE void apply_tanh(V (&x)[N]) {
  V total[N] = {};
  add_tanh(total, x);
  UNROLL for (int i = 0; i < N; ++i) x[i] = total[i] * TANH_SCALE<Lane<V>>;
}

// x[i] <- factor[i] * tanh'(x[i]).
//
// The derivative is 1 / cosh², with cosh a polynomial in x² (fitted on [0, 10] to 3e-8 in the result). Unlike
// 1 - tanh² it does not cancel. Past 10, where a float's tanh is 1, it is exactly 0.
template <int N>
INLINE void times_tanh_slope(Vec<float> (&x)[N], const Vec<float> (&factor)[N]) {
  constexpr float C[] = {
      2.93778106e-9f, 2.57584225e-7f, 2.49508272e-5f, 0.00138838885f, 0.0416672748f, 0.499999809f, 1.f};
  Vec<float> cosh[N];
  UNROLL for (int i = 0; i < N; ++i) {
    x[i] *= x[i];
    cosh[i] = splat(C[0]);
  }
  UNROLL for (int k = 1; k < 7; ++k) { UNROLL for (int i = 0; i < N; ++i) cosh[i] = fma(cosh[i], x[i], splat(C[k])); }
  UNROLL for (int i = 0; i < N; ++i) x[i] =
      Vec<float>(Bits<Vec<float>>(factor[i] / (cosh[i] * cosh[i])) & ~(x[i] > 100.f));
}

template <int N>
INLINE void times_tanh_slope(Vec<double> (&x)[N], const Vec<double> (&factor)[N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    const Vec<double> size = abs(x[i]), e = exp_nonpositive(-2 * size);
    x[i] = size > 19. ? Vec<double>{} : factor[i] * 4 * e / ((1 + e) * (1 + e));
  }
}

}  // namespace fastproto::ISA
