// What a formula in kinds.h takes and gives. V is float, double or a SIMD vector of floats, and M its truth value.
// Standard C++17, for nvcc and MSVC too.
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

// The scalar forms of what lanes.h overloads for vectors.
using std::atan;
using std::exp;
using std::fabs;
using std::floor;
using std::log;
using std::sqrt;
SMOOTHCIOU_INLINE bool any(bool condition) { return condition; }
template <class V>
SMOOTHCIOU_INLINE V where(bool condition, V a, V b) { return condition ? a : b; }

SMOOTHCIOU_INLINE double to_double(double x) { return x; }
template <class V>
SMOOTHCIOU_INLINE V from_double(double x) { return V(x); }

// These two may drop a NaN: pair_loss puts it back.
template <class V>
SMOOTHCIOU_INLINE V maximum(V a, V b) { return where(a > b, a, b); }
template <class V>
SMOOTHCIOU_INLINE V minimum(V a, V b) { return where(a < b, a, b); }

// As Pair in smoothciou_kernels/kinds/pair.py.
template <class V, class M>
struct Pair {
  V iou, union_, dx, dy, w, h, target_w, target_h, hull_w, hull_h, dx1, dy1, dx2, dy2, plain_iou;
  M widened;
};

// The fields that upright boxes do without.
template <class V, class M>
struct OrientedPair : Pair<V, M> {
  V area, skew, own_w, own_h, sin;
};

// As Placement in smoothciou_kernels/kinds/oriented.py, from which the other fields of an OrientedPair follow.
template <class V, class M>
struct Placement {
  V dx, dy, own_w, own_h, sin, target_w, target_h;
  M widened;
};

// A formula's value, the factor of the whole row, and the value's gradient in each field of the pair.
// A gradient starts as -0, the one number that a compiler may leave out of a sum.
template <class V>
struct Outcome {
  V value = V(0), gate = V(0);
  V d_iou = V(-0.0), d_union = V(-0.0), d_dx = V(-0.0), d_dy = V(-0.0);
  V d_w = V(-0.0), d_h = V(-0.0), d_target_w = V(-0.0), d_target_h = V(-0.0), d_hull_w = V(-0.0), d_hull_h = V(-0.0);
  V d_dx1 = V(-0.0), d_dy1 = V(-0.0), d_dx2 = V(-0.0), d_dy2 = V(-0.0), d_plain_iou = V(-0.0);
  V d_area = V(-0.0), d_skew = V(-0.0), d_own_w = V(-0.0), d_own_h = V(-0.0), d_sin = V(-0.0);
};

// Every field that has a gradient, but `iou`.
#define SMOOTHCIOU_FIELDS(X) \
  X(union) X(dx) X(dy) X(w) X(h) X(target_w) X(target_h) X(hull_w) X(hull_h) X(dx1) X(dy1) X(dx2) X(dy2) X(plain_iou)
#define SMOOTHCIOU_ORIENTED_FIELDS(X) X(area) X(skew) X(own_w) X(own_h) X(sin)

}  // namespace smoothciou
