// A SIMD vector of floats with the operations that the formulas need, on GCC's vector types.
// Each instruction set compiles this anew, so all of it has internal linkage.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "pair.h"

namespace smoothciou {
namespace {

constexpr int kLanes = SMOOTHCIOU_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

struct Mask {
  Ints v;
};

struct Lanes {
  Floats v;
  Lanes() = default;
  SMOOTHCIOU_INLINE Lanes(Floats values) : v(values) {}
  SMOOTHCIOU_INLINE explicit Lanes(double value) : v(float(value) - Floats{}) {}

  static SMOOTHCIOU_INLINE Lanes load(const float* from) {
    Floats values;
    __builtin_memcpy(&values, from, sizeof values);
    return values;
  }
  SMOOTHCIOU_INLINE void store(float* to) const { __builtin_memcpy(to, &v, sizeof v); }
};

SMOOTHCIOU_INLINE Lanes operator-(Lanes a) { return -a.v; }
SMOOTHCIOU_INLINE Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
SMOOTHCIOU_INLINE Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
SMOOTHCIOU_INLINE Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
SMOOTHCIOU_INLINE Lanes operator/(Lanes a, Lanes b) { return a.v / b.v; }
SMOOTHCIOU_INLINE Mask operator<(Lanes a, Lanes b) { return {a.v < b.v}; }
SMOOTHCIOU_INLINE Mask operator>(Lanes a, Lanes b) { return {a.v > b.v}; }
SMOOTHCIOU_INLINE Mask operator<=(Lanes a, Lanes b) { return {a.v <= b.v}; }
SMOOTHCIOU_INLINE Mask operator==(Lanes a, Lanes b) { return {a.v == b.v}; }
SMOOTHCIOU_INLINE Mask operator&&(Mask a, Mask b) { return {a.v & b.v}; }
SMOOTHCIOU_INLINE Mask operator||(Mask a, Mask b) { return {a.v | b.v}; }
SMOOTHCIOU_INLINE Mask operator!(Mask a) { return {~a.v}; }
SMOOTHCIOU_INLINE Lanes where(Mask condition, Lanes a, Lanes b) { return condition.v ? a.v : b.v; }
SMOOTHCIOU_INLINE Lanes fabs(Lanes a) { return Floats(Ints(a.v) & 0x7fffffff); }

#if SMOOTHCIOU_LANES == 16 && defined(__AVX512F__)
SMOOTHCIOU_INLINE bool any(Mask condition) { return _mm512_test_epi32_mask(__m512i(condition.v), __m512i(condition.v)); }
SMOOTHCIOU_INLINE Lanes sqrt(Lanes a) { return Floats(_mm512_maskz_sqrt_ps(0xffff, a.v)); }
SMOOTHCIOU_INLINE Lanes maximum(Lanes a, Lanes b) { return Floats(_mm512_maskz_max_ps(0xffff, a.v, b.v)); }
SMOOTHCIOU_INLINE Lanes minimum(Lanes a, Lanes b) { return Floats(_mm512_maskz_min_ps(0xffff, a.v, b.v)); }
#elif SMOOTHCIOU_LANES == 8 && defined(__AVX2__)
SMOOTHCIOU_INLINE bool any(Mask condition) { return _mm256_movemask_ps(__m256(condition.v)); }
SMOOTHCIOU_INLINE Lanes sqrt(Lanes a) { return Floats(_mm256_sqrt_ps(a.v)); }
SMOOTHCIOU_INLINE Lanes maximum(Lanes a, Lanes b) { return Floats(_mm256_max_ps(a.v, b.v)); }
SMOOTHCIOU_INLINE Lanes minimum(Lanes a, Lanes b) { return Floats(_mm256_min_ps(a.v, b.v)); }
#else
SMOOTHCIOU_INLINE bool any(Mask condition) {
  int32_t found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= condition.v[lane];
  return found;
}
SMOOTHCIOU_INLINE Lanes sqrt(Lanes a) {
  for (int lane = 0; lane < kLanes; ++lane) a.v[lane] = __builtin_sqrtf(a.v[lane]);
  return a;
}
SMOOTHCIOU_INLINE Lanes maximum(Lanes a, Lanes b) { return where(a > b, a, b); }
SMOOTHCIOU_INLINE Lanes minimum(Lanes a, Lanes b) { return where(a < b, a, b); }
#endif

SMOOTHCIOU_INLINE Lanes floor(Lanes a) {
  for (int lane = 0; lane < kLanes; ++lane) a.v[lane] = __builtin_floorf(a.v[lane]);
  return a;
}

// The same lanes in float64.
struct WideLanes {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  Doubles v;
  SMOOTHCIOU_INLINE WideLanes(const Doubles& values) : v(values) {}
  SMOOTHCIOU_INLINE explicit WideLanes(double value) : v(value - Doubles{}) {}
};

SMOOTHCIOU_INLINE WideLanes operator+(const WideLanes& a, const WideLanes& b) { return a.v + b.v; }
SMOOTHCIOU_INLINE WideLanes operator-(const WideLanes& a, const WideLanes& b) { return a.v - b.v; }
SMOOTHCIOU_INLINE WideLanes operator*(const WideLanes& a, const WideLanes& b) { return a.v * b.v; }
SMOOTHCIOU_INLINE WideLanes to_double(Lanes a) { return __builtin_convertvector(a.v, WideLanes::Doubles); }
template <class V>
SMOOTHCIOU_INLINE V from_double(const WideLanes& a) { return Lanes(__builtin_convertvector(a.v, Floats)); }

// Two terms at a time, which halves the chain of dependent operations.
template <int degree, class V, class Coefficient>
SMOOTHCIOU_INLINE V series(V x, Coefficient coefficient) {
  static_assert(degree % 2 == 1);
  auto two_terms = [&](int power) { return V(coefficient(power + 1)) * x + V(coefficient(power)); };
  V sum = two_terms(degree - 1);
#pragma GCC unroll 10
  for (int power = degree - 3; power >= 0; power -= 2) sum = sum * (x * x) + two_terms(power);
  return sum;
}

constexpr double kLn2 = 0.69314718055994530942, kPi = 3.14159265358979323846;

// Results below e^-60 are 0, so that no product becomes subnormal, which is slow.
SMOOTHCIOU_INLINE Lanes exp(Lanes x) {
  Lanes rounder(0x1.8p23), shifted = x * Lanes(1 / kLn2) + rounder, rest = x - (shifted - rounder) * Lanes(kLn2);
  Lanes near_one = series<7>(rest, [](int power) {
    constexpr double factorial[] = {1, 1, 2, 6, 24, 120, 720, 5040};
    return 1 / factorial[power];
  });
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  Lanes power_of_two = Floats((Bits(shifted.v) + 127) << 23);
  return where(x < Lanes(-60), Lanes(0), where(x > Lanes(88), Lanes(HUGE_VAL), near_one * power_of_two));
}

// A subnormal x counts as 0.
SMOOTHCIOU_INLINE Lanes log(Lanes x) {
  const Ints offset = Ints(fabs(x).v) - 0x3f3504f3;  // the mantissa then lies in [sqrt(1/2), sqrt(2))
  Lanes mantissa = Floats((offset & 0x7fffff) + 0x3f3504f3);
  Lanes exponent = __builtin_convertvector(offset >> 23, Floats);
  Lanes s = (mantissa - Lanes(1)) / (mantissa + Lanes(1));
  Lanes usual = exponent * Lanes(kLn2) + s * series<3>(s * s, [](int power) { return 2.0 / (2 * power + 1); });
  Lanes edge = where(x < Lanes(0), Lanes(NAN), where(x < Lanes(1), Lanes(-HUGE_VAL), x));
  return where(Lanes(0x1p-126) <= x && x < Lanes(HUGE_VAL), usual, edge);
}

// Turning by a multiple of 45 degrees leaves a tangent under 0.42 for the series.
template <int degree, class V>
SMOOTHCIOU_INLINE V atan_by_series(V y) {
  V rise = fabs(y), one(1);
  auto steep = rise > V(2.414213562373095), tilted = rise > V(0.414213562373095);
  V t = where(steep, -one, where(tilted, rise - one, rise)) / where(steep, rise, where(tilted, rise + one, one));
  V turn = where(steep, V(kPi / 2), where(tilted, V(kPi / 4), V(0)));
  V angle = turn + t * series<degree>(t * t, [](int power) { return (power % 2 ? -1.0 : 1.0) / (2 * power + 1); });
  return where(y < V(0), -angle, angle);
}

SMOOTHCIOU_INLINE Lanes atan(Lanes y) { return atan_by_series<7>(y); }

// Lane i of the result is lane Pattern::source(i) of a and b laid end to end.
template <class Pattern, int... lane>
SMOOTHCIOU_INLINE Lanes shuffle(Lanes a, Lanes b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return Floats(__builtin_shufflevector(a.v, b.v, Pattern::source(lane)...));
#else
  return __builtin_shuffle(a.v, b.v, Ints{Pattern::source(lane)...});
#endif
}

template <class Pattern>
SMOOTHCIOU_INLINE Lanes shuffle(Lanes a, Lanes b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Within each group of four lanes, `width` lanes of a, then of b, and so on, starting at `first`.
template <int width, int first>
struct Zip {
  static constexpr int source(int lane) {
    const int i = lane % 4;
    return lane - i + first + (width == 1 ? i / 2 + i % 2 * kLanes : i % 2 + i / 2 * kLanes);
  }
};

// Turns boxes into coordinates and back. It stays within groups of four lanes, where shuffles are
// cheapest, and so leaves the rows in another order: see ToLanes and ToRows.
SMOOTHCIOU_INLINE void transpose(Lanes (&m)[4]) {
  Lanes a = shuffle<Zip<1, 0>>(m[0], m[1]), b = shuffle<Zip<1, 2>>(m[0], m[1]);
  Lanes c = shuffle<Zip<1, 0>>(m[2], m[3]), d = shuffle<Zip<1, 2>>(m[2], m[3]);
  m[0] = shuffle<Zip<2, 0>>(a, c);
  m[1] = shuffle<Zip<2, 2>>(a, c);
  m[2] = shuffle<Zip<2, 0>>(b, d);
  m[3] = shuffle<Zip<2, 2>>(b, d);
}

// Five vectors of five-number boxes hold each column once in every lane. So a column is a blend of the five, with its
// rows in another order.
template <int vector, int column>
struct BlendFive {
  static constexpr int source(int lane) { return (vector * kLanes + lane) % 5 == column ? kLanes + lane : lane; }
};
template <int column>
struct FiveToRows {
  static constexpr int source(int row) { return (5 * row + column) % kLanes; }
};
template <int column>
struct FiveToLanes {
  static constexpr int source(int lane, int row = 0) { return FiveToRows<column>::source(row) == lane ? row : source(lane, row + 1); }
};

template <int column, int... vector>
SMOOTHCIOU_INLINE Lanes column_of_five(const float* from, std::integer_sequence<int, vector...>) {
  Lanes blend = Lanes::load(from);
  ((blend = shuffle<BlendFive<vector, column>>(blend, Lanes::load(from + vector * kLanes))), ...);
  return shuffle<FiveToRows<column>>(blend, blend);
}

template <int vector, int... column>
SMOOTHCIOU_INLINE Lanes vector_of_five(const Lanes (&columns)[5], std::integer_sequence<int, column...>) {
  Lanes blend = shuffle<FiveToLanes<0>>(columns[0], columns[0]);
  ((blend = shuffle<BlendFive<vector, column>>(blend, shuffle<FiveToLanes<column>>(columns[column], columns[column]))), ...);
  return blend;
}

struct ToLanes {
  static constexpr int source(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }
};
struct ToRows {
  static constexpr int source(int row) { return row % (kLanes / 4) * 4 + row / (kLanes / 4); }
};

}  // namespace
}  // namespace smoothciou
