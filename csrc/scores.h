// box_overlap's matrix, in float32 and float64, for the four scores that detectors match by.
// Most boxes meet many others, so each is turned into columns once for a whole tile of pairs.
#pragma once

#include "cpu.h"
#include "tile.h"

namespace smoothciou {
namespace {

typedef double Doubles __attribute__((vector_size(sizeof(Floats))));

struct DoubleMask {
  decltype(Doubles{} < Doubles{}) v;
};

// As Lanes, with what those four scores need.
struct DoubleLanes {
  Doubles v;
  DoubleLanes() = default;
  SMOOTHCIOU_INLINE DoubleLanes(Doubles values) : v(values) {}
  SMOOTHCIOU_INLINE explicit DoubleLanes(double value) : v(value - Doubles{}) {}
};

#define SMOOTHCIOU_OPERATOR(Result, Given, symbol, on_vectors) \
  SMOOTHCIOU_INLINE Result operator symbol(Given a, Given b) { return {a.v on_vectors b.v}; }
SMOOTHCIOU_OPERATOR(DoubleLanes, DoubleLanes, +, +)
SMOOTHCIOU_OPERATOR(DoubleLanes, DoubleLanes, -, -)
SMOOTHCIOU_OPERATOR(DoubleLanes, DoubleLanes, *, *)
SMOOTHCIOU_OPERATOR(DoubleLanes, DoubleLanes, /, /)
SMOOTHCIOU_OPERATOR(DoubleMask, DoubleLanes, <, <)
SMOOTHCIOU_OPERATOR(DoubleMask, DoubleLanes, >, >)
SMOOTHCIOU_OPERATOR(DoubleMask, DoubleLanes, <=, <=)
SMOOTHCIOU_OPERATOR(DoubleMask, DoubleLanes, ==, ==)
SMOOTHCIOU_OPERATOR(DoubleMask, DoubleMask, &&, &)
#undef SMOOTHCIOU_OPERATOR

SMOOTHCIOU_INLINE DoubleLanes operator-(DoubleLanes a) { return -a.v; }
SMOOTHCIOU_INLINE DoubleLanes where(DoubleMask condition, DoubleLanes a, DoubleLanes b) { return condition.v ? a.v : b.v; }
SMOOTHCIOU_INLINE DoubleLanes fabs(DoubleLanes a) { return Doubles(decltype(DoubleMask::v)(a.v) & INT64_MAX); }
SMOOTHCIOU_INLINE DoubleLanes atan(DoubleLanes y) { return atan_by_series<19>(y); }
SMOOTHCIOU_INLINE bool any(DoubleMask condition) { return any(Mask{Ints(condition.v)}); }
#if SMOOTHCIOU_LANES == 8 && defined(__AVX2__)
SMOOTHCIOU_INLINE DoubleLanes maximum(DoubleLanes a, DoubleLanes b) { return Doubles(_mm256_max_pd(a.v, b.v)); }
SMOOTHCIOU_INLINE DoubleLanes minimum(DoubleLanes a, DoubleLanes b) { return Doubles(_mm256_min_pd(a.v, b.v)); }
#endif
SMOOTHCIOU_INLINE DoubleLanes log(DoubleLanes a) {
  for (int lane = 0; lane < kLanes / 2; ++lane) a.v[lane] = std::log(a.v[lane]);
  return a;
}

// One of the matrix's two directions: how many pairs lie that way, and the strides of the boxes and of the scores.
struct Direction {
  int64_t count, pred, target, out;
};

template <class V>
struct Columns {
  using Real = std::decay_t<decltype(V().v[0])>;
  static constexpr int kWidth = sizeof(V) / sizeof(Real);
  V at[kTile / kWidth][kUpright];
  int step;  // 0 if one box meets the whole tile

  void fill(const Operand& boxes, int64_t offset, int64_t stride, int count) {
    step = stride != 0;
    with_floats(boxes, [&](const auto* data) {
      // The last vector is padded with the last box.
      for (int i = 0; i < kUpright; ++i) {
        const auto* column = data + offset + i * boxes.column_stride;
        at[step * ((count - 1) / kWidth)][i] = V(decode<Real>(column[(count - 1) * stride]));
        for (unsigned row = 0; row < unsigned(step * count); ++row) at[row / kWidth][i].v[row % kWidth] = decode<Real>(column[row * stride]);
      }
    });
  }
};

template <class V, class Formula>
__attribute__((noinline)) void score_tile(BoxFormat box_format, const Columns<V>& pred, const Columns<V>& target, int count, V* out) {
  const V* no_settings = nullptr;
  for (int i = 0; i * Columns<V>::kWidth < count; ++i) {
    Measured<V> raw = measure(box_format, pred.at[i * pred.step], target.at[i * target.step]);
    if (any(raw.is_degenerate())) out[i] = V(1) - pair_loss<true>(Formula(), box_format, raw, no_settings, V(0), true).loss;
    else out[i] = V(1) - pair_loss<false>(Formula(), box_format, raw, no_settings, V(0), true).loss;
  }
}

// Scores the pairs from `first`: in tiles `along` one direction, and each tile `across` the other.
template <class V>
void score_block(const Call& call, decltype(score_tile<V, kinds::iou>)* score, int64_t first, Direction along, Direction across) {
  using Real = typename Columns<V>::Real;
  Columns<V> pred, target;
  V scores[kTile / Columns<V>::kWidth];
  const int64_t pred_at = call.nesting.offset(call.pred, first), target_at = call.nesting.offset(call.target, first);
  for (int64_t i = 0; i < along.count; i += kTile) {
    const int count = int(smoothciou::minimum<int64_t>(kTile, along.count - i));
    for (int64_t j = 0; j < across.count; ++j) {
      if (!j || across.pred) pred.fill(call.pred, pred_at + i * along.pred + j * across.pred, along.pred, count);
      if (!j || across.target) target.fill(call.target, target_at + i * along.target + j * across.target, along.target, count);
      score(call.box_format, pred, target, count, scores);
      Real* out = static_cast<Real*>(call.loss.data) + first + i * along.out + j * across.out;
      const Real* values = reinterpret_cast<const Real*>(scores);
      if (along.out == 1) memcpy(out, values, count * sizeof(Real));
      else for (int at = 0; at < count; ++at) out[at * along.out] = values[at];
    }
  }
}

// Scores rows `begin` to `end` or, in a Nesting, the runs that start among them.
template <class V, class Formula>
void score_rows(const Call& call, int64_t begin, int64_t end) {
  constexpr int64_t kShortRun = 48;  // below this, tiles that cross the runs are quicker
  const auto score = score_tile<V, Formula>;
  const auto [inner, middle] = call.nesting;
  const Direction in_run{inner ? inner : end - begin, call.pred.row_stride, call.target.row_stride, 1};
  if (!inner) return score_block<V>(call, score, begin, in_run, {1, 0, 0, 0});
  for (int64_t run = (begin + inner - 1) / inner, last = (end + inner - 1) / inner; run < last;) {
    const Direction runs{smoothciou::minimum(middle - run % middle, last - run), call.pred.middle_stride, call.target.middle_stride, inner};
    if (inner < kShortRun && inner < runs.count) score_block<V>(call, score, run * inner, runs, in_run);
    else score_block<V>(call, score, run * inner, in_run, runs);
    run += runs.count;
  }
}

ScoreRows* scorer(const Call& call) {
  ScoreRows* found = nullptr;
  with_formula(call.kind.steps[0].formula, [&](auto formula) {
    using F = decltype(formula);
    if constexpr (std::is_same_v<F, kinds::iou> || std::is_same_v<F, kinds::giou> || std::is_same_v<F, kinds::diou> ||
                  std::is_same_v<F, kinds::ciou>) {
      found = call.in_float64() ? score_rows<DoubleLanes, F> : score_rows<Lanes, F>;
    }
  });
  return found;
}

}  // namespace
}  // namespace smoothciou
