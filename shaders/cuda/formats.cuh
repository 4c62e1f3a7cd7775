// How a head of K or V is stored: the one place that reads or writes a format.
//
// A value is a code, times its group's scale if the format has groups. A format gives:
//   DIM, BYTES        a head's values and its size
//   Unit              the type to whose size a head is aligned
//   PAD               the multiple of bytes to which a head is filled with zeros
//   GROUPS            the scales of a head, or 0
//   HAS_SCALE_TENSOR  whether those lie in a tensor of their own; if not, `scale` reads them
//   IS_NARROW         whether it must be widened before use, with `codes`, to the type Code
//   value             one value, but for a scale that lies in a tensor
//   if_finite         a head's `index`th Unit, or zero if that is an infinity or a NaN

// Sixteen codes, as pairs of f16. That type holds every format's codes exactly.
using Codes = Vector<unsigned, 8>;
constexpr int CODES = 16;

template <class T, int DIM_, int GROUPS_>
struct Elements {
  using Unit = T;
  using Code = T;
  static constexpr int DIM = DIM_, BYTES = DIM * sizeof(T), GROUPS = GROUPS_;
  static constexpr bool HAS_SCALE_TENSOR = GROUPS > 0, IS_NARROW = sizeof(T) == 1;
  static constexpr int PAD = CODES * sizeof(T);

  template <class... Ratio>
  DEVICE static Codes codes(const char* head, unsigned run, Ratio... ratio) {
    const auto words = reinterpret_cast<const Vector<unsigned, 4>*>(head)[run];
    Codes codes;
    unrolled<8>([&](int i) { codes.at[i] = T::pair(words.at[i / 2], i % 2, ratio...); });
    return codes;
  }

  DEVICE static float value(const char* head, unsigned column) {
    return reinterpret_cast<const T*>(head)[column].widen();
  }

  DEVICE static T if_finite(T unit, unsigned) { return is_finite(unit.widen()) ? unit : T{}; }
};

// ggml's blocks start with an f16 scale, and are aligned to 2 bytes only.
constexpr int BLOCK_LEN = 32;

template <class Block, int DIM_>
struct Blocks {
  using Unit = F16;
  using Code = Integer;
  static constexpr int DIM = DIM_, GROUPS = DIM / BLOCK_LEN, BYTES = GROUPS * sizeof(Block);
  static constexpr bool HAS_SCALE_TENSOR = false, IS_NARROW = true;
  static constexpr int PAD = 4;

  // For this and `codes`, `head` is aligned to 16 bytes and may be read to a multiple of that.
  DEVICE static float scale(const char* head, unsigned group) {
    const unsigned start = group * sizeof(Block);
    return f16_to_f32(words_of(head)[start / 4] >> start % 4 * 8);
  }

  DEVICE static const unsigned* words_of(const char* head) {
    return static_cast<const unsigned*>(__builtin_assume_aligned(head, 16));
  }

  template <class... Ratio>
  DEVICE static Codes codes(const char* head, unsigned run, Ratio... ratio) {
    const unsigned half = run % 2, start = run / 2 * sizeof(Block) + Block::start_of(half);
    const unsigned* const words = words_of(head) + start / 4;
    Codes codes;
    const auto widen = [&](int skipped) {
      unrolled<8>([&](int i) {
        codes.at[i] = Block::pair(words[(skipped + i) / 2], (skipped + i) % 2, half, ratio...);
      });
    };
    start % 4 == 0 ? widen(0) : widen(1);
    return codes;
  }

  DEVICE static float value(const char* head, unsigned column) {
    const char* const block = head + column / BLOCK_LEN * sizeof(Block);
    const unsigned half = column / CODES % 2, byte = block[Block::start_of(half) + column % CODES];
    return f16_to_f32(Block::pair(byte, 0, half)) * reinterpret_cast<const F16*>(block)->widen();
  }

  DEVICE static F16 if_finite(F16 unit, unsigned index) {
    const bool is_scale = index % (sizeof(Block) / sizeof(F16)) == 0;
    return is_scale && !is_finite(unit.widen()) ? F16{} : unit;
  }

  // A block with a NaN has a scale of NaN and the codes of zeros. One that f16 cannot scale
  // saturates. The codes are made with the scale as it is before it is rounded.
  DEVICE static void write(char* head, unsigned group, float (&values)[BLOCK_LEN]) {
    constexpr float LARGEST = 65504.0f;
    bool has_nan = false;
    unrolled<BLOCK_LEN>([&](int j) { has_nan |= values[j] != values[j]; });
    unrolled<BLOCK_LEN>([&](int j) { values[j] = has_nan ? 0.0f : values[j]; });
    const float scale = fminf(fmaxf(Block::scale_of(values), -LARGEST), LARGEST);
    Block block = Block::of(values, scale == 0.0f ? 0.0f : 1.0f / scale);
    block.scale = has_nan ? F16{0x7e00} : F16::round(scale);
    reinterpret_cast<Block*>(head)[group] = block;
  }
};

struct Q8_0 {
  F16 scale;
  unsigned short quants[BLOCK_LEN / 2];

  // The byte where the codes of the block's first or second half start.
  DEVICE static unsigned start_of(unsigned half) { return sizeof(F16) + half * CODES; }

  template <class... Ratio>
  DEVICE static unsigned pair(unsigned word, int i, unsigned, Ratio... ratio) {
    return I8::pair(word, i, ratio...);
  }

  DEVICE static float scale_of(const float (&values)[BLOCK_LEN]) {
    float largest = 0.0f;
    unrolled<BLOCK_LEN>([&](int j) { largest = fmaxf(largest, fabsf(values[j])); });
    return largest / 127.0f;
  }

  DEVICE static Q8_0 of(const float (&values)[BLOCK_LEN], float factor) {
    const auto quant = [&](int j) {
      return I8::saturate(roundf(values[j] * factor)).value & 0xff;
    };
    Q8_0 block{};
    unrolled<16>([&](int i) { block.quants[i] = quant(2 * i) | quant(2 * i + 1) << 8; });
    return block;
  }
};

// Byte j holds value j in its low half, and value j + 16 in its high half.
struct Q4_0 {
  F16 scale;
  unsigned short quants[BLOCK_LEN / 4];

  DEVICE static unsigned start_of(unsigned) { return sizeof(F16); }

  // The high codes are not shifted down, but multiplied by a sixteenth.
  DEVICE static unsigned pair(unsigned word, int i, unsigned half) {
    const unsigned offset = half ? /* -72 */ 0xd480 : NEGATIVE + WHOLE + 8;
    const unsigned raised = to_low_bytes(word, i, WHOLE >> 8) & mask_of(half);
    return fma_f16_pair(raised, place_of(half), offset * BOTH_HALVES);
  }

  DEVICE static unsigned pair(unsigned word, int i, unsigned half, unsigned ratio) {
    const unsigned factor = half ? multiply_pairs(ratio, place_of(half)) : ratio;
    return fma_f16_pair(to_low_bytes(word, i) & mask_of(half), factor, offset_times(8, ratio));
  }

  DEVICE static unsigned mask_of(unsigned half) { return (half ? 0xfff0u : 0xff0fu) * BOTH_HALVES; }
  DEVICE static unsigned place_of(unsigned half) { return (half ? 0x2c00 : ONE) * BOTH_HALVES; }

  DEVICE static float scale_of(const float (&values)[BLOCK_LEN]) {
    float extreme = 0.0f;
    unrolled<BLOCK_LEN>([&](int j) {
      if (fabsf(values[j]) > fabsf(extreme)) extreme = values[j];
    });
    return extreme / -8.0f;
  }

  DEVICE static Q4_0 of(const float (&values)[BLOCK_LEN], float factor) {
    const auto quant = [&](int j) {
      return static_cast<int>(fminf(fmaxf(values[j] * factor + 8.5f, 0.0f), 15.0f));
    };
    const auto byte = [&](int j) { return quant(j) | quant(j + 16) << 4; };
    Q4_0 block{};
    unrolled<8>([&](int i) { block.quants[i] = byte(2 * i) | byte(2 * i + 1) << 8; });
    return block;
  }
};
