// Barriers, counters, and the shared memory that they guard.
#include "cuda/kernels/device.h"
#include "emulator.h"

namespace jaxlstm::cuda {
namespace {

size_t ClusterThreads() { return residents->blocks.size() * blockDim.x; }

}  // namespace

char* SharedMemory() { return OwnBlock().Shared(); }

char* InBlock(char* shared, int rank) {
  Require(residents->grid.cluster > 1 && rank >= 0 && rank < residents->grid.cluster,
          "no such block in the cluster");
  Block& peer = residents->blocks[rank];
  Require(peer.started > 0 && peer.finished < residents->grid.threads,
          "shared memory of a block that is not running");
  return peer.Shared() + (shared - SharedMemory());
}

void __syncthreads() {
  if (threadIdx.x == blockDim.x - 33) OwnBlock().polled = nullptr;
  if (residents->fault != Fault::kBarrier) Meet(OwnBlock().waiters, blockDim.x);
}

void MeetWarp(void* data, void (*together)(void* const (&)[32])) {
  Warp& warp = OwnBlock().warps[threadIdx.x / 32];
  warp.lanes[threadIdx.x % 32] = data;
  if (warp.waiters.size() == 31) together(warp.lanes);
  Meet(warp.waiters, 32);
}

void SyncWarp() {
  if (residents->fault != Fault::kWarpBarrier) Meet(OwnBlock().warps[threadIdx.x / 32].waiters, 32);
}

void ArriveAtCluster() {
  if (residents->fault == Fault::kClusterBarrier) return;
  Require(residents->grid.cluster > 1, "a cluster barrier without a cluster");
  Require(residents->cluster_arrivals >= OwnClusterArrivals()++ * ClusterThreads(),
          "a thread arrived at a cluster barrier twice");
  if (++residents->cluster_arrivals % ClusterThreads() == 0) Wake(residents->at_cluster);
}

void WaitForCluster() {
  if (residents->cluster_arrivals < OwnClusterArrivals() * ClusterThreads()) {
    Sleep(residents->at_cluster);
  }
}

void IncrementCounter(uint32_t* counter) {
  Require(residents->grid.cooperative, "blocks wait for each other in an ordinary launch");
  if (residents->fault == Fault::kLostArrival && blockIdx.x == 0) return;
  ++*counter;
  Wake(residents->counters[counter]);
}

uint32_t LoadCounter(const uint32_t* counter) {
  // A block that has read this value already, and has done nothing since, is waiting for another.
  Block& block = OwnBlock();
  if (block.polled == counter && block.polled_value == *counter) Poll(residents->counters[counter]);
  block.polled = counter, block.polled_value = *counter;
  return *counter + (residents->fault == Fault::kCounter);
}

uint64_t Nanoseconds() {
  static uint64_t now = 0;
  return residents->is_stuck ? now += 1'000'000'000 : now;
}

void Trap() { Require(false, "the kernel trapped"); }

}  // namespace jaxlstm::cuda
