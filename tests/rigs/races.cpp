// Runs the CUDA kernel on the shim and the threaded CPU driver, for ThreadSanitizer, and compares the two.
#include <cstdio>
#include <random>
#include <vector>

#include "cpu.h"
#include "gpu.h"

using namespace smoothciou;

static bool drivers_agree(int64_t rows, int blocks, int threads) {
  std::mt19937 random(rows);
  std::uniform_real_distribution<float> coordinate(1, 3);
  std::vector<float> pred(4 * rows), target(4 * rows), grad[2] = {pred, pred};
  std::vector<uint8_t> mask(rows);
  for (auto* boxes : {&pred, &target}) {
    for (float& value : *boxes) value = coordinate(random);
  }
  for (uint8_t& kept : mask) kept = random() % 4 != 0;
  float loss[2], count[2];
  const Operand one{nullptr, DType::float32, 0, 0, 1};
  const auto floats = [](float* data, int columns) { return Operand{data, DType::float32, columns, 1, 0}; };
  const auto call = [&](int i) {
    return Call{{Kind::smooth_ciou, BoxFormat::cxcywh, Diagonal::max}, Reduction::mean, rows,
                floats(pred.data(), 4), floats(target.data(), 4), one, {mask.data(), DType::boolean, 1, 1, 0},
                one, one, one, one,
                floats(&loss[i], 1), floats(&count[i], 1), floats(grad[i].data(), 4), one};
  };
  std::vector<Totals> partials(blocks);
  if (run_on_cuda(call(0), {0, nullptr, blocks, threads, partials.data()})) return false;
  run_on_cpu(call(1), instruction_sets()[0], 3);
  return count[0] == count[1] && fabs(loss[0] - loss[1]) < 5e-6 && grad[0] == grad[1];
}

int main() {
  if (!(drivers_agree(700, 1, 512) && drivers_agree(1000, 5, 96) && drivers_agree(100000, 3, 64))) return 1;
  puts("agree");
}
