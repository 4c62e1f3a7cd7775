// What the delta rule and its convolution share: a step's table, and a layer's tensors.
// kernels/src/linear/items.rs and kernels/src/cuda/recurrent.rs hold the same for the host.

struct alignas(8) Save {
  int after, slot;
};

// A sequence, and the first token of one of its tiles.
struct alignas(16) Item {
  int row, first_token, tokens;
  int slot;  // It starts from zeros if this is negative.
  int first_save, saves;
  int start;
};

// A bucket fixes the grid. Blocks past the count leave at once.
struct Table {
  int count;
  char unused[sizeof(Item) - sizeof(int)];

  DEVICE Item item(int index) const { return reinterpret_cast<const Item*>(this + 1)[index]; }

  // Past the sequence's last save, it is one that never falls due.
  DEVICE Save save(const Item& item, int index) const {
    if (index >= item.saves) return {item.tokens + 1, -1};
    return reinterpret_cast<const Save*>(this)[item.first_save + index];
  }
};

struct Params {
  Layout inputs[5];
  // `start` is that of the pool which sequences start from: `initial` if there is one.
  Layout out, start, states;
  float scale;
  int has_initial;
};
