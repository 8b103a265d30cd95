// The shape of a launch.
#pragma once

#include <cstdint>

namespace jaxlstm::cuda {

// The blocks of the general recurrent engine.
constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;

constexpr int64_t kMostBlocks = 0x7fffffff;

struct Grid {
  int64_t blocks;
  int64_t shared_bytes;
  int shared_limit = 48 << 10;  // what the kernel is allowed; more than this must be asked for
  int cluster = 1;              // blocks in a cluster
  bool cooperative = false;     // whether all the blocks must be on the card at once
  int threads = kThreads;       // of a block; a multiple of 32
};

}  // namespace jaxlstm::cuda
