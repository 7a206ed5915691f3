// A convolution of one input channel, as the tensor cores take it. A pixel's patch is its window's
// taps and then a one, which meets the bias, padded to 16. One instruction then gives any 8 of the
// stem's channels for 16 pixels, which is cheaper than reading them from memory.
// Macros: T, STEM_ROWS, STEM_COLUMNS, STEM_BIAS.
#include "../include/common.cuh"
#include "../include/segment_table.cuh"

constexpr int TAPS = STEM_ROWS * STEM_COLUMNS;
constexpr int PATCH = 16;

struct Stem {
  const unsigned short* x;  // all three as bits
  const unsigned short* weight;
  const unsigned short* bias;
  Window rows, columns;
  i64 height, width, channels;  // of its result

  // A pixel of its result. One that is not there has a patch of zeros.
  struct Spot {
    const unsigned short* corner;
    int top, left;
    bool is_there;
  };

  DEVICE Spot spot(Pixel pixel, bool is_there) const {
    const i64 top = rows.position(pixel.row, 0), left = columns.position(pixel.column, 0);
    return {x + (pixel.item * rows.length + top) * columns.length + left, int(top), int(left),
            is_there};
  }

  DEVICE unsigned patch_value(const Spot& spot, int k) const {
    const int down = k / STEM_COLUMNS * int(rows.dilation);
    const int right = k % STEM_COLUMNS * int(columns.dilation);
    const bool is_inside = unsigned(spot.top) + down < unsigned(rows.length) &&
                           unsigned(spot.left) + right < unsigned(columns.length);
    if (spot.is_there && k < TAPS && is_inside) return spot.corner[down * columns.length + right];
    return spot.is_there && k == TAPS ? round_pair(1, 0, AS<T>) : 0;
  }

  // Values k and k + 1, as one word.
  DEVICE unsigned patch_pair(const Spot& spot, int k) const {
    return patch_value(spot, k) | patch_value(spot, k + 1) << 16;
  }

  DEVICE unsigned weight_value(int channel, int k) const {
    if (channel >= int(channels)) return 0;
    return k < TAPS ? weight[channel * TAPS + k] : STEM_BIAS && k == TAPS ? bias[channel] : 0;
  }

  DEVICE unsigned weight_pair(int channel, int k) const {
    return weight_value(channel, k) | weight_value(channel, k + 1) << 16;
  }

  // A lane's operand for `mma`, such that it gets channels `pair` and the next of its own N.
  // Those follow each other through the four lanes of a pixel, from `first`.
  template <int N>
  DEVICE void load_weights(int first, int pair, unsigned (&words)[2]) const {
    const int column = threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2;
    const int channel = first + column / 2 * N + pair + column % 2;
    words[0] = weight_pair(channel, k);
    words[1] = weight_pair(channel, k + 8);
  }
};

// Patches in shared memory. Their halves lie apart, so that 8 pixels' worth fill all the banks.
template <int COUNT>
struct Patches {
  uint4 halves[2][COUNT];

  DEVICE void gather(int index, const Stem& stem, const Stem::Spot& spot) {
    unsigned words[PATCH / 2];
#pragma unroll
    for (int i = 0; i < PATCH / 2; ++i) words[i] = stem.patch_pair(spot, 2 * i);
    halves[0][index] = {words[0], words[1], words[2], words[3]};
    halves[1][index] = {words[4], words[5], words[6], words[7]};
  }

  // What this lane names to `ldmatrix`, for the 16 patches from `first`.
  DEVICE const void* row(int first) const {
    return &halves[threadIdx.x % 32 / 16][first + threadIdx.x % 16];
  }
};
