// The loss of one pair of boxes and its gradient, as docs/losses.md defines them.
// V is float, double or a SIMD vector of floats. Standard C++17, for nvcc and MSVC too.
#pragma once

#include <cmath>

#if defined(__CUDACC__)
#define SMOOTHCIOU_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define SMOOTHCIOU_INLINE __forceinline
#else
#define SMOOTHCIOU_INLINE inline __attribute__((always_inline))
#endif

namespace smoothciou {

// Numbered as the tuples in smoothciou_kernels/options.py.
enum class Kind : int { smooth_ciou, iou, giou, diou, ciou };
enum class BoxFormat : int { xyxy, cxcywh, xywh };
enum class Diagonal : int { max, enclosing };

struct Formula {
  Kind kind;
  BoxFormat box_format;
  Diagonal diagonal;
};

constexpr double kPi = 3.14159265358979323846;
constexpr double kMinScale = 1e-8;
constexpr double kMinSideRatio = 1e-4;
constexpr double kMinDiagonalRatio = 1e-12;
constexpr double kAlphaEps = 1e-7;

// The scalar forms of what lanes.h overloads for vectors.
using std::atan2;
using std::exp;
using std::fabs;
using std::log;
SMOOTHCIOU_INLINE bool any(bool condition) { return condition; }
template <class V>
SMOOTHCIOU_INLINE V where(bool condition, V a, V b) { return condition ? a : b; }

// These two may drop a NaN: pair_loss puts it back.
template <class V>
SMOOTHCIOU_INLINE V maximum(V a, V b) { return where(a > b, a, b); }
template <class V>
SMOOTHCIOU_INLINE V minimum(V a, V b) { return where(a < b, a, b); }

// The slope of max(x, 0): a tie gets half.
template <class V>
SMOOTHCIOU_INLINE V step(V x) {
  return where(x >= V(0), where(x > V(0), V(1), V(0.5)), V(0));
}

// A pair along x or y. Positions are prediction minus target, so the origin does not matter.
template <class V>
struct Axis {
  V side, target_side;
  V low, high, shift;  // of the two edges and of the centre
  V overlap, hull;
};

// The loss's slope in each length of an axis.
template <class V>
struct Slopes {
  V side = V(0), target_side = V(0), shift = V(0), overlap = V(0), hull = V(0);
};

template <class V>
struct Pair {
  Axis<V> x, y;
  V union_area, k;
  Slopes<V> dx, dy;
  V d_union = V(0), d_k = V(1);
};

template <class V>
struct PairLoss {
  V loss, d_pred[4], d_target[4];
};

template <class V>
SMOOTHCIOU_INLINE Axis<V> measure(BoxFormat box_format, V p0, V p1, V t0, V t1) {
  const V first = p0 - t0, second = p1 - t1, half = V(0.5) * second;
  if (box_format == BoxFormat::xyxy) return {p1 - p0, t1 - t0, first, second, V(0.5) * first + half, V(0), V(0)};
  if (box_format == BoxFormat::cxcywh) return {p1, t1, first - half, first + half, first, V(0), V(0)};
  return {p1, t1, first, first + second, first + half, V(0), V(0)};
}

template <class V>
SMOOTHCIOU_INLINE void widen(Axis<V>& a, V min_side) {
  const auto widened = minimum(a.side, a.target_side) < min_side;
  a.side = maximum(a.side, min_side);
  a.target_side = maximum(a.target_side, min_side);
  const V half = V(0.5) * (a.side - a.target_side);
  a.low = where(widened, a.shift - half, a.low);
  a.high = where(widened, a.shift + half, a.high);
}

template <class V>
SMOOTHCIOU_INLINE void intersect(Axis<V>& a) {
  a.overlap = maximum(a.target_side + minimum(a.high, V(0)) - maximum(a.low, V(0)), V(0));
  a.hull = a.target_side + maximum(a.high, V(0)) - minimum(a.low, V(0));
}

// Each penalty returns its value and adds its slopes to the pair.

template <class V>
SMOOTHCIOU_INLINE V hull_gap(Pair<V>& p) {
  const V per_hull = V(1) / (p.x.hull * p.y.hull), filled = p.union_area * per_hull;
  p.d_union = -per_hull;
  p.dx.hull = filled * (per_hull * p.y.hull);
  p.dy.hull = filled * (per_hull * p.x.hull);
  return V(1) - filled;
}

template <class V>
SMOOTHCIOU_INLINE void add_span_slope(const Axis<V>& a, Slopes<V>& d, Diagonal diagonal, V d_span) {
  if (diagonal == Diagonal::enclosing) {
    d.hull = d_span;
  } else {
    d.side = d_span * step(a.side - a.target_side);
    d.target_side = d_span - d.side;
  }
}

// rho^2 / c^2, or 1 - exp(-lambda_dist * rho^2 / c^2) if `smooth`.
template <class V>
SMOOTHCIOU_INLINE V distance(Pair<V>& p, Diagonal diagonal, bool smooth, V lambda_dist) {
  const bool enclosing = diagonal == Diagonal::enclosing;
  const V span_x = enclosing ? p.x.hull : maximum(p.x.side, p.x.target_side);
  const V span_y = enclosing ? p.y.hull : maximum(p.y.side, p.y.target_side);
  const V rho2 = p.x.shift * p.x.shift + p.y.shift * p.y.shift;
  const V c2 = span_x * span_x + span_y * span_y, min_c2 = V(kMinDiagonalRatio) * rho2;
  const V per_c2 = V(1) / maximum(c2, min_c2), ratio = rho2 * per_c2;
  V value = ratio, slope = V(2) * per_c2;
  if (smooth) {
    const V decay = exp(-lambda_dist * ratio);
    value = V(1) - decay;
    slope = slope * (lambda_dist * decay);
  }
  p.dx.shift = slope * p.x.shift;
  p.dy.shift = slope * p.y.shift;
  const V shrink = where(c2 < min_c2, V(0), -ratio);
  add_span_slope(p.x, p.dx, diagonal, shrink * (slope * span_x));
  add_span_slope(p.y, p.dy, diagonal, shrink * (slope * span_y));
  return value;
}

// `unheld` is 0 where the shape term is held constant, else 1.
template <class V>
SMOOTHCIOU_INLINE V log_shape(Pair<V>& p, V eps_shape, V unheld) {
  const V w = p.x.side, h = p.y.side, W = p.x.target_side, H = p.y.target_side;
  const V per_hW = V(1) / (h * W), r = log(w * H * per_hW);
  const V damping = V(1) / (V(1) + eps_shape * r * r), v = r * r * damping;
  const V alpha = v / (p.k + v + V(kAlphaEps)), unheld_alpha = unheld * alpha;
  const V d_r = unheld_alpha * (V(2) - alpha) * (V(2) * r * damping * damping);
  p.d_k = V(1) - unheld_alpha * alpha;
  p.dx.side = p.dx.side + d_r / w;
  p.dy.side = p.dy.side - d_r * (W * per_hW);
  p.dx.target_side = p.dx.target_side - d_r * (h * per_hW);
  p.dy.target_side = p.dy.target_side + d_r / H;
  return alpha * v;
}

template <class V>
SMOOTHCIOU_INLINE V angle_shape(Pair<V>& p, V unheld) {
  const V w = p.x.side, h = p.y.side, W = p.x.target_side, H = p.y.target_side;
  const V angle = atan2(w * H - h * W, w * W + h * H);  // atan(w / h) - atan(W / H)
  const V v = V(4 / (kPi * kPi)) * angle * angle, alpha = v / (p.k + v + V(kAlphaEps));
  const V d_angle = unheld * alpha * V(8 / (kPi * kPi)) * angle;
  const V turn = d_angle / (w * w + h * h), target_turn = d_angle / (W * W + H * H);
  p.dx.side = p.dx.side + turn * h;
  p.dy.side = p.dy.side - turn * w;
  p.dx.target_side = p.dx.target_side - target_turn * H;
  p.dy.target_side = p.dy.target_side + target_turn * W;
  return alpha * v;
}

// Moves the slopes in overlap and hull onto the centre and the two sides.
template <class V>
SMOOTHCIOU_INLINE void fold_edges(const Axis<V>& a, Slopes<V>& d) {
  const V d_overlap = where(a.overlap > V(0), d.overlap, V(0)), excess = d.hull - d_overlap;
  const V above = step(a.high), inside = step(a.low);
  const V d_high = d_overlap + excess * above, d_low = excess * inside - d.hull;
  const V d_growth = V(0.5) * (d_high - d_low);
  d.shift = d.shift + d_high + d_low;
  d.side = d.side + d_growth;
  d.target_side = d.target_side + d_overlap + d.hull - d_growth;
}

// Pushes a collapsed or inverted side back out. A widened side has no other slope.
template <class V>
SMOOTHCIOU_INLINE V recovery(const Axis<V>& raw, Slopes<V>& d, V scale, V min_side) {
  const V shortfall = maximum(minimum(min_side, maximum(raw.target_side, V(0))) - raw.side, V(0));
  const V slope = where(shortfall > V(0), V(1) / (scale + shortfall), V(0));
  d.side = where(raw.side < min_side, -slope, d.side);
  d.target_side = where(raw.target_side < min_side, slope * step(raw.target_side), d.target_side);
  return log(V(1) + shortfall / scale);
}

template <class V>
SMOOTHCIOU_INLINE void to_format(BoxFormat box_format, V d_centre, V d_side, V& first, V& second) {
  const V half = V(0.5) * d_centre;
  if (box_format == BoxFormat::xyxy) {
    first = half - d_side;
    second = half + d_side;
  } else {
    first = d_centre;
    second = box_format == BoxFormat::cxcywh ? d_side : d_side + half;
  }
}

template <bool degenerate, class V>
SMOOTHCIOU_INLINE PairLoss<V> measured_loss(Formula formula, const Axis<V>& raw_x, const Axis<V>& raw_y, V scale,
                                            V lambda_dist, V eps_shape, V upstream) {
  const V min_side = V(kMinSideRatio) * scale;
  // 1, except 0 for identical boxes, whatever the rounding, and NaN where an input is not finite.
  const V apart = fabs(raw_x.low) + fabs(raw_x.high) + fabs(raw_y.low) + fabs(raw_y.high);
  const V gate = where(apart > V(0), V(1), V(0)) + V(0) * apart;

  Pair<V> p{raw_x, raw_y, V(0), V(0), {}, {}};
  V unheld = V(1);
  if (degenerate) {
    widen(p.x, min_side);
    widen(p.y, min_side);
    unheld = where(minimum(raw_x.side, raw_y.side) < min_side, V(0), V(1));
  }
  intersect(p.x);
  intersect(p.y);
  const V intersection = p.x.overlap * p.y.overlap;
  p.union_area = p.x.side * p.y.side + p.x.target_side * p.y.target_side - intersection;
  const V per_union = V(1) / p.union_area, iou = intersection * per_union;
  p.k = maximum(V(1) - iou, V(0));

  V loss = p.k;
  if (formula.kind == Kind::smooth_ciou) {
    loss = loss + distance(p, formula.diagonal, true, lambda_dist);
    loss = loss + log_shape(p, eps_shape, unheld);
  } else if (formula.kind == Kind::giou) {
    loss = loss + hull_gap(p);
  } else if (formula.kind != Kind::iou) {
    loss = loss + distance(p, Diagonal::enclosing, false, V(0));
    if (formula.kind == Kind::ciou) loss = loss + angle_shape(p, unheld);
  }

  const V d_area = p.d_union + p.d_k * iou * per_union, d_intersection = -(d_area + p.d_k * per_union);
  p.dx.overlap = d_intersection * p.y.overlap;
  p.dy.overlap = d_intersection * p.x.overlap;
  p.dx.side = p.dx.side + d_area * p.y.side;
  p.dy.side = p.dy.side + d_area * p.x.side;
  p.dx.target_side = p.dx.target_side + d_area * p.y.target_side;
  p.dy.target_side = p.dy.target_side + d_area * p.x.target_side;
  fold_edges(p.x, p.dx);
  fold_edges(p.y, p.dy);
  if (degenerate) {
    loss = loss + recovery(raw_x, p.dx, scale, min_side);
    loss = loss + recovery(raw_y, p.dy, scale, min_side);
  }

  PairLoss<V> out;
  const V gain = gate * upstream, d_x = gain * p.dx.shift, d_y = gain * p.dy.shift;
  out.loss = gate * loss;
  to_format(formula.box_format, d_x, gain * p.dx.side, out.d_pred[0], out.d_pred[2]);
  to_format(formula.box_format, d_y, gain * p.dy.side, out.d_pred[1], out.d_pred[3]);
  to_format(formula.box_format, -d_x, gain * p.dx.target_side, out.d_target[0], out.d_target[2]);
  to_format(formula.box_format, -d_y, gain * p.dy.target_side, out.d_target[1], out.d_target[3]);
  return out;
}

// Returns the loss, and its gradients times `upstream`. The compiler drops those left unread.
template <class V>
SMOOTHCIOU_INLINE PairLoss<V> pair_loss(Formula formula, const V (&pred)[4], const V (&target)[4],
                                        V lambda_dist, V eps_shape, V upstream) {
  const Axis<V> x = measure(formula.box_format, pred[0], pred[2], target[0], target[2]);
  const Axis<V> y = measure(formula.box_format, pred[1], pred[3], target[1], target[3]);
  const V scale = maximum(maximum(fabs(x.target_side), fabs(y.target_side)), V(kMinScale));
  const V shortest = minimum(minimum(x.side, y.side), minimum(x.target_side, y.target_side));
  // Two copies, so that ordinary boxes spend no register on what only widened ones need.
  if (any(shortest < V(kMinSideRatio) * scale)) {
    return measured_loss<true>(formula, x, y, scale, lambda_dist, eps_shape, upstream);
  }
  return measured_loss<false>(formula, x, y, scale, lambda_dist, eps_shape, upstream);
}

}  // namespace smoothciou
