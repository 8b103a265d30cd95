// How threads walk and reduce the axis that a softmax normalises.
#pragma once

#include "cuda/kernels/numbers.h"

namespace jaxlstm::cuda {

// Who takes a line.
enum class Crew {
  kThread,  // a column of an inner axis; neighbouring threads take neighbouring columns
  kWarp,    // a short row
  kBlock,   // a long row
};

// The elements [at, at + kSize) of an array, of which those in [first, last) belong to the line. A
// row is cut at multiples of 8 in the whole array and not in the row, so all but its two end pieces
// move in aligned 16-byte accesses, whatever its width.
template <int kSize>
struct Piece {
  int64_t at;
  int first, last;

  __device__ bool Has(int i) const { return i >= first && i < last; }

  __device__ void Load(Type type, const void* array, float (&values)[kSize]) const {
    WithMath(type, [&](auto math) {
      using Element = typename decltype(math)::Element;
      const Element* const from = static_cast<const Element*>(array) + at;
      constexpr int kStep = Vector<Element>::kSize;
      if constexpr (kSize >= kStep) {
        if (last - first == kSize) {
#pragma unroll
          for (int i = 0; i < kSize; i += kStep) {
            const auto vector = LoadVector<Element>(reinterpret_cast<const char*>(from + i));
#pragma unroll
            for (int j = 0; j < kStep; ++j) values[i + j] = math.Widen(vector.at[j]);
          }
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = Has(i) ? math.Widen(from[i]) : 0;
    });
  }

  __device__ void Store(Type type, void* array, const float (&values)[kSize]) const {
    WithMath(type, [&](auto math) {
      using Element = typename decltype(math)::Element;
      Element* const to = static_cast<Element*>(array) + at;
      constexpr int kStep = Vector<Element>::kSize;
      if constexpr (kSize >= kStep) {
        if (last - first == kSize) {
#pragma unroll
          for (int i = 0; i < kSize; i += kStep) {
            Vector<Element> vector;
#pragma unroll
            for (int j = 0; j < kStep; ++j) vector.at[j] = math.Narrow(values[i + j]);
            *reinterpret_cast<Vector<Element>*>(to + i) = vector;
          }
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (Has(i)) to[i] = math.Narrow(values[i]);
      }
    });
  }

  // Whether element i belongs to the line and is not masked.
  __device__ bool Keeps(const uint8_t* mask, int i) const {
    return Has(i) && (!mask || mask[at + i]);
  }
};

// One thread's part in one line of an [outer, width, inner] array.
template <Crew kCrew>
struct Line {
  static constexpr int kMembers = kCrew == Crew::kThread ? 1 : kCrew == Crew::kWarp ? 32 : kThreads;
  static constexpr int kSize = kCrew == Crew::kThread ? 1 : 8;

  __device__ Line(int64_t width, int64_t inner) : width(width), inner(inner) {
    const int64_t index = int64_t{blockIdx.x} * (kThreads / kMembers) + threadIdx.x / kMembers;
    outer = kCrew == Crew::kThread ? index / inner : index;
    start = outer * width * inner + (index - outer * inner) * (kCrew == Crew::kThread);
  }

  template <class Visit>
  __device__ void Walk(Visit visit) const {
    if constexpr (kCrew == Crew::kThread) {
      for (int64_t n = 0; n < width; ++n) visit(Piece<1>{start + n * inner, 0, 1});
    } else {
      const int64_t end = start + width;
      for (int64_t at = (start / kSize + threadIdx.x % kMembers) * kSize; at < end;
           at += kMembers * kSize) {
        const int first = at < start ? start - at : 0, last = end - at < kSize ? end - at : kSize;
        visit(Piece<kSize>{at, first, last});
      }
    }
  }

  // Merges every member's value in a fixed order, and gives all the same result. A kernel may call
  // it once, since it has one piece of shared memory. `merge` must be commutative.
  template <int kCount, class Merge>
  static __device__ void Reduce(float (&values)[kCount], Merge merge) {
    const auto across = [&](int lanes) {
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        float theirs[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) theirs[i] = ShuffleXor(values[i], distance);
        merge(values, theirs);
      }
    };
    if constexpr (kCrew != Crew::kThread) across(32);
    if constexpr (kCrew == Crew::kBlock) {
      float* const shared = reinterpret_cast<float*>(SharedMemory());
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (threadIdx.x % 32 == 0) shared[i * kWarps + threadIdx.x / 32] = values[i];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = shared[i * kWarps + threadIdx.x % kWarps];
      across(kWarps);
    }
  }

  int64_t width, inner, outer, start;
};

// Enough for a Reduce of four values.
constexpr int kReduceBytes = 4 * kWarps * sizeof(float);

}  // namespace jaxlstm::cuda
