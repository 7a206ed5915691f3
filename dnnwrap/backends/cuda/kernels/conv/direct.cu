// The convolution of last resort: slow, but it takes any shape and needs no workspace.
#include "direct.cuh"

extern "C" __global__ void direct(const bool triggers, const DirectArgs conv) {
  wait_for_prior_grid(triggers);
  const i64 index = thread_index();
  if (index >= conv.outputs()) return;
  const Number value[1] = {conv.output<Number>(index)};
  store(conv.target(index), value);
}
