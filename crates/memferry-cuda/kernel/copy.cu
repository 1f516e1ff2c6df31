// The copy kernels. After a change here or in a header, run build_ptx.py.

#include "tiles.h"
#include "matrices.h"
#include "ids.h"
#include "indirect.h"
#include "sums.h"

enum : u32 { ALL_LANES = 0xffffffff };

// The whole warp copies the tiles that its lanes have looked up. Any of those may be empty.
FUNCTION void copy_tiles_of_warp(Tile mine, u32 lane, bool crosses_bus) {
  const u32 has_tile = __ballot_sync(ALL_LANES, mine.length > 0), lanes_in_use = LANES - __clz(has_tile);

  // One short tile has too few loads to hide the latency of memory, so the warp copies several at once.
  // Across PCIe, the narrower reads would cost more than this gains.
  if (!crosses_bus && __all_sync(ALL_LANES, is_short(mine))) {
    for (u32 first = 0; first < lanes_in_use; first += LANES / SHORT_TILE_LANES) {
      u32 owner = first + lane / SHORT_TILE_LANES;
      const u8 *from = (const u8 *)__shfl_sync(ALL_LANES, mine.source, owner);
      u8 *to = (u8 *)__shfl_sync(ALL_LANES, mine.destination, owner);
      __builtin_assume(__isGlobal(from));
      __builtin_assume(__isGlobal(to));
      copy_short_tile(from, to, __shfl_sync(ALL_LANES, mine.length, owner), lane % SHORT_TILE_LANES);
    }
    return;
  }

  for (u32 owner = 0; owner < lanes_in_use; owner++) {
    const u8 *from = (const u8 *)__shfl_sync(ALL_LANES, mine.source, owner);
    u8 *to = (u8 *)__shfl_sync(ALL_LANES, mine.destination, owner);
    __builtin_assume(__isGlobal(from));
    __builtin_assume(__isGlobal(to));
    copy_tile(from, to, __shfl_sync(ALL_LANES, mine.length, owner), lane);
  }
}

// Warp w takes tiles w, w + warps, w + 2 warps and so on, so the whole grid sweeps the batch in
// order. Its lanes look up 32 of those at once, then copy each of them together.
extern "C" __global__ void __launch_bounds__(1024, 1)
    memferry_copy(const u8 *__restrict__ table, u64 run_count, u64 tile_count, u64 crosses_bus) {
  const u32 lane = threadIdx.x % LANES;
  const u64 warps = (u64)gridDim.x * blockDim.x / LANES;
  const u64 warp = ((u64)blockIdx.x * blockDim.x + threadIdx.x) / LANES;

  for (u64 first = warp; first < tile_count; first += warps * LANES) {
    u64 number = first + lane * warps;
    Tile mine = {0, 0, 0};
    if (number < tile_count) mine = locate_tile(table, run_count, number, 0);
    copy_tiles_of_warp(mine, lane, crosses_bus);
  }
}

// Each span counts as `tiles_each` tiles, which is what the longest has.
extern "C" __global__ void __launch_bounds__(1024, 1)
    memferry_copy_spans(const Spans spans, u64 tiles_each, u64 tile_count) {
  const u32 warps = gridDim.x * blockDim.x / LANES, thread = blockIdx.x * blockDim.x + threadIdx.x;

  for (u32 number = thread / LANES; number < tile_count; number += warps) {
    Tile tile = tile_of(spans.at[number / (u32)tiles_each], number % (u32)tiles_each);
    const u8 *from = (const u8 *)tile.source;
    u8 *to = (u8 *)tile.destination;
    __builtin_assume(__isGlobal(from));
    __builtin_assume(__isGlobal(to));
    copy_tile(from, to, tile.length, thread % LANES);
  }
}

// Takes its tiles as `memferry_copy` does.
extern "C" __global__ void __launch_bounds__(1024, 1)
    memferry_convert(const MatrixGroup *__restrict__ table, u64 group_count, u64 tile_count) {
  const u32 lane = threadIdx.x % LANES;
  const u64 warps = (u64)gridDim.x * blockDim.x / LANES;
  const u64 warp = ((u64)blockIdx.x * blockDim.x + threadIdx.x) / LANES;

  for (u64 first = warp; first < tile_count; first += warps * LANES) {
    u64 number = first + lane * warps;
    RowTile mine = {0, 0, 0, 0};
    if (number < tile_count) mine = locate_row_tile(table, group_count, number);

    for (u32 owner = 0; owner < LANES; owner++) {
      u32 count = __shfl_sync(ALL_LANES, mine.count, owner);
      if (count == 0) break;
      const u8 *from = (const u8 *)__shfl_sync(ALL_LANES, mine.source, owner);
      u8 *to = (u8 *)__shfl_sync(ALL_LANES, mine.destination, owner);
      __builtin_assume(__isGlobal(from));
      __builtin_assume(__isGlobal(to));
      convert_tile(table + __shfl_sync(ALL_LANES, mine.group, owner), from, to, count, lane);
    }
  }
}

FUNCTION u64 thread_number() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

FUNCTION u64 thread_count() { return (u64)gridDim.x * blockDim.x; }

// Takes its tiles as `memferry_copy` does, and adds each to its block's checksum. Each run's first
// block has the index `first_blocks[run]` in `sums`, which starts as zeros.
extern "C" __global__ void __launch_bounds__(1024, 1)
    memferry_sum(const u8 *__restrict__ table, u64 run_count, u64 tile_count, const u64 *__restrict__ first_blocks,
                 Sums *sums, u64 also_copies) {
  const u32 lane = threadIdx.x % LANES, warps = (u32)thread_count() / LANES;

  for (u64 first = thread_number() / LANES; first < tile_count; first += warps * LANES) {
    u64 number = first + lane * warps;
    Tile mine = {0, 0, 0};
    u32 my_block = 0, my_first_byte = 0, my_weight = 0;
    Sums my_sums = {0, 0};
    if (number < tile_count) {
      TileOrigin origin;
      mine = locate_tile(table, run_count, number, &origin);
      my_block = (u32)(first_blocks[origin.run] + origin.block);
      my_first_byte = origin.offset % 4;
      my_weight = first_weight(origin);
    }

    for (u32 owner = 0; owner < LANES; owner++) {
      u32 length = __shfl_sync(ALL_LANES, mine.length, owner);
      if (length == 0) break;
      const u8 *from = (const u8 *)__shfl_sync(ALL_LANES, mine.source, owner);
      u8 *to = (u8 *)__shfl_sync(ALL_LANES, mine.destination, owner);
      __builtin_assume(__isGlobal(from));
      __builtin_assume(__isGlobal(to));
      Sums part = sum_tile(from, to, also_copies != 0, length, __shfl_sync(ALL_LANES, my_first_byte, owner), lane);
      for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        part.plain += __shfl_xor_sync(ALL_LANES, part.plain, distance);
        part.weighted += __shfl_xor_sync(ALL_LANES, part.weighted, distance);
      }
      if (lane == owner) my_sums = part;
    }

    // This is outside the loop, so that all lanes take the slow modulo in parallel.
    if (mine.length > 0) {
      my_sums = as_part_of_block(my_sums, my_weight);
      atomicAdd(&sums[my_block].plain, my_sums.plain);
      atomicAdd(&sums[my_block].weighted, my_sums.weighted);
    }
  }
}

// Each thread block writes its largest key to `largest_keys`, which is in pinned host memory.
extern "C" __global__ void memferry_narrow_ids(const u8 *ids, u64 width, u64 count, u32 *narrowed, u64 *largest_keys) {
  __shared__ u64 of_block;
  if (threadIdx.x == 0) of_block = 0;
  __syncthreads();

  u64 largest = narrow_ids(ids, width, count, narrowed, thread_number(), thread_count());
  for (u32 distance = LANES / 2; distance > 0; distance /= 2)
    largest = larger(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  if (threadIdx.x % LANES == 0) atomicMax(&of_block, largest);
  __syncthreads();
  if (threadIdx.x == 0) largest_keys[blockIdx.x] = of_block;
}

// What a thread block of an indirect copy finds when it starts.
typedef struct {
  bool is_stopped;
  u64 count;  // how many ids to take
} Entry;

// Counts this thread block as running. Every thread of the block must call this.
//
// The host sets `is_stopped` and then waits until no block is running. A block counts itself and
// reads `is_stopped` in one atomic step. So either the host waits for the block, or the block
// touches nothing.
FUNCTION Entry enter(const IndirectCopy *copy) {
  __shared__ Entry entry;
  if (threadIdx.x == 0) {
    entry.is_stopped = (u32)atomicAdd((u64 *)copy->state, 1ull << 32);
    entry.count = entry.is_stopped ? 0
                  : copy->count    ? id_at((const u8 *)copy->count, copy->count_width, 0)
                                   : copy->capacity;
  }
  __syncthreads();
  return entry;
}

// Every thread of the block must call this.
FUNCTION void leave(IndirectState *state) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    atomicSub(&state->running_blocks, 1);
  }
}

extern "C" __global__ void memferry_check_indirect(const IndirectCopy copy) {
  IndirectState *state = (IndirectState *)copy.state;
  const u8 *source_ids = (const u8 *)copy.sides[0].ids, *destination_ids = (const u8 *)copy.sides[1].ids;
  u64 count = enter(&copy).count;
  u64 fault = check_ids(&copy, source_ids, destination_ids, count, thread_number(), thread_count());
  if (fault) atomicMax(&state->fault, fault);
  leave(state);
}

// A thread block's vote is 1, plus this if the block found a fault.
enum : u32 { FAILED = 1 << 16 };

// Takes its tiles as `memferry_copy` does, but none if there is a fault.
extern "C" __global__ void __launch_bounds__(1024, 1) memferry_copy_indirect(const IndirectCopy copy) {
  IndirectState *state = (IndirectState *)copy.state;
  const u8 *source_ids = (const u8 *)copy.sides[0].ids, *destination_ids = (const u8 *)copy.sides[1].ids;
  const u32 lane = threadIdx.x % LANES, warps = (u32)thread_count() / LANES;
  const Entry entry = enter(&copy);

  u64 fault = entry.is_stopped     ? fault_at(STOPPED, 0)
              : copy.is_prechecked ? *(volatile u64 *)&state->fault
                                   : check_ids(&copy, source_ids, destination_ids, entry.count, threadIdx.x, blockDim.x);
  if (fault) {
    atomicMax(&state->fault, fault);
    __threadfence();
  }
  const bool has_failed = __syncthreads_or(fault != 0);
  // The block votes now and looks at the total after copying, which hides the atomic's latency.
  const u32 vote = has_failed ? 1 + FAILED : 1;
  const u32 earlier_votes = threadIdx.x == 0 ? atomicAdd(&state->votes, vote) : 0;

  const u64 tile_count = has_failed ? 0 : indirect_tile_count(&copy, entry.count);
  for (u64 first = thread_number() / LANES; first < tile_count; first += warps * LANES) {
    u64 number = first + lane * warps;
    Tile mine = {0, 0, 0};
    if (number < tile_count)
      mine = locate_indirect_tile(&copy, (const u64 *)(state + 1), source_ids, destination_ids, entry.count, number);
    copy_tiles_of_warp(mine, lane, copy.crosses_bus);
  }

  const u32 votes = earlier_votes + vote;
  if (threadIdx.x == 0 && votes % FAILED == gridDim.x) {
    state->votes = 0;
    if (votes >= FAILED) {
      __threadfence();
      report_fault(state);
    }
  }
  leave(state);
}
