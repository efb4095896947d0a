#include "cpu.h"

#include <algorithm>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "rows.h"

namespace smoothciou {

// Chunks are summed in order, so the result does not depend on the number of threads.
constexpr int64_t kChunkRows = 16384;
constexpr int64_t kChunksPerThread = 2;  // less work than this does not pay for starting a thread

static void scale_rows(const Scaling& scaling, int64_t begin, int64_t end) {
  with_floats(scaling.grad, [&](auto* grad) {
    for (int64_t at = scaling.numbers * begin; at < scaling.numbers * end; ++at) encode(scaling.kept[at] * scaling.upstream, grad[at]);
  });
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef SMOOTHCIOU_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back(avx512);
#endif
#ifdef SMOOTHCIOU_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2);
#endif
#ifdef SMOOTHCIOU_HAS_PORTABLE
    found.push_back(portable);
#endif
    found.push_back({"scalar", sum_rows<float>, scale_rows, [](const Call&) -> ScoreRows* { return nullptr; }});
    return found;
  }();
  return sets;
}

// A gradient this large is fresh from the system, and faulting it in by small pages costs as much as the maths.
static void prefer_huge_pages([[maybe_unused]] const Operand& grad, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kAlwaysFresh = 32 << 20;
  if (!grad.data) return;
  with_floats(grad, [&](auto* data) {
    const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = uintptr_t(data + size) & -kHugePage;
    if (end >= begin + kAlwaysFresh) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  });
#endif
}

// Each thread calls `use` with the first row and the end of its share, which is whole chunks.
template <class Use>
static void share_chunks(int64_t rows, int max_threads, Use use) {
  const int64_t chunks = (rows + kChunkRows - 1) / kChunkRows;
  const int64_t threads = std::max<int64_t>(1, std::min<int64_t>(max_threads, chunks / kChunksPerThread));
  // Each thread takes one stretch, so that no two fault in the same page of a fresh output.
  const auto work = [&](int64_t thread) {
    use(chunks * thread / threads * kChunkRows, std::min(rows, chunks * (thread + 1) / threads * kChunkRows));
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  for (int64_t thread = 1; thread < threads; ++thread) {
    try {
      helpers.emplace_back(work, thread);
    } catch (const std::system_error&) {
      work(thread);  // the process may start no more threads
    }
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

static Totals sum_chunks(const Call& call, SumRows* sum, int max_threads) {
  prefer_huge_pages(call.grad_pred, call.rows * call.numbers());
  prefer_huge_pages(call.grad_target, call.rows * call.numbers());
  std::vector<Totals> partials((call.rows + kChunkRows - 1) / kChunkRows);
  share_chunks(call.rows, max_threads, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kChunkRows) partials[begin / kChunkRows] = sum(call, begin, std::min(end, begin + kChunkRows));
  });
  Totals totals{0, 0};
  for (const Totals& partial : partials) totals = {totals.loss + partial.loss, totals.count + partial.count};
  return totals;
}

// Oriented boxes in float64 take long, one at a time, and most pairs of a matrix are too far apart to overlap.
static void score_near_pairs(const Call& call, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    double a[kOriented], b[kOriented];
    read_box(call.pred, call.nesting.offset(call.pred, row), a);
    read_box(call.target, call.nesting.offset(call.target, row), b);
    const double reach = 0.5 * (a[2] * a[2] + a[3] * a[3] + b[2] * b[2] + b[3] * b[3]);  // at least (sum of the radii) ** 2
    const double distance = (a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]);
    if (distance > reach && std::isfinite(distance + a[4] + b[4])) static_cast<double*>(call.loss.data)[row] = 0;
    else sum_rows<double>(call, row, row + 1);
  }
}

static ScoreRows* scorer(const Call& call, const InstructionSet& instruction_set) {
  if (!call.scores() || !call.kind.is_one_formula()) return nullptr;
  if (call.numbers() == kUpright) return instruction_set.scorer(call);
  bool is_iou = false;
  with_formula(call.kind.steps[0].formula, [&](auto formula) { is_iou = std::is_same_v<decltype(formula), kinds::iou>; });
  return is_iou && call.in_float64() ? score_near_pairs : nullptr;
}

void run_on_cpu(const Call& call, const InstructionSet& instruction_set, int max_threads) {
  if (ScoreRows* score = scorer(call, instruction_set)) {
    return share_chunks(call.rows, max_threads, [&](int64_t begin, int64_t end) { score(call, begin, end); });
  }
  SumRows* sum = call.in_float64() ? sum_rows<double> : instruction_set.sum_rows;
  const Totals totals = call.rows <= kChunkRows ? sum(call, 0, call.rows) : sum_chunks(call, sum, max_threads);
  if (!reduces(call)) return;
  if (call.in_float64()) write_reduced<double>(call, totals);
  else write_reduced<float>(call, totals);
}

void run_on_cpu(const Scaling& scaling, const InstructionSet& instruction_set, int max_threads) {
  prefer_huge_pages(scaling.grad, scaling.rows * scaling.numbers);
  share_chunks(scaling.rows, max_threads, [&](int64_t begin, int64_t end) { instruction_set.scale_rows(scaling, begin, end); });
}

}  // namespace smoothciou
