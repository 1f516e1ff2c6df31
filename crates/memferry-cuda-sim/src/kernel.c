// Runs the copy kernel's tiles one after another, and each tile lane by lane.

#include "tiles.h"

// Where the CPU finds a range of device addresses, or null if a kernel would fault on it.
typedef u8 *Translate(const void *machine, u64 address, u64 length);

int simulate_copy(const u8 *table, u64 run_count, u64 tile_count, Translate *translate, const void *machine) {
  // Last tile first: a GPU promises no order, so nothing may rely on the natural one.
  for (u64 number = tile_count; number-- > 0;) {
    Tile tile = locate_tile(table, run_count, number);
    const u8 *from = translate(machine, tile.source, tile.length);
    u8 *to = translate(machine, tile.destination, tile.length);
    if (!from || !to) return 0;
    for (u32 lane = 0; lane < LANES; lane++) copy_tile(from, to, tile.length, lane);
  }
  return 1;
}
