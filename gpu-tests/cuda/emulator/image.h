// What the stand-in compiler hands to the stand-in driver: this header, then a shared library.
#pragma once

struct ImageHeader {
  static constexpr long MAGIC = 0x6574616c756d65;  // "emulate"
  long magic, bytes;
};
