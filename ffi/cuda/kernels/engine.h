// The four kernels of plan.h, as one template, for both passes of passes.h and any cell.
#pragma once

#include "cuda/kernels/passes.h"
#include "cuda/kernels/recurrence.h"
#include "cuda/kernels/waits.h"

namespace jaxlstm::cuda {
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
    const int64_t slice = int64_t{model_} * plan_.blocks + rank_;
    weights_ = kPersistent
                   ? after_sums
                   : job.call.workspace + layout_.weights_offset + slice * layout_.weights_bytes;
    operand_ = kOperandIsShared ? after_sums + layout_.weights_bytes
                                : job.call.workspace + group_ * layout_.operand_bytes;
  }

  __device__ __forceinline__ void Run() {
    const int64_t steps = job_.call.steps;
    if (job_.first_phase == 0) {
      // In the workspace, a model's tiles share their weights, and a group's blocks their operand.
      if (kPersistent || tile_ == 0) PackWeights();
      if (kOperandIsShared || rank_ == 0) ZeroPadding();
      // A block's shared memory may be written only once that block has started.
      if (kKernel == Kernel::kCluster) SyncCluster();
    }

    OwnUnit units[kUnitsPerThread];
#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) Begin(units[i], i);

    for (int64_t phase = job_.first_phase; phase <= job_.last_phase; ++phase) {
      if (phase > 0) {
        Multiply<Math>(layout_, weights_, Operand(phase - 1), Sums());
        __syncthreads();  // the sums come from other warps
      }
#pragma unroll
      for (int i = 0; i < kUnitsPerThread; ++i) {
        if (units[i].exists) Advance(units[i], phase);
      }
      if (phase == job_.last_phase) break;
#pragma unroll
      for (int i = 0; i < kUnitsPerThread; ++i) {
        if (units[i].exists) Fetch(units[i], phase + 1);
      }
      // The next product needs every block's part of the operand. This also keeps it from
      // overwriting sums that are still being read, and keeps the phase after it from overwriting
      // the operand that this one read. The last phase publishes nothing, so a block that leaves
      // after it has no writes still coming.
      if (kKernel == Kernel::kBlock) __syncthreads();
      if (kKernel == Kernel::kCluster) SyncCluster();
      if (kKernel == Kernel::kCooperative) {
        auto* const counter =
            reinterpret_cast<uint32_t*>(job_.call.workspace + layout_.state_offset) + group_;
        ArriveAtCounter(counter);
        WaitForCounter(counter, (phase + 1) * plan_.blocks);
      }
    }

#pragma unroll
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (!units[i].exists) continue;
      if (kPersistent || job_.last_phase == steps) {
        CellPass::Finish(job_.arrays, CarryIndex(units[i]), units[i].state);
      } else {
        *Parked(i) = units[i].state;
      }
    }
  }

 private:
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
  __device__ int64_t CarryIndex(const OwnUnit& own) const {
    return (model_ * job_.call.sizes.batch + BatchRow(own.row)) * units_ + Unit(own.unit);
  }

  // Where the step kernel keeps a unit's state between launches.
  __device__ State* Parked(int i) const {
    State* const all = reinterpret_cast<State*>(job_.call.workspace + layout_.state_offset);
    return all + int64_t{blockIdx.x} * plan_.units * plan_.rows + i * kThreads + threadIdx.x;
  }

  __device__ bool HasStep(int64_t phase) const {
    const int64_t step = CellPass::StepOf(phase, job_.call.steps);
    return step >= 0 && step < job_.call.steps;
  }

  __device__ Place PlaceOf(const OwnUnit& own, int64_t phase) const {
    const int64_t steps = job_.call.steps, batch = job_.call.sizes.batch;
    const int64_t step = CellPass::StepOf(phase, steps), t = reverse_ ? steps - 1 - step : step;
    const int64_t row = BatchRow(own.row);
    const int64_t position = job_.call.time_major ? t * batch + row : row * steps + t;
    return {model_ * steps * batch + position, model_, Unit(own.unit), units_};
  }

  // Copies in the block's slice of the recurrent kernel, with zeros where it runs past an edge.
  __device__ void PackWeights() const {
    using Piece = Vector<Element>;
    const int64_t model_start = int64_t{model_} * units_ * CellPass::kGates * units_;
    const int pieces = layout_.chunks * (kChunkBytes / sizeof(Piece));
    for (int i = threadIdx.x; i < layout_.outputs * pieces; i += kThreads) {
      const int output = i % layout_.outputs, at = i / layout_.outputs;
      const int gate = output / plan_.units, unit = Unit(output % plan_.units);
      Piece piece{};
#pragma unroll
      for (int j = 0; j < Piece::kSize; ++j) {
        const int k = at * Piece::kSize + j;
        if (unit >= units_ || k >= layout_.depth) continue;
        const int64_t from = model_start + CellPass::Weight(gate, unit, k, units_);
        piece.at[j] = Math::Factor(Read<Math>(job_.call.recurrent_kernel, from));
      }
      reinterpret_cast<Piece*>(weights_ + output * layout_.pitch)[at] = piece;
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
  __device__ void Begin(OwnUnit& own, int i) const {
    const int index = i * kThreads + threadIdx.x;
    own = {};
    own.row = index / plan_.units;
    own.unit = index % plan_.units;
    own.exists = own.row < plan_.rows && BatchRow(own.row) < job_.call.sizes.batch &&
                 Unit(own.unit) < units_;
    if (!own.exists) return;
    const bool first = kPersistent || job_.first_phase == 0;
    own.state = first ? CellPass::Start(job_.arrays, CarryIndex(own)) : *Parked(i);
    Fetch(own, job_.first_phase);
  }

  __device__ void Fetch(OwnUnit& own, int64_t phase) const {
    if (!HasStep(phase)) return;
    const Place place = PlaceOf(own, phase);
    own.flags = job_.call.flags[place.position];
    own.inputs = CellPass::Fetch(job_.arrays, place);
  }

  __device__ void Advance(OwnUnit& own, int64_t phase) const {
    float products[CellPass::kOutputs] = {};
#pragma unroll
    for (int gate = 0; gate < CellPass::kOutputs; ++gate) {
      if (phase > 0)
        products[gate] = Total(layout_, Sums(), own.row, gate * plan_.units + own.unit);
    }
    const auto publish = [&](int gate, float value) {
      if (phase == job_.call.steps) return;
      const Element factor = Math::Factor(value);
      char* const at = Operand(phase) + own.row * layout_.pitch +
                       (gate * units_ + Unit(own.unit)) * sizeof(Element);
      if constexpr (kKernel == Kernel::kCluster) {
        for (int rank = 0; rank < plan_.blocks; ++rank) {
          *reinterpret_cast<Element*>(InBlock(at, rank)) = factor;
        }
      } else {
        *reinterpret_cast<Element*>(at) = factor;
      }
    };
    CellPass::Advance(job_.call, job_.arrays, PlaceOf(own, phase), HasStep(phase), own.flags,
                      own.inputs, products, own.state, publish);
  }

  const Job<CellPass>& job_;
  const Layout& layout_;
  const Plan& plan_;
  const int units_;  // H
  const int rank_, group_, tile_, model_;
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
  Job<CellPass> job{Layout(call.sizes, plan, CellPass::kPass), call, arrays, 0, call.steps};
  const Grid grid{job.layout.grid, job.layout.shared_bytes, device.shared_bytes,
                  plan.kernel == Kernel::kCluster ? plan.blocks : 1,
                  plan.kernel == Kernel::kCooperative};
  const auto launch = [&](auto kernel) { LaunchKernel(kernel, stream, grid, job); };
  switch (plan.kernel) {
    case Kernel::kBlock:
      return launch(Recur<CellPass, Kernel::kBlock>);
    case Kernel::kCluster:
      return launch(Recur<CellPass, Kernel::kCluster>);
    case Kernel::kCooperative:
      Clear(stream, call.workspace + job.layout.state_offset, grid.blocks * sizeof(uint32_t));
      return launch(Recur<CellPass, Kernel::kCooperative>);
    case Kernel::kStep:
      for (int64_t phase = 0; phase <= call.steps; ++phase) {
        job.first_phase = job.last_phase = phase;
        launch(Recur<CellPass, Kernel::kStep>);
      }
  }
}

template <template <class, class> class PassOf, class Cell>
auto LauncherFor(const Recurrence& call) {
  switch (call.sizes.type) {
    case Type::kBF16:
      return LaunchPass<PassOf<BF16, Cell>>;
    case Type::kF16:
      return LaunchPass<PassOf<F16, Cell>>;
    case Type::kF32:
      break;
  }
  return call.tf32 ? LaunchPass<PassOf<TF32, Cell>> : LaunchPass<PassOf<F32, Cell>>;
}

}  // namespace

template <template <class> class Cell>
void Engine<Cell>::Launch(void* stream, const Device& device, const Plan& plan,
                          const Recurrence& call, const ForwardArrays& arrays) {
  LauncherFor<Forward, Cell<CellMath>>(call)(stream, device, plan, call, arrays);
}

template <template <class> class Cell>
void Engine<Cell>::Launch(void* stream, const Device& device, const Plan& plan,
                          const Recurrence& call, const BackwardArrays& arrays) {
  LauncherFor<Backward, Cell<CellMath>>(call)(stream, device, plan, call, arrays);
}

}  // namespace jaxlstm::cuda
