// What Python asks of a driver, and typed access to the memory that it names.
// Python has checked the shapes: every operand that is present covers `rows` rows.
#pragma once

#include <cstdint>
#include <cstring>

#include "oriented.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#define SMOOTHCIOU_QUOTE(text) #text
#define SMOOTHCIOU_TEXT(macro) SMOOTHCIOU_QUOTE(macro)

namespace smoothciou {

// Numbered as DTYPES in smoothciou_kernels/core/backends/native.py.
enum class DType : int { float32, float64, float16, bfloat16, boolean, int32, int64 };
enum class Reduction : int { none, sum, mean, overlap };
enum class Gradients : int { none, pred, both };

// A strided tensor or, without data, one number for every row. Strides count elements.
struct Operand {
  void* data;
  DType dtype;
  int64_t row_stride, column_stride;
  int64_t middle_stride, outer_stride;  // of boxes in a Nesting
  double number;
};

// Rows that are not evenly spaced, as broadcast ones, lie in an (outer, middle, inner) array. Else `inner` is 0.
struct Nesting {
  int64_t inner, middle;

  SMOOTHCIOU_INLINE int64_t offset(const Operand& boxes, int64_t row) const {
    if (!inner) return row * boxes.row_stride;
    const int64_t run = row / inner;
    return row % inner * boxes.row_stride + run % middle * boxes.middle_stride + run / middle * boxes.outer_stride;
  }
};

// An output without data is not wanted. Outputs are contiguous.
struct Call {
  Steps kind;
  BoxFormat box_format;
  Reduction reduction;
  int64_t rows;
  Nesting nesting;
  Operand pred, target, weight, mask, divisor, upstream;
  Operand loss, count, grad_pred, grad_target;  // with `count`, the unmasked rows divide the loss
  int setting_count;
  Operand settings[kMostNumbers];

  SMOOTHCIOU_INLINE int numbers() const { return numbers_in_box(box_format); }
  SMOOTHCIOU_INLINE bool scores() const { return reduction == Reduction::overlap; }
  SMOOTHCIOU_INLINE bool in_float64() const { return pred.dtype == DType::float64 || target.dtype == DType::float64; }
  SMOOTHCIOU_INLINE Gradients gradients() const {
    return grad_target.data ? Gradients::both : grad_pred.data ? Gradients::pred : Gradients::none;
  }
};

template <class To, class From>
SMOOTHCIOU_INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Half { uint16_t bits; };
struct BFloat16 { uint16_t bits; };

template <class Real, class T>
SMOOTHCIOU_INLINE Real decode(T x) { return Real(x); }

template <class Real>
SMOOTHCIOU_INLINE Real decode(BFloat16 x) { return bits_as<float>(uint32_t(x.bits) << 16); }

template <class Real>
SMOOTHCIOU_INLINE Real decode(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t size = x.bits & 0x7fffu;
  const uint32_t rebias = size >= 0x7c00u ? 224u << 23 : 112u << 23;
  const float value = size < 0x400u ? float(size) * 0x1p-24f : bits_as<float>((size << 13) + rebias);
  return x.bits & 0x8000u ? -value : value;
#endif
}

// Rounds to nearest, ties to even. Like torch, it takes float64 to 16 bits by way of float32.
template <class Real, class T>
SMOOTHCIOU_INLINE void encode(Real x, T& out) { out = T(x); }

template <class Real>
SMOOTHCIOU_INLINE void encode(Real x, BFloat16& out) {
  const uint32_t bits = bits_as<uint32_t>(float(x));
  out.bits = uint16_t(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

template <class Real>
SMOOTHCIOU_INLINE void encode(Real x, Half& out) {
#ifdef __CUDA_ARCH__
  out.bits = __half_as_ushort(__float2half_rn(float(x)));
#else
  const float size = fabs(float(x));
  const uint32_t bits = bits_as<uint32_t>(size);
  uint32_t half = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  if (size < 0x1p-14f) half = bits_as<uint32_t>(size + 0.5f) & 0x7ffu;  // the addition rounds a subnormal
  if (size >= 65536.0f) half = 0x7c00u;
  if (size != size) half = 0x7e00u;
  out.bits = uint16_t(half | (bits_as<uint32_t>(float(x)) >> 16 & 0x8000u));
#endif
}

// Calls `use` with the operand's data as a pointer to its floating-point type.
template <class Use>
SMOOTHCIOU_INLINE void with_floats(const Operand& operand, Use use) {
  if (operand.dtype == DType::float32) use(static_cast<float*>(operand.data));
  else if (operand.dtype == DType::float16) use(static_cast<Half*>(operand.data));
  else if (operand.dtype == DType::bfloat16) use(static_cast<BFloat16*>(operand.data));
  else use(static_cast<double*>(operand.data));
}

template <class Real>
SMOOTHCIOU_INLINE Real read(const Operand& operand, int64_t row = 0) {
  if (!operand.data) return Real(operand.number);
  const int64_t at = row * operand.row_stride;
  if (operand.dtype == DType::boolean) return Real(static_cast<const uint8_t*>(operand.data)[at] != 0);
  if (operand.dtype == DType::int32) return Real(static_cast<const int32_t*>(operand.data)[at]);
  if (operand.dtype == DType::int64) return Real(static_cast<const int64_t*>(operand.data)[at]);
  Real value;
  with_floats(operand, [&](const auto* data) { value = decode<Real>(data[at]); });
  return value;
}

SMOOTHCIOU_INLINE bool unmasked(const Call& call, int64_t row) {
  return !call.mask.data || static_cast<const uint8_t*>(call.mask.data)[row * call.mask.row_stride];
}

// The mean of no rows is 0. A divisor that Python could not check gives NaN if it is out of range.
template <class Real>
SMOOTHCIOU_INLINE Real share_of(Real divisor) {
  if (divisor == Real(0)) return 0;
  return divisor > Real(0) && divisor < Real(INFINITY) ? Real(1) / divisor : Real(NAN);
}

// A step also reads the first number where it has no setting, so that one is always set.
template <class Real>
SMOOTHCIOU_INLINE Real read_setting(const Call& call, int place) {
  return place < call.setting_count ? read<Real>(call.settings[place]) : Real(0);
}

struct Totals {
  double loss, count;
};

template <class Real>
SMOOTHCIOU_INLINE void write_reduced(const Call& call, Totals totals) {
  if (call.count.data) *static_cast<Real*>(call.count.data) = Real(totals.count);
  const double divisor = call.count.data ? totals.count : double(read<Real>(call.divisor));
  *static_cast<Real*>(call.loss.data) = Real(totals.loss * share_of(divisor));
}

SMOOTHCIOU_INLINE bool reduces(const Call& call) { return call.loss.data && call.reduction != Reduction::none && !call.scores(); }

}  // namespace smoothciou
