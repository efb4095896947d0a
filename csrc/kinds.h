// Written by `python -m smoothciou_kernels.kinds` from smoothciou_kernels/kinds/formulas.py. Do not edit.
#pragma once

#include "pair.h"

namespace smoothciou {

constexpr char kKindsDigest[] = "25df78fac8f6c500";
constexpr int kFormulas = 19;
constexpr int kMostSettings = 3;

namespace kinds {

struct smooth_ciou_max {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V k = V(1.0) - pair.iou;
    const V lambda_dist = settings[0];
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V t1 = maximum(pair.w, pair.target_w);
    const V t2 = maximum(pair.h, pair.target_h);
    const V c2 = t1 * t1 + t2 * t2;
    const V min_c2 = V(1e-12) * rho2;
    const auto t3 = c2 < min_c2;
    const V t4 = V(1) / where(t3, min_c2, c2);
    const V far = rho2 * t4;
    const V t5 = exp(-(lambda_dist * far));
    const V t6 = V(1) / pair.h;
    const V t7 = pair.w * t6;
    const V t8 = V(1) / pair.target_w;
    const V t9 = pair.target_h * t8;
    const V t10 = t7 * t9;
    const V r = log(t10);
    const V r2 = r * r;
    const V eps_shape = settings[1];
    const V t11 = V(1) / (eps_shape * r2 + V(1.0));
    const V v = r2 * t11;
    const V t12 = V(1) / (k + v + V(1e-07));
    const V alpha = v * t12;
    const V shape = alpha * v;
    const auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    const V t13 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_alpha = d_shape * v;
    const V t14 = d_alpha * t12;
    const V t15 = t14 * alpha;
    const V d_k = V(1.0) - t15;
    const V d_far = t5 * lambda_dist;
    const V d_rho2 = d_far * t4;
    const V t16 = V(2.0) * d_rho2;
    const V d_v = d_shape * alpha + t14 - t15;
    const V t17 = d_v * t11;
    const V d_r2 = t17 - t17 * v * eps_shape;
    const V d_r = V(2.0) * d_r2 * r;
    const V t18 = d_r * (V(1) / t10);
    const V t19 = t18 * t9 * t6;
    const V d_c2 = where(t3, V(0.0), -(d_rho2 * far));
    const V t20 = V(2.0) * d_c2;
    const V t21 = t20 * t1;
    const V t22 = where(pair.target_w < pair.w, t21, where(pair.w == pair.target_w, V(0.5) * t21, V(0.0)));
    const V t23 = t20 * t2;
    const V t24 = where(pair.target_h < pair.h, t23, where(pair.h == pair.target_h, V(0.5) * t23, V(0.0)));
    const V t25 = t18 * t7 * t8;
    Outcome<V> out;
    out.value = k + (V(1.0) - t5) + shape;
    out.gate = t13;
    out.d_iou = -d_k;
    out.d_dx = t16 * pair.dx;
    out.d_dy = t16 * pair.dy;
    out.d_w = t19 + t22;
    out.d_h = t24 - t19 * t7;
    out.d_target_w = t21 - t22 - t25 * t9;
    out.d_target_h = t25 + (t23 - t24);
    return out;
  }
};

struct smooth_ciou_enclosing {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V k = V(1.0) - pair.iou;
    const V lambda_dist = settings[0];
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V t1 = V(1) / c2;
    const V far = rho2 * t1;
    const V t2 = exp(-(lambda_dist * far));
    const V t3 = V(1) / pair.h;
    const V t4 = pair.w * t3;
    const V t5 = V(1) / pair.target_w;
    const V t6 = pair.target_h * t5;
    const V t7 = t4 * t6;
    const V r = log(t7);
    const V r2 = r * r;
    const V eps_shape = settings[1];
    const V t8 = V(1) / (eps_shape * r2 + V(1.0));
    const V v = r2 * t8;
    const V t9 = V(1) / (k + v + V(1e-07));
    const V alpha = v * t9;
    const V shape = alpha * v;
    const auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    const V t10 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_alpha = d_shape * v;
    const V t11 = d_alpha * t9;
    const V t12 = t11 * alpha;
    const V d_k = V(1.0) - t12;
    const V d_far = t2 * lambda_dist;
    const V d_rho2 = d_far * t1;
    const V t13 = V(2.0) * d_rho2;
    const V d_v = d_shape * alpha + t11 - t12;
    const V t14 = d_v * t8;
    const V d_r2 = t14 - t14 * v * eps_shape;
    const V d_r = V(2.0) * d_r2 * r;
    const V t15 = d_r * (V(1) / t7);
    const V t16 = t15 * t6 * t3;
    const V t17 = t15 * t4 * t5;
    const V t18 = V(2.0) * (d_rho2 * far);
    Outcome<V> out;
    out.value = k + (V(1.0) - t2) + shape;
    out.gate = t10;
    out.d_iou = -d_k;
    out.d_dx = t13 * pair.dx;
    out.d_dy = t13 * pair.dy;
    out.d_w = t16;
    out.d_h = -(t16 * t4);
    out.d_target_w = -(t17 * t6);
    out.d_target_h = t17;
    out.d_hull_w = -(t18 * pair.hull_w);
    out.d_hull_h = -(t18 * pair.hull_h);
    return out;
  }
};

struct iou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    Outcome<V> out;
    out.value = V(1.0) - pair.iou;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    return out;
  }
};

struct giou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1) / (pair.hull_w * pair.hull_h);
    const V filled = pair.union_ * t1;
    const V t2 = t1 * filled;
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + (V(1.0) - filled);
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_union = -t1;
    out.d_hull_w = t2 * pair.hull_h;
    out.d_hull_h = t2 * pair.hull_w;
    return out;
  }
};

struct diou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V d_rho2 = V(1) / c2;
    const V t1 = rho2 * d_rho2;
    const V t2 = V(2.0) * d_rho2;
    const V t3 = V(2.0) * (d_rho2 * t1);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t1;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t2 * pair.dx;
    out.d_dy = t2 * pair.dy;
    out.d_hull_w = -(t3 * pair.hull_w);
    out.d_hull_h = -(t3 * pair.hull_h);
    return out;
  }
};

struct ciou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1.0) - pair.iou;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V d_rho2 = V(1) / c2;
    const V t2 = rho2 * d_rho2;
    const V t3 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    const V t4 = (pair.w * pair.target_h - pair.h * pair.target_w) * t3;
    const V angle = atan(t4);
    const V v = V(0.4052847345693511) * (angle * angle);
    const V alpha = v * (V(1) / (t1 + v + V(1e-07)));
    const V shape = alpha * v;
    const V t5 = V(2.0) * d_rho2;
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_v = d_shape * alpha;
    const V d_angle = V(0.8105694691387022) * d_v * angle;
    const V t6 = d_angle * (V(1) / (t4 * t4 + V(1.0))) * t3;
    const V t7 = t6 * t4;
    const V t8 = V(2.0) * (d_rho2 * t2);
    Outcome<V> out;
    out.value = t1 + t2 + shape;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t5 * pair.dx;
    out.d_dy = t5 * pair.dy;
    out.d_w = t6 * pair.target_h - t7 * pair.target_w;
    out.d_h = -(t7 * pair.target_h) - t6 * pair.target_w;
    out.d_target_w = -(t7 * pair.w) - t6 * pair.h;
    out.d_target_h = t6 * pair.w - t7 * pair.h;
    out.d_hull_w = -(t8 * pair.hull_w);
    out.d_hull_h = -(t8 * pair.hull_h);
    return out;
  }
};

struct eiou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V d_rho2 = V(1) / c2;
    const V t1 = rho2 * d_rho2;
    const V t2 = V(1) / pair.hull_w;
    const V t3 = (pair.w - pair.target_w) * t2;
    const V t4 = V(1) / pair.hull_h;
    const V t5 = (pair.h - pair.target_h) * t4;
    const V shape = t3 * t3 + t5 * t5;
    const V t6 = V(2.0) * d_rho2;
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V t7 = V(2.0) * d_shape;
    const V t8 = t7 * t3 * t2;
    const V t9 = t7 * t5 * t4;
    const V t10 = V(2.0) * (d_rho2 * t1);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t1 + shape;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t6 * pair.dx;
    out.d_dy = t6 * pair.dy;
    out.d_w = t8;
    out.d_h = t9;
    out.d_target_w = -t8;
    out.d_target_h = -t9;
    out.d_hull_w = -(t10 * pair.hull_w) - t8 * t3;
    out.d_hull_h = -(t10 * pair.hull_h) - t9 * t5;
    return out;
  }
};

struct siou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = pair.dx * pair.dy;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const auto t2 = V(1e-32) < rho2;
    const V t3 = V(1) / where(t2, rho2, V(1.0));
    const V t4 = V(2.0) * fabs(t1) * t3;
    const V gamma = V(2.0) - t4;
    const V t5 = V(1) / pair.hull_w;
    const V t6 = pair.dx * t5;
    const V t7 = t6 * t6;
    const V t8 = exp(-(gamma * t7));
    const V t9 = V(1) / pair.hull_h;
    const V t10 = pair.dy * t9;
    const V t11 = t10 * t10;
    const V t12 = exp(-(gamma * t11));
    const V t13 = pair.w - pair.target_w;
    const V t14 = V(1) / maximum(pair.w, pair.target_w);
    const V gap_w = fabs(t13) * t14;
    const V t15 = exp(-gap_w);
    const V t16 = V(1.0) - t15;
    const V t17 = t16 * t16;
    const V t18 = pair.h - pair.target_h;
    const V t19 = V(1) / maximum(pair.h, pair.target_h);
    const V gap_h = fabs(t18) * t19;
    const V t20 = exp(-gap_h);
    const V t21 = V(1.0) - t20;
    const V t22 = t21 * t21;
    const V shape = V(0.5) * (t17 * t17 + t22 * t22);
    const V t23 = V(1.0) - pair.iou + V(0.5) * (V(1.0) - t8 + (V(1.0) - t12)) + shape;
    const V t24 = V(0.5) * t8;
    const V t25 = V(2.0) * (t24 * gamma) * t6 * t5;
    const V t26 = V(0.5) * t12;
    const V d_rate = t26 * t11 + t24 * t7;
    const V t27 = d_rate * t3;
    const V t28 = V(2.0) * t27;
    const V t29 = where(V(0.0) < t1, -t28, where(t1 < V(0.0), t28, V(0.0)));
    const V d_rho2 = where(t2, t27 * t4, V(0.0));
    const V t30 = V(2.0) * d_rho2;
    const V t31 = V(2.0) * (t26 * gamma) * t10 * t9;
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V t32 = V(2.0) * d_shape;
    const V d_gap_w = t32 * (t17 * t16) * t15;
    const V t33 = d_gap_w * t14;
    const V t34 = t33 * gap_w;
    const V t35 = -t34;
    const V t36 = where(pair.target_w < pair.w, t35, where(pair.w == pair.target_w, -(V(0.5) * t34), V(0.0)));
    const V t37 = where(V(0.0) < t13, t33, where(t13 < V(0.0), -t33, V(0.0)));
    const V d_gap_h = t32 * (t22 * t21) * t20;
    const V t38 = d_gap_h * t19;
    const V t39 = t38 * gap_h;
    const V t40 = -t39;
    const V t41 = where(pair.target_h < pair.h, t40, where(pair.h == pair.target_h, -(V(0.5) * t39), V(0.0)));
    const V t42 = where(V(0.0) < t18, t38, where(t18 < V(0.0), -t38, V(0.0)));
    Outcome<V> out;
    out.value = t23;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t25 + t29 * pair.dy + t30 * pair.dx;
    out.d_dy = t31 + t29 * pair.dx + t30 * pair.dy;
    out.d_w = t36 + t37;
    out.d_h = t41 + t42;
    out.d_target_w = t35 - t36 - t37;
    out.d_target_h = t40 - t41 - t42;
    out.d_hull_w = -(t25 * t6);
    out.d_hull_h = -(t31 * t10);
    return out;
  }
};

struct smooth_eiou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V k = V(1.0) - pair.iou;
    const V lambda_dist = settings[0];
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V t1 = V(1) / c2;
    const V t2 = rho2 * t1;
    const V t3 = exp(-(lambda_dist * t2));
    const V t4 = V(1) / pair.target_w;
    const V t5 = pair.w * t4;
    const V t6 = log(t5);
    const V t7 = V(1) / pair.target_h;
    const V t8 = pair.h * t7;
    const V t9 = log(t8);
    const V r2 = t6 * t6 + t9 * t9;
    const V eps_shape = settings[1];
    const V t10 = V(1) / (eps_shape * r2 + V(1.0));
    const V v = r2 * t10;
    const V t11 = V(1) / (k + v + V(1e-07));
    const V alpha = v * t11;
    const V shape = alpha * v;
    const auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    const V t12 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_alpha = d_shape * v;
    const V t13 = d_alpha * t11;
    const V t14 = t13 * alpha;
    const V d_k = V(1.0) - t14;
    const V d_rho2 = t3 * lambda_dist * t1;
    const V t15 = V(2.0) * d_rho2;
    const V d_v = d_shape * alpha + t13 - t14;
    const V t16 = d_v * t10;
    const V d_r2 = t16 - t16 * v * eps_shape;
    const V t17 = V(2.0) * d_r2;
    const V t18 = t17 * t6 * (V(1) / t5) * t4;
    const V t19 = t17 * t9 * (V(1) / t8) * t7;
    const V t20 = V(2.0) * (d_rho2 * t2);
    Outcome<V> out;
    out.value = k + (V(1.0) - t3) + shape;
    out.gate = t12;
    out.d_iou = -d_k;
    out.d_dx = t15 * pair.dx;
    out.d_dy = t15 * pair.dy;
    out.d_w = t18;
    out.d_h = t19;
    out.d_target_w = -(t18 * t5);
    out.d_target_h = -(t19 * t8);
    out.d_hull_w = -(t20 * pair.hull_w);
    out.d_hull_h = -(t20 * pair.hull_h);
    return out;
  }
};

struct smooth_siou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V k = V(1.0) - pair.iou;
    const V lambda_dist = settings[0];
    const V t1 = pair.dx * pair.dy;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const auto t2 = V(1e-32) < rho2;
    const V t3 = V(1) / where(t2, rho2, V(1.0));
    const V t4 = V(2.0) * fabs(t1) * t3;
    const V gamma = V(2.0) - t4;
    const V rate = lambda_dist * gamma;
    const V t5 = V(1) / pair.hull_w;
    const V t6 = pair.dx * t5;
    const V t7 = t6 * t6;
    const V t8 = exp(-(rate * t7));
    const V t9 = V(1) / pair.hull_h;
    const V t10 = pair.dy * t9;
    const V t11 = t10 * t10;
    const V t12 = exp(-(rate * t11));
    const V t13 = V(1) / pair.h;
    const V t14 = pair.w * t13;
    const V t15 = V(1) / pair.target_w;
    const V t16 = pair.target_h * t15;
    const V t17 = t14 * t16;
    const V r = log(t17);
    const V r2 = r * r;
    const V eps_shape = settings[1];
    const V t18 = V(1) / (eps_shape * r2 + V(1.0));
    const V v = r2 * t18;
    const V t19 = V(1) / (k + v + V(1e-07));
    const V alpha = v * t19;
    const V shape = alpha * v;
    const auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    const V t20 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_alpha = d_shape * v;
    const V t21 = d_alpha * t19;
    const V t22 = t21 * alpha;
    const V d_k = V(1.0) - t22;
    const V t23 = V(0.5) * t8;
    const V t24 = V(2.0) * (t23 * rate) * t6 * t5;
    const V t25 = V(0.5) * t12;
    const V d_rate = t25 * t11 + t23 * t7;
    const V d_gamma = d_rate * lambda_dist;
    const V t26 = d_gamma * t3;
    const V t27 = V(2.0) * t26;
    const V t28 = where(V(0.0) < t1, -t27, where(t1 < V(0.0), t27, V(0.0)));
    const V d_rho2 = where(t2, t26 * t4, V(0.0));
    const V t29 = V(2.0) * d_rho2;
    const V t30 = V(2.0) * (t25 * rate) * t10 * t9;
    const V d_v = d_shape * alpha + t21 - t22;
    const V t31 = d_v * t18;
    const V d_r2 = t31 - t31 * v * eps_shape;
    const V d_r = V(2.0) * d_r2 * r;
    const V t32 = d_r * (V(1) / t17);
    const V t33 = t32 * t16 * t13;
    const V t34 = t32 * t14 * t15;
    Outcome<V> out;
    out.value = k + V(0.5) * (V(1.0) - t8 + (V(1.0) - t12)) + shape;
    out.gate = t20;
    out.d_iou = -d_k;
    out.d_dx = t24 + t28 * pair.dy + t29 * pair.dx;
    out.d_dy = t30 + t28 * pair.dx + t29 * pair.dy;
    out.d_w = t33;
    out.d_h = -(t33 * t14);
    out.d_target_w = -(t34 * t16);
    out.d_target_h = t34;
    out.d_hull_w = -(t24 * t6);
    out.d_hull_h = -(t30 * t10);
    return out;
  }
};

struct wiou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V t1 = V(1) / c2;
    const V t2 = exp(rho2 * t1);
    const V t3 = (V(1.0) - pair.iou) * t2;
    const V d_rho2 = t3 * t1;
    const V t4 = V(2.0) * d_rho2;
    Outcome<V> out;
    out.value = t3;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = -t2;
    out.d_dx = t4 * pair.dx;
    out.d_dy = t4 * pair.dy;
    return out;
  }
};

struct wiou_v3 {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1.0) - pair.iou;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V t2 = V(1) / c2;
    const V t3 = exp(rho2 * t2);
    const V running_mean = settings[0];
    const V beta = t1 * (V(1) / running_mean);
    const V delta = settings[2];
    const V alpha = settings[1];
    const V t4 = beta * (V(1) / delta) * exp((delta - beta) * log(alpha));
    const auto t5 = ((V(1.2e-38) <= running_mean) && (running_mean <= V(3.4e+38))) && ((V(1.2e-38) <= alpha) && (alpha <= V(3.4e+38)));
    const auto in_range = t5 && ((V(1.2e-38) <= delta) && (delta <= V(3.4e+38)));
    const V t6 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_rho2 = t4 * t1 * t3 * t2;
    const V t7 = V(2.0) * d_rho2;
    Outcome<V> out;
    out.value = t1 * t3 * t4;
    out.gate = t6;
    out.d_iou = -(t4 * t3);
    out.d_dx = t7 * pair.dx;
    out.d_dy = t7 * pair.dy;
    return out;
  }
};

struct inner_ciou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1.0) - pair.iou;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V d_rho2 = V(1) / c2;
    const V t2 = rho2 * d_rho2;
    const V t3 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    const V t4 = (pair.w * pair.target_h - pair.h * pair.target_w) * t3;
    const V angle = atan(t4);
    const V v = V(0.4052847345693511) * (angle * angle);
    const V alpha = v * (V(1) / (t1 + v + V(1e-07)));
    const V shape = alpha * v;
    const V ratio = settings[0];
    const V t5 = V(0.5) * ratio;
    const V growth = pair.dx2 - pair.dx1;
    const V half = t5 * growth;
    const V high = pair.dx + half;
    const V low = pair.dx - half;
    const V t6 = ratio * pair.target_w + minimum(high, V(0.0)) - maximum(low, V(0.0));
    const auto t7 = t6 <= V(0.0);
    const V overlap_w = where(t7, V(0.0), t6);
    const V growth_2 = pair.dy2 - pair.dy1;
    const V half_2 = t5 * growth_2;
    const V high_2 = pair.dy + half_2;
    const V low_2 = pair.dy - half_2;
    const V t8 = ratio * pair.target_h + minimum(high_2, V(0.0)) - maximum(low_2, V(0.0));
    const auto t9 = t8 <= V(0.0);
    const V overlap_h = where(t9, V(0.0), t8);
    const V shared = overlap_w * overlap_h;
    const V t10 = ratio * ratio;
    const V t11 = t10 * (pair.w * pair.h + pair.target_w * pair.target_h) - shared;
    const V t12 = V(1) / t11;
    const V t13 = shared * t12;
    const auto in_range = (V(1.2e-38) <= ratio) && (ratio <= V(3.4e+38));
    const V t14 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V t15 = t12 * t13;
    const V d_shared = -t12 - t15;
    const V d_overlap_w = d_shared * overlap_h;
    const V t16 = where(t7, V(0.0), d_overlap_w);
    const V t17 = V(0.5) * t16;
    const V d_high = where(high < V(0.0), t16, where(high == V(0.0), t17, V(0.0)));
    const V d_low = where(V(0.0) < low, -t16, where(low == V(0.0), -t17, V(0.0)));
    const V t18 = V(2.0) * d_rho2;
    const V d_overlap_h = d_shared * overlap_w;
    const V t19 = where(t9, V(0.0), d_overlap_h);
    const V t20 = V(0.5) * t19;
    const V d_high_2 = where(high_2 < V(0.0), t19, where(high_2 == V(0.0), t20, V(0.0)));
    const V d_low_2 = where(V(0.0) < low_2, -t19, where(low_2 == V(0.0), -t20, V(0.0)));
    const V t21 = t15 * t10;
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_v = d_shape * alpha;
    const V d_angle = V(0.8105694691387022) * d_v * angle;
    const V t22 = d_angle * (V(1) / (t4 * t4 + V(1.0))) * t3;
    const V t23 = t22 * t4;
    const V t24 = t21 * pair.target_h + t16 * ratio - t23 * pair.w - t22 * pair.h;
    const V t25 = t21 * pair.target_w + t19 * ratio - t23 * pair.h + t22 * pair.w;
    const V t26 = V(2.0) * (d_rho2 * t2);
    const V d_half = d_high - d_low;
    const V d_growth = d_half * t5;
    const V d_half_2 = d_high_2 - d_low_2;
    const V d_growth_2 = d_half_2 * t5;
    Outcome<V> out;
    out.value = t1 + t2 + shape + (pair.iou - t13);
    out.gate = t14;
    out.d_iou = V(0.0);
    out.d_dx = d_high + d_low + t18 * pair.dx;
    out.d_dy = d_high_2 + d_low_2 + t18 * pair.dy;
    out.d_w = t21 * pair.h - t23 * pair.target_w + t22 * pair.target_h;
    out.d_h = t21 * pair.w - t23 * pair.target_h - t22 * pair.target_w;
    out.d_target_w = t24;
    out.d_target_h = t25;
    out.d_hull_w = -(t26 * pair.hull_w);
    out.d_hull_h = -(t26 * pair.hull_h);
    out.d_dx1 = -d_growth;
    out.d_dy1 = -d_growth_2;
    out.d_dx2 = d_growth;
    out.d_dy2 = d_growth_2;
    return out;
  }
};

struct focaler_ciou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1.0) - pair.iou;
    const V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V d_rho2 = V(1) / c2;
    const V t2 = rho2 * d_rho2;
    const V t3 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    const V t4 = (pair.w * pair.target_h - pair.h * pair.target_w) * t3;
    const V angle = atan(t4);
    const V v = V(0.4052847345693511) * (angle * angle);
    const V alpha = v * (V(1) / (t1 + v + V(1e-07)));
    const V shape = alpha * v;
    const V low = settings[0];
    const auto t5 = pair.iou < low;
    const V high = settings[1];
    const auto t6 = high < pair.iou;
    const V t7 = V(1) / (high - low);
    const V stretched = (pair.iou - low) * t7;
    const V t8 = t1 + t2 + shape + (pair.iou - where(t5, V(0.0), where(t6, V(1.0), stretched)));
    const auto in_range = ((V(0.0) <= low) && (low <= V(3.4e+38))) && (((V(0.0) <= high) && (high <= V(1.0))) && (low < high));
    const V t9 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_stretched = where(t6, V(0.0), where(t5, V(0.0), V(-1.0)));
    const V t10 = V(2.0) * d_rho2;
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V d_v = d_shape * alpha;
    const V d_angle = V(0.8105694691387022) * d_v * angle;
    const V t11 = d_angle * (V(1) / (t4 * t4 + V(1.0))) * t3;
    const V t12 = t11 * t4;
    const V t13 = V(2.0) * (d_rho2 * t2);
    Outcome<V> out;
    out.value = t8;
    out.gate = t9;
    out.d_iou = d_stretched * t7 + V(1.0) - V(1.0);
    out.d_dx = t10 * pair.dx;
    out.d_dy = t10 * pair.dy;
    out.d_w = t11 * pair.target_h - t12 * pair.target_w;
    out.d_h = -(t12 * pair.target_h) - t11 * pair.target_w;
    out.d_target_w = -(t12 * pair.w) - t11 * pair.h;
    out.d_target_h = t11 * pair.w - t12 * pair.h;
    out.d_hull_w = -(t13 * pair.hull_w);
    out.d_hull_h = -(t13 * pair.hull_h);
    return out;
  }
};

struct shape_iou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V scale = settings[0];
    const V t1 = V(1) / pair.target_h;
    const V t2 = pair.target_w * t1;
    const V t3 = V(1) / (exp(-(scale * log(t2))) + V(1.0));
    const V a = V(2.0) * t3;
    const V b = V(2.0) - a;
    const V t4 = pair.dx * pair.dx;
    const V t5 = pair.dy * pair.dy;
    const V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    const V t6 = V(1) / c2;
    const V t7 = (b * t4 + a * t5) * t6;
    const V t8 = pair.w - pair.target_w;
    const V t9 = V(1) / maximum(pair.w, pair.target_w);
    const V gap_w = fabs(t8) * t9;
    const V t10 = exp(-(b * gap_w));
    const V t11 = V(1.0) - t10;
    const V t12 = t11 * t11;
    const V t13 = pair.h - pair.target_h;
    const V t14 = V(1) / maximum(pair.h, pair.target_h);
    const V gap_h = fabs(t13) * t14;
    const V t15 = exp(-(a * gap_h));
    const V t16 = V(1.0) - t15;
    const V t17 = t16 * t16;
    const V shape = V(0.5) * (t12 * t12 + t17 * t17);
    const auto in_range = (V(0.0) <= scale) && (scale <= V(3.4e+38));
    const V t18 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_shape = where(pair.widened, V(0.0), V(1.0));
    const V t19 = V(2.0) * d_shape;
    const V t20 = t19 * (t12 * t11) * t10;
    const V d_gap_w = t20 * b;
    const V t21 = d_gap_w * t9;
    const V t22 = t21 * gap_w;
    const V t23 = -t22;
    const V t24 = where(pair.target_w < pair.w, t23, where(pair.w == pair.target_w, -(V(0.5) * t22), V(0.0)));
    const V t25 = where(V(0.0) < t8, t21, where(t8 < V(0.0), -t21, V(0.0)));
    const V t26 = t19 * (t17 * t16) * t15;
    const V d_gap_h = t26 * a;
    const V t27 = d_gap_h * t14;
    const V t28 = t27 * gap_h;
    const V t29 = -t28;
    const V t30 = where(pair.target_h < pair.h, t29, where(pair.h == pair.target_h, -(V(0.5) * t28), V(0.0)));
    const V t31 = where(V(0.0) < t13, t27, where(t13 < V(0.0), -t27, V(0.0)));
    const V d_b = t20 * gap_w + t6 * t4;
    const V d_a = t26 * gap_h + t6 * t5 - d_b;
    const V t32 = V(2.0) * d_a * (V(1.0) - t3) * t3 * scale * (V(1) / t2) * t1;
    const V t33 = V(2.0) * (t6 * t7);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t7 + shape;
    out.gate = t18;
    out.d_iou = V(-1.0);
    out.d_dx = V(2.0) * (t6 * b) * pair.dx;
    out.d_dy = V(2.0) * (t6 * a) * pair.dy;
    out.d_w = t24 + t25;
    out.d_h = t30 + t31;
    out.d_target_w = t23 - t24 - t25 + t32;
    out.d_target_h = t29 - t30 - t31 - t32 * t2;
    out.d_hull_w = -(t33 * pair.hull_w);
    out.d_hull_h = -(t33 * pair.hull_h);
    return out;
  }
};

struct piou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = V(1) / pair.target_w;
    const V t2 = (fabs(pair.dx1) + fabs(pair.dx2)) * t1;
    const V t3 = V(1) / pair.target_h;
    const V t4 = (fabs(pair.dy1) + fabs(pair.dy2)) * t3;
    const V p = V(0.25) * (t2 + t4);
    const V t5 = exp(-(p * p));
    const V d_p = V(2.0) * t5 * p;
    const V t6 = V(0.25) * d_p;
    const V t7 = t6 * t1;
    const V t8 = t6 * t3;
    const V t9 = -t7;
    const V t10 = where(V(0.0) < pair.dx1, t7, where(pair.dx1 < V(0.0), t9, V(0.0)));
    const V t11 = -t8;
    const V t12 = where(V(0.0) < pair.dy1, t8, where(pair.dy1 < V(0.0), t11, V(0.0)));
    const V t13 = where(V(0.0) < pair.dx2, t7, where(pair.dx2 < V(0.0), t9, V(0.0)));
    const V t14 = where(V(0.0) < pair.dy2, t8, where(pair.dy2 < V(0.0), t11, V(0.0)));
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + (V(1.0) - t5);
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_target_w = -(t7 * t2);
    out.d_target_h = -(t8 * t4);
    out.d_dx1 = t10;
    out.d_dy1 = t12;
    out.d_dx2 = t13;
    out.d_dy2 = t14;
    return out;
  }
};

struct piou_v2 {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V focus = settings[0];
    const V t1 = V(1) / pair.target_w;
    const V t2 = (fabs(pair.dx1) + fabs(pair.dx2)) * t1;
    const V t3 = V(1) / pair.target_h;
    const V t4 = (fabs(pair.dy1) + fabs(pair.dy2)) * t3;
    const V p = V(0.25) * (t2 + t4);
    const V t5 = exp(-p);
    const V q = focus * t5;
    const V t6 = V(3.0) * q;
    const V t7 = exp(-(q * q));
    const V t8 = t6 * t7;
    const V t9 = exp(-(p * p));
    const V t10 = V(1.0) - pair.iou + (V(1.0) - t9);
    const auto in_range = (V(1.2e-38) <= focus) && (focus <= V(3.4e+38));
    const V t11 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_q = V(3.0) * (t10 * t7) - V(2.0) * (t10 * t6 * t7) * q;
    const V d_p = V(2.0) * (t8 * t9) * p - d_q * focus * t5;
    const V t12 = V(0.25) * d_p;
    const V t13 = t12 * t1;
    const V t14 = t12 * t3;
    const V t15 = -t13;
    const V t16 = where(V(0.0) < pair.dx1, t13, where(pair.dx1 < V(0.0), t15, V(0.0)));
    const V t17 = -t14;
    const V t18 = where(V(0.0) < pair.dy1, t14, where(pair.dy1 < V(0.0), t17, V(0.0)));
    const V t19 = where(V(0.0) < pair.dx2, t13, where(pair.dx2 < V(0.0), t15, V(0.0)));
    const V t20 = where(V(0.0) < pair.dy2, t14, where(pair.dy2 < V(0.0), t17, V(0.0)));
    Outcome<V> out;
    out.value = t8 * t10;
    out.gate = t11;
    out.d_iou = -t8;
    out.d_target_w = -(t13 * t2);
    out.d_target_h = -(t14 * t4);
    out.d_dx1 = t16;
    out.d_dy1 = t18;
    out.d_dx2 = t19;
    out.d_dy2 = t20;
    return out;
  }
};

struct mpdiou {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = pair.dx1 * pair.dx1 + pair.dy1 * pair.dy1 + (pair.dx2 * pair.dx2 + pair.dy2 * pair.dy2);
    const V image_diagonal = settings[0];
    const V t2 = V(1) / (image_diagonal * image_diagonal);
    const auto in_range = (V(1.2e-38) <= image_diagonal) && (image_diagonal <= V(3.4e+38));
    const V t3 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V t4 = V(2.0) * t2;
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t1 * t2;
    out.gate = t3;
    out.d_iou = V(-1.0);
    out.d_dx1 = t4 * pair.dx1;
    out.d_dy1 = t4 * pair.dy1;
    out.d_dx2 = t4 * pair.dx2;
    out.d_dy2 = t4 * pair.dy2;
    return out;
  }
};

struct nwd {
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    const V t1 = pair.dx1 * pair.dx1 + pair.dy1 * pair.dy1 + (pair.dx2 * pair.dx2 + pair.dy2 * pair.dy2);
    const V square = V(0.5) * t1;
    const auto t2 = V(1e-32) < square;
    const V root = sqrt(where(t2, square, V(1e-32)));
    const V constant = settings[0];
    const V t3 = V(1) / constant;
    const V t4 = exp(-(root * t3));
    const auto in_range = (V(1.2e-38) <= constant) && (constant <= V(3.4e+38));
    const V t5 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    const V d_root = t4 * t3;
    const V d_square = where(t2, V(0.5) * d_root * (V(1) / root), V(0.0));
    Outcome<V> out;
    out.value = V(1.0) - t4;
    out.gate = t5;
    out.d_dx1 = d_square * pair.dx1;
    out.d_dy1 = d_square * pair.dy1;
    out.d_dx2 = d_square * pair.dx2;
    out.d_dy2 = d_square * pair.dy2;
    return out;
  }
};

}  // namespace kinds

// Calls `use` with the formula of this number, which the binding has checked.
template <class Use>
SMOOTHCIOU_INLINE void with_formula(int formula, Use use) {
  switch (formula) {
    case 0: return use(kinds::smooth_ciou_max{});
    case 1: return use(kinds::smooth_ciou_enclosing{});
    case 2: return use(kinds::iou{});
    case 3: return use(kinds::giou{});
    case 4: return use(kinds::diou{});
    case 5: return use(kinds::ciou{});
    case 6: return use(kinds::eiou{});
    case 7: return use(kinds::siou{});
    case 8: return use(kinds::smooth_eiou{});
    case 9: return use(kinds::smooth_siou{});
    case 10: return use(kinds::wiou{});
    case 11: return use(kinds::wiou_v3{});
    case 12: return use(kinds::inner_ciou{});
    case 13: return use(kinds::focaler_ciou{});
    case 14: return use(kinds::shape_iou{});
    case 15: return use(kinds::piou{});
    case 16: return use(kinds::piou_v2{});
    case 17: return use(kinds::mpdiou{});
    case 18: return use(kinds::nwd{});
  }
}

}  // namespace smoothciou
