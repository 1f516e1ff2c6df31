// Indirect copies, whose ids and count are read from GPU memory each time that they run. No byte may
// move before all ids have been checked. With few ids, each thread block of the copying kernel checks
// them all. With many, another kernel checks them first. src/indirect.rs launches the kernels.

// Byte b of a block lies at id * block_stride + b / row_size * row_stride + b % row_size.
typedef struct {
  u64 ids, id_width;
  u64 id_limit;  // the ids below this fit every part
  u64 block_stride, row_size, row_stride;
} IndirectSide;

// The kernels' argument, which a graph keeps.
typedef struct {
  u64 state;
  u64 count, count_width;  // the count's address, or 0 to take all the ids
  u64 capacity, part_count, block_size;
  u64 piece;               // divides both row sizes
  u64 is_prechecked;       // the checking kernel runs first
  u64 crosses_bus;
  IndirectSide sides[2];   // the source and the destination
} IndirectCopy;

// What the host and the kernels share in GPU memory.
typedef struct {
  // The kernels change these first two as one 64-bit word.
  u32 is_stopped;       // set by the host, for good
  u32 running_blocks;   // the thread blocks that may be touching the application's memory
  u32 votes;            // low half: the copying blocks that have checked the ids; high half: those that found a fault
  u32 failures;         // the launches that failed
  u64 fault, last_fault;
  // Each part's source and destination address follow.
} IndirectState;

// A fault has its kind above the complement of an index, so the largest is the one to report.
enum { BAD_DESTINATION_ID = 1, BAD_SOURCE_ID = 2, BAD_COUNT = 3, STOPPED = 4 };

FUNCTION u64 fault_at(u64 kind, u64 index) { return kind << 32 | (u32)~index; }

// Returns the largest fault in one thread's share of the ids, or 0.
FUNCTION u64 check_ids(const IndirectCopy *copy, const u8 *source_ids, const u8 *destination_ids, u64 count,
                       u64 thread, u64 threads) {
  if (count > copy->capacity) return thread == 0 ? fault_at(BAD_COUNT, 0) : 0;
  u64 fault = 0;
  for (u64 index = thread; index < count; index += threads) {
    if (id_at(source_ids, copy->sides[0].id_width, index) >= copy->sides[0].id_limit)
      fault = larger(fault, fault_at(BAD_SOURCE_ID, index));
    if (id_at(destination_ids, copy->sides[1].id_width, index) >= copy->sides[1].id_limit)
      fault = larger(fault, fault_at(BAD_DESTINATION_ID, index));
  }
  return fault;
}

FUNCTION u64 tiles_per_piece(const IndirectCopy *copy) { return (copy->piece + TILE_BYTES - 1) / TILE_BYTES; }

FUNCTION u64 indirect_tile_count(const IndirectCopy *copy, u64 count) {
  return count > copy->capacity ? 0 : copy->part_count * count * (copy->block_size / copy->piece) * tiles_per_piece(copy);
}

FUNCTION u64 indirect_offset(const IndirectSide *side, u64 id, u64 byte) {
  u64 row = byte / side->row_size;
  return id * side->block_stride + row * side->row_stride + (byte - row * side->row_size);
}

// The tile is empty if an id has gone out of bounds since it was checked.
FUNCTION Tile locate_indirect_tile(const IndirectCopy *copy, const u64 *bases, const u8 *source_ids,
                                   const u8 *destination_ids, u64 count, u64 number) {
  const IndirectSide *source = &copy->sides[0], *destination = &copy->sides[1];
  u64 pieces_per_block = copy->block_size / copy->piece;
  u64 piece = number / tiles_per_piece(copy), block = piece / pieces_per_block, part = block / count;
  u64 index = block - part * count, byte = (piece - block * pieces_per_block) * copy->piece;
  u64 source_id = id_at(source_ids, source->id_width, index);
  u64 destination_id = id_at(destination_ids, destination->id_width, index);

  Span span = {bases[2 * part] + indirect_offset(source, source_id, byte),
               bases[2 * part + 1] + indirect_offset(destination, destination_id, byte),
               source_id < source->id_limit && destination_id < destination->id_limit ? copy->piece : 0};
  return tile_of(span, number - piece * tiles_per_piece(copy));
}

// Runs once, after every thread block of a launch has added its fault.
FUNCTION void report_fault(volatile IndirectState *state) {
  if (state->fault) {
    state->last_fault = state->fault;
    state->fault = 0;
    state->failures = state->failures + 1;
  }
}
