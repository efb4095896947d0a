// Brings the rows that count into contiguous float32 arrays that stay in the cache, and takes their results back.
#pragma once

#include <type_traits>

#include "call.h"
#include "lanes.h"

namespace smoothciou {
namespace {

constexpr int kTile = 256, kStep = 2 * kLanes;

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

// Of the `span` rows from `first`, `rows` are unmasked and have a weight. Arrays are padded to a whole step.
struct Tile {
  int64_t first, span;
  int rows, unmasked;
  int64_t index[kTile + 8];  // those rows, unless they are all of the span

  bool dense() const { return rows == span; }
  int padded() const { return (rows + kStep - 1) & -kStep; }
  int64_t row(int i) const { return dense() ? first + i : index[i]; }

  // Takes as many rows from `begin` as it can hold, and reads their weights.
  void select(const Call& call, int64_t begin, int64_t end, float* weight) {
    first = begin;
    span = rows = int(end - begin < kTile ? end - begin : kTile);
    if (call.mask.data) select_unmasked(call.mask, end);
    unmasked = rows;
    if (!call.weight.data) return;
    column(call.weight, weight);
    int zeros = 0, kept = 0;
    for (int i = 0; i < rows; ++i) zeros += weight[i] == 0;
    if (!zeros) return;
    for (int i = 0; i < rows; ++i) {
      const float value = weight[kept] = weight[i];
      index[kept] = row(i);
      kept += value != 0;
    }
    rows = kept;
  }

  void select_unmasked(const Operand& mask, int64_t end) {
    const auto* present = static_cast<const uint8_t*>(mask.data);
    int64_t at = first;
    int found = 0;
    for (uint64_t eight; mask.row_stride == 1 && at + 8 <= end && found + 8 <= kTile; at += 8) {
      memcpy(&eight, present + at, 8);
      for (int i = 0; eight && i < 8; ++i) index[found] = at + i, found += present[at + i] != 0;
    }
    for (; at < end && found < kTile; ++at) index[found] = at, found += present[at * mask.row_stride] != 0;
    span = at - first, rows = found;
  }

  bool in_place(const Operand& operand, int columns) const {
    return operand.dtype == DType::float32 && dense() && rows == padded() && operand.row_stride == columns &&
           operand.column_stride == 1;
  }

  // Broadcast boxes, with one division for each run of evenly spaced rows.
  template <int numbers, class T>
  void copy_runs(const T* data, const Operand& operand, Nesting nesting, float* buffer) const {
    for (int64_t done = 0, run; done < rows; done += run) {
      const int64_t left = nesting.inner - (first + done) % nesting.inner, stride = operand.row_stride;
      const T* box = data + nesting.offset(operand, first + done);
      run = left < rows - done ? left : rows - done;
      float* to = buffer + numbers * done;
      if (stride == numbers) {
        decode_all(box, to, int(numbers * run));
      } else if (stride == 0) {
        float one[numbers];
        decode_all(box, one, numbers);
        for (int i = 0; i < run; ++i) memcpy(to + numbers * i, one, sizeof one);
      } else {
        for (int i = 0; i < run; ++i) decode_all(box + i * stride, to + numbers * i, numbers);
      }
    }
  }

  template <int numbers>
  const float* boxes(const Operand& operand, Nesting nesting, float* buffer) const {
    if (!nesting.inner && in_place(operand, numbers)) return static_cast<const float*>(operand.data) + numbers * first;
    with_floats(operand, [&](const auto* data) {
      if (!nesting.inner && dense() && operand.row_stride == numbers && operand.column_stride == 1) {
        return decode_all(data + numbers * first, buffer, numbers * rows);
      }
      if (nesting.inner && dense() && operand.column_stride == 1) return copy_runs<numbers>(data, operand, nesting, buffer);
      for (int i = 0; i < rows; ++i) {
        const auto* box = data + nesting.offset(operand, row(i));
        for (int j = 0; j < numbers; ++j) buffer[numbers * i + j] = decode<float>(box[j * operand.column_stride]);
      }
    });
    for (int i = numbers * rows; i < numbers * padded(); ++i) buffer[i] = float(1 + i % numbers);  // a box in every format
    return buffer;
  }

  void column(const Operand& operand, float* buffer) const {
    if (dense() && operand.row_stride == 1 && operand.dtype < DType::boolean) {
      with_floats(operand, [&](const auto* data) { decode_all(data + first, buffer, rows); });
    } else {
      for (int i = 0; i < rows; ++i) buffer[i] = read<float>(operand, row(i));
    }
  }

  float* output(const Operand& operand, int columns, float* buffer) const {
    return operand.data && in_place(operand, columns) ? static_cast<float*>(operand.data) + columns * first : buffer;
  }

  template <int columns>
  void flush(const Operand& operand, const float* values) const {
    if (!operand.data || in_place(operand, columns)) return;
    with_floats(operand, [&](auto* data) {
      if (dense()) return encode_all(values, data + columns * first, columns * rows);
      memset(static_cast<void*>(data + columns * first), 0, columns * span * sizeof *data);
      for (int i = 0; i < rows; ++i) encode_all(values + columns * i, data + columns * index[i], columns);
    });
  }
};

}  // namespace
}  // namespace smoothciou
