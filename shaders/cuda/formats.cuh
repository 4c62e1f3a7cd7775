// How a head of K or V is stored: the one place that reads or writes a format.
//
// A value is a code, times its group's scale if the format has groups. A format gives:
//   DIM, BYTES        a head's values and its size
//   Unit              the type to whose size a head is aligned
//   GROUPS            the scales of a head, or 0
//   HAS_SCALE_TENSOR  whether those lie in a tensor of their own; if not, `scale` reads them
//   IS_NARROW         whether it must be widened before use, with `codes`

// Sixteen codes, as pairs of f16. That type holds every format's codes exactly.
using Codes = Vector<unsigned, 8>;
constexpr int CODES = 16;

template <class T, int DIM_, int GROUPS_>
struct Elements {
  using Unit = T;
  static constexpr int DIM = DIM_, BYTES = DIM * sizeof(T), GROUPS = GROUPS_;
  static constexpr bool HAS_SCALE_TENSOR = GROUPS > 0, IS_NARROW = sizeof(T) == 1;

  DEVICE static Codes codes(const char* head, unsigned run) {
    const auto words = reinterpret_cast<const Vector<unsigned, 4>*>(head)[run];
    Codes codes;
    unrolled<8>([&](int i) { codes.at[i] = T::pair(words.at[i / 2], i % 2); });
    return codes;
  }
};

// ggml's blocks start with an f16 scale, and are aligned to 2 bytes only.
constexpr int BLOCK_LEN = 32;

template <class Block, int DIM_>
struct Blocks {
  using Unit = F16;
  static constexpr int DIM = DIM_, GROUPS = DIM / BLOCK_LEN, BYTES = GROUPS * sizeof(Block);
  static constexpr bool HAS_SCALE_TENSOR = false, IS_NARROW = true;

  DEVICE static float scale(const char* head, unsigned group) {
    return reinterpret_cast<const Block*>(head)[group].scale.widen();
  }

  DEVICE static Codes codes(const char* head, unsigned run) {
    const Block& block = reinterpret_cast<const Block*>(head)[run / 2];
    Codes codes;
    unrolled<8>([&](int i) { codes.at[i] = block.pair(run % 2, i); });
    return codes;
  }

  DEVICE static void write(char* head, unsigned group, const float (&values)[BLOCK_LEN]) {
    reinterpret_cast<Block*>(head)[group] = Block::of(values);
  }
};

// The factor on a block's values, which is taken before its scale is rounded.
DEVICE float inverse_or_zero(float scale) { return scale == 0.0f ? 0.0f : 1.0f / scale; }

struct Q8_0 {
  F16 scale;
  unsigned short quants[BLOCK_LEN / 2];

  DEVICE unsigned pair(unsigned half, int i) const { return I8::pair(quants[8 * half + i], 0); }

  DEVICE static Q8_0 of(const float (&values)[BLOCK_LEN]) {
    float largest = 0.0f;
    unrolled<BLOCK_LEN>([&](int j) { largest = fmaxf(largest, fabsf(values[j])); });
    const float scale = largest / 127.0f, factor = inverse_or_zero(scale);
    const auto quant = [&](int j) { return I8::saturate(roundf(values[j] * factor)).value & 0xff; };
    Q8_0 block{F16::round(scale), {}};
    unrolled<16>([&](int i) { block.quants[i] = quant(2 * i) | quant(2 * i + 1) << 8; });
    return block;
  }
};

// Byte j holds value j in its low half, and value j + 16 in its high half.
struct Q4_0 {
  F16 scale;
  unsigned short quants[BLOCK_LEN / 4];

  DEVICE unsigned pair(unsigned half, int i) const {
    return to_offset_pair(quants[i] >> 4 * half & 0x0f0f, 0, 8);
  }

  DEVICE static Q4_0 of(const float (&values)[BLOCK_LEN]) {
    float extreme = 0.0f;
    unrolled<BLOCK_LEN>([&](int j) {
      if (fabsf(values[j]) > fabsf(extreme)) extreme = values[j];
    });
    const float scale = extreme / -8.0f, factor = inverse_or_zero(scale);
    const auto quant = [&](int j) {
      return static_cast<int>(fminf(fmaxf(values[j] * factor + 8.5f, 0.0f), 15.0f));
    };
    const auto byte = [&](int j) { return quant(j) | quant(j + 16) << 4; };
    Q4_0 block{F16::round(scale), {}};
    unrolled<8>([&](int i) { block.quants[i] = byte(2 * i) | byte(2 * i + 1) << 8; });
    return block;
  }
};
