// Runs memferry's kernels on the CPU: tile after tile, and each tile lane by lane.
//
// The tiles run in reverse: a GPU promises no order, so nothing may rely on the natural one. Each
// function takes its kernel's arguments, and returns 0 if the kernel would fault.

#include "tiles.h"
#include "matrices.h"
#include "ids.h"
#include "indirect.h"
#include "sums.h"

// The `Launch` of kernels.rs.
typedef struct {
  const u64 *arguments;
  u64 thread_blocks;
  // Where the CPU finds a range of device addresses, or null if the kernel would fault on it.
  u8 *(*translate)(const void *memory, u64 address, u64 length);
  const void *memory;
} Launch;

static u8 *find(const Launch *launch, u64 address, u64 length) {
  return launch->translate(launch->memory, address, length);
}

static int simulate_tile(const Launch *launch, Tile tile) {
  if (tile.length == 0) return 1;
  const u8 *from = find(launch, tile.source, tile.length);
  u8 *to = find(launch, tile.destination, tile.length);
  if (!from || !to) return 0;
  if (is_short(tile))
    for (u32 lane = 0; lane < SHORT_TILE_LANES; lane++) copy_short_tile(from, to, tile.length, lane);
  else
    for (u32 lane = 0; lane < LANES; lane++) copy_tile(from, to, tile.length, lane);
  return 1;
}

int simulate_copy(const Launch *launch) {
  const u8 *table = find(launch, launch->arguments[0], 1);
  if (!table) return 0;
  for (u64 number = launch->arguments[2]; number-- > 0;)
    if (!simulate_tile(launch, locate_tile(table, launch->arguments[1], number, 0))) return 0;
  return 1;
}

int simulate_copy_spans(const Launch *launch) {
  const Spans *spans = (const Spans *)launch->arguments;
  u64 tiles_each = ((const u64 *)(spans + 1))[0], tile_count = ((const u64 *)(spans + 1))[1];
  for (u64 number = tile_count; number-- > 0;)
    if (!simulate_tile(launch, tile_of(spans->at[number / tiles_each], number % tiles_each))) return 0;
  return 1;
}

int simulate_convert(const Launch *launch) {
  const MatrixGroup *table = (const MatrixGroup *)find(launch, launch->arguments[0], 1);
  if (!table) return 0;
  for (u64 number = launch->arguments[2]; number-- > 0;) {
    RowTile tile = locate_row_tile(table, launch->arguments[1], number);
    const MatrixGroup *group = table + tile.group;
    u32 from_size = size_of(group->source.type), to_size = size_of(group->destination.type);
    const u8 *from = find(launch, tile.source, (tile.count - 1) * group->source.step + from_size);
    u8 *to = find(launch, tile.destination, (tile.count - 1) * group->destination.step + to_size);
    // A GPU faults on an element that is not aligned.
    if (!from || !to || tile.source % from_size || tile.destination % to_size) return 0;
    for (u32 lane = 0; lane < LANES; lane++) convert_tile(group, from, to, tile.count, lane);
  }
  return 1;
}

int simulate_sum(const Launch *launch) {
  const u64 *arguments = launch->arguments, run_count = arguments[1];
  const u8 *table = find(launch, arguments[0], 1);
  const u64 *first_blocks = (const u64 *)find(launch, arguments[3], run_count * sizeof(u64));
  if (!table || !first_blocks) return 0;
  for (u64 number = arguments[2]; number-- > 0;) {
    TileOrigin origin;
    Tile tile = locate_tile(table, run_count, number, &origin);
    u64 block = first_blocks[origin.run] + origin.block;
    Sums *sums = (Sums *)find(launch, arguments[4] + block * sizeof(Sums), sizeof(Sums));
    const u8 *from = find(launch, tile.source, tile.length);
    u8 *to = find(launch, tile.destination, tile.length);
    if (!from || !to || !sums) return 0;
    for (u32 lane = 0; lane < LANES; lane++) {
      Sums part = sum_tile(from, to, arguments[5], tile.length, origin.offset % 4, lane);
      part = as_part_of_block(part, first_weight(origin));
      sums->plain += part.plain;
      sums->weighted += part.weighted;
    }
  }
  return 1;
}

// A GPU faults on an integer that is not aligned.
static const u8 *find_ids(const Launch *launch, u64 address, u64 width, u64 count) {
  return address % width ? 0 : find(launch, address, width * count);
}

// Each thread block is simulated as one thread.
int simulate_narrow_ids(const Launch *launch) {
  const u64 *arguments = launch->arguments, width = arguments[1], count = arguments[2];
  const u8 *ids = find_ids(launch, arguments[0], width, count);
  u32 *narrowed = (u32 *)find(launch, arguments[3], count * sizeof(u32));
  u64 *largest_keys = (u64 *)find(launch, arguments[4], launch->thread_blocks * sizeof(u64));
  if (!ids || !narrowed || !largest_keys) return 0;
  for (u64 block = 0; block < launch->thread_blocks; block++)
    largest_keys[block] = narrow_ids(ids, width, count, narrowed, block, launch->thread_blocks);
  return 1;
}

// What both kernels of an indirect copy read.
typedef struct {
  IndirectState *state;
  const u8 *ids[2];
  u64 count;
} Indirect;

static int enter(const Launch *launch, const IndirectCopy *copy, Indirect *found) {
  found->state = (IndirectState *)find(launch, copy->state, sizeof(IndirectState) + copy->part_count * 2 * sizeof(u64));
  if (!found->state) return 0;
  if (found->state->is_stopped) {
    found->state->fault = fault_at(STOPPED, 0);
    return 1;
  }
  for (u32 side = 0; side < 2; side++)
    found->ids[side] = find_ids(launch, copy->sides[side].ids, copy->sides[side].id_width, copy->capacity);
  const u8 *count = copy->count ? find_ids(launch, copy->count, copy->count_width, 1) : 0;
  found->count = count ? id_at(count, copy->count_width, 0) : copy->capacity;
  return found->ids[0] && found->ids[1] && (count || !copy->count);
}

int simulate_check_indirect(const Launch *launch) {
  const IndirectCopy *copy = (const IndirectCopy *)launch->arguments;
  Indirect found = {0};
  if (!enter(launch, copy, &found)) return 0;
  found.state->fault = larger(found.state->fault, check_ids(copy, found.ids[0], found.ids[1], found.count, 0, 1));
  return 1;
}

int simulate_copy_indirect(const Launch *launch) {
  const IndirectCopy *copy = (const IndirectCopy *)launch->arguments;
  Indirect found = {0};
  if (!enter(launch, copy, &found)) return 0;
  if (!copy->is_prechecked)
    found.state->fault = larger(found.state->fault, check_ids(copy, found.ids[0], found.ids[1], found.count, 0, 1));
  const u64 *bases = (const u64 *)(found.state + 1);
  for (u64 number = found.state->fault ? 0 : indirect_tile_count(copy, found.count); number-- > 0;)
    if (!simulate_tile(launch, locate_indirect_tile(copy, bases, found.ids[0], found.ids[1], found.count, number)))
      return 0;
  report_fault(found.state);
  return 1;
}
