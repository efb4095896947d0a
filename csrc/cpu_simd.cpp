// The float32 CPU kernel, compiled once for each instruction set with SMOOTHCIOU_LANES and
// SMOOTHCIOU_ENTRY defined. Other dtypes and layouts pass through a tile that stays in the cache.
#include <type_traits>

#include "cpu.h"
#include "twin.h"

namespace smoothciou {
namespace {

constexpr int kTile = 256;

template <class T>
void decode_all(const T* from, float* to, int count) {
  int i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Half>) {
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
  }
#endif
  for (; i < count; ++i) to[i] = decode<float>(from[i]);
}

template <class T>
void encode_all(const float* from, T* to, int count) {
  int i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, Half>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
  }
#endif
  for (; i < count; ++i) encode(from[i], to[i]);
}

// `rows` rows from `first`, seen as contiguous float32 padded to whole pairs of vectors.
struct Tile {
  int64_t first;
  int rows, padded;

  bool in_place(const Operand& operand, int columns) const {
    return operand.dtype == DType::float32 && rows == padded && operand.row_stride == columns &&
           operand.column_stride == 1;
  }

  const float* boxes(const Operand& operand, float* buffer) const {
    if (in_place(operand, 4)) return static_cast<const float*>(operand.data) + 4 * first;
    with_floats(operand, [&](const auto* data) {
      data += first * operand.row_stride;
      if (operand.row_stride == 4 && operand.column_stride == 1) return decode_all(data, buffer, 4 * rows);
      for (int row = 0; row < rows; ++row) {
        for (int i = 0; i < 4; ++i) {
          buffer[4 * row + i] = decode<float>(data[row * operand.row_stride + i * operand.column_stride]);
        }
      }
    });
    for (int i = 4 * rows; i < 4 * padded; ++i) buffer[i] = 0;
    return buffer;
  }

  void column(const Operand& operand, float* buffer) const {
    if (!operand.data || operand.row_stride == 0) {
      const float value = read<float>(operand);
      for (int row = 0; row < rows; ++row) buffer[row] = value;
    } else if (operand.dtype == DType::float32 && operand.row_stride == 1) {
      decode_all(static_cast<const float*>(operand.data) + first, buffer, rows);
    } else {
      for (int row = 0; row < rows; ++row) buffer[row] = read<float>(operand, first + row);
    }
    for (int row = rows; row < padded; ++row) buffer[row] = 0;
  }

  // Zeroes the weights of masked rows and counts the others.
  int apply_mask(const Operand& mask, float* weight) const {
    if (!mask.data) return rows;
    const uint8_t* present = static_cast<const uint8_t*>(mask.data) + first * mask.row_stride;
    int count = 0;
    for (int row = 0; row < rows; ++row) {
      const int32_t kept = present[row * mask.row_stride] != 0;
      weight[row] = bits_as<float>(bits_as<int32_t>(weight[row]) & -kept);
      count += kept;
    }
    return count;
  }

  float* output(const Operand& operand, int columns, float* buffer) const {
    return operand.data && in_place(operand, columns) ? static_cast<float*>(operand.data) + columns * first : buffer;
  }

  void flush(const Operand& operand, int columns, const float* values) const {
    if (!operand.data || in_place(operand, columns)) return;
    with_floats(operand, [&](auto* data) { encode_all(values, data + columns * first, columns * rows); });
  }
};

struct TileData {
  const float *pred, *target, *weight, *upstream;
  float *loss, *grad_pred, *grad_target;
  float lambda_dist, eps_shape, share;
};

SMOOTHCIOU_INLINE Lanes load_column(const float* from) {
  const Lanes values = Lanes::load(from);
  return shuffle<ToLanes>(values, values);
}

SMOOTHCIOU_INLINE void load_boxes(const float* from, Lanes (&boxes)[4]) {
  for (int i = 0; i < 4; ++i) boxes[i] = Lanes::load(from + i * kLanes);
  transpose(boxes);
}

SMOOTHCIOU_INLINE void store_boxes(Lanes (&boxes)[4], float* to) {
  transpose(boxes);
  for (int i = 0; i < 4; ++i) boxes[i].store(to + i * kLanes);
}

SMOOTHCIOU_INLINE float add_lanes(Lanes sum) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum.v[lane];
  return total;
}

SMOOTHCIOU_INLINE void load_twins(const float* from, Twin (&boxes)[4]) {
  Lanes a[4], b[4];
  load_boxes(from, a);
  load_boxes(from + 4 * kLanes, b);
  for (int i = 0; i < 4; ++i) boxes[i] = {a[i], b[i]};
}

// sum_vectors for uniform Smooth CIoU. Only that kind has a chain of operations long enough to gain from twins.
float sum_twins(Formula formula, const TileData io, int rows) {
  formula.kind = Kind::smooth_ciou;
  Lanes sum(0);
  for (int row = 0; row < rows; row += 2 * kLanes) {
    Twin pred[4], target[4];
    load_twins(io.pred + 4 * row, pred);
    load_twins(io.target + 4 * row, target);
    PairLoss<Twin> pair = pair_loss(formula, pred, target, Twin(io.lambda_dist), Twin(io.eps_shape), Twin(io.share));
    sum = sum + (pair.loss.a + pair.loss.b);
    Lanes a[4], b[4];
    for (int i = 0; i < 4; ++i) a[i] = pair.d_pred[i].a, b[i] = pair.d_pred[i].b;
    store_boxes(a, io.grad_pred + 4 * row);
    store_boxes(b, io.grad_pred + 4 * (row + kLanes));
  }
  return add_lanes(sum);
}

// `uniform`: no weight, mask or per-row loss, so that a tenth of the work can be left out.
template <Gradients gradients, bool uniform, Kind kind>
float sum_vectors(Formula formula, const TileData io, int rows) {
  formula.kind = kind;
  Lanes sum(0);
  for (int row = 0; row < rows; row += kLanes) {
    const Lanes weight = uniform ? Lanes(1) : load_column(io.weight + row);
    const Mask live = weight != Lanes(0);
    if (!uniform && !any(live)) {
      Lanes(0).store(io.loss + row);
      for (int i = 0; i < 4; ++i) {
        if (gradients != Gradients::none) Lanes(0).store(io.grad_pred + 4 * row + i * kLanes);
        if (gradients == Gradients::both) Lanes(0).store(io.grad_target + 4 * row + i * kLanes);
      }
      continue;
    }
    Lanes pred[4], target[4];
    load_boxes(io.pred + 4 * row, pred);
    load_boxes(io.target + 4 * row, target);
    const Lanes upstream = (uniform ? Lanes(1) : load_column(io.upstream + row)) * Lanes(io.share) * weight;
    PairLoss<Lanes> pair = pair_loss(formula, pred, target, Lanes(io.lambda_dist), Lanes(io.eps_shape), upstream);
    if (!uniform) {
      pair.loss = where(live, pair.loss * weight, Lanes(0));
      shuffle<ToRows>(pair.loss, pair.loss).store(io.loss + row);
      for (int i = 0; i < 4; ++i) {
        pair.d_pred[i] = where(live, pair.d_pred[i], Lanes(0));
        pair.d_target[i] = where(live, pair.d_target[i], Lanes(0));
      }
    }
    sum = sum + pair.loss;
    if (gradients != Gradients::none) store_boxes(pair.d_pred, io.grad_pred + 4 * row);
    if (gradients == Gradients::both) store_boxes(pair.d_target, io.grad_target + 4 * row);
  }
  return add_lanes(sum);
}

template <Gradients gradients, bool uniform = false>
Totals sum_tiles(const Call& call, int64_t begin, int64_t end) {
  constexpr decltype(&sum_vectors<gradients, uniform, Kind::iou>) by_kind[] = {
      uniform ? sum_twins : sum_vectors<gradients, false, Kind::smooth_ciou>,
      sum_vectors<gradients, uniform, Kind::iou>, sum_vectors<gradients, uniform, Kind::giou>,
      sum_vectors<gradients, uniform, Kind::diou>, sum_vectors<gradients, uniform, Kind::ciou>};
  alignas(64) float pred[4 * kTile], target[4 * kTile], grad_pred[4 * kTile], grad_target[4 * kTile];
  alignas(64) float weight[kTile], upstream[kTile], loss[kTile];
  const Operand row_losses = reduces(call) ? Operand{} : call.loss;
  Totals totals{0, 0};
  for (int64_t first = begin; first < end; first += kTile) {
    const int rows = end - first < kTile ? int(end - first) : kTile;
    const Tile tile{first, rows, (rows + 2 * kLanes - 1) & -(2 * kLanes)};
    if (!uniform) tile.column(call.weight, weight);
    totals.count += tile.apply_mask(call.mask, weight);
    if (!uniform && gradients != Gradients::none) tile.column(call.upstream, upstream);
    const TileData io{tile.boxes(call.pred, pred),
                      tile.boxes(call.target, target),
                      weight,
                      gradients == Gradients::none ? weight : upstream,
                      tile.output(row_losses, 1, loss),
                      tile.output(call.grad_pred, 4, grad_pred),
                      tile.output(call.grad_target, 4, grad_target),
                      read<float>(call.lambda_dist),
                      read<float>(call.eps_shape),
                      share_of(read<float>(call.divisor))};
    totals.loss += by_kind[int(call.formula.kind)](call.formula, io, tile.padded);
    tile.flush(row_losses, 1, io.loss);
    tile.flush(call.grad_pred, 4, io.grad_pred);
    tile.flush(call.grad_target, 4, io.grad_target);
  }
  return totals;
}

}  // namespace

Totals SMOOTHCIOU_ENTRY(const Call& call, int64_t begin, int64_t end) {
  if (call.gradients() == Gradients::none) return sum_tiles<Gradients::none>(call, begin, end);
  if (call.gradients() == Gradients::both) return sum_tiles<Gradients::both>(call, begin, end);
  const bool uniform = reduces(call) && !call.weight.data && !call.mask.data && !call.upstream.data;
  return uniform ? sum_tiles<Gradients::pred, true>(call, begin, end) : sum_tiles<Gradients::pred>(call, begin, end);
}

}  // namespace smoothciou
