// The general engine's four kernels, as one template, for both passes and any cell.
//
// A pass has T + 1 phases. Each but the first starts with the recurrent product of what the one
// before published. The forward pass is idle in its first phase, and the backward pass in its last.
#pragma once

#include "cuda/kernels/waits.h"
#include "cuda/recurrent/cell_math.h"
#include "cuda/recurrent/general/product.h"
#include "cuda/recurrent/passes.h"

namespace jaxlstm::cuda::general {
namespace {

template <class CellPass>
struct Job {
  Layout layout;
  Recurrence call;
  typename CellPass::Arrays arrays;
  int64_t first_phase, last_phase;  // all of them, except in the step kernel
};

// One thread's view of its block's work.
template <class CellPass, Kernel kKernel>
class Worker {
  using Math = typename CellPass::Math;
  using Element = typename Math::Element;
  static constexpr bool kPersistent = kKernel != Kernel::kStep;
  static constexpr bool kOperandIsShared = kKernel == Kernel::kBlock || kKernel == Kernel::kCluster;
  static constexpr bool kIsForward = CellPass::kPass == Pass::kForward;

 public:
  __device__ explicit Worker(const Job<CellPass>& job)
      : job_(job),
        layout_(job.layout),
        plan_(job.layout.plan),
        units_(job.call.sizes.units),
        rank_(blockIdx.x % plan_.blocks),
        group_(blockIdx.x / plan_.blocks),
        tile_(group_ % static_cast<int>(layout_.tiles)),
        model_(group_ / static_cast<int>(layout_.tiles)),
        reverse_(job.call.reverse[model_]) {
    char* const after_sums = SharedMemory() + layout_.sums_bytes;
    weights_ = kPersistent ? after_sums : PackedWeights();
    operand_ = kOperandIsShared ? after_sums + layout_.weights_bytes
                                : job.call.workspace + group_ * layout_.operand_bytes;
  }

  __device__ __forceinline__ void Run() {
    if (job_.first_phase == 0) {
      if (kPersistent) CopyWeights();
      // In the workspace, a group's blocks share their operand.
      if (kOperandIsShared || rank_ == 0) ZeroPadding();
      // A block's shared memory may be written only once that block has started.
      if (kKernel == Kernel::kCluster) SyncCluster();
    }

    OwnUnit units[kUnitsPerThread];
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) Begin(units[i], i);

    for (int64_t phase = job_.first_phase;; ++phase) {
      const bool is_last = !kPersistent || phase == job_.last_phase;
      if (phase > 0) {
        Multiply<Math>(layout_, weights_, Operand(phase - 1), Sums());
        __syncthreads();  // the sums come from other warps
      }
      // Otherwise each unit would keep an address in every array through the product.
#pragma unroll
      for (OwnUnit& held : units) Forget(held.row), Forget(held.unit);
      Forget(group_), Forget(model_), Forget(tile_);
      Outputs outputs[kUnitsPerThread];
#pragma unroll
      for (int i = 0; i < kUnitsPerThread; ++i) {
        if (units[i].exists) outputs[i] = Advance(units[i], phase);
      }
      // The next product needs every block's part of the operand. This barrier also keeps it from
      // overwriting sums that are still being read, and keeps the phase after it from overwriting
      // the operand that this one read. The last phase publishes nothing, so a block that leaves
      // after it has no writes still coming. Other loads and stores go between the barrier's two
      // halves, so that its fence does not wait for them.
      if (!is_last) Arrive();
#pragma unroll
      for (int i = 0; i < kUnitsPerThread; ++i) {
        if (!units[i].exists) continue;
        if (HasStep(phase)) Store(units[i], phase, outputs[i]);
        if (!is_last) Fetch(units[i], phase + 1);
      }
      if (is_last) break;
      Wait(phase);
    }

#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (!units[i].exists) continue;
      if (kPersistent || job_.last_phase == job_.call.sizes.steps) {
        CellPass::Finish(job_.arrays, RowPlace(units[i]), units[i].state);
      } else {
        *Parked(i) = units[i].state;
      }
    }
  }

 private:
  using Outputs = typename CellPass::Outputs;

  // One unit of one row, which this thread takes through every step.
  struct OwnUnit {
    bool exists;  // false past the end of the batch or of the units
    int row;      // in the tile
    int unit;     // in the block
    State state;
    int flags;
    typename CellPass::Inputs inputs;
  };

  __device__ float* Sums() const { return reinterpret_cast<float*>(SharedMemory()); }
  __device__ char* Operand(int64_t phase) const {
    return operand_ + static_cast<int>(phase & 1) * plan_.rows * layout_.pitch;
  }
  __device__ int64_t BatchRow(int row) const { return int64_t{tile_} * plan_.rows + row; }
  __device__ int Unit(int in_block) const { return rank_ * plan_.units + in_block; }
  __device__ Place PlaceAt(int64_t position, const OwnUnit& held) const {
    return {static_cast<uint64_t>(position), static_cast<uint32_t>(Unit(held.unit)),
            static_cast<uint32_t>(units_)};
  }
  __device__ Place RowPlace(const OwnUnit& held) const {
    return PlaceAt(model_ * job_.call.sizes.batch + BatchRow(held.row), held);
  }

  __device__ char* PackedWeights() const {
    const int64_t slice = int64_t{model_} * plan_.blocks + rank_;
    return job_.call.workspace + layout_.weights_offset + slice * layout_.weights_bytes;
  }

  __device__ uint32_t* Counter() const {
    return reinterpret_cast<uint32_t*>(job_.call.workspace + layout_.state_offset) + group_;
  }

  __device__ void Arrive() const {
    if (kKernel == Kernel::kCluster) ArriveAtCluster();
    if (kKernel == Kernel::kCooperative) ArriveAtCounter(Counter());
  }

  __device__ void Wait(int64_t phase) const {
    if (kKernel == Kernel::kBlock) __syncthreads();
    if (kKernel == Kernel::kCluster) WaitForCluster();
    if (kKernel == Kernel::kCooperative) WaitForCounter(Counter(), (phase + 1) * plan_.blocks);
  }

  // Where the step kernel keeps a unit's state between launches.
  __device__ State* Parked(int i) const {
    State* const all = reinterpret_cast<State*>(job_.call.workspace + layout_.state_offset);
    return all + int64_t{blockIdx.x} * plan_.units * plan_.rows + i * kThreads + threadIdx.x;
  }

  __device__ bool HasStep(int64_t phase) const {
    return phase != (kIsForward ? 0 : job_.call.sizes.steps);
  }

  __device__ Place StepPlace(const OwnUnit& held, int64_t phase) const {
    const int64_t steps = job_.call.sizes.steps, batch = job_.call.sizes.batch;
    const int64_t done = kIsForward ? phase - 1 : phase, row = BatchRow(held.row);
    const int64_t t = reverse_ == kIsForward ? steps - 1 - done : done;
    const int64_t position = job_.call.time_major ? t * batch + row : row * steps + t;
    return PlaceAt(model_ * steps * batch + position, held);
  }

  __device__ auto Addresses(Place place) const {
    return [this, place](int index) { return CellPass::StreamOf(job_.arrays, index).At(place); };
  }

  __device__ void CopyWeights() const {
    using Piece = Vector<uint32_t>;
    const Piece* const from = reinterpret_cast<const Piece*>(PackedWeights());
    const int pieces = layout_.weights_bytes / sizeof(Piece);
#pragma unroll 4
    for (int i = threadIdx.x; i < pieces; i += kThreads) {
      reinterpret_cast<Piece*>(weights_)[i] = from[i];
    }
  }

  // Zeroes the parts of both operands that no unit publishes. Units may be publishing meanwhile.
  __device__ void ZeroPadding() const {
    const int padded = layout_.chunks * kChunkBytes / sizeof(Element);
    for (int row = threadIdx.x / 32; row < 2 * plan_.rows; row += kWarps) {
      const int used = BatchRow(row % plan_.rows) < job_.call.sizes.batch ? layout_.depth : 0;
      Element* const values = reinterpret_cast<Element*>(operand_ + row * layout_.pitch);
      for (int k = used + threadIdx.x % 32; k < padded; k += 32) values[k] = 0;
    }
  }

  // Neighbouring threads take neighbouring units, so their global accesses coalesce.
  __device__ void Begin(OwnUnit& held, int i) const {
    const int index = i * kThreads + threadIdx.x;
    held = {};
    held.row = index / plan_.units;
    held.unit = index % plan_.units;
    held.exists = held.row < plan_.rows && BatchRow(held.row) < job_.call.sizes.batch &&
                  Unit(held.unit) < units_;
    if (!held.exists) return;
    const bool is_first = kPersistent || job_.first_phase == 0;
    held.state = is_first ? CellPass::Start(job_.arrays, RowPlace(held)) : *Parked(i);
    Fetch(held, job_.first_phase);
  }

  __device__ void Fetch(OwnUnit& held, int64_t phase) const {
    if (!HasStep(phase)) return;
    const Place place = StepPlace(held, phase);
    held.flags = job_.call.flags[place.position];
    held.inputs = CellPass::Fetch(Addresses(place));
  }

  __device__ Outputs Advance(OwnUnit& held, int64_t phase) const {
    const auto weights = CellPass::LoadWeights(job_.call, job_.arrays, PlaceAt(model_, held));
    float products[CellPass::kProducts] = {};
#pragma unroll
    for (int i = 0; i < CellPass::kProducts; ++i) {
      if (phase > 0) products[i] = Total(layout_, Sums(), held.row, i * plan_.units + held.unit);
    }
    const CellOptions& options = job_.call.options;
    const Outputs outputs =
        HasStep(phase) ? CellPass::Advance(options, held.flags & kLive, held.flags & kReset,
                                           CellPass::Prepare(options, weights, held.inputs),
                                           products, held.state)
                       : CellPass::Idle(products, held.state);
    if (phase == job_.call.sizes.steps) return outputs;
#pragma unroll
    for (int i = 0; i < CellPass::kPublished; ++i) {
      Publish(Operand(phase) + held.row * layout_.pitch +
                  (i * units_ + Unit(held.unit)) * sizeof(Element),
              Math::Factor(outputs.published[i]));
    }
    return outputs;
  }

  __device__ void Publish(char* at, Element factor) const {
    if constexpr (kKernel == Kernel::kCluster) {
      for (int rank = 0; rank < plan_.blocks; ++rank) {
        *reinterpret_cast<Element*>(InBlock(at, rank)) = factor;
      }
    } else {
      *reinterpret_cast<Element*>(at) = factor;
    }
  }

  __device__ void Store(const OwnUnit& held, int64_t phase, const Outputs& outputs) const {
    CellPass::Store(Addresses(StepPlace(held, phase)), outputs, job_.arrays.saved.old_c != nullptr);
    if constexpr (!kIsForward) {
      // No other thread adds to these, so their sums have a fixed order.
#pragma unroll
      for (int i = 0; i < CellPass::kBlocks; ++i) {
        float* const sum = job_.arrays.row_dbias + RowPlace(held).Index(i, CellPass::kBlocks);
        if (phase == 0) {
          *sum = outputs.dsums[i];
        } else {
          AddTo(sum, outputs.dsums[i]);
        }
      }
    }
  }

  const Job<CellPass>& job_;
  const Layout& layout_;
  const Plan& plan_;
  const int units_;  // H
  const int rank_;
  int group_, tile_, model_;  // which change only for Forget
  const bool reverse_;
  char *weights_, *operand_;
};

template <class CellPass, Kernel kKernel>
__global__ void __launch_bounds__(kThreads, 1) Recur(const __grid_constant__ Job<CellPass> job) {
  Worker<CellPass, kKernel>(job).Run();
}

template <class CellPass>
void LaunchPass(void* stream, const Device& device, const Plan& plan, const Recurrence& call,
                const typename CellPass::Arrays& arrays) {
  Job<CellPass> job{Layout(call.sizes, plan, CellPass::kPass), call, arrays, 0, call.sizes.steps};
  const Grid grid{job.layout.grid, job.layout.shared_bytes, device.shared_bytes,
                  plan.kernel == Kernel::kCluster ? plan.blocks : 1,
                  plan.kernel == Kernel::kCooperative};
  const auto launch = [&](auto kernel) { LaunchKernel(kernel, stream, grid, job); };
  PackWeights(stream, call, job.layout.packing, call.workspace + job.layout.weights_offset);
  switch (plan.kernel) {
    case Kernel::kBlock:
      return launch(Recur<CellPass, Kernel::kBlock>);
    case Kernel::kCluster:
      return launch(Recur<CellPass, Kernel::kCluster>);
    case Kernel::kCooperative:
      Clear(stream, call.workspace + job.layout.state_offset,
            plan.Groups(call.sizes) * sizeof(uint32_t));
      return launch(Recur<CellPass, Kernel::kCooperative>);
    default:
      for (int64_t phase = 0; phase <= call.sizes.steps; ++phase) {
        job.first_phase = job.last_phase = phase;
        launch(Recur<CellPass, Kernel::kStep>);
      }
  }
}

}  // namespace
}  // namespace jaxlstm::cuda::general

namespace jaxlstm::cuda {

template <template <class> class Cell, class Arrays>
void LaunchGeneral(void* stream, const Device& device, const Plan& plan, const Recurrence& call,
                   const Arrays& arrays) {
  const auto launch = [&](auto math) {
    using CellPass = PassOf<Arrays, decltype(math), Cell<ExactMath>>;
    general::LaunchPass<CellPass>(stream, device, plan, call, arrays);
  };
  switch (call.sizes.type) {
    case Type::kBF16:
      return launch(BF16{});
    case Type::kF16:
      return launch(F16{});
    case Type::kF32:
      return call.tf32 ? launch(TF32{}) : launch(F32{});
  }
}

}  // namespace jaxlstm::cuda
