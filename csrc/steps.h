// A kind that is chosen at run time, as a list of steps. smoothciou_kernels/kinds/compose.py makes the list.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kinds.h"

namespace smoothciou {

// Python sends a kind with more steps or settings to Triton or to the reference.
constexpr int kMostSteps = 16, kMostNumbers = 16;

// What a step does with its value. A base ends one part of the sum.
enum class Role : int8_t { base, replaces_iou, factor };

struct Step {
  double weight;
  Role role;
  int8_t formula;
  int8_t settings[14];  // places among the call's numbers
};
static_assert(sizeof(Step) == 24 && kMostSettings <= 14);

// to += factor * from, for the gradient in every field of the pair but `iou`.
template <bool oriented, class V>
SMOOTHCIOU_INLINE void add_gradients(Outcome<V>& to, V factor, const Outcome<V>& from) {
#define SMOOTHCIOU_ADD(field) to.d_##field = to.d_##field + factor * from.d_##field;
  SMOOTHCIOU_FIELDS(SMOOTHCIOU_ADD)
  if constexpr (oriented) { SMOOTHCIOU_ORIENTED_FIELDS(SMOOTHCIOU_ADD) }
#undef SMOOTHCIOU_ADD
}

// Hides from nvcc that a value is the same at every step. Otherwise it computes parts of all formulas before the loop,
// and runs out of registers.
template <class... V>
SMOOTHCIOU_INLINE void hide_from_nvcc([[maybe_unused]] V&... values) {
#ifdef __CUDA_ARCH__
  const auto hide = [](auto& value) {
    if constexpr (sizeof value == 8) asm volatile("" : "+d"(value));
    else asm volatile("" : "+f"(value));
  };
  (hide(values), ...);
#endif
}

struct Steps {
  int count;
  Step steps[kMostSteps];

  SMOOTHCIOU_INLINE bool is_one_formula() const { return count == 1 && steps[0].weight == 1; }

  template <class V, class AnyPair>
  struct Evaluate {
    const AnyPair& pair;
    V apart;
    const V* settings;
    Outcome<V>& out;

    template <class Formula>
    SMOOTHCIOU_INLINE void operator()(Formula) const { out = Formula::of(pair, apart, settings); }
  };

  template <class V, class AnyPair, class Real>
  SMOOTHCIOU_INLINE Outcome<V> evaluate(int at, const AnyPair& pair, V apart, const Real* numbers) const {
    V settings[kMostSettings];
    for (int i = 0; i < kMostSettings; ++i) settings[i] = V(numbers[steps[at].settings[i]]);
    Outcome<V> out;
    with_formula(steps[at].formula, Evaluate<V, AnyPair>{pair, apart, settings, out});
    return out;
  }

  // As a formula's `of`. A factor is constant in the gradient.
  template <class V, class AnyPair, class Real>
  SMOOTHCIOU_INLINE Outcome<V> of(AnyPair pair, V apart, const Real* numbers) const {
    constexpr bool oriented = !std::is_same_v<AnyPair, Pair<V, decltype(pair.widened)>>;
    Outcome<V> total, replaced;
    total.gate = V(1);
    V factor(1);
    bool is_replaced = false;
    for (int at = 0; at < count; ++at) {
      if constexpr (oriented) hide_from_nvcc(pair.dx, pair.dy, pair.w, pair.h, pair.target_w, pair.target_h, pair.hull_w, pair.hull_h, pair.sin);
      Outcome<V> out = evaluate(at, pair, apart, numbers);
      total.gate = total.gate * out.gate;
      if (steps[at].role == Role::factor) {
        factor = factor * out.value;
        continue;
      }
      if (is_replaced) {  // the chain rule through the IoU that this step was given
        add_gradients<oriented>(out, out.d_iou, replaced);
        out.d_iou = out.d_iou * replaced.d_iou;
      }
      is_replaced = steps[at].role == Role::replaces_iou;
      if (is_replaced) {
        replaced = out, pair.iou = out.value;
        continue;
      }
      factor = factor * V(steps[at].weight);
      total.value = total.value + factor * out.value, total.d_iou = total.d_iou + factor * out.d_iou;
      add_gradients<oriented>(total, factor, out);
      factor = V(1), pair.iou = pair.plain_iou;
    }
    return total;
  }
};

// The same for a list that `is_one_formula`, with fewer values alive at once.
struct OneStep {
  const Steps& list;

  template <class V, class AnyPair, class Real>
  SMOOTHCIOU_INLINE Outcome<V> of(const AnyPair& pair, V apart, const Real* numbers) const {
    return list.evaluate(0, pair, apart, numbers);
  }
};

}  // namespace smoothciou
