// A running mean and deviation, plain or softmax-weighted. Macros: T, HAS_STD, WEIGHTED.
#include "../include/common.cuh"
#include "../include/items.cuh"

constexpr float LOWEST = -3.40282347e38f;  // as the largest logit, it gives -inf no weight

// The weights are exp(logit - top). The squares are of the distances from the mean.
template <typename Real>
struct Moments {
  Real mean = 0, squares = 0, weight = 0, top = LOWEST;

  DEVICE void join(const Moments& other) {
    const Real most = larger(top, other.top);
    const Real kept = WEIGHTED ? expf(top - most) : 1;
    const Real taken = WEIGHTED ? expf(other.top - most) : 1;
    const Real own = weight * kept, added = other.weight * taken, distance = other.mean - mean;
    weight = own + added, top = most;
    const Real share = weight == 0 ? 0 : added / weight;
    // The second form keeps an infinity, and the first keeps equal means exactly.
    const bool is_finite = distance - distance == 0;
    mean = is_finite ? mean + distance * share : mean * (1 - share) + other.mean * share;
    squares = squares * kept + other.squares * taken + distance * distance * own * share;
  }
};

// Adds the first `count` of some values. Their squares are taken around the new mean, so that they
// do not cancel even where one value has all the weight.
template <typename Real, int N>
DEVICE void add_values(Moments<Real>& sum, const float (&values)[N], const float (&logits)[N],
                       int count) {
  float top = sum.top, weights[N];
  Real moved = 0, total = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) top = larger(top, logits[i]);
  const auto weight_of = [&](float logit) {
    return !WEIGHTED ? 1 : sizeof(T) == 2 ? power_of_two((logit - top) * 1.44269504f)
                                          : expf(logit - top);
  };
  const Real kept = weight_of(sum.top), own = sum.weight * kept;
  sum.weight = own;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    weights[i] = i < count ? weight_of(logits[i]) : 0;
    sum.weight += weights[i];
    moved += weights[i] * (values[i] - sum.mean);
    total += i < count ? weights[i] * values[i] : 0;
  }
  const Real divisor = sum.weight < 1 ? 1 : sum.weight;  // only zero is less
  moved = sizeof(T) == 2 ? moved * approximate_reciprocal(divisor) : moved / divisor;
  // The second form keeps an infinite mean, which has no deviation.
  sum.mean = HAS_STD || sum.weight == 0 ? sum.mean + moved : (sum.mean * own + total) / sum.weight;
  sum.top = top;
  sum.squares = sum.squares * kept + own * moved * moved;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sum.squares += weights[i] * (values[i] - sum.mean) * (values[i] - sum.mean);
  }
}
