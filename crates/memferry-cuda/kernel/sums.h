// Fletcher-64 checksums of blocks, made while their tiles are copied.
//
// For a block of n little-endian 32-bit words w[i], padded with zeros, the checksum has two halves:
// the sum of w[i], and the sum of (n - i) * w[i], both modulo 2^32 - 1. Every byte adds its own
// term to each, so lanes and tiles can sum their parts in any order.

// With as many loads in flight as a plain copy has, the sums would not fit a thread's registers.
enum { SUMMED_LOADS_IN_FLIGHT = LOADS_IN_FLIGHT / 2 };

typedef struct {
  u64 plain, weighted;
} Sums;

FUNCTION u64 reduced(u64 sum) { return sum % 0xffffffffull; }

// Adds four words, the first of which has this index.
FUNCTION void add_four_words(Sums *sums, const u32 *words, u32 index) {
  u64 total = (u64)words[0] + words[1] + words[2] + words[3];
  sums->plain += total;
  sums->weighted += total * index + words[1] + 2ull * words[2] + 3ull * words[3];
}

FUNCTION void add_word(Sums *sums, u32 word, u32 index) {
  sums->plain += word;
  sums->weighted += (u64)word * index;
}

// The weight of the word in which a tile starts: the number of words from there to the block's end.
FUNCTION u32 first_weight(TileOrigin origin) { return (u32)reduced((origin.block_length + 3) / 4 - origin.offset / 4); }

// One lane's part of the sums of a tile, which starts at byte `first_byte` of a word. Each word is
// weighed by its index in the tile, which cannot overflow. If `copies`, the lane also copies what it sums.
FUNCTION Sums sum_tile(const u8 *from, u8 *to, u32 copies, u32 length, u32 first_byte, u32 lane) {
  Sums sums = {0, 0};
  u32 misalignment = (u32)((u64)from | (u64)to) | first_byte, done = 0;

  if (misalignment % 16 == 0) {
    for (u32 first = lane; first < length / 16; first += LANES * SUMMED_LOADS_IN_FLIGHT) {
      u128 held[SUMMED_LOADS_IN_FLIGHT] = {0};
      UNROLLED for (u32 i = 0; i < SUMMED_LOADS_IN_FLIGHT; i++)
        if (first + i * LANES < length / 16) held[i] = ((const u128 *)from)[first + i * LANES];
      UNROLLED for (u32 i = 0; i < SUMMED_LOADS_IN_FLIGHT; i++) {
        if (copies && first + i * LANES < length / 16) ((u128 *)to)[first + i * LANES] = held[i];
        add_four_words(&sums, (const u32 *)&held[i], 4 * (first + i * LANES));
      }
    }
    done = length - length % 16;
  }
  if (misalignment % 4 == 0) {
    for (u32 index = done / 4 + lane; index < length / 4; index += LANES) {
      u32 word = ((const u32 *)from)[index];
      if (copies) ((u32 *)to)[index] = word;
      add_word(&sums, word, index);
    }
    done = length - length % 4;
  }
  for (u32 index = done + lane; index < length; index += LANES) {
    u8 byte = from[index];
    if (copies) to[index] = byte;
    add_word(&sums, (u32)byte << (first_byte + index) % 4 * 8, (first_byte + index) / 4);
  }
  return sums;
}

// What the sums of a tile add to its block's checksum, in which the tile's word j has the weight `weight - j`.
FUNCTION Sums as_part_of_block(Sums sums, u32 weight) {
  sums.plain = reduced(sums.plain);
  sums.weighted = reduced(weight * sums.plain + (0xffffffffull - reduced(sums.weighted)));
  return sums;
}
