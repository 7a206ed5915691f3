// Runs a grid, a cluster at a time. A thread runs until it must wait, so a missing wait shows.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <random>
#include <vector>

#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int STACK = 64 << 10, SHARED = 256 << 10;
constexpr unsigned FIRST_ADDRESS = 1024 + 16;  // aligned no better than is promised

struct Meeting {
  int alive = 0, waiting = 0;
  unsigned round = 0;
};

struct Warp {
  Meeting meeting;
  char slots[2][32 * SLOT];
};

struct Block {
  Meeting meeting, warpgroups[8];
  Warp warps[32];
  alignas(1024) char memory[SHARED];
};

struct Thread {
  jmp_buf place;
  std::unique_ptr<char[]> stack{new char[STACK]};
  unsigned index, rank, exchanges;
  bool is_made = false, is_done;
  std::vector<Deferred> open[2];
  std::deque<std::vector<Deferred>> committed[2];
};

std::deque<Thread> threads;
Block blocks[8];
Meeting whole_cluster;
Thread* current;
jmp_buf scheduler;
void (*body)(void**);
void** body_arguments;
int shared_bytes, cluster_size;
bool has_progressed;
const char* fault;

Meeting& meeting_of(Group group) {
  Block& block = blocks[current->rank];
  if (group == WARPGROUP) return block.warpgroups[current->index / 128];
  return group == WARP ? block.warps[current->index / 32].meeting
                       : group == BLOCK ? block.meeting : whole_cluster;
}

void open_if_full(Meeting& meeting) {
  if (meeting.waiting < meeting.alive) return;
  meeting.waiting = 0;
  ++meeting.round;
}

void live() {
  for (;; yield()) {
    body(body_arguments);
    require(current->open[WGMMAS].empty() && current->committed[WGMMAS].empty(),
            "a thread ended with wgmmas running");
    current->is_done = true;
    for (Group group : {WARP, WARPGROUP, BLOCK, CLUSTER_OF_BLOCKS}) {
      --meeting_of(group).alive;
      open_if_full(meeting_of(group));
    }
    progress();
  }
}

__attribute__((noinline)) void resume(Thread& thread) {
  current = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.is_made) _longjmp(thread.place, 1);
  thread.is_made = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, STACK};
  makecontext(&context, live, 0);
  setcontext(&context);
}

void run_cluster(int first_block, std::mt19937& shuffler) {
  std::vector<Thread*> left;
  whole_cluster = {};
  for (int rank = 0; rank < cluster_size; ++rank) {
    blocks[rank].meeting = {};
    for (Meeting& each : blocks[rank].warpgroups) each = {};
    for (Warp& warp : blocks[rank].warps) warp.meeting = {};
    memset(blocks[rank].memory + FIRST_ADDRESS, 0xff, shared_bytes);  // NaN
    for (unsigned index = 0; index < blockDim.x; ++index) {
      current = &threads[left.size()];
      current->index = index, current->rank = rank, current->exchanges = 0;
      current->is_done = false;
      for (Queue queue : {COPIES, WGMMAS}) {
        current->open[queue].clear(), current->committed[queue].clear();
      }
      for (Group group : {WARP, WARPGROUP, BLOCK, CLUSTER_OF_BLOCKS}) ++meeting_of(group).alive;
      left.push_back(current);
    }
  }
  // One warp at a time, in a random order, runs as far ahead of the others as it can.
  std::vector<int> warps((left.size() + 31) / 32);
  for (size_t i = 0; i < warps.size(); ++i) warps[i] = i;
  while (whole_cluster.alive && !fault) {
    bool has_any_progressed = false;
    std::shuffle(warps.begin(), warps.end(), shuffler);
    for (int warp : warps) {
      do {
        has_progressed = false;
        const size_t end = std::min(left.size(), size_t(warp + 1) * 32);
        for (size_t i = warp * 32; i < end && !fault; ++i) {
          threadIdx.x = left[i]->index, blockIdx.x = first_block + left[i]->rank;
          if (!left[i]->is_done) resume(*left[i]);
        }
        has_any_progressed |= has_progressed;
      } while (has_progressed && !fault);
    }
    if (!has_any_progressed && !fault) fault = "deadlock";
  }
}

}  // namespace

void run(void (*thread)(void**), void** arguments, int count, int size, int shared, int cluster) {
  const bool is_possible = count > 0 && count % cluster == 0 && cluster <= 8 && size <= 1024;
  fault = is_possible ? nullptr : "an impossible grid";
  body = thread, body_arguments = arguments, shared_bytes = shared, cluster_size = cluster;
  gridDim.x = count, blockDim.x = size;
  if (threads.size() < size_t(size) * cluster) threads.resize(size * cluster);
  std::mt19937 shuffler(count);
  for (int block = 0; block < count && !fault; block += cluster) run_cluster(block, shuffler);
  if (fault) threads.clear();  // they are stuck in mid-kernel
}

void require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  yield();
}

void yield() {
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void progress() { has_progressed = true; }

void meet(Group group) {
  Meeting& meeting = meeting_of(group);
  const unsigned round = meeting.round;
  ++meeting.waiting;
  open_if_full(meeting);
  progress();
  while (meeting.round == round) yield();
}

const char* exchange(const void* mine, int bytes) {
  Warp& warp = blocks[current->rank].warps[current->index / 32];
  char* slots = warp.slots[current->exchanges++ % 2];
  memcpy(slots + current->index % 32 * SLOT, mine, bytes);
  require(warp.meeting.alive == 32, "a lane has left a warp that works as one");
  meet(WARP);
  return slots;
}

char* shared(unsigned address, int bytes, int rank) {
  if (address == 0) address = FIRST_ADDRESS;
  require(FIRST_ADDRESS <= address && address + bytes <= FIRST_ADDRESS + shared_bytes,
          "an access outside shared memory");
  require(rank < cluster_size, "an access outside the cluster");
  Block& block = blocks[rank < 0 ? current->rank : rank];
  require(block.meeting.alive, "an access to a block that has ended");
  return block.memory + address;
}

unsigned address_of(const void* pointer) {
  return static_cast<const char*>(pointer) - blocks[current->rank].memory;
}

void defer(Queue queue, const Deferred& work) { current->open[queue].push_back(work); }

void commit(Queue queue) {
  current->committed[queue].emplace_back().swap(current->open[queue]);
}

void wait(Queue queue, int left_running) {
  for (auto& groups = current->committed[queue]; int(groups.size()) > left_running;) {
    for (const Deferred& work : groups.front()) work.finish(work);
    groups.pop_front();
  }
}

}  // namespace emulator

extern "C" const char* last_fault() { return emulator::fault; }
