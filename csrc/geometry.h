// From two upright boxes to the pair that a formula takes, and from its gradients back to the boxes' gradients.
// It is the same for every kind. docs/losses.md defines it.
// No local of a vector type is const, here or in kinds.h: GCC would copy it through memory, at twice the time.
#pragma once

#include "steps.h"

namespace smoothciou {

// Numbered as BOX_FORMATS in smoothciou_kernels/core/options.py.
enum class BoxFormat : int { xyxy, cxcywh, xywh, cxcywh_rad, cxcywhr };

// How many numbers a box has.
constexpr int kUpright = 4, kOriented = 5;
SMOOTHCIOU_INLINE int numbers_in_box(BoxFormat box_format) { return box_format < BoxFormat::cxcywh_rad ? kUpright : kOriented; }

constexpr double kMinScale = 1e-8;
constexpr double kMinSideRatio = 1e-4, kMinScoredRatio = 1e-8;

// The gradient of max(x, 0): a tie gets half.
template <class V>
SMOOTHCIOU_INLINE V step(V x) {
  return where(V(0) <= x, where(V(0) < x, V(1), V(0.5)), V(0));
}

// A pair along x or y. Positions are prediction minus target, so the origin does not matter.
template <class V>
struct Axis {
  V side, target_side;
  V low, high, shift;  // of the two edges and of the centre

  SMOOTHCIOU_INLINE V overlap() const { return maximum(target_side + minimum(high, V(0)) - maximum(low, V(0)), V(0)); }
  SMOOTHCIOU_INLINE V hull() const { return target_side + maximum(high, V(0)) - minimum(low, V(0)); }
};

template <class V>
struct Measured {
  Axis<V> x, y;
  V scale;

  SMOOTHCIOU_INLINE V min_side() const { return V(kMinSideRatio) * scale; }
  SMOOTHCIOU_INLINE V shortest() const { return minimum(minimum(x.side, y.side), minimum(x.target_side, y.target_side)); }
  SMOOTHCIOU_INLINE auto is_degenerate() const { return shortest() < min_side(); }
};

template <class V, int numbers = kUpright>
struct PairLoss {
  V loss, d_pred[numbers], d_target[numbers];
};

template <class V>
SMOOTHCIOU_INLINE Axis<V> measure(BoxFormat box_format, V p0, V p1, V t0, V t1) {
  V first = p0 - t0, second = p1 - t1, half = V(0.5) * second;
  if (box_format == BoxFormat::xyxy) return {p1 - p0, t1 - t0, first, second, V(0.5) * first + half};
  if (box_format == BoxFormat::cxcywh) return {p1, t1, first - half, first + half, first};
  return {p1, t1, first, first + second, first + half};
}

template <class V>
SMOOTHCIOU_INLINE Measured<V> measure(BoxFormat box_format, const V (&pred)[kUpright], const V (&target)[kUpright]) {
  Axis<V> x = measure(box_format, pred[0], pred[2], target[0], target[2]);
  Axis<V> y = measure(box_format, pred[1], pred[3], target[1], target[3]);
  return {x, y, maximum(maximum(fabs(x.target_side), fabs(y.target_side)), V(kMinScale))};
}

template <class V>
SMOOTHCIOU_INLINE Axis<V> widen(const Axis<V>& a, V min_side) {
  auto widened = minimum(a.side, a.target_side) < min_side;
  V side = maximum(a.side, min_side), target_side = maximum(a.target_side, min_side);
  V half = V(0.5) * (side - target_side);
  return {side, target_side, where(widened, a.shift - half, a.low), where(widened, a.shift + half, a.high), a.shift};
}

// Moves the gradients in overlap, hull and edges onto the centre and the two sides.
template <class V>
SMOOTHCIOU_INLINE void fold_edges(const Axis<V>& a, V d_overlap, V d_hull, Axis<V>& d) {
  V excess = d_hull - d_overlap;
  V d_high = d_overlap + excess * step(a.high) + d.high, d_low = excess * step(a.low) - d_hull + d.low;
  V d_growth = V(0.5) * (d_high - d_low);
  d.shift = d.shift + (d_high + d_low);
  d.side = d.side + d_growth;
  d.target_side = d.target_side + (d_overlap + d_hull - d_growth);
}

// Pushes a collapsed or inverted side back out. A widened side has no other gradient.
template <class V>
SMOOTHCIOU_INLINE V recovery(const Axis<V>& raw, Axis<V>& d, V scale, V min_side) {
  V shortfall = maximum(minimum(min_side, maximum(raw.target_side, V(0))) - raw.side, V(0));
  V gradient = where(V(0) < shortfall, V(1) / (scale + shortfall), V(0));
  d.side = where(raw.side < min_side, -gradient, d.side);
  d.target_side = where(raw.target_side < min_side, gradient * step(raw.target_side), d.target_side);
  return log(V(1) + shortfall / scale);
}

template <class V>
SMOOTHCIOU_INLINE void to_format(BoxFormat box_format, V d_centre, V d_side, V& first, V& second) {
  V half = V(0.5) * d_centre;
  if (box_format == BoxFormat::xyxy) {
    first = half - d_side;
    second = half + d_side;
  } else {
    first = d_centre;
    second = box_format == BoxFormat::cxcywh ? d_side : d_side + half;
  }
}

// Returns the loss, and its gradients times `upstream`. The compiler drops those left unread.
// Without `guarded`, the result is wrong where raw.is_degenerate().
// If it `scores`, 1 minus the loss is the score of box_overlap, and the gradients mean nothing.
template <bool guarded, class Formula, class V, class Number>
SMOOTHCIOU_INLINE PairLoss<V> pair_loss(const Formula& formula, BoxFormat box_format, const Measured<V>& raw,
                                        const Number* settings, V upstream, bool scores) {
  using M = decltype(raw.is_degenerate());
  V min_side = scores ? V(kMinScoredRatio) * raw.scale : raw.min_side();
  Axis<V> x = guarded ? widen(raw.x, min_side) : raw.x, y = guarded ? widen(raw.y, min_side) : raw.y;
  M widened = guarded ? minimum(raw.x.side, raw.y.side) < min_side : M{};
  V overlap_x = x.overlap(), overlap_y = y.overlap(), intersection = overlap_x * overlap_y;
  V union_ = x.side * y.side + x.target_side * y.target_side - intersection;
  V per_union = V(1) / union_, iou = minimum(intersection * per_union, V(1));
  if (guarded && scores) iou = where(V(0) < raw.shortest(), iou, V(0));
  Pair<V, M> pair{iou,      union_,   x.shift, y.shift, x.side, y.side, x.target_side, y.target_side,
                  x.hull(), y.hull(), x.low,   y.low,   x.high, y.high, iou, widened};
  V apart = (fabs(raw.x.low) + fabs(raw.x.high)) + (fabs(raw.y.low) + fabs(raw.y.high));
  Outcome<V> f = formula.of(pair, apart, settings);

  V d_ratio = (f.d_iou + f.d_plain_iou) * per_union, d_area = f.d_union - d_ratio * iou;
  V d_intersection = where(V(0) < minimum(overlap_x, overlap_y), d_ratio - d_area, V(0));
  Axis<V> dx{f.d_w + d_area * y.side, f.d_target_w + d_area * y.target_side, f.d_dx1, f.d_dx2, f.d_dx};
  Axis<V> dy{f.d_h + d_area * x.side, f.d_target_h + d_area * x.target_side, f.d_dy1, f.d_dy2, f.d_dy};
  fold_edges(x, d_intersection * overlap_y, f.d_hull_w, dx);
  fold_edges(y, d_intersection * overlap_x, f.d_hull_h, dy);
  V loss = f.value;
  if (guarded && !scores && any(raw.is_degenerate())) {
    loss = loss + recovery(raw.x, dx, raw.scale, min_side);
    loss = loss + recovery(raw.y, dy, raw.scale, min_side);
  }

  PairLoss<V> out;
  V gate = f.gate + V(0) * apart;  // NaN where an input is not finite
  V gain = gate * upstream, d_x = gain * dx.shift, d_y = gain * dy.shift;
  out.loss = gate * loss;
  if (guarded && scores) out.loss = where(apart == V(0) && raw.shortest() <= V(0), V(1), out.loss);
  to_format(box_format, d_x, gain * dx.side, out.d_pred[0], out.d_pred[2]);
  to_format(box_format, d_y, gain * dy.side, out.d_pred[1], out.d_pred[3]);
  to_format(box_format, -d_x, gain * dx.target_side, out.d_target[0], out.d_target[2]);
  to_format(box_format, -d_y, gain * dy.target_side, out.d_target[1], out.d_target[3]);
  return out;
}

}  // namespace smoothciou
