// From two oriented boxes to their Placement, and from its gradients back to the boxes' gradients.
// What lies between is generated from smoothciou_kernels/kinds/oriented.py. docs/oriented.md defines it.
#pragma once

#include "geometry.h"

namespace smoothciou {

constexpr double kQuarterTurn = 1.57079632679489661923, kRadiansInDegree = -kQuarterTurn / 90;  // of cxcywhr

// cos(x), or with an odd `degree` sin(x) / x, of x * x up to 45 degrees.
template <int degree, class V>
SMOOTHCIOU_INLINE V circular_series(const V& square) {
  double coefficient = 1;
  V total(1);
  for (int power = degree; power > 3; power -= 2) {
    coefficient *= power * (power - 1);
    total = V(coefficient) - square * total;
  }
  return V(1) - square * total * V(1 / (coefficient * (degree % 2 ? 6 : 2)));
}

template <class Wide>
SMOOTHCIOU_INLINE Wide nearest_integer(const Wide& x) { return (x + Wide(0x1.8p52)) - Wide(0x1.8p52); }

// Returns the nearest number of quarter turns, and makes `angle` the radians that are left.
template <class Wide>
SMOOTHCIOU_INLINE Wide take_quarter_turns(bool in_degrees, Wide& angle) {
  Wide whole = nearest_integer(angle * Wide(in_degrees ? -1.0 / 90 : 1 / kQuarterTurn));
  angle = (angle - whole * Wide(in_degrees ? -90 : kQuarterTurn)) * Wide(in_degrees ? kRadiansInDegree : 1);
  return whole;
}

template <class V, class Wide>
SMOOTHCIOU_INLINE auto is_odd(const Wide& whole) {
  Wide half = whole * Wide(0.5);
  return V(0) < fabs(from_double<V>(half - nearest_integer(half)));
}

// As pair_loss in geometry.h, always guarded.
template <class Formula, class V, class Number>
SMOOTHCIOU_INLINE PairLoss<V, kOriented> oriented_loss(const Formula& formula, BoxFormat box_format, const V (&pred)[kOriented],
                                                       const V (&target)[kOriented], const Number* settings, V upstream, bool scores) {
  using M = decltype(upstream < upstream);
  constexpr int degree = std::is_same_v<V, double> ? 16 : 10;
  const bool in_degrees = box_format == BoxFormat::cxcywhr;
  // In float64, since float32 would misplace a 1:1000 box by 1e-5 of its width.
  auto angle = to_double(target[4]), wide_turn = to_double(pred[4]) - angle;
  auto target_turns = take_quarter_turns(in_degrees, angle);
  M target_swaps = is_odd<V>(target_turns), swaps = is_odd<V>(target_turns + take_quarter_turns(in_degrees, wide_turn));
  auto wide_cos = circular_series<degree>(angle * angle), wide_sin = angle * circular_series<degree + 1>(angle * angle);
  auto wide_x = to_double(pred[0]) - to_double(target[0]), wide_y = to_double(pred[1]) - to_double(target[1]);
  V dx = from_double<V>(wide_cos * wide_x + wide_sin * wide_y), dy = from_double<V>(wide_cos * wide_y - wide_sin * wide_x);
  V turn = from_double<V>(wide_turn), turn_sin = turn * circular_series<degree + 1>(turn * turn);
  V axis_cos = from_double<V>(wide_cos), axis_sin = from_double<V>(wide_sin);

  Measured<V> raw;  // only its sides
  raw.x.side = where(swaps, pred[3], pred[2]), raw.x.target_side = where(target_swaps, target[3], target[2]);
  raw.y.side = where(swaps, pred[2], pred[3]), raw.y.target_side = where(target_swaps, target[2], target[3]);
  raw.scale = maximum(maximum(fabs(target[2]), fabs(target[3])), V(kMinScale));
  V min_side = scores ? V(kMinScoredRatio) * raw.scale : raw.min_side();
  V apart = (fabs(dx) + fabs(dy)) + (fabs(raw.x.side - raw.x.target_side) + fabs(raw.y.side - raw.y.target_side)) + fabs(turn_sin);
  Placement<V, M> placement{dx,       dy, maximum(raw.x.side, min_side),        maximum(raw.y.side, min_side),
                            turn_sin,     maximum(raw.x.target_side, min_side), maximum(raw.y.target_side, min_side),
                            minimum(raw.x.side, raw.y.side) < min_side};
  OrientedPair<V, M> pair = kinds::oriented::pair_of(placement);
  if (scores) pair.iou = pair.plain_iou = where(V(0) < raw.shortest(), pair.iou, V(0));
  Outcome<V> f = formula.of(pair, apart, settings), d = kinds::oriented::gradients(placement, f);

  Axis<V> d_x, d_y;
  d_x.side = d.d_own_w, d_y.side = d.d_own_h, d_x.target_side = d_y.target_side = V(0);
  V loss = f.value;
  if (!scores && any(raw.is_degenerate())) {
    loss = loss + recovery(raw.x, d_x, raw.scale, min_side);
    loss = loss + recovery(raw.y, d_y, raw.scale, min_side);
  }
  // Outside the branch, so that the compiler can leave them to the callers that store them.
  V d_target_w = where(raw.x.target_side < min_side, d_x.target_side, d.d_target_w);
  V d_target_h = where(raw.y.target_side < min_side, d_y.target_side, d.d_target_h);

  PairLoss<V, kOriented> out;
  V gate = f.gate + V(0) * apart;  // NaN where an input is not finite
  V gain = gate * upstream, by_angle = gain * V(in_degrees ? kRadiansInDegree : 1);
  V d_turn = d.d_sin * sqrt(V(1) - turn_sin * turn_sin);
  out.loss = gate * loss;
  if (scores) out.loss = where(apart == V(0) && raw.shortest() <= V(0), V(1), out.loss);
  out.d_pred[0] = gain * (axis_cos * d.d_dx - axis_sin * d.d_dy), out.d_target[0] = -out.d_pred[0];
  out.d_pred[1] = gain * (axis_sin * d.d_dx + axis_cos * d.d_dy), out.d_target[1] = -out.d_pred[1];
  out.d_pred[2] = gain * where(swaps, d_y.side, d_x.side), out.d_target[2] = gain * where(target_swaps, d_target_h, d_target_w);
  out.d_pred[3] = gain * where(swaps, d_x.side, d_y.side), out.d_target[3] = gain * where(target_swaps, d_target_w, d_target_h);
  out.d_pred[4] = by_angle * d_turn, out.d_target[4] = by_angle * (d.d_dx * dy - d.d_dy * dx - d_turn);
  return out;
}

}  // namespace smoothciou
