// The float32 CPU kernel, compiled once for each instruction set with SMOOTHCIOU_LANES and SMOOTHCIOU_SET defined.
#include "cpu.h"
#include "scores.h"
#include "tile.h"
#include "twin.h"

namespace smoothciou {
namespace {

struct Arrays {
  const float *pred, *target, *gain;
  float *loss, *grad_pred, *grad_target;
  const float* settings;
  BoxFormat box_format;
  bool scores;
};

SMOOTHCIOU_INLINE void load_column(const float* from, Lanes& column) {
  column = shuffle<ToLanes>(Lanes::load(from), Lanes::load(from));
}

SMOOTHCIOU_INLINE void store_column(Lanes column, float* to) { shuffle<ToRows>(column, column).store(to); }

SMOOTHCIOU_INLINE void load_boxes(const float* from, Lanes (&boxes)[4]) {
  for (int i = 0; i < 4; ++i) boxes[i] = Lanes::load(from + i * kLanes);
  transpose(boxes);
}

SMOOTHCIOU_INLINE void store_boxes(Lanes (&boxes)[4], float* to) {
  transpose(boxes);
  for (int i = 0; i < 4; ++i) boxes[i].store(to + i * kLanes);
}

SMOOTHCIOU_INLINE void load_column(const float* from, Twin& column) {
  load_column(from, column.a);
  load_column(from + kLanes, column.b);
}

SMOOTHCIOU_INLINE void store_column(Twin column, float* to) {
  store_column(column.a, to);
  store_column(column.b, to + kLanes);
}

SMOOTHCIOU_INLINE void load_boxes(const float* from, Twin (&boxes)[4]) {
  Lanes a[4], b[4];
  load_boxes(from, a);
  load_boxes(from + 4 * kLanes, b);
  for (int i = 0; i < 4; ++i) boxes[i] = {a[i], b[i]};
}

SMOOTHCIOU_INLINE void store_boxes(Twin (&boxes)[4], float* to) {
  Lanes a[4], b[4];
  for (int i = 0; i < 4; ++i) a[i] = boxes[i].a, b[i] = boxes[i].b;
  store_boxes(a, to);
  store_boxes(b, to + 4 * kLanes);
}

// Returns a bit for each step of rows that holds a degenerate box, which only `guarded` computes rightly.
template <class V, bool guarded, Gradients gradients, class Formula>
__attribute__((noinline)) uint32_t compute(const Formula& formula, const Arrays io, int begin, int end) {
  static_assert(kTile / kStep <= 32);
  V settings[kMostSettings];
  for (int i = 0; i < kMostSettings; ++i) settings[i] = V(io.settings[i]);
  uint32_t degenerate = 0;
  for (int row = begin; row < end; row += sizeof(V) / sizeof(float)) {
    V pred[4], target[4], gain(0);
    load_boxes(io.pred + kUpright * row, pred);
    load_boxes(io.target + kUpright * row, target);
    if (gradients != Gradients::none) load_column(io.gain + row, gain);
    Measured<V> raw = measure(io.box_format, pred, target);
    if (!guarded) degenerate |= uint32_t(any(raw.is_degenerate())) << (row / kStep);
    PairLoss<V> pair;
    if constexpr (std::is_same_v<Formula, Steps>) pair = pair_loss<guarded>(formula, io.box_format, raw, io.settings, gain, io.scores);
    else pair = pair_loss<guarded>(formula, io.box_format, raw, settings, gain, false);
    store_column(pair.loss, io.loss + row);
    if (gradients != Gradients::none) store_boxes(pair.d_pred, io.grad_pred + kUpright * row);
    if (gradients == Gradients::both) store_boxes(pair.d_target, io.grad_target + kUpright * row);
  }
  return degenerate;
}

// Each kind has loops of its own for what training asks, without guards, and all composed kinds share one.
// One more loop does the rest for all.
void compute_tile(const Call& call, const Arrays& io, int rows) {
  uint32_t left = ~0u;
  if (call.kind.is_one_formula()) {
    with_formula(call.kind.steps[0].formula, [&](auto formula) {
      if constexpr (!decltype(formula)::is_prefix) {
        if (call.gradients() == Gradients::none) left = compute<Twin, false, Gradients::none>(formula, io, 0, rows);
        if (call.gradients() == Gradients::pred) left = compute<Twin, false, Gradients::pred>(formula, io, 0, rows);
      }
    });
  } else if (call.gradients() != Gradients::both) {
    left = compute<Twin, false, Gradients::pred>(call.kind, io, 0, rows);
  }
  for (int row = 0; left && row < rows; row += kStep, left >>= 1) {
    if (left & 1) compute<Lanes, true, Gradients::both>(call.kind, io, row, row + kStep);
  }
}

// One loop serves every kind. An output that is not wanted is not computed.
template <int... i>
void compute_oriented_tile(const Call& call, const Arrays io, int rows, std::integer_sequence<int, i...> five) {
  const Gradients gradients = call.gradients();
  for (int row = 0; row < rows; row += kLanes) {
    const int first = kOriented * row;
    Lanes pred[] = {column_of_five<i>(io.pred + first, five)...}, target[] = {column_of_five<i>(io.target + first, five)...};
    auto pair = oriented_loss(call.kind, io.box_format, pred, target, io.settings, Lanes::load(io.gain + row), io.scores);
    pair.loss.store(io.loss + row);
    if (gradients == Gradients::none) continue;
    (vector_of_five<i>(pair.d_pred, five).store(io.grad_pred + first + i * kLanes), ...);
    if (gradients == Gradients::both) (vector_of_five<i>(pair.d_target, five).store(io.grad_target + first + i * kLanes), ...);
  }
}

// Multiplies in the weights, if there are any, and sums.
float finish_losses(float* loss, const float* weight, const Tile& tile) {
  for (int i = 0; weight && i < tile.rows; ++i) loss[i] *= weight[i];
  for (int i = tile.rows; i < tile.padded(); ++i) loss[i] = 0;
  Lanes sum(0);
  for (int i = 0; i < tile.padded(); i += kLanes) sum = sum + Lanes::load(loss + i);
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum.v[lane];
  return total;
}

template <int numbers>
Totals sum_tiles(const Call& call, int64_t begin, int64_t end) {
  alignas(64) float pred[numbers * kTile], target[numbers * kTile], grad_pred[numbers * kTile], grad_target[numbers * kTile];
  alignas(64) float weight[kTile], gain[kTile], loss[kTile];
  float settings[kMostNumbers];
  for (int i = 0; i < kMostNumbers; ++i) settings[i] = read_setting<float>(call, i);
  const bool upstream_by_row = call.upstream.data && call.upstream.row_stride;
  const float share = share_of(read<float>(call.divisor)) * (upstream_by_row ? 1 : read<float>(call.upstream));
  for (float& value : gain) value = share;
  const Operand row_losses = reduces(call) ? Operand{} : call.loss;
  Totals totals{0, 0};
  Tile tile;
  for (int64_t first = begin; first < end; first += tile.span) {
    tile.select(call, first, end, weight);
    if (upstream_by_row) tile.column(call.upstream, gain);
    if (call.gradients() != Gradients::none && (upstream_by_row || call.weight.data)) {
      for (int i = 0; i < tile.rows; ++i) gain[i] = (upstream_by_row ? gain[i] * share : share) * (call.weight.data ? weight[i] : 1);
    }
    const Arrays io{tile.boxes<numbers>(call.pred, call.nesting, pred),
                    tile.boxes<numbers>(call.target, call.nesting, target),
                    gain,
                    tile.output(row_losses, 1, loss),
                    tile.output(call.grad_pred, numbers, grad_pred),
                    tile.output(call.grad_target, numbers, grad_target),
                    settings,
                    call.box_format,
                    call.scores()};
    if constexpr (numbers == kOriented) compute_oriented_tile(call, io, tile.padded(), std::make_integer_sequence<int, numbers>());
    else compute_tile(call, io, tile.padded());
    for (int i = 0, end = call.scores() ? tile.padded() : 0; i < end; i += kLanes) (Lanes(1) - Lanes::load(io.loss + i)).store(io.loss + i);
    if (call.loss.data && !call.scores()) totals.loss += finish_losses(io.loss, call.weight.data ? weight : nullptr, tile);
    totals.count += tile.unmasked;
    tile.flush<1>(row_losses, io.loss);
    tile.flush<numbers>(call.grad_pred, io.grad_pred);
    tile.flush<numbers>(call.grad_target, io.grad_target);
  }
  return totals;
}

Totals sum_rows(const Call& call, int64_t begin, int64_t end) {
  return call.numbers() == kOriented ? sum_tiles<kOriented>(call, begin, end) : sum_tiles<kUpright>(call, begin, end);
}

void scale_rows(const Scaling& scaling, int64_t begin, int64_t end) {
  alignas(64) float scaled[kTile];
  const float upstream = scaling.upstream;
  for (int64_t first = scaling.numbers * begin, last = scaling.numbers * end; first < last; first += kTile) {
    const int count = int(last - first < kTile ? last - first : kTile);
    for (int i = 0; i < count; ++i) scaled[i] = scaling.kept[first + i] * upstream;
    with_floats(scaling.grad, [&](auto* grad) { encode_all(scaled, grad + first, count); });
  }
}

}  // namespace

const InstructionSet SMOOTHCIOU_SET{SMOOTHCIOU_TEXT(SMOOTHCIOU_SET), sum_rows, scale_rows, scorer};

}  // namespace smoothciou
