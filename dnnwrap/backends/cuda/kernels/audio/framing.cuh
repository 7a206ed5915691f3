// Framing, pre-emphasis and the window, in the registers of the FFT's first pass. A point is two
// neighbouring samples. A frame belongs to TEAM lanes of one warp, which lie along its points.
// Macros: SIZE, HOP, MODE, REMOVES_DC, PREEMPHASIS, WINDOW_VALUES, TWIDDLE_VALUES, and the FFT's.

enum Mode { ZEROS, REFLECT, SYMMETRIC };

constexpr int SPAN = POINTS / FIRST_RADIX;  // between the points of a butterfly
constexpr int TEAM = SPAN < 32 ? SPAN : 32, TEAMS = 32 / TEAM;
constexpr int FILLED = (SIZE + 2 * SPAN - 1) / (2 * SPAN);  // a butterfly's other points are zeros

alignas(8) static __device__ const float WINDOW[2 * POINTS] = {WINDOW_VALUES};
static __device__ const Complex TWIDDLES[FIRST_RADIX][SPAN] = {TWIDDLE_VALUES};

// The sample that padding puts at this index. A zero's is out of range.
DEVICE i64 padded(i64 at, i64 length) {
  if (MODE == REFLECT) return at < 0 ? -at : min(at, 2 * (length - 1) - at);
  if constexpr (MODE == SYMMETRIC) {  // Kaldi mirrors a short item again and again
    while (u64(at) >= u64(length)) at = at < 0 ? -1 - at : 2 * length - 1 - at;
  }
  return at;
}

// A butterfly's points after pre-emphasis, and the sum of their samples before it.
struct Butterfly {
  Complex points[FIRST_RADIX];
  float sum;

  DEVICE Complex emphasized(float before, float even, float odd) {
    sum += even + odd;
    if (PREEMPHASIS == 0) return {even, odd};
    return {fmaf(-PREEMPHASIS, before, even), fmaf(-PREEMPHASIS, even, odd)};
  }

  template <bool IS_ALIGNED, typename Sample>
  DEVICE void read_points(const Sample* samples, int within) {
#pragma unroll
    for (int r = 0; r < FILLED; ++r) {
      const int at = 2 * r * SPAN, left = at + 2 * SPAN <= SIZE ? 2 : SIZE - at - 2 * within;
      float before = 0, pair[2] = {};
      if (IS_ALIGNED) load_or_zero(left > 0, samples + at, pair);
      if (!IS_ALIGNED && left > 0) pair[0] = to_float(samples[at]);
      if (!IS_ALIGNED && left > 1) pair[1] = to_float(samples[at + 1]);
      if (PREEMPHASIS != 0 && left > 0) before = to_float(samples[at - (r > 0 || within > 0)]);
      points[r] = emphasized(before, pair[0], pair[1]);
    }
  }

  template <typename Sample>
  DEVICE void read_contiguous(const Segment& source, i64 begin, int within) {
    const Sample* samples = reinterpret_cast<const Sample*>(source.source) + begin + 2 * within;
    const bool is_aligned = SIZE % 2 == 0 && u64(samples) % (2 * sizeof(Sample)) == 0;
    is_aligned ? read_points<true>(samples, within) : read_points<false>(samples, within);
  }

  // Of the frame that starts at sample `begin`. Its own places in `frame` serve as scratch.
  DEVICE void read(const Segment& source, i64 begin, int within, Complex* frame) {
    const bool is_inside = begin >= source.saved_rows && begin + SIZE <= source.sounding();
    if (is_inside && source.type == FLOAT32 && source.row_stride == 4) {
      return read_contiguous<float32>(source, begin, within);
    }
    if (is_inside && source.type == INT16 && source.row_stride == 2) {
      return read_contiguous<Pcm16>(source, begin, within);
    }
#pragma unroll 1  // or it would take most of the kernel's code and registers
    for (int point = within; point < FILLED * SPAN; point += SPAN) {
      float samples[3];
      const auto cell = [&](int i) {
        const int offset = max(2 * point - 1 + i, 0);
        const i64 at = padded(begin + offset, source.length);
        return Cell{at, 0, offset < SIZE && u64(at) < u64(source.sounding())};
      };
      source.read(cell, 1, samples);
      frame[point] = emphasized(samples[0], samples[1], samples[2]);
    }
#pragma unroll
    for (int r = 0; r < FILLED; ++r) points[r] = frame[within + r * SPAN];
  }
};

DEVICE float sum_over_team(float value) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    if (distance >= TEAM) continue;
    const float other = __shfl_sync(~0u, value, (lane + distance) % 32);
    if (lane % TEAM + distance < TEAM) value += other;
  }
  return __shfl_sync(~0u, value, lane - lane % TEAM);
}

// A whole warp calls this, and each of its teams may make a frame.
DEVICE void make_frame(bool is_made, const Segment& source, i64 begin, Complex* frame) {
  const int member = threadIdx.x % 32 % TEAM;
  Butterfly own = {};
  float dc = 0;
  if (REMOVES_DC) {
    for (int at = member; is_made && at < SPAN; at += TEAM) own.read(source, begin, at, frame);
    dc = sum_over_team(own.sum) * ((1 - PREEMPHASIS) / SIZE);
  }
  const bool stays_zero = MODE == ZEROS && (REMOVES_DC || PREEMPHASIS != 0);
  const int low = max(-begin, i64(0)), high = min(source.length - begin, i64(SIZE));
  for (int within = member; is_made && within < SPAN; within += TEAM) {
    if (!REMOVES_DC || SPAN > TEAM) own.read(source, begin, within, frame);
    Complex v[FIRST_RADIX] = {};
#pragma unroll
    for (int r = 0; r < FILLED; ++r) {
      float window[2];
      load(WINDOW + 2 * (within + r * SPAN), window);
      v[r] = {(own.points[r].re - dc) * window[0], (own.points[r].im - dc) * window[1]};
    }
    if (stays_zero && (low > 0 || high < SIZE)) {
#pragma unroll
      for (int r = 0; r < FILLED; ++r) {
        const int at = 2 * (within + r * SPAN);
        if (at < low || at >= high) v[r].re = 0;
        if (at + 1 < low || at + 1 >= high) v[r].im = 0;
      }
    }
    dft(v);
#pragma unroll
    for (int r = 0; r < FIRST_RADIX; ++r) {
      frame[within + r * SPAN] = r > 0 ? v[r] * TWIDDLES[r][within] : v[r];
    }
  }
}

// The first `count` frames from sample `begin` on, PITCH points apart.
DEVICE void make_frames(const Segment& source, i64 begin, int count, Complex* frames) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so it is known to be uniform
  const int team = threadIdx.x % 32 / TEAM;
  for (int first = warp * TEAMS; first < count; first += THREADS / 32 * TEAMS) {
    const int row = first + team;
    make_frame(team < TEAMS && row < count, source, begin + row * HOP, frames + row * PITCH);
  }
}
