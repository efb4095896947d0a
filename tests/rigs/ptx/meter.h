// Counts a launch's work for meter.py. It needs the order kForward, which runs one block at a time.
enum Role { kFree, kPlain, kLoad, kStore, kJump };  // in the order of ROLES in meter.py
struct Row { int role, results; };
struct Meter {
  const Row* rows;
  u64* executed;  // how many warps ran each row
  u64 sectors, longest_block, chain;
};
// Each value's depth is the number of loads that had to wait for each other before it. An instruction starts when its
// operands are ready, but not before the last jump or barrier, and a load not before the last store.
struct Depths { u64 issued = 0, fence = 0, stored = 0; std::vector<u64> ready; };

static Meter* meter;
static std::vector<u64> touched;  // the 32-byte sectors of the instruction at hand
static Depths depths[32];
static u64 block_instructions;

static void meter_access(u64 address, Access kind) {
  if (std::find(touched.rbegin(), touched.rend(), address / 32) != touched.rend()) return;
  touched.push_back(address / 32);
  meter->sectors += kind == kRead;
}

static void meter_instruction(int at) {  // after it has run
  const Row row = meter->rows[at];
  Depths& own = depths[warp->index];
  own.ready.resize(launch->registers);
  u64 start = std::max(own.fence, row.role == kLoad ? own.stored : 0);
  for (int i = row.results; i < now->count; ++i) start = std::max(start, own.ready[now->operand[i]]);
  if (now->guard >= 0) start = std::max(start, own.ready[now->guard]);
  for (int i = 0; i < row.results; ++i) own.ready[now->operand[i]] = start + !touched.empty();
  touched.clear();
  if (row.role == kFree) return;
  own.issued = std::max(own.issued, start);
  if (row.role == kStore) own.stored = std::max(own.stored, start);
  if (row.role == kJump) own.fence = own.issued;
  ++meter->executed[at], ++block_instructions;
}

// All of a block's warps have come to a barrier, or to their end.
static void meter_halt(u64 warps, bool is_barrier) {
  u64 last = 0;
  for (const Depths& each : std::span(depths, warps)) last = std::max(last, each.issued);
  for (Depths& each : std::span(depths, warps)) is_barrier ? void(each.issued = each.fence = last) : void(each = {});
  meter->chain = std::max(meter->chain, last);
  meter->longest_block = std::max(meter->longest_block, block_instructions);
  if (!is_barrier) block_instructions = 0;
}

// Before a launch, and with null after it.
extern "C" void ptxrun_meter(Meter* given) {
  meter = given, block_instructions = 0;
  touched.clear();
  for (Depths& each : depths) each = {};
}
