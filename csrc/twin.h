// Two vectors that go through the maths side by side, so that each fills the other's waits.
#pragma once

#include "lanes.h"

namespace smoothciou {
namespace {

struct TwinMask {
  Mask a, b;
};

struct Twin {
  Lanes a, b;
  Twin() = default;
  SMOOTHCIOU_INLINE Twin(Lanes first, Lanes second) : a(first), b(second) {}
  SMOOTHCIOU_INLINE explicit Twin(double value) : a(value), b(value) {}
};

#define SMOOTHCIOU_UNARY(name) \
  SMOOTHCIOU_INLINE Twin name(Twin x) { return {name(x.a), name(x.b)}; }
#define SMOOTHCIOU_BINARY(Result, name) \
  SMOOTHCIOU_INLINE Result name(Twin x, Twin y) { return {name(x.a, y.a), name(x.b, y.b)}; }

SMOOTHCIOU_UNARY(operator-)
SMOOTHCIOU_UNARY(fabs)
SMOOTHCIOU_UNARY(exp)
SMOOTHCIOU_UNARY(log)
SMOOTHCIOU_UNARY(sqrt)
SMOOTHCIOU_UNARY(floor)
SMOOTHCIOU_UNARY(atan)
SMOOTHCIOU_BINARY(Twin, operator+)
SMOOTHCIOU_BINARY(Twin, operator-)
SMOOTHCIOU_BINARY(Twin, operator*)
SMOOTHCIOU_BINARY(Twin, operator/)
SMOOTHCIOU_BINARY(Twin, maximum)
SMOOTHCIOU_BINARY(Twin, minimum)
SMOOTHCIOU_BINARY(TwinMask, operator<)
SMOOTHCIOU_BINARY(TwinMask, operator<=)
SMOOTHCIOU_BINARY(TwinMask, operator==)

SMOOTHCIOU_INLINE Twin where(TwinMask c, Twin x, Twin y) { return {where(c.a, x.a, y.a), where(c.b, x.b, y.b)}; }
SMOOTHCIOU_INLINE TwinMask operator&&(TwinMask x, TwinMask y) { return {x.a && y.a, x.b && y.b}; }
SMOOTHCIOU_INLINE TwinMask operator||(TwinMask x, TwinMask y) { return {x.a || y.a, x.b || y.b}; }
SMOOTHCIOU_INLINE TwinMask operator!(TwinMask x) { return {!x.a, !x.b}; }
SMOOTHCIOU_INLINE bool any(TwinMask c) { return any(c.a || c.b); }

}  // namespace
}  // namespace smoothciou
