// What the copy kernel does, in plain C so that the simulated driver runs the same code.
//
// A batch is a table of runs. Each run is cut into tiles of at most TILE_BYTES, numbered through
// the whole table, and one warp copies one tile. src/list.rs writes the table.

#ifdef __CUDACC__
#define FUNCTION static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
typedef uint4 u128;
#else
#define FUNCTION static inline
#define UNROLLED
typedef unsigned __int128 u128;
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { LANES = 32, SHORT_TILE_LANES = 8, TILE_BYTES = 4096, LOADS_IN_FLIGHT = 8, MAX_SPANS = 64 };

// One span or, with a pattern, many blocks of `length` bytes each.
typedef struct {
  u64 first_tile, source, destination, length;
  u64 pattern;  // byte offset in the table, or 0
} Run;

// Byte b of block i lies at ids[i] * block_stride + b / row_size * row_stride + b % row_size.
typedef struct {
  u64 block_stride, row_size, row_stride;
  u64 ids;  // byte offset in the table
} Layout;

typedef struct {
  u64 piece;  // divides both row sizes, so a piece is contiguous on both sides
  Layout source, destination;
} Pattern;

typedef struct {
  u64 source, destination;
  u32 length;
} Tile;

// Which block of which run a tile is part of. A run without a pattern is one block.
typedef struct {
  u64 run, block;
  u64 offset, block_length;  // in bytes
} TileOrigin;

// A few short copies are passed as arguments, which spares the table its own copy to the GPU.
typedef struct {
  u64 source, destination, length;
} Span;

typedef struct {
  Span at[MAX_SPANS];
} Spans;

// It is empty past the end of the span.
FUNCTION Tile tile_of(Span span, u64 number) {
  u64 skipped = number * TILE_BYTES, left = span.length > skipped ? span.length - skipped : 0;
  Tile tile = {span.source + skipped, span.destination + skipped, left < TILE_BYTES ? (u32)left : (u32)TILE_BYTES};
  return tile;
}

FUNCTION u64 offset_in(const u8 *table, const Layout *layout, u64 block, u64 byte) {
  u64 id = ((const u32 *)(table + layout->ids))[block];
  u64 row = byte / layout->row_size;
  return id * layout->block_stride + row * layout->row_stride + (byte - row * layout->row_size);
}

FUNCTION Tile locate_tile(const u8 *table, u64 run_count, u64 number, TileOrigin *origin) {
  const Run *run = (const Run *)table;
  while (run_count > 1) {
    u64 half = run_count / 2;
    if (run[half].first_tile <= number) run += half;
    run_count -= half;
  }
  number -= run->first_tile;

  Tile tile = {run->source, run->destination, 0};
  u64 contiguous = run->length, block = 0, byte = 0;
  if (run->pattern) {
    const Pattern *pattern = (const Pattern *)(table + run->pattern);
    contiguous = pattern->piece;
    u64 tiles_per_piece = (contiguous + TILE_BYTES - 1) / TILE_BYTES;
    u64 pieces_per_block = run->length / contiguous;
    u64 piece = number / tiles_per_piece;
    block = piece / pieces_per_block;
    byte = (piece - block * pieces_per_block) * contiguous;
    tile.source += offset_in(table, &pattern->source, block, byte);
    tile.destination += offset_in(table, &pattern->destination, block, byte);
    number -= piece * tiles_per_piece;
  }
  u64 skipped = number * TILE_BYTES, left = contiguous - skipped;
  tile.source += skipped;
  tile.destination += skipped;
  tile.length = left < TILE_BYTES ? (u32)left : (u32)TILE_BYTES;
  if (origin) {
    TileOrigin found = {(u64)(run - (const Run *)table), block, byte + skipped, run->length};
    *origin = found;
  }
  return tile;
}

// Bytes up to the first aligned word, then words, then the bytes left. Each lane issues several
// loads before its first store, which is what hides the latency of memory.
#define DEFINE_COPY(WORD)                                                            \
  FUNCTION void copy_##WORD(const u8 *from, u8 *to, u32 length, u32 lane) {          \
    u32 head = (u32)(0 - (u64)to) % sizeof(WORD);                                    \
    if (head > length) head = length;                                                \
    u32 words = (length - head) / sizeof(WORD), tail = head + words * sizeof(WORD);  \
    const WORD *from_words = (const WORD *)(from + head);                            \
    WORD *to_words = (WORD *)(to + head);                                            \
    for (u32 first = lane; first < words; first += LANES * LOADS_IN_FLIGHT) {        \
      WORD held[LOADS_IN_FLIGHT] = {0};                                              \
      UNROLLED for (u32 i = 0; i < LOADS_IN_FLIGHT; i++)                             \
        if (first + i * LANES < words) held[i] = from_words[first + i * LANES];      \
      UNROLLED for (u32 i = 0; i < LOADS_IN_FLIGHT; i++)                             \
        if (first + i * LANES < words) to_words[first + i * LANES] = held[i];        \
    }                                                                                \
    if (lane < head) to[lane] = from[lane];                                          \
    if (tail + lane < length) to[tail + lane] = from[tail + lane];                   \
  }

DEFINE_COPY(u128)
DEFINE_COPY(u64)
DEFINE_COPY(u32)
DEFINE_COPY(u16)
DEFINE_COPY(u8)

// One lane's part of a tile, in the widest word on which both addresses can be aligned.
FUNCTION void copy_tile(const u8 *from, u8 *to, u32 length, u32 lane) {
  u32 skew = (u32)((u64)from ^ (u64)to);
  if (skew % 16 == 0) copy_u128(from, to, length, lane);
  else if (skew % 8 == 0) copy_u64(from, to, length, lane);
  else if (skew % 4 == 0) copy_u32(from, to, length, lane);
  else if (skew % 2 == 0) copy_u16(from, to, length, lane);
  else copy_u8(from, to, length, lane);
}

// A tile that `SHORT_TILE_LANES` lanes can copy with one round of aligned loads.
FUNCTION int is_short(Tile tile) {
  return (tile.source | tile.destination | tile.length) % sizeof(u128) == 0 &&
         tile.length <= SHORT_TILE_LANES * LOADS_IN_FLIGHT * sizeof(u128);
}

// One lane's part of a short tile.
FUNCTION void copy_short_tile(const u8 *from, u8 *to, u32 length, u32 lane) {
  u32 words = length / sizeof(u128);
  u128 held[LOADS_IN_FLIGHT] = {0};
  UNROLLED for (u32 i = 0; i < LOADS_IN_FLIGHT; i++)
    if (lane + i * SHORT_TILE_LANES < words) held[i] = ((const u128 *)from)[lane + i * SHORT_TILE_LANES];
  UNROLLED for (u32 i = 0; i < LOADS_IN_FLIGHT; i++)
    if (lane + i * SHORT_TILE_LANES < words) ((u128 *)to)[lane + i * SHORT_TILE_LANES] = held[i];
}
