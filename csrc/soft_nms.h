// Soft-NMS on a CPU, with the results of `_greedy` in smoothciou_kernels/nms.py.
// A score above 0 only falls. So a candidate waits in a heap, and meets the kept boxes only once it is on top.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace smoothciou {

// Every array is contiguous. The results come padded, and `classes` may be null.
struct SoftNms {
  long long boxes, scores, classes, kept, kept_scores;  // addresses
  long long images, count, most;
  int in_float64, is_gaussian;
  double sigma, iou_threshold, score_threshold;
};

template <class Real>
Real decay(const SoftNms& call, const Real* a, const Real* b) {
  const Real width = std::min(a[2], b[2]) - std::max(a[0], b[0]), height = std::min(a[3], b[3]) - std::max(a[1], b[1]);
  if (std::min(width, height) <= 0) return 1;
  const Real shared = width * height, iou = shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared);
  if (!(iou > Real(call.iou_threshold))) return 1;
  return call.is_gaussian ? std::exp(-iou * iou / Real(call.sigma)) : 1 - iou;
}

template <class Real>
void suppress(const SoftNms& call, int64_t image) {
  const Real* boxes = reinterpret_cast<const Real*>(call.boxes) + 4 * image * call.count;
  const Real* scores = reinterpret_cast<const Real*>(call.scores) + image * call.count;
  const double* classes = call.classes ? reinterpret_cast<const double*>(call.classes) + image * call.count : nullptr;
  int64_t* kept = reinterpret_cast<int64_t*>(call.kept) + image * call.most;
  Real* kept_scores = reinterpret_cast<Real*>(call.kept_scores) + image * call.most;
  const Real threshold = Real(call.score_threshold);

  struct Candidate {
    Real score;
    int64_t box, met;  // how many of the kept boxes have lowered it
    bool operator<(const Candidate& other) const { return score < other.score || (score == other.score && box > other.box); }
  };
  std::vector<Candidate> heap;
  for (int64_t box = 0; box < call.count; ++box) {
    const bool is_finite = std::all_of(boxes + 4 * box, boxes + 4 * box + 4, [](Real x) { return std::isfinite(x); });
    if (scores[box] > threshold && is_finite) heap.push_back({scores[box], box, 0});
  }
  std::make_heap(heap.begin(), heap.end());
  for (int64_t step = 0; step < call.most && !heap.empty();) {
    std::pop_heap(heap.begin(), heap.end());
    Candidate top = heap.back();
    heap.pop_back();
    for (; top.met < step; ++top.met) {
      const int64_t rival = kept[top.met];
      if (!classes || classes[rival] == classes[top.box]) top.score *= decay(call, boxes + 4 * top.box, boxes + 4 * rival);
    }
    if (!(top.score > threshold)) continue;
    if (heap.empty() || heap.front() < top) {
      kept[step] = top.box, kept_scores[step++] = top.score;
    } else {
      heap.push_back(top);
      std::push_heap(heap.begin(), heap.end());
    }
  }
}

inline void run_on_cpu(const SoftNms& call) {
  for (int64_t image = 0; image < call.images; ++image) (call.in_float64 ? suppress<double> : suppress<float>)(call, image);
}

}  // namespace smoothciou
