// The recurrent product of one block, in each kind of arithmetic.
#pragma once

#include "cuda/kernels/numbers.h"
#include "cuda/recurrent/general/layout.h"

namespace jaxlstm::cuda::general {

// Adds one chunk of depth to a warp's sums of 16 outputs by up to kMmasPerLoad tiles of 8 rows. As
// in an mma, lane 4g + q holds outputs g and g + 8 of rows 2q and 2q + 1.
template <class Math>
__device__ void MultiplyChunk(float (&sums)[kMmasPerLoad][4], const char* weights,
                              const char* operand, int pitch, int tiles) {
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  if constexpr (Math::kTensorCores) {
    // A sum does not care in which order the depth comes, so long as both factors agree. So each
    // lane takes 16 adjacent bytes of its rows, where the manual's order would take four loads.
    const auto upper = LoadVector<uint32_t>(weights + g * pitch + 16 * q);
    const auto lower = LoadVector<uint32_t>(weights + (g + 8) * pitch + 16 * q);
    // All the loads come before the first mma, so that they are waited for together.
    Vector<uint32_t> rows[kMmasPerLoad] = {};
#pragma unroll
    for (int tile = 0; tile < kMmasPerLoad; ++tile) {
      if (tile >= tiles) continue;
      rows[tile] = LoadVector<uint32_t>(operand + (tile * kMmaRows + g) * pitch + 16 * q);
    }
#pragma unroll
    for (int tile = 0; tile < kMmasPerLoad; ++tile) {
      if (tile >= tiles) continue;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Math::Mma(sums[tile], {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]},
                  {rows[tile].at[i], rows[tile].at[i + 1]});
      }
    }
  } else {
#pragma unroll 1
    for (int at = 0; at < kChunkBytes; at += 16) {
      const auto upper = LoadVector<float>(weights + g * pitch + at);
      const auto lower = LoadVector<float>(weights + (g + 8) * pitch + at);
#pragma unroll
      for (int tile = 0; tile < kMmasPerLoad; ++tile) {
        if (tile >= tiles) break;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const auto row = LoadVector<float>(operand + (tile * kMmaRows + 2 * q + j) * pitch + at);
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            sums[tile][j] += upper.at[k] * row.at[k];
            sums[tile][2 + j] += lower.at[k] * row.at[k];
          }
        }
      }
    }
  }
}

// sums[split][row][output] = operand[row] times weights[output], over that split's part of the
// depth. The operand is another block's fresh write, so it must never be read through the
// read-only cache: no __ldg or __restrict__ here.
template <class Math>
__device__ void Multiply(const Layout& layout, const char* weights, const char* operand,
                         float* sums) {
  const auto [first_output, row, split] = layout.parts[threadIdx.x / 32];
  if (split >= layout.splits) return;
  const int rows = layout.plan.rows, pitch = layout.pitch, tiles = (rows - row) / kMmaRows;
  for (int output = first_output; output < layout.packing.outputs; output += layout.output_stride) {
    float lane_sums[kMmasPerLoad][4] = {};
#pragma unroll 2
    for (int chunk = split; chunk < layout.chunks; chunk += layout.splits) {
      MultiplyChunk<Math>(lane_sums, weights + output * pitch + chunk * kChunkBytes,
                          operand + row * pitch + chunk * kChunkBytes, pitch, tiles);
    }
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    float* const out = sums + (split * rows + row + 2 * q) * layout.sums_pitch + output + g;
#pragma unroll
    for (int tile = 0; tile < kMmasPerLoad; ++tile) {
      if (tile >= tiles) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[(tile * kMmaRows + i % 2) * layout.sums_pitch + i / 2 * 8] = lane_sums[tile][i];
      }
    }
  }
}

// Adds the splits of one sum, always in the same order.
__device__ inline float Total(const Layout& layout, const float* sums, int row, int output) {
  float total = 0;
  for (int split = 0; split < layout.splits; ++split) {
    total += sums[(split * layout.plan.rows + row) * layout.sums_pitch + output];
  }
  return total;
}

}  // namespace jaxlstm::cuda::general
