// One row at a time: what a CUDA thread does, and a CPU where it has no vectors.
#pragma once

#include <type_traits>

#include "call.h"

namespace smoothciou {

// Four numbers are aligned, so that a GPU moves them with one instruction.
template <class T, int numbers>
struct alignas(numbers != 4 ? sizeof(T) : 4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) Box {
  T at[numbers];
};

template <class Real, int numbers>
SMOOTHCIOU_INLINE void read_box(const Operand& boxes, int64_t offset, Real (&out)[numbers]) {
  with_floats(boxes, [&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    data += offset;
    Box<T, numbers> box;
    if (numbers == 4 && boxes.column_stride == 1 && reinterpret_cast<uintptr_t>(data) % alignof(decltype(box)) == 0) {
      box = *reinterpret_cast<const decltype(box)*>(data);
    } else {
      for (int i = 0; i < numbers; ++i) box.at[i] = data[i * boxes.column_stride];
    }
    for (int i = 0; i < numbers; ++i) out[i] = decode<Real>(box.at[i]);
  });
}

// Outputs come straight from torch's allocator, so they are aligned.
template <class Real, int numbers>
SMOOTHCIOU_INLINE void write_box(const Operand& boxes, int64_t row, const Real (&values)[numbers]) {
  if (!boxes.data) return;
  with_floats(boxes, [&](auto* data) {
    Box<std::remove_pointer_t<decltype(data)>, numbers> box;
    for (int i = 0; i < numbers; ++i) encode(values[i], box.at[i]);
    reinterpret_cast<decltype(box)*>(data)[row] = box;
  });
}

// Visits rows begin, begin + stride, ... below end, adding each to `loss` and `count`.
template <class Real, Gradients gradients, int numbers = kUpright, class Kind, class Sum>
SMOOTHCIOU_INLINE void visit_rows(const Call& call, const Kind& kind, const Real* settings, int64_t begin, int64_t end,
                                  int64_t stride, Sum& loss, Sum& count) {
  const Real share = share_of(read<Real>(call.divisor));
  for (int64_t row = begin; row < end; row += stride) {
    const bool present = unmasked(call, row);
    const Real weight = present ? read<Real>(call.weight, row) : Real(0);
    PairLoss<Real, numbers> pair{};
    if (weight != Real(0)) {
      Real pred[numbers], target[numbers];
      read_box(call.pred, call.nesting.offset(call.pred, row), pred);
      read_box(call.target, call.nesting.offset(call.target, row), target);
      const Real upstream = read<Real>(call.upstream, row) * share * weight;
      if constexpr (numbers == kOriented) pair = oriented_loss(kind, call.box_format, pred, target, settings, upstream, call.scores());
      else pair = pair_loss<true>(kind, call.box_format, measure(call.box_format, pred, target), settings, upstream, call.scores());
    }
    const Real weighted = call.scores() ? 1 - pair.loss : pair.loss * weight;
    loss += weighted;
    count += Sum(present);
    if (call.loss.data && !reduces(call)) static_cast<Real*>(call.loss.data)[row] = weighted;
    if (gradients != Gradients::none) write_box(call.grad_pred, row, pair.d_pred);
    if (gradients == Gradients::both) write_box(call.grad_target, row, pair.d_target);
  }
}

template <class Real>
Totals sum_rows(const Call& call, int64_t begin, int64_t end) {
  Totals totals{0, 0};
  Real settings[kMostNumbers];
  for (int i = 0; i < kMostNumbers; ++i) settings[i] = read_setting<Real>(call, i);
  if (call.numbers() == kOriented) {
    visit_rows<Real, Gradients::both, kOriented>(call, call.kind, settings, begin, end, 1, totals.loss, totals.count);
  } else if (!call.kind.is_one_formula()) {
    visit_rows<Real, Gradients::both>(call, call.kind, settings, begin, end, 1, totals.loss, totals.count);
  } else if (call.gradients() == Gradients::none) {
    visit_rows<Real, Gradients::none>(call, OneStep{call.kind}, settings, begin, end, 1, totals.loss, totals.count);
  } else {
    visit_rows<Real, Gradients::both>(call, OneStep{call.kind}, settings, begin, end, 1, totals.loss, totals.count);
  }
  return totals;
}

}  // namespace smoothciou
