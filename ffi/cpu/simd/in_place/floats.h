// Multiplies a few rows by a row-major matrix of floats, without packing it.
//
// A tile of sums would walk down the matrix's columns, and touch another page at every step. So
// here a *patch* of the matrix stays in registers instead, while each row's sums pass through it
// from the nearest cache. The patches go along the matrix's rows, so memory is read in long runs.
#pragma once

#include "cpu/simd/gemm/tile.h"
#include "cpu/simd/in_place/columns.h"

namespace jaxlstm::simd {
namespace {

// A patch is kPatchVectors wide. It has kRowsPatch words of depth for several rows, and
// kOneRowPatch for a single one. A deep patch saves passes over the sums. A single row that reads
// every column of float32 with AVX-512 takes kStreamedPatch, whose runs keep the hardware's
// prefetcher busiest.
constexpr int kRowsPatch = 4, kStreamedPatch = 8;
#if defined(__AVX512F__) || defined(__aarch64__)
// There are 32 registers. One row waits only for the matrix, which arrives faster in fewer streams.
constexpr int kPatchVectors = 4, kOneRowPatch = 2;
constexpr bool kPrefetchesPatches = true;
#elif defined(__AVX2__)
// There are 16 registers. With vectors this narrow, the instructions around the multiply-adds take
// longer than the matrix does to arrive, so the fewest are fastest.
constexpr int kPatchVectors = 3, kOneRowPatch = 8;
constexpr bool kPrefetchesPatches = false;
#else
// There are 16 registers, and products need one of their own.
constexpr int kPatchVectors = 2, kOneRowPatch = 2;
constexpr bool kPrefetchesPatches = true;
#endif
static_assert(kOneRowPatch != kRowsPatch, "a patch's depth tells whether it serves one row");

constexpr int64_t kSweepRows = 32;                        // the most that share a pass
constexpr int64_t kSweepSums = (24 << 10) / sizeof(Vec);  // vectors; half of the nearest cache
constexpr int64_t kSweepVectors = 4096 / kLanes;          // the most columns in a pass
constexpr int64_t kWidestCachedMatrix = 2048;  // columns; a wider layer outgrows the last cache

// One pass of some rows over a block of the matrix's depth and some of its columns.
struct Sweep {
  int64_t rows, vectors;           // `vectors` is a whole number of patches
  bool prefetches;                 // the next patch down
  int64_t stride;                  // elements from one row of the matrix to the next
  int64_t offsets[kSweepVectors];  // of each vector in a row of the matrix
  ColumnVector columns[kSweepVectors];
  bool is_whole[kSweepVectors / kPatchVectors];      // whether a patch has all its columns
  Vec sums[kSweepSums];                              // [patches, rows, kPatchVectors]
  float a[(kDepthBlock + kRowsPatch) * kSweepRows];  // [patches of depth, rows, words of a patch]
};

// A vector of words from row `k` on, of which `depth` exist. What does not exist is 0.
template <class T, class Operand>
JAXLSTM_INLINE Vec LoadWordsDown(const void* matrix, int64_t at, int64_t stride, int k, int depth,
                                 int lanes) {
  const auto row = [&](int k) JAXLSTM_LAMBDA {
    return k < depth && lanes > 0 ? Load<T>(matrix, at + k * stride, lanes) : Vec{};
  };
  if constexpr (kPerWord<Operand> == 1) return row(k);
  return (Vec)((Bits)row(k) >> 16 | (Bits)row(k + 1));
}

// Adds one patch's products to the sums of every row. `matrix` starts at the patch's first row.
template <class T, class Operand, int kPatchWords, bool kIsWhole>
JAXLSTM_INLINE void AddPatch(Sweep& sweep, const typename T::Element* matrix, int depth,
                             int64_t vector, const float* a) {
  constexpr int kPer = kPerWord<Operand>, kDepth = kPatchWords * kPer;
  const int64_t stride = sweep.stride, rows = kPatchWords == kRowsPatch ? sweep.rows : 1;
  Vec patch[kPatchWords][kPatchVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kPatchVectors; ++v) {
    const int64_t at = sweep.offsets[vector + v];
    const int lanes = kIsWhole ? kLanes : sweep.columns[vector + v].lanes;
#pragma GCC unroll 8
    for (int w = 0; w < kPatchWords; ++w) {
      patch[w][v] =
          LoadWordsDown<T, Operand>(matrix, at, stride, w * kPer, kIsWhole ? kDepth : depth, lanes);
    }
    if (!kPrefetchesPatches || kPatchWords == kStreamedPatch || !sweep.prefetches) continue;
    if (v * kLanes * sizeof *matrix % 64 != 0) continue;
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      __builtin_prefetch(matrix + at + (kDepth + k) * stride);
    }
  }
  Vec* sums = sweep.sums + vector * rows;
  for (int64_t r = 0; r < rows; ++r, sums += kPatchVectors, a += kPatchWords) {
    Vec running[kPatchVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kPatchVectors; ++v) running[v] = sums[v];
#pragma GCC unroll 8
    for (int w = 0; w < kPatchWords; ++w) {
      const Vec left = Broadcast(a + w);
#pragma GCC unroll 4
      for (int v = 0; v < kPatchVectors; ++v) {
        running[v] = MultiplyAdd<Operand>(running[v], left, patch[w][v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kPatchVectors; ++v) sums[v] = running[v];
  }
}

template <class T, class Operand, int kPatchWords>
JAXLSTM_IN_ORDER void AddEdgePatch(Sweep& sweep, const typename T::Element* matrix, int depth,
                                   int64_t vector, const float* a) {
  AddPatch<T, Operand, kPatchWords, false>(sweep, matrix, depth, vector, a);
}

// Forms the sweep's sums over `depth` rows of the matrix.
template <class T, class Operand, int kPatchWords>
JAXLSTM_IN_ORDER void RunSweep(Sweep& sweep, const typename T::Element* matrix, int64_t depth) {
  constexpr int kDepth = kPatchWords * kPerWord<Operand>;
  __builtin_memset(sweep.sums, 0, sweep.vectors * sweep.rows * sizeof(Vec));
  const float* a = sweep.a;
  for (; depth > 0; depth -= kDepth, matrix += kDepth * sweep.stride) {
    for (int64_t vector = 0; vector < sweep.vectors; vector += kPatchVectors) {
      if (depth >= kDepth && sweep.is_whole[vector / kPatchVectors]) {
        AddPatch<T, Operand, kPatchWords, true>(sweep, matrix, kDepth, vector, a);
      } else {
        AddEdgePatch<T, Operand, kPatchWords>(sweep, matrix, depth, vector, a);
      }
    }
    a += sweep.rows * kPatchWords;
  }
}

// Brings together the words that a patch reads, which would otherwise share a set of the cache.
template <int kPatchWords>
void GatherRows(Sweep& sweep, const float* const* rows, int64_t first, int64_t words) {
  for (int64_t r = 0; r < sweep.rows; ++r) {
    const float* const from = rows[r] + first;
    float* to = sweep.a + r * kPatchWords;
    int64_t w = 0;
    for (; w + kPatchWords <= words; w += kPatchWords, to += sweep.rows * kPatchWords) {
      __builtin_memcpy(to, from + w, kPatchWords * sizeof(float));
    }
    __builtin_memset(to, 0, kPatchWords * sizeof(float));
    __builtin_memcpy(to, from + w, (words - w) * sizeof(float));
  }
}

void TakeColumns(Sweep& sweep, ColumnWalk& walk, int64_t patches, int64_t width) {
  sweep.vectors = patches * kPatchVectors;
  for (int64_t v = 0; v < sweep.vectors; ++v) {
    const ColumnVector& at = sweep.columns[v] = walk.Next();
    sweep.offsets[v] = at.group * width + at.column;
    bool& is_whole = sweep.is_whole[v / kPatchVectors];
    is_whole = at.lanes == kLanes && (v % kPatchVectors == 0 || is_whole);
  }
}

void WriteSweep(const Sweep& sweep, float* const* c, bool accumulate) {
  for (int64_t v = 0; v < sweep.vectors && sweep.columns[v].lanes > 0; ++v) {
    const ColumnVector at = sweep.columns[v];
    const Vec* sums = sweep.sums + (v - v % kPatchVectors) * sweep.rows + v % kPatchVectors;
    for (int64_t r = 0; r < sweep.rows; ++r)
      WriteSums(sums[r * kPatchVectors], at, accumulate, c[r]);
  }
}

// Calls visit(begin, size) for the fewest nearly equal parts of [0, total) that are at most `most`.
template <class Visit>
JAXLSTM_INLINE void EachPart(int64_t total, int64_t most, Visit visit) {
  const int64_t parts = (total + most - 1) / most;
  for (int64_t i = 1, begin = 0; i <= parts; ++i) {
    const int64_t end = total * i / parts;
    visit(begin, end - begin);
    begin = end;
  }
}

bool HasEveryColumn(const InPlaceProduct& p) {
  return p.first_vector == 0 && p.end_vector * kLanes >= p.matrix.width;
}

template <class T, class Operand, int kPatchWords>
void MultiplyInPatches(const InPlaceProduct& p) {
  constexpr int kPer = kPerWord<Operand>;
  const MatrixView& m = p.matrix;
  const int64_t patches = (ColumnWalk::Count(p) + kPatchVectors - 1) / kPatchVectors;
  Sweep sweep;
  sweep.stride = m.groups * m.width;
  EachPart((m.depth + kPer - 1) / kPer, kDepthBlock, [&](int64_t word, int64_t words) {
    const auto* block =
        static_cast<const typename T::Element*>(m.values) + word * kPer * sweep.stride;
    const int64_t depth = Least(words * kPer, m.depth - word * kPer);
    EachPart(p.rows, kSweepRows, [&](int64_t row, int64_t rows) {
      sweep.rows = rows;
      GatherRows<kPatchWords>(sweep, p.a + row, word, words);
      ColumnWalk walk(p, 0);
      const int64_t most = Least(kSweepVectors, kSweepSums / rows) / kPatchVectors;
      // The hardware follows one unbroken run well enough, as long as it comes from a cache.
      const bool is_one_run = HasEveryColumn(p) && patches <= most;
      sweep.prefetches = !is_one_run || sweep.stride > kWidestCachedMatrix;
      EachPart(patches, most, [&](int64_t, int64_t count) {
        TakeColumns(sweep, walk, count, m.width);
        RunSweep<T, Operand, kPatchWords>(sweep, block, depth);
        WriteSweep(sweep, p.c + row, p.accumulate || word > 0);
      });
    });
  });
}

template <class T, class Operand>
void MultiplyFloats(const InPlaceProduct& p) {
  if constexpr (sizeof(typename T::Element) == sizeof(float) && kLanes == 16) {
    if (p.rows == 1 && HasEveryColumn(p)) return MultiplyInPatches<T, Operand, kStreamedPatch>(p);
  }
  if (p.rows == 1) return MultiplyInPatches<T, Operand, kOneRowPatch>(p);
  MultiplyInPatches<T, Operand, kRowsPatch>(p);
}

}  // namespace
}  // namespace jaxlstm::simd
