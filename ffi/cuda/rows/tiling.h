// How the lines of an array are divided among threads. This is arithmetic for the host.
//
// A *tile* is one row, or up to 32 neighbouring columns. A *group* is the tiles that one block
// takes, or the one tile that several blocks take together. Within a block, the thread index counts
// first through a tile's columns, then through the members of a team, and then through the tiles.
// So neighbouring threads touch neighbouring memory.
#pragma once

#include <cstdint>

#include "cuda/devices.h"
#include "cuda/grid.h"

namespace jaxlstm::cuda::rows {

// Each has its own kernels.
enum class Layout {
  kShort,     // Part of a warp holds a row, in small shares.
  kBlock,     // Part of a warp, or a block, holds a row in large shares.
  kCluster,   // A cluster holds a row in large shares.
  kStreamed,  // A block or a cluster takes a row in rounds.
  kStrided,   // Elements move one by one: columns, and short rows that vectors do not divide.
};

constexpr int kMostThreads = 512;  // in a block
constexpr int kMostClusterBlocks = 16;

// The elements of a share, in one round. Each operation chooses how many a large one has.
constexpr int kShortShare = 8, kStridedShare = 16, kStreamedShare = 32;

template <Layout kLayout, int kLarge>
constexpr int kShareOf = kLayout == Layout::kShort      ? kShortShare
                         : kLayout == Layout::kStrided  ? kStridedShare
                         : kLayout == Layout::kStreamed ? kStreamedShare
                                                        : kLarge;

// An array of [models, outer, width, inner], whose lines run along `width`.
struct Extents {
  int64_t models, outer, width, inner;
};

// What the tiling needs to know of an operation.
struct Needs {
  int vector;     // the elements that move in one instruction
  int large;      // the elements of a large share
  int sum_bytes;  // of what the members of a team merge; 0 if they work independently
};

// Divides a number below 2^31 by multiplying it, since a card has no instruction for division.
struct Divisor {
  Divisor() = default;
  explicit Divisor(int64_t divisor);

  uint32_t value, multiplier, shift;
};

// What a thread needs to find its share.
struct Tiling {
  Extents extents;
  Divisor team_blocks;   // the blocks that a team spans
  Divisor model_groups;  // the groups of a model
  Divisor column_tiles;  // the tiles that cover `inner`
  int group_tiles;
  int tile_bits;             // the thread index, shifted right by this, is the tile in the group
  int columns, column_bits;  // of a tile: a power of two, and its logarithm
  int block_members;         // of a team, in one block
  int members, member_bits;  // of a team, and the logarithm, which is exact in the layout kStrided
  int lanes, warps;          // that a tile has in one warp, and in one block
  int64_t rounds;            // in the layouts kStreamed and kStrided
};

struct Choice {
  Layout layout;
  Tiling tiling;
  Grid grid;
};

// The array must have at least one line. Throws std::invalid_argument if it is too large.
Choice Choose(const Extents& extents, const Needs& needs, const Device& device);

}  // namespace jaxlstm::cuda::rows
