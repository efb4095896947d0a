// Runs the threaded CPU driver for ThreadSanitizer, and compares its result with one thread's.
#include <cstdio>
#include <random>
#include <vector>

#include "cpu.h"

using namespace smoothciou;

int main() {
  constexpr int64_t rows = 100000;
  std::mt19937 random(0);
  std::uniform_real_distribution<float> coordinate(1, 3);
  std::vector<float> pred(4 * rows), target(4 * rows), grad[2] = {pred, pred};
  std::vector<uint8_t> mask(rows);
  for (auto* boxes : {&pred, &target}) {
    for (float& value : *boxes) value = coordinate(random);
  }
  for (uint8_t& kept : mask) kept = random() % 4 != 0;
  float loss[2], count[2];
  const auto floats = [](float* data, int columns) { return Operand{data, DType::float32, columns, 1, 0, 0, 0}; };
  for (int i = 0; i < 2; ++i) {
    Call call{};
    call.kind.count = 1, call.kind.steps[0].weight = 1;
    call.box_format = BoxFormat::cxcywh, call.reduction = Reduction::mean, call.rows = rows;
    call.weight.number = call.divisor.number = call.upstream.number = 1;
    call.pred = floats(pred.data(), 4), call.target = floats(target.data(), 4);
    call.mask = {mask.data(), DType::boolean, 1, 1, 0, 0, 0};
    call.loss = floats(&loss[i], 1), call.count = floats(&count[i], 1), call.grad_pred = floats(grad[i].data(), 4);
    run_on_cpu(call, instruction_sets()[0], i ? 3 : 1);
  }
  if (count[0] == count[1] && loss[0] == loss[1] && loss[0] > 0 && grad[0] == grad[1]) puts("agree");
}
