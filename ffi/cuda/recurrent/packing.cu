#include "cuda/recurrent/packing.h"
#include "cuda/recurrent/passes.h"

namespace jaxlstm::cuda {
namespace {

constexpr int kPackingThreads = 256;

struct Job {
  Packing packing;
  const void* from;
  char* to;
  int units, gates;                  // of the call
  int64_t slice_pieces, all_pieces;  // of 16 bytes, each of which has a thread
};

// An index's part of an offset in the recurrent kernel, or -1 if it is padding.
__device__ int64_t OffsetOf(const Job& job, const PackedAxis& axis, int slice, int index) {
  const int gate = index / axis.units;
  const int unit = index % axis.units + (axis.is_sliced ? slice * axis.units : 0);
  if (gate >= axis.gates || unit >= job.units) return -1;
  return axis.is_column ? gate * job.units + unit : int64_t{unit} * job.gates * job.units;
}

// Where four bytes of a piece belong in a slice.
struct Word {
  int output, depth_byte;
};

// Lane 4g + q has bytes 16q to 16q + 15 of each chunk of outputs g and g + 8, in two fragments.
__device__ Word InFragments(const Packing& packing, int piece, int word) {
  const int g = piece % 32 / 4, q = piece % 4, half = piece / 32 % 2;
  const int chunk = piece / 64 % packing.chunks, tile = piece / 64 / packing.chunks;
  return {tile * kMmaOutputs + g + word % 2 * 8,
          chunk * kChunkBytes + 16 * q + 8 * half + word / 2 * 4};
}

// Neighbouring threads take neighbouring columns of the recurrent kernel, so their loads coalesce.
__device__ Word InRows(const Packing& packing, int piece, int word) {
  const int across = packing.chunks * kChunkBytes / 16;
  return packing.output.is_column
             ? Word{piece % packing.outputs, piece / packing.outputs * 16 + 4 * word}
             : Word{piece / across, piece % across * 16 + 4 * word};
}

template <class Math>
__global__ void __launch_bounds__(kPackingThreads) Pack(const __grid_constant__ Job job) {
  using Element = typename Math::Element;
  constexpr int kInWord = 4 / sizeof(Element);
  const Packing& packing = job.packing;
  const int64_t index = int64_t{blockIdx.x} * kPackingThreads + threadIdx.x;
  if (index >= job.all_pieces) return;
  const int64_t slices_before = index / job.slice_pieces;
  const int piece = index % job.slice_pieces, slice = slices_before % packing.slices;
  const int64_t model_start = slices_before / packing.slices * job.units * job.gates * job.units;

  Vector<Element> packed{};
#pragma unroll
  for (int i = 0; i < Vector<Element>::kSize; ++i) {
    const Word word = packing.in_fragments ? InFragments(packing, piece, i / kInWord) : InRows(packing, piece, i / kInWord);
    const int depth = word.depth_byte / sizeof(Element) + i % kInWord;
    const int64_t of_output = OffsetOf(job, packing.output, slice, word.output);
    const int64_t of_depth = OffsetOf(job, packing.depth, slice, depth);
    if (of_output < 0 || of_depth < 0) continue;
    packed.at[i] = static_cast<const Element*>(job.from)[model_start + of_output + of_depth];
    if constexpr (std::is_same_v<Math, TF32>) packed.at[i] = Math::Factor(packed.at[i]);
  }
  const Word first = InRows(packing, piece, 0);
  const int byte = packing.in_fragments
                       ? piece * 16
                       : first.output * packing.chunks * kChunkBytes + first.depth_byte;
  *reinterpret_cast<Vector<Element>*>(job.to + slices_before * job.slice_pieces * 16 + byte) =
      packed;
}

}  // namespace

void PackWeights(void* stream, const Recurrence& call, const Packing& packing, char* to) {
  const Sizes& sizes = call.sizes;
  const int64_t pieces = packing.SliceBytes() / 16, all = sizes.models * packing.slices * pieces;
  const Job job{packing, call.recurrent_kernel, to, static_cast<int>(sizes.units), sizes.gates,
                pieces, all};
  Grid grid{CeilDiv(all, kPackingThreads), 0};
  grid.threads = kPackingThreads;
  // The two 16-bit types are copied alike.
  const auto kernel = sizes.type != Type::kF32 ? Pack<BF16> : call.tf32 ? Pack<TF32> : Pack<F32>;
  LaunchKernel(kernel, stream, grid, job);
}

}  // namespace jaxlstm::cuda
