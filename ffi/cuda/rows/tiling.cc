#include "cuda/rows/tiling.h"

#include <algorithm>
#include <stdexcept>

#include "core/types.h"

namespace jaxlstm::cuda::rows {
namespace {

constexpr int kWarp = 32;
constexpr int kSmallBlock = 128;  // threads, where each tile lies within a warp
// A row that is taken in one round has offsets of 32 bits, and its last block may overshoot it.
constexpr int64_t kWidestUnmerged = (int64_t{1} << 31) - (1 << 20);

// Rounded up.
int Log2(int64_t n) {
  int bits = 0;
  while (int64_t{1} << bits < n) ++bits;
  return bits;
}

int64_t PowerOfTwoFrom(int64_t n) { return int64_t{1} << Log2(n); }

struct Teams {
  Layout layout;
  int64_t block_members;
  int64_t blocks = 1;
  int64_t columns = 1;
};

int64_t MostBlocks(const Device& device) {
  return std::min(device.cluster_blocks, kMostClusterBlocks);
}

Teams ForColumns(const Extents& e, const Device& device) {
  const int64_t columns = std::min<int64_t>(PowerOfTwoFrom(e.inner), kWarp);
  const int64_t shares = CeilDiv(e.width, kStridedShare);
  // Every thread reads the sum of each warp in its block. A large block repays that only if it has
  // several rounds to take.
  const int64_t threads = shares * columns > 2 * kMostThreads ? kMostThreads : kMostThreads / 2;
  const int64_t members = std::min(PowerOfTwoFrom(shares), threads / columns);
  // Clusters serve to spread a few long columns over an otherwise idle card.
  const int64_t tiles = e.models * e.outer * CeilDiv(e.inner, columns);
  int64_t blocks = 1;
  while (2 * blocks <= MostBlocks(device) && 2 * blocks * members <= shares &&
         tiles * blocks < device.multiprocessors) {
    blocks *= 2;
  }
  return {Layout::kStrided, members, blocks, columns};
}

Teams ForRows(int64_t width, const Needs& needs, const Device& device) {
  // Members take the elements before a row's first whole vector, and after its last, one each.
  const bool has_edges = width % needs.vector != 0;
  const int64_t fewest = has_edges ? needs.vector : 1;
  const int64_t in_vectors = width - width % needs.vector;
  const auto members_for = [&](int share) { return CeilDiv(in_vectors, share); };

  // A team of two is the smallest whose accesses fill the 32-byte sectors of the caches.
  const int64_t members = members_for(needs.large);
  if (PowerOfTwoFrom(members) < std::max<int64_t>(fewest, 2)) {
    const int64_t few = PowerOfTwoFrom(members_for(kShortShare));
    if (few >= fewest) return {Layout::kShort, few};
    return {Layout::kStrided, PowerOfTwoFrom(CeilDiv(width, kStridedShare))};
  }
  if (members <= kWarp) return {Layout::kBlock, PowerOfTwoFrom(members)};

  // A multiprocessor has room for two blocks of half the largest size, and then one can load while
  // the other computes. So a row takes such blocks for as long as a cluster has enough of them.
  int64_t blocks = CeilDiv(members, kMostThreads / 2);
  const bool merges = needs.sum_bytes > 0;
  if (merges) blocks = std::min(PowerOfTwoFrom(blocks), MostBlocks(device));
  if (!merges && width > kWidestUnmerged) throw std::invalid_argument("too wide a row for CUDA");
  if (members > blocks * kMostThreads) return {Layout::kStreamed, kMostThreads, blocks};
  const Layout layout = merges && blocks > 1 ? Layout::kCluster : Layout::kBlock;
  return {layout, RoundUp(CeilDiv(members, blocks), kWarp), blocks};
}

}  // namespace

// The multiplier is 2^shift / divisor, rounded up. Its excess adds less than 1 / divisor to any
// quotient, and so never reaches the next integer.
Divisor::Divisor(int64_t divisor) : value(divisor), shift(31 + Log2(divisor)) {
  multiplier = CeilDiv(int64_t{1} << shift, divisor);
}

Choice Choose(const Extents& e, const Needs& needs, const Device& device) {
  const Teams teams = e.inner > 1 ? ForColumns(e, device) : ForRows(e.width, needs, device);
  const int tile_threads = teams.block_members * teams.columns;
  const int threads = tile_threads > kWarp ? tile_threads : kSmallBlock;
  const int64_t column_tiles = CeilDiv(e.inner, teams.columns), tiles = e.outer * column_tiles;
  const int64_t groups = CeilDiv(tiles, threads / tile_threads);
  const int64_t blocks = e.models * groups * teams.blocks;
  if (blocks > kMostBlocks || (column_tiles > 1 && tiles > kMostBlocks - kSmallBlock)) {
    throw std::invalid_argument("too many rows for a CUDA grid");
  }

  Tiling t;
  t.extents = e;
  t.team_blocks = Divisor(teams.blocks);
  t.model_groups = Divisor(groups);
  t.column_tiles = Divisor(column_tiles);
  t.group_tiles = threads / tile_threads;
  t.tile_bits = Log2(tile_threads);
  t.columns = teams.columns;
  t.column_bits = Log2(t.columns);
  t.block_members = teams.block_members;
  t.members = teams.block_members * teams.blocks;
  t.member_bits = Log2(t.members);
  t.lanes = std::min(tile_threads, kWarp);
  t.warps = CeilDiv(tile_threads, kWarp);
  const int64_t share = teams.layout == Layout::kStrided ? kStridedShare : kStreamedShare;
  t.rounds = std::max<int64_t>(CeilDiv(e.width, t.members * share), 1);

  Grid grid{};
  grid.blocks = blocks;
  grid.threads = threads;
  if (needs.sum_bytes > 0 && t.warps > 1) {
    grid.cluster = teams.blocks;
    const int sums = t.warps + (grid.cluster > 1 ? grid.cluster : 0);  // as team.h lays them out
    grid.shared_bytes = sums * t.columns * needs.sum_bytes;
  }
  return {teams.layout, t, grid};
}

}  // namespace jaxlstm::cuda::rows
