// Plans the tensors of a small graph, and runs it from one slab.
#include <algorithm>
#include <allocator/allocator.hpp>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <vector>

namespace {

constexpr int64_t N = 4096;
using Inputs = std::vector<const float*>;

/// Node i runs at time i, and makes tensor i.
struct Node {
  int64_t length;
  std::vector<int64_t> inputs;
  bool in_place;  ///< the result takes the bytes of the first input
  std::function<float(const Inputs&, int64_t)> element;
};

const std::vector<Node> kGraph = {
    {N, {}, false, [](auto&, auto i) { return 2.f * i / (N - 1) - 1; }},
    {2 * N,
     {0},
     false,
     [](auto& x, auto i) { return i < N ? std::sin(x[0][i]) : std::cos(x[0][i - N]); }},
    {2 * N, {1}, true, [](auto& x, auto i) { return std::max(x[0][i], 0.f); }},
    {N, {2}, false, [](auto& x, auto i) { return (x[0][i] + x[0][N + i]) / 2; }},
    {N, {3, 0}, false, [](auto& x, auto i) { return x[0][i] + x[1][i]; }},
    {1, {4}, false, [](auto& x, auto) { return std::accumulate(x[0], x[0] + N, 0.f); }},
};

allocator::Plan plan_tensors() {
  std::vector<int64_t> lower, upper, size, alias, alignment(kGraph.size(), 64);
  for (const Node& node : kGraph) {
    const auto now = static_cast<int64_t>(lower.size());
    lower.push_back(now);
    upper.push_back(now + 1);
    size.push_back(node.length * static_cast<int64_t>(sizeof(float)));
    alias.push_back(node.in_place ? node.inputs[0] : ALLOCATOR_NONE);
    for (const int64_t input : node.inputs) upper[input] = now + 1;
  }
  allocator_problem problem{};
  problem.struct_size = sizeof problem;
  problem.count = kGraph.size();
  problem.lower = lower.data();
  problem.upper = upper.data();
  problem.size = size.data();
  problem.alignment = alignment.data();
  problem.alias = alias.data();
  return allocator::solve(problem);
}

}  // namespace

int main() {
  const allocator::Plan plan = plan_tensors();
  const allocator::Arena arena;
  const allocator::Buffer slab = arena.allocate(plan.size);
  const auto tensor = [&](size_t i) {
    return reinterpret_cast<float*>(static_cast<char*>(slab.data()) + plan.offsets[i]);
  };

  size_t unplanned = 0;
  for (size_t i = 0; i < kGraph.size(); ++i) {
    const Node& node = kGraph[i];
    Inputs inputs;
    for (const int64_t input : node.inputs) inputs.push_back(tensor(input));
    for (int64_t j = 0; j < node.length; ++j) tensor(i)[j] = node.element(inputs, j);
    unplanned += node.length * sizeof(float);
  }
  std::printf("%zu bytes in place of %zu%s\n", slab.size(), unplanned,
              plan.is_optimal() ? ", optimal" : "");
  std::printf("sum %.2f\n", *tensor(kGraph.size() - 1));
  std::printf("%d allocation\n", static_cast<int>(arena.stats().allocations));
}
