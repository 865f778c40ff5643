// Runs a launch on one CPU thread, with a fiber for each CUDA thread (x86-64 only).
//
// A warp runs all the way to its next barrier before another starts, and shared memory begins as
// NaN. So a missing barrier shows, in one of the two orders, as a stale or a NaN value.
//
// An asynchronous copy spoils its target at once, and lands only when its thread waits for it.
#include "threads.h"

#include <cstdlib>
#include <cstring>
#include <deque>

#define EMULATOR_ITSELF
#include "cuda_on_cpu.h"

Index threadIdx, blockIdx;
unsigned char* emulator_shared_memory;

// Saves the registers that a call must preserve, and goes on with another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  pop %rax; jmp *%rax
  .popsection
)");

namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kSlotBytes = 32, kSavedRegisters = 6;
constexpr size_t kStackBytes = (128 << 10) + 192;  // not a power of two, so stacks share no cache sets
// Where a fiber waits. A positive number is the line of a barrier.
constexpr int kAtWarpInstruction = -1, kFinished = -2;

constexpr int kCopyBytes = 16;

struct Copy {
  void* to;
  const void* from;
  unsigned long group;
};

struct Fiber {
  void* stack;
  int waits_at;
  int gathers;
  unsigned long groups;  // of copies, that it has ended
} fibers[kMostThreads];

// Two sets, as one lane can offer its next value before another has read the last.
alignas(32) char offered[2][kWarp][kSlotBytes];
std::deque<Copy> copies[kMostThreads];
int votes;
void* scheduler;
const Launch* current;
const char* failure;

void wait_at(int place) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waits_at = place;
  switch_stacks(&fiber.stack, scheduler);
}

void fiber_main() {
  current->kernel(current->table);
  if (!copies[threadIdx.x].empty()) failure = "a thread ends with a copy on its way";
  wait_at(kFinished);
}

void start_fibers() {
  static char* stacks = static_cast<char*>(aligned_alloc(64, kMostThreads * kStackBytes));
  for (unsigned thread = 0; thread < current->threads; ++thread) {
    // As a call leaves it: the return address is 8 bytes below a multiple of 16.
    void** entry = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes) - 2;
    *entry = reinterpret_cast<void*>(fiber_main);
    fibers[thread] = {entry - kSavedRegisters};
    copies[thread].clear();
  }
}

bool wait_together(unsigned first, unsigned count) {
  for (unsigned thread = first; thread < first + count; ++thread)
    if (fibers[thread].waits_at != fibers[first].waits_at) return false;
  return true;
}

void run_warp(unsigned first, bool reversed) {
  do {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + (reversed ? kWarp - 1 - lane : lane);
      switch_stacks(&scheduler, fibers[threadIdx.x].stack);
    }
    if (!wait_together(first, kWarp)) failure = "the lanes of a warp diverge at a barrier or a warp instruction";
  } while (!failure && fibers[first].waits_at == kAtWarpInstruction);
}

void run_block(bool reversed) {
  const unsigned warps = current->threads / kWarp;
  memset(emulator_shared_memory, 0xff, current->shared_bytes);
  start_fibers();
  while (!failure && fibers[0].waits_at != kFinished) {
    for (unsigned warp = 0; warp < warps && !failure; ++warp)
      run_warp(kWarp * (reversed ? warps - 1 - warp : warp), reversed);
    if (!failure && !wait_together(0, current->threads)) failure = "warps diverge at a barrier";
  }
}

}  // namespace

void emulator_barrier(int line) { wait_at(line); }

int emulator_vote(int vote, int line) {
  votes = 0;
  wait_at(line);
  votes |= vote != 0;
  wait_at(line);
  const int result = votes;
  wait_at(line);
  return result;
}

void emulator_copy_later(void* to, const void* from) {
  const auto offset = static_cast<unsigned char*>(to) - emulator_shared_memory;
  if (offset < 0 || offset + kCopyBytes > current->shared_bytes) return emulator_fail("a copy leaves shared memory");
  if (from) emulator_require_device_memory(reinterpret_cast<long long>(from) + kCopyBytes);
  memset(to, 0xff, kCopyBytes);
  copies[threadIdx.x].push_back({to, from, fibers[threadIdx.x].groups});
}

void emulator_end_copies() { ++fibers[threadIdx.x].groups; }

void emulator_await_copies(unsigned long pending) {
  auto& own = copies[threadIdx.x];
  for (; !own.empty() && own[0].group + pending < fibers[threadIdx.x].groups; own.pop_front())
    own[0].from ? memcpy(own[0].to, own[0].from, kCopyBytes) : memset(own[0].to, 0, kCopyBytes);
}

void emulator_fail(const char* why) { failure = why; }

const char* emulator_gather(const void* value, unsigned long bytes) {
  auto& slots = offered[fibers[threadIdx.x].gathers++ % 2];
  memcpy(slots[threadIdx.x % kWarp], value, bytes);
  wait_at(kAtWarpInstruction);
  return slots[0];
}

const char* run(const Launch& launch, bool reversed) {
  if (launch.threads % kWarp) return "the emulator runs whole warps only";
  current = &launch;
  failure = nullptr;
  // Of the exact size, so that a sanitizer sees a step past its end.
  if (posix_memalign(reinterpret_cast<void**>(&emulator_shared_memory), 16, launch.shared_bytes)) abort();
  const unsigned long count = 1ul * launch.blocks * launch.tables;
  for (unsigned long turn = 0; turn < count && !failure; ++turn) {
    const unsigned long block = reversed ? count - 1 - turn : turn;
    blockIdx = {unsigned(block % launch.blocks), unsigned(block / launch.blocks)};
    run_block(reversed);
  }
  free(emulator_shared_memory);
  return failure;
}
