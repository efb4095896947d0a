// Written by `python -m smoothciou_kernels.kinds` from smoothciou_kernels/kinds/formulas.py. Do not edit.
#pragma once

#include "pair.h"

namespace smoothciou {

constexpr char kKindsDigest[] = "25f687c6f47378ad";
constexpr int kFormulas = 25;
constexpr int kMostSettings = 3;

namespace kinds {

struct smooth_ciou_max {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V lambda_dist = settings[0];
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V t1 = maximum(pair.w, pair.target_w);
    V t2 = maximum(pair.h, pair.target_h);
    V c2 = t1 * t1 + t2 * t2;
    V min_c2 = V(1e-12) * rho2;
    auto t3 = c2 < min_c2;
    V t4 = V(1) / where(t3, min_c2, c2);
    V far = rho2 * t4;
    V t5 = exp(-(lambda_dist * far));
    V t6 = V(1) / pair.h;
    V t7 = pair.w * t6;
    V t8 = V(1) / pair.target_w;
    V t9 = pair.target_h * t8;
    V t10 = t7 * t9;
    V r = log(t10);
    V r2 = r * r;
    V eps_shape = settings[1];
    V t11 = V(1) / (eps_shape * r2 + V(1.0));
    V v = r2 * t11;
    V k = V(1.0) - pair.plain_iou;
    V t12 = V(1) / (k + v + V(1e-07));
    V alpha = v * t12;
    V shape = alpha * v;
    auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    V t13 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_far = t5 * lambda_dist;
    V d_rho2 = d_far * t4;
    V t14 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_alpha = d_shape * v;
    V t15 = d_alpha * t12;
    V t16 = t15 * alpha;
    V d_v = d_shape * alpha + t15 - t16;
    V t17 = d_v * t11;
    V d_r2 = t17 - t17 * v * eps_shape;
    V d_r = V(2.0) * d_r2 * r;
    V t18 = d_r * (V(1) / t10);
    V t19 = t18 * t9 * t6;
    auto t20 = pair.target_w < pair.w;
    V d_c2 = where(t3, V(0.0), -(d_rho2 * far));
    V t21 = V(2.0) * d_c2;
    V t22 = t21 * t1;
    auto t23 = pair.w == pair.target_w;
    V t24 = V(0.5) * t22;
    auto t25 = pair.target_h < pair.h;
    V t26 = t21 * t2;
    auto t27 = pair.h == pair.target_h;
    V t28 = V(0.5) * t26;
    V t29 = t18 * t7 * t8;
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + (V(1.0) - t5) + shape;
    out.gate = t13;
    out.d_iou = V(-1.0);
    out.d_dx = t14 * pair.dx;
    out.d_dy = t14 * pair.dy;
    out.d_w = t19 + where(t20, t22, where(t23, t24, V(0.0)));
    out.d_h = where(t25, t26, where(t27, t28, V(0.0))) - t19 * t7;
    out.d_target_w = where(t20, V(0.0), where(t23, t24, t22)) - t29 * t9;
    out.d_target_h = t29 + where(t25, V(0.0), where(t27, t28, t26));
    out.d_plain_iou = t16;
    return out;
  }
};

struct smooth_ciou_enclosing {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V lambda_dist = settings[0];
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t1 = V(1) / c2;
    V far = rho2 * t1;
    V t2 = exp(-(lambda_dist * far));
    V t3 = V(1) / pair.h;
    V t4 = pair.w * t3;
    V t5 = V(1) / pair.target_w;
    V t6 = pair.target_h * t5;
    V t7 = t4 * t6;
    V r = log(t7);
    V r2 = r * r;
    V eps_shape = settings[1];
    V t8 = V(1) / (eps_shape * r2 + V(1.0));
    V v = r2 * t8;
    V k = V(1.0) - pair.plain_iou;
    V t9 = V(1) / (k + v + V(1e-07));
    V alpha = v * t9;
    V shape = alpha * v;
    auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    V t10 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_far = t2 * lambda_dist;
    V d_rho2 = d_far * t1;
    V t11 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_alpha = d_shape * v;
    V t12 = d_alpha * t9;
    V t13 = t12 * alpha;
    V d_v = d_shape * alpha + t12 - t13;
    V t14 = d_v * t8;
    V d_r2 = t14 - t14 * v * eps_shape;
    V d_r = V(2.0) * d_r2 * r;
    V t15 = d_r * (V(1) / t7);
    V t16 = t15 * t6 * t3;
    V t17 = t15 * t4 * t5;
    V t18 = V(2.0) * (d_rho2 * far);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + (V(1.0) - t2) + shape;
    out.gate = t10;
    out.d_iou = V(-1.0);
    out.d_dx = t11 * pair.dx;
    out.d_dy = t11 * pair.dy;
    out.d_w = t16;
    out.d_h = -(t16 * t4);
    out.d_target_w = -(t17 * t6);
    out.d_target_h = t17;
    out.d_hull_w = -(t18 * pair.hull_w);
    out.d_hull_h = -(t18 * pair.hull_h);
    out.d_plain_iou = t13;
    return out;
  }
};

struct iou {
  static constexpr bool is_prefix = false;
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = V(1) / (pair.hull_w * pair.hull_h);
    V filled = pair.union_ * t1;
    V t2 = t1 * filled;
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V d_rho2 = V(1) / c2;
    V t1 = rho2 * d_rho2;
    V t2 = V(2.0) * d_rho2;
    V t3 = V(2.0) * (d_rho2 * t1);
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V d_rho2 = V(1) / c2;
    V t1 = rho2 * d_rho2;
    V t2 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    V t3 = (pair.w * pair.target_h - pair.h * pair.target_w) * t2;
    V angle = atan(t3);
    V v = V(0.4052847345693511) * (angle * angle);
    V alpha = v * (V(1) / (V(1.0) - pair.plain_iou + v + V(1e-07)));
    V shape = alpha * v;
    V t4 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_v = d_shape * alpha;
    V d_angle = V(0.8105694691387022) * d_v * angle;
    V t5 = d_angle * (V(1) / (t3 * t3 + V(1.0))) * t2;
    V t6 = t5 * t3;
    V t7 = V(2.0) * (d_rho2 * t1);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t1 + shape;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t4 * pair.dx;
    out.d_dy = t4 * pair.dy;
    out.d_w = t5 * pair.target_h - t6 * pair.target_w;
    out.d_h = -(t6 * pair.target_h) - t5 * pair.target_w;
    out.d_target_w = -(t6 * pair.w) - t5 * pair.h;
    out.d_target_h = t5 * pair.w - t6 * pair.h;
    out.d_hull_w = -(t7 * pair.hull_w);
    out.d_hull_h = -(t7 * pair.hull_h);
    return out;
  }
};

struct eiou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V d_rho2 = V(1) / c2;
    V t1 = rho2 * d_rho2;
    V t2 = V(1) / pair.hull_w;
    V t3 = (pair.w - pair.target_w) * t2;
    V t4 = V(1) / pair.hull_h;
    V t5 = (pair.h - pair.target_h) * t4;
    V shape = t3 * t3 + t5 * t5;
    V t6 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V t7 = V(2.0) * d_shape;
    V t8 = t7 * t3 * t2;
    V t9 = t7 * t5 * t4;
    V t10 = V(2.0) * (d_rho2 * t1);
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = pair.dx * pair.dy;
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    auto t2 = V(1e-32) < rho2;
    V t3 = V(1) / where(t2, rho2, V(1.0));
    V t4 = V(2.0) * fabs(t1) * t3;
    V gamma = V(2.0) - t4;
    V t5 = V(1) / pair.hull_w;
    V t6 = pair.dx * t5;
    V t7 = t6 * t6;
    V t8 = exp(-(gamma * t7));
    V t9 = V(1) / pair.hull_h;
    V t10 = pair.dy * t9;
    V t11 = t10 * t10;
    V t12 = exp(-(gamma * t11));
    V t13 = pair.w - pair.target_w;
    V t14 = V(1) / maximum(pair.w, pair.target_w);
    V gap_w = fabs(t13) * t14;
    V t15 = exp(-gap_w);
    V t16 = V(1.0) - t15;
    V t17 = t16 * t16;
    V t18 = pair.h - pair.target_h;
    V t19 = V(1) / maximum(pair.h, pair.target_h);
    V gap_h = fabs(t18) * t19;
    V t20 = exp(-gap_h);
    V t21 = V(1.0) - t20;
    V t22 = t21 * t21;
    V shape = V(0.5) * (t17 * t17 + t22 * t22);
    V t23 = V(1.0) - pair.iou + V(0.5) * (V(1.0) - t8 + (V(1.0) - t12)) + shape;
    V t24 = V(0.5) * t8;
    V t25 = V(2.0) * (t24 * gamma) * t6 * t5;
    V t26 = V(0.5) * t12;
    V d_rate = t26 * t11 + t24 * t7;
    V t27 = d_rate * t3;
    V t28 = V(2.0) * t27;
    V t29 = where(V(0.0) < t1, -t28, where(t1 < V(0.0), t28, V(0.0)));
    V d_rho2 = where(t2, t27 * t4, V(0.0));
    V t30 = V(2.0) * d_rho2;
    V t31 = V(2.0) * (t26 * gamma) * t10 * t9;
    auto t32 = pair.target_w < pair.w;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V t33 = V(2.0) * d_shape;
    V d_gap_w = t33 * (t17 * t16) * t15;
    V t34 = d_gap_w * t14;
    V t35 = t34 * gap_w;
    V t36 = -t35;
    auto t37 = pair.w == pair.target_w;
    V t38 = -(V(0.5) * t35);
    V t39 = where(V(0.0) < t13, t34, where(t13 < V(0.0), -t34, V(0.0)));
    auto t40 = pair.target_h < pair.h;
    V d_gap_h = t33 * (t22 * t21) * t20;
    V t41 = d_gap_h * t19;
    V t42 = t41 * gap_h;
    V t43 = -t42;
    auto t44 = pair.h == pair.target_h;
    V t45 = -(V(0.5) * t42);
    V t46 = where(V(0.0) < t18, t41, where(t18 < V(0.0), -t41, V(0.0)));
    Outcome<V> out;
    out.value = t23;
    out.gate = where(V(0.0) < apart, V(1.0), V(0.0));
    out.d_iou = V(-1.0);
    out.d_dx = t25 + t29 * pair.dy + t30 * pair.dx;
    out.d_dy = t31 + t29 * pair.dx + t30 * pair.dy;
    out.d_w = where(t32, t36, where(t37, t38, V(0.0))) + t39;
    out.d_h = where(t40, t43, where(t44, t45, V(0.0))) + t46;
    out.d_target_w = where(t32, V(0.0), where(t37, t38, t36)) - t39;
    out.d_target_h = where(t40, V(0.0), where(t44, t45, t43)) - t46;
    out.d_hull_w = -(t25 * t6);
    out.d_hull_h = -(t31 * t10);
    return out;
  }
};

struct smooth_eiou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V lambda_dist = settings[0];
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t1 = V(1) / c2;
    V t2 = rho2 * t1;
    V t3 = exp(-(lambda_dist * t2));
    V t4 = V(1) / pair.target_w;
    V t5 = pair.w * t4;
    V t6 = log(t5);
    V t7 = V(1) / pair.target_h;
    V t8 = pair.h * t7;
    V t9 = log(t8);
    V r2 = t6 * t6 + t9 * t9;
    V eps_shape = settings[1];
    V t10 = V(1) / (eps_shape * r2 + V(1.0));
    V v = r2 * t10;
    V k = V(1.0) - pair.plain_iou;
    V t11 = V(1) / (k + v + V(1e-07));
    V alpha = v * t11;
    V shape = alpha * v;
    auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    V t12 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_rho2 = t3 * lambda_dist * t1;
    V t13 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_alpha = d_shape * v;
    V t14 = d_alpha * t11;
    V t15 = t14 * alpha;
    V d_v = d_shape * alpha + t14 - t15;
    V t16 = d_v * t10;
    V d_r2 = t16 - t16 * v * eps_shape;
    V t17 = V(2.0) * d_r2;
    V t18 = t17 * t6 * (V(1) / t5) * t4;
    V t19 = t17 * t9 * (V(1) / t8) * t7;
    V t20 = V(2.0) * (d_rho2 * t2);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + (V(1.0) - t3) + shape;
    out.gate = t12;
    out.d_iou = V(-1.0);
    out.d_dx = t13 * pair.dx;
    out.d_dy = t13 * pair.dy;
    out.d_w = t18;
    out.d_h = t19;
    out.d_target_w = -(t18 * t5);
    out.d_target_h = -(t19 * t8);
    out.d_hull_w = -(t20 * pair.hull_w);
    out.d_hull_h = -(t20 * pair.hull_h);
    out.d_plain_iou = t15;
    return out;
  }
};

struct smooth_siou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V lambda_dist = settings[0];
    V t1 = pair.dx * pair.dy;
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    auto t2 = V(1e-32) < rho2;
    V t3 = V(1) / where(t2, rho2, V(1.0));
    V t4 = V(2.0) * fabs(t1) * t3;
    V gamma = V(2.0) - t4;
    V rate = lambda_dist * gamma;
    V t5 = V(1) / pair.hull_w;
    V t6 = pair.dx * t5;
    V t7 = t6 * t6;
    V t8 = exp(-(rate * t7));
    V t9 = V(1) / pair.hull_h;
    V t10 = pair.dy * t9;
    V t11 = t10 * t10;
    V t12 = exp(-(rate * t11));
    V t13 = V(1) / pair.h;
    V t14 = pair.w * t13;
    V t15 = V(1) / pair.target_w;
    V t16 = pair.target_h * t15;
    V t17 = t14 * t16;
    V r = log(t17);
    V r2 = r * r;
    V eps_shape = settings[1];
    V t18 = V(1) / (eps_shape * r2 + V(1.0));
    V v = r2 * t18;
    V k = V(1.0) - pair.plain_iou;
    V t19 = V(1) / (k + v + V(1e-07));
    V alpha = v * t19;
    V shape = alpha * v;
    V t20 = V(1.0) - pair.iou + V(0.5) * (V(1.0) - t8 + (V(1.0) - t12)) + shape;
    auto in_range = ((V(0.0) <= lambda_dist) && (lambda_dist <= V(3.4e+38))) && ((V(0.0) <= eps_shape) && (eps_shape <= V(3.4e+38)));
    V t21 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t22 = V(0.5) * t8;
    V t23 = V(2.0) * (t22 * rate) * t6 * t5;
    V t24 = V(0.5) * t12;
    V d_rate = t24 * t11 + t22 * t7;
    V d_gamma = d_rate * lambda_dist;
    V t25 = d_gamma * t3;
    V t26 = V(2.0) * t25;
    V t27 = where(V(0.0) < t1, -t26, where(t1 < V(0.0), t26, V(0.0)));
    V d_rho2 = where(t2, t25 * t4, V(0.0));
    V t28 = V(2.0) * d_rho2;
    V t29 = V(2.0) * (t24 * rate) * t10 * t9;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_alpha = d_shape * v;
    V t30 = d_alpha * t19;
    V t31 = t30 * alpha;
    V d_v = d_shape * alpha + t30 - t31;
    V t32 = d_v * t18;
    V d_r2 = t32 - t32 * v * eps_shape;
    V d_r = V(2.0) * d_r2 * r;
    V t33 = d_r * (V(1) / t17);
    V t34 = t33 * t16 * t13;
    V t35 = t33 * t14 * t15;
    Outcome<V> out;
    out.value = t20;
    out.gate = t21;
    out.d_iou = V(-1.0);
    out.d_dx = t23 + t27 * pair.dy + t28 * pair.dx;
    out.d_dy = t29 + t27 * pair.dx + t28 * pair.dy;
    out.d_w = t34;
    out.d_h = -(t34 * t14);
    out.d_target_w = -(t35 * t16);
    out.d_target_h = t35;
    out.d_hull_w = -(t23 * t6);
    out.d_hull_h = -(t29 * t10);
    out.d_plain_iou = t31;
    return out;
  }
};

struct wiou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t1 = V(1) / c2;
    V t2 = exp(rho2 * t1);
    V t3 = (V(1.0) - pair.iou) * t2;
    V d_rho2 = t3 * t1;
    V t4 = V(2.0) * d_rho2;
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = V(1.0) - pair.iou;
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t2 = V(1) / c2;
    V t3 = exp(rho2 * t2);
    V running_mean = settings[0];
    V beta = (V(1.0) - pair.plain_iou) * (V(1) / running_mean);
    V delta = settings[2];
    V alpha = settings[1];
    V t4 = beta * (V(1) / delta) * exp((delta - beta) * log(alpha));
    auto t5 = ((V(1.2e-38) <= running_mean) && (running_mean <= V(3.4e+38))) && ((V(1.2e-38) <= alpha) && (alpha <= V(3.4e+38)));
    auto in_range = t5 && ((V(1.2e-38) <= delta) && (delta <= V(3.4e+38)));
    V t6 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_rho2 = t4 * t1 * t3 * t2;
    V t7 = V(2.0) * d_rho2;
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V d_rho2 = V(1) / c2;
    V t1 = rho2 * d_rho2;
    V t2 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    V t3 = (pair.w * pair.target_h - pair.h * pair.target_w) * t2;
    V angle = atan(t3);
    V v = V(0.4052847345693511) * (angle * angle);
    V alpha = v * (V(1) / (V(1.0) - pair.plain_iou + v + V(1e-07)));
    V shape = alpha * v;
    V ratio = settings[0];
    V t4 = V(0.5) * ratio;
    V growth = pair.dx2 - pair.dx1;
    V half = t4 * growth;
    V high = pair.dx + half;
    V low = pair.dx - half;
    V t5 = ratio * pair.target_w + minimum(high, V(0.0)) - maximum(low, V(0.0));
    auto t6 = t5 <= V(0.0);
    V overlap_w = where(t6, V(0.0), t5);
    V growth_2 = pair.dy2 - pair.dy1;
    V half_2 = t4 * growth_2;
    V high_2 = pair.dy + half_2;
    V low_2 = pair.dy - half_2;
    V t7 = ratio * pair.target_h + minimum(high_2, V(0.0)) - maximum(low_2, V(0.0));
    auto t8 = t7 <= V(0.0);
    V overlap_h = where(t8, V(0.0), t7);
    V shared = overlap_w * overlap_h;
    V t9 = ratio * ratio;
    V t10 = t9 * (pair.w * pair.h + pair.target_w * pair.target_h) - shared;
    V t11 = V(1) / t10;
    V t12 = shared * t11;
    auto in_range = (V(1.2e-38) <= ratio) && (ratio <= V(3.4e+38));
    V t13 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t14 = t11 * t12;
    V d_shared = -t11 - t14;
    V d_overlap_w = d_shared * overlap_h;
    V t15 = where(t6, V(0.0), d_overlap_w);
    V t16 = V(0.5) * t15;
    V d_high = where(high < V(0.0), t15, where(high == V(0.0), t16, V(0.0)));
    V d_low = where(V(0.0) < low, -t15, where(low == V(0.0), -t16, V(0.0)));
    V t17 = V(2.0) * d_rho2;
    V d_overlap_h = d_shared * overlap_w;
    V t18 = where(t8, V(0.0), d_overlap_h);
    V t19 = V(0.5) * t18;
    V d_high_2 = where(high_2 < V(0.0), t18, where(high_2 == V(0.0), t19, V(0.0)));
    V d_low_2 = where(V(0.0) < low_2, -t18, where(low_2 == V(0.0), -t19, V(0.0)));
    V t20 = t14 * t9;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_v = d_shape * alpha;
    V d_angle = V(0.8105694691387022) * d_v * angle;
    V t21 = d_angle * (V(1) / (t3 * t3 + V(1.0))) * t2;
    V t22 = t21 * t3;
    V t23 = t20 * pair.target_h + t15 * ratio - t22 * pair.w - t21 * pair.h;
    V t24 = t20 * pair.target_w + t18 * ratio - t22 * pair.h + t21 * pair.w;
    V t25 = V(2.0) * (d_rho2 * t1);
    V d_half = d_high - d_low;
    V d_growth = d_half * t4;
    V d_half_2 = d_high_2 - d_low_2;
    V d_growth_2 = d_half_2 * t4;
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t1 + shape + (pair.iou - t12);
    out.gate = t13;
    out.d_iou = V(0.0);
    out.d_dx = d_high + d_low + t17 * pair.dx;
    out.d_dy = d_high_2 + d_low_2 + t17 * pair.dy;
    out.d_w = t20 * pair.h - t22 * pair.target_w + t21 * pair.target_h;
    out.d_h = t20 * pair.w - t22 * pair.target_h - t21 * pair.target_w;
    out.d_target_w = t23;
    out.d_target_h = t24;
    out.d_hull_w = -(t25 * pair.hull_w);
    out.d_hull_h = -(t25 * pair.hull_h);
    out.d_dx1 = -d_growth;
    out.d_dy1 = -d_growth_2;
    out.d_dx2 = d_growth;
    out.d_dy2 = d_growth_2;
    return out;
  }
};

struct focaler_ciou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V d_rho2 = V(1) / c2;
    V t1 = rho2 * d_rho2;
    V t2 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    V t3 = (pair.w * pair.target_h - pair.h * pair.target_w) * t2;
    V angle = atan(t3);
    V v = V(0.4052847345693511) * (angle * angle);
    V alpha = v * (V(1) / (V(1.0) - pair.plain_iou + v + V(1e-07)));
    V shape = alpha * v;
    V low = settings[0];
    auto t4 = pair.iou < low;
    V high = settings[1];
    auto t5 = high < pair.iou;
    V t6 = V(1) / (high - low);
    V stretched = (pair.iou - low) * t6;
    V t7 = V(1.0) - pair.iou + t1 + shape + (pair.iou - where(t4, V(0.0), where(t5, V(1.0), stretched)));
    auto in_range = ((V(0.0) <= low) && (low <= V(3.4e+38))) && (((V(0.0) <= high) && (high <= V(1.0))) && (low < high));
    V t8 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_stretched = where(t5, V(0.0), where(t4, V(0.0), V(-1.0)));
    V t9 = V(2.0) * d_rho2;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V d_v = d_shape * alpha;
    V d_angle = V(0.8105694691387022) * d_v * angle;
    V t10 = d_angle * (V(1) / (t3 * t3 + V(1.0))) * t2;
    V t11 = t10 * t3;
    V t12 = V(2.0) * (d_rho2 * t1);
    Outcome<V> out;
    out.value = t7;
    out.gate = t8;
    out.d_iou = d_stretched * t6 + V(1.0) - V(1.0);
    out.d_dx = t9 * pair.dx;
    out.d_dy = t9 * pair.dy;
    out.d_w = t10 * pair.target_h - t11 * pair.target_w;
    out.d_h = -(t11 * pair.target_h) - t10 * pair.target_w;
    out.d_target_w = -(t11 * pair.w) - t10 * pair.h;
    out.d_target_h = t10 * pair.w - t11 * pair.h;
    out.d_hull_w = -(t12 * pair.hull_w);
    out.d_hull_h = -(t12 * pair.hull_h);
    return out;
  }
};

struct shape_iou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V scale = settings[0];
    V t1 = V(1) / pair.target_h;
    V t2 = pair.target_w * t1;
    V t3 = V(1) / (exp(-(scale * log(t2))) + V(1.0));
    V a = V(2.0) * t3;
    V b = V(2.0) - a;
    V t4 = pair.dx * pair.dx;
    V t5 = pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t6 = V(1) / c2;
    V t7 = (b * t4 + a * t5) * t6;
    V t8 = pair.w - pair.target_w;
    V t9 = V(1) / maximum(pair.w, pair.target_w);
    V gap_w = fabs(t8) * t9;
    V t10 = exp(-(b * gap_w));
    V t11 = V(1.0) - t10;
    V t12 = t11 * t11;
    V t13 = pair.h - pair.target_h;
    V t14 = V(1) / maximum(pair.h, pair.target_h);
    V gap_h = fabs(t13) * t14;
    V t15 = exp(-(a * gap_h));
    V t16 = V(1.0) - t15;
    V t17 = t16 * t16;
    V shape = V(0.5) * (t12 * t12 + t17 * t17);
    auto in_range = (V(0.0) <= scale) && (scale <= V(3.4e+38));
    V t18 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    auto t19 = pair.target_w < pair.w;
    V d_shape = where(pair.widened, V(0.0), V(1.0));
    V t20 = V(2.0) * d_shape;
    V t21 = t20 * (t12 * t11) * t10;
    V d_gap_w = t21 * b;
    V t22 = d_gap_w * t9;
    V t23 = t22 * gap_w;
    V t24 = -t23;
    auto t25 = pair.w == pair.target_w;
    V t26 = -(V(0.5) * t23);
    V t27 = where(V(0.0) < t8, t22, where(t8 < V(0.0), -t22, V(0.0)));
    auto t28 = pair.target_h < pair.h;
    V t29 = t20 * (t17 * t16) * t15;
    V d_gap_h = t29 * a;
    V t30 = d_gap_h * t14;
    V t31 = t30 * gap_h;
    V t32 = -t31;
    auto t33 = pair.h == pair.target_h;
    V t34 = -(V(0.5) * t31);
    V t35 = where(V(0.0) < t13, t30, where(t13 < V(0.0), -t30, V(0.0)));
    V d_b = t21 * gap_w + t6 * t4;
    V d_a = t29 * gap_h + t6 * t5 - d_b;
    V t36 = V(2.0) * d_a * (V(1.0) - t3) * t3 * scale * (V(1) / t2) * t1;
    V t37 = V(2.0) * (t6 * t7);
    Outcome<V> out;
    out.value = V(1.0) - pair.iou + t7 + shape;
    out.gate = t18;
    out.d_iou = V(-1.0);
    out.d_dx = V(2.0) * (t6 * b) * pair.dx;
    out.d_dy = V(2.0) * (t6 * a) * pair.dy;
    out.d_w = where(t19, t24, where(t25, t26, V(0.0))) + t27;
    out.d_h = where(t28, t32, where(t33, t34, V(0.0))) + t35;
    out.d_target_w = where(t19, V(0.0), where(t25, t26, t24)) - t27 + t36;
    out.d_target_h = where(t28, V(0.0), where(t33, t34, t32)) - t35 - t36 * t2;
    out.d_hull_w = -(t37 * pair.hull_w);
    out.d_hull_h = -(t37 * pair.hull_h);
    return out;
  }
};

struct piou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = V(1) / pair.target_w;
    V t2 = (fabs(pair.dx1) + fabs(pair.dx2)) * t1;
    V t3 = V(1) / pair.target_h;
    V t4 = (fabs(pair.dy1) + fabs(pair.dy2)) * t3;
    V p = V(0.25) * (t2 + t4);
    V t5 = exp(-(p * p));
    V d_p = V(2.0) * t5 * p;
    V t6 = V(0.25) * d_p;
    V t7 = t6 * t1;
    V t8 = t6 * t3;
    V t9 = -t7;
    V t10 = where(V(0.0) < pair.dx1, t7, where(pair.dx1 < V(0.0), t9, V(0.0)));
    V t11 = -t8;
    V t12 = where(V(0.0) < pair.dy1, t8, where(pair.dy1 < V(0.0), t11, V(0.0)));
    V t13 = where(V(0.0) < pair.dx2, t7, where(pair.dx2 < V(0.0), t9, V(0.0)));
    V t14 = where(V(0.0) < pair.dy2, t8, where(pair.dy2 < V(0.0), t11, V(0.0)));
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V focus = settings[0];
    V t1 = V(1) / pair.target_w;
    V t2 = (fabs(pair.dx1) + fabs(pair.dx2)) * t1;
    V t3 = V(1) / pair.target_h;
    V t4 = (fabs(pair.dy1) + fabs(pair.dy2)) * t3;
    V p = V(0.25) * (t2 + t4);
    V t5 = exp(-p);
    V q = focus * t5;
    V t6 = V(3.0) * q;
    V t7 = exp(-(q * q));
    V t8 = t6 * t7;
    V t9 = exp(-(p * p));
    V t10 = V(1.0) - pair.iou + (V(1.0) - t9);
    auto in_range = (V(1.2e-38) <= focus) && (focus <= V(3.4e+38));
    V t11 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_q = V(3.0) * (t10 * t7) - V(2.0) * (t10 * t6 * t7) * q;
    V d_p = V(2.0) * (t8 * t9) * p - d_q * focus * t5;
    V t12 = V(0.25) * d_p;
    V t13 = t12 * t1;
    V t14 = t12 * t3;
    V t15 = -t13;
    V t16 = where(V(0.0) < pair.dx1, t13, where(pair.dx1 < V(0.0), t15, V(0.0)));
    V t17 = -t14;
    V t18 = where(V(0.0) < pair.dy1, t14, where(pair.dy1 < V(0.0), t17, V(0.0)));
    V t19 = where(V(0.0) < pair.dx2, t13, where(pair.dx2 < V(0.0), t15, V(0.0)));
    V t20 = where(V(0.0) < pair.dy2, t14, where(pair.dy2 < V(0.0), t17, V(0.0)));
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = pair.dx1 * pair.dx1 + pair.dy1 * pair.dy1 + (pair.dx2 * pair.dx2 + pair.dy2 * pair.dy2);
    V image_diagonal = settings[0];
    V t2 = V(1) / (image_diagonal * image_diagonal);
    auto in_range = (V(1.2e-38) <= image_diagonal) && (image_diagonal <= V(3.4e+38));
    V t3 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t4 = V(2.0) * t2;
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
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V t1 = pair.dx1 * pair.dx1 + pair.dy1 * pair.dy1 + (pair.dx2 * pair.dx2 + pair.dy2 * pair.dy2);
    V square = V(0.5) * t1;
    auto t2 = V(1e-32) < square;
    V root = sqrt(where(t2, square, V(1e-32)));
    V constant = settings[0];
    V t3 = V(1) / constant;
    V t4 = exp(-(root * t3));
    auto in_range = (V(1.2e-38) <= constant) && (constant <= V(3.4e+38));
    V t5 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_root = t4 * t3;
    V d_square = where(t2, V(0.5) * d_root * (V(1) / root), V(0.0));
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

struct alpha_iou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    auto is_positive = V(1e-32) < pair.iou;
    V power = settings[0];
    V t1 = where(is_positive, pair.iou, V(1.0));
    V t2 = exp(power * log(t1));
    auto in_range = (V(1.2e-38) <= power) && (power <= V(3.4e+38));
    V t3 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t4 = where(is_positive, V(-1.0), V(0.0)) * t2 * power * (V(1) / t1);
    Outcome<V> out;
    out.value = V(1.0) - where(is_positive, t2, V(0.0));
    out.gate = t3;
    out.d_iou = where(is_positive, t4, V(0.0));
    return out;
  }
};

struct alpha_ciou {
  static constexpr bool is_prefix = false;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    auto is_positive = V(1e-32) < pair.iou;
    V power = settings[0];
    V t1 = where(is_positive, pair.iou, V(1.0));
    V t2 = exp(power * log(t1));
    V rho2 = pair.dx * pair.dx + pair.dy * pair.dy;
    V c2 = pair.hull_w * pair.hull_w + pair.hull_h * pair.hull_h;
    V t3 = V(1) / c2;
    V t4 = rho2 * t3;
    auto is_positive_2 = V(1e-32) < t4;
    V t5 = where(is_positive_2, t4, V(1.0));
    V t6 = exp(power * log(t5));
    V t7 = V(1.0) - where(is_positive, t2, V(0.0)) + where(is_positive_2, t6, V(0.0));
    V t8 = V(1) / (pair.w * pair.target_w + pair.h * pair.target_h);
    V t9 = (pair.w * pair.target_h - pair.h * pair.target_w) * t8;
    V angle = atan(t9);
    V v = V(0.4052847345693511) * (angle * angle);
    V alpha = v * (V(1) / (V(1.0) - pair.plain_iou + v + V(1e-07)));
    V shape = alpha * v;
    auto is_positive_3 = V(1e-32) < shape;
    V t10 = where(is_positive_3, shape, V(1.0));
    V t11 = exp(power * log(t10));
    auto in_range = (V(1.2e-38) <= power) && (power <= V(3.4e+38));
    V t12 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t13 = where(is_positive, V(-1.0), V(0.0)) * t2 * power * (V(1) / t1);
    V t14 = where(is_positive_2, V(1.0), V(0.0)) * t6 * power * (V(1) / t5);
    V d_rho2 = where(is_positive_2, t14, V(0.0)) * t3;
    V t15 = V(2.0) * d_rho2;
    V t16 = where(is_positive_3, V(1.0), V(0.0)) * t11 * power * (V(1) / t10);
    V d_shape = where(pair.widened, V(0.0), where(is_positive_3, t16, V(0.0)));
    V d_v = d_shape * alpha;
    V d_angle = V(0.8105694691387022) * d_v * angle;
    V t17 = d_angle * (V(1) / (t9 * t9 + V(1.0))) * t8;
    V t18 = t17 * t9;
    V t19 = V(2.0) * (d_rho2 * t4);
    Outcome<V> out;
    out.value = t7 + where(is_positive_3, t11, V(0.0));
    out.gate = t12;
    out.d_iou = where(is_positive, t13, V(0.0));
    out.d_dx = t15 * pair.dx;
    out.d_dy = t15 * pair.dy;
    out.d_w = t17 * pair.target_h - t18 * pair.target_w;
    out.d_h = -(t18 * pair.target_h) - t17 * pair.target_w;
    out.d_target_w = -(t18 * pair.w) - t17 * pair.h;
    out.d_target_h = t17 * pair.w - t18 * pair.h;
    out.d_hull_w = -(t19 * pair.hull_w);
    out.d_hull_h = -(t19 * pair.hull_h);
    return out;
  }
};

struct inner_iou {
  static constexpr bool is_prefix = true;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V ratio = settings[0];
    V t1 = V(0.5) * ratio;
    V growth = pair.dx2 - pair.dx1;
    V half = t1 * growth;
    V high = pair.dx + half;
    V low = pair.dx - half;
    V t2 = ratio * pair.target_w + minimum(high, V(0.0)) - maximum(low, V(0.0));
    auto t3 = t2 <= V(0.0);
    V overlap_w = where(t3, V(0.0), t2);
    V growth_2 = pair.dy2 - pair.dy1;
    V half_2 = t1 * growth_2;
    V high_2 = pair.dy + half_2;
    V low_2 = pair.dy - half_2;
    V t4 = ratio * pair.target_h + minimum(high_2, V(0.0)) - maximum(low_2, V(0.0));
    auto t5 = t4 <= V(0.0);
    V overlap_h = where(t5, V(0.0), t4);
    V shared = overlap_w * overlap_h;
    V t6 = ratio * ratio;
    V t7 = t6 * (pair.w * pair.h + pair.target_w * pair.target_h) - shared;
    V t8 = V(1) / t7;
    V t9 = shared * t8;
    auto in_range = (V(1.2e-38) <= ratio) && (ratio <= V(3.4e+38));
    V t10 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V t11 = t8 * t9;
    V d_shared = t8 + t11;
    V d_overlap_w = d_shared * overlap_h;
    V t12 = where(t3, V(0.0), d_overlap_w);
    V t13 = V(0.5) * t12;
    V d_high = where(high < V(0.0), t12, where(high == V(0.0), t13, V(0.0)));
    V d_low = where(V(0.0) < low, -t12, where(low == V(0.0), -t13, V(0.0)));
    V d_overlap_h = d_shared * overlap_w;
    V t14 = where(t5, V(0.0), d_overlap_h);
    V t15 = V(0.5) * t14;
    V d_high_2 = where(high_2 < V(0.0), t14, where(high_2 == V(0.0), t15, V(0.0)));
    V d_low_2 = where(V(0.0) < low_2, -t14, where(low_2 == V(0.0), -t15, V(0.0)));
    V t16 = t11 * t6;
    V d_half = d_high - d_low;
    V d_growth = d_half * t1;
    V d_half_2 = d_high_2 - d_low_2;
    V d_growth_2 = d_half_2 * t1;
    Outcome<V> out;
    out.value = t9;
    out.gate = t10;
    out.d_dx = d_high + d_low;
    out.d_dy = d_high_2 + d_low_2;
    out.d_w = -(t16 * pair.h);
    out.d_h = -(t16 * pair.w);
    out.d_target_w = t12 * ratio - t16 * pair.target_h;
    out.d_target_h = t14 * ratio - t16 * pair.target_w;
    out.d_dx1 = -d_growth;
    out.d_dy1 = -d_growth_2;
    out.d_dx2 = d_growth;
    out.d_dy2 = d_growth_2;
    return out;
  }
};

struct focaler_iou {
  static constexpr bool is_prefix = true;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V low = settings[0];
    auto t1 = pair.iou < low;
    V high = settings[1];
    auto t2 = high < pair.iou;
    V t3 = V(1) / (high - low);
    V stretched = (pair.iou - low) * t3;
    auto in_range = ((V(0.0) <= low) && (low <= V(3.4e+38))) && (((V(0.0) <= high) && (high <= V(1.0))) && (low < high));
    V t4 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    V d_stretched = where(t2, V(0.0), where(t1, V(0.0), V(1.0)));
    Outcome<V> out;
    out.value = where(t1, V(0.0), where(t2, V(1.0), stretched));
    out.gate = t4;
    out.d_iou = d_stretched * t3;
    return out;
  }
};

struct wise_factor {
  static constexpr bool is_prefix = true;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    V running_mean = settings[0];
    V beta = (V(1.0) - pair.plain_iou) * (V(1) / running_mean);
    V delta = settings[2];
    V alpha = settings[1];
    auto t1 = ((V(1.2e-38) <= running_mean) && (running_mean <= V(3.4e+38))) && ((V(1.2e-38) <= alpha) && (alpha <= V(3.4e+38)));
    auto in_range = t1 && ((V(1.2e-38) <= delta) && (delta <= V(3.4e+38)));
    V t2 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    Outcome<V> out;
    out.value = beta * (V(1) / delta) * exp((delta - beta) * log(alpha));
    out.gate = t2;
    return out;
  }
};

struct focal_factor {
  static constexpr bool is_prefix = true;
  template <class V, class M>
  static SMOOTHCIOU_INLINE Outcome<V> of(const Pair<V, M>& pair, V apart, [[maybe_unused]] const V* settings) {
    auto is_positive = V(1e-32) < pair.plain_iou;
    V gamma = settings[0];
    V t1 = where(is_positive, exp(gamma * log(where(is_positive, pair.plain_iou, V(1.0)))), V(0.0));
    auto in_range = (V(1.2e-38) <= gamma) && (gamma <= V(3.4e+38));
    V t2 = where(V(0.0) < apart, where(in_range, V(1.0), V(NAN)), V(0.0));
    Outcome<V> out;
    out.value = t1;
    out.gate = t2;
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
    case 19: return use(kinds::alpha_iou{});
    case 20: return use(kinds::alpha_ciou{});
    case 21: return use(kinds::inner_iou{});
    case 22: return use(kinds::focaler_iou{});
    case 23: return use(kinds::wise_factor{});
    case 24: return use(kinds::focal_factor{});
  }
}

}  // namespace smoothciou
