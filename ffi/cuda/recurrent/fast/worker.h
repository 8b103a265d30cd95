// The time loop of the fast kernels, for both passes.
//
// In each *turn* a block makes one step of one tile. It receives the step's products, advances its
// units, and sends what the next step needs. While that is on its way, it stores the step's results,
// prepares the next turn from inputs that it loaded a turn ago, and loads those of the turn after.
#pragma once

#include "cuda/recurrent/fast/all_gather.h"
#include "cuda/recurrent/fast/reduce_scatter.h"
#include "cuda/recurrent/fast/streams.h"

namespace jaxlstm::cuda::fast {

template <class Arrays>
struct Job {
  Layout layout;
  Recurrence call;
  Arrays arrays;
  uint32_t blocks;       // in a group
  uint32_t first_group;  // of this launch
};

template <class Shape>
class Worker {
  using CellPass = typename Shape::CellPass;
  using Exchange = std::conditional_t<Shape::kIsForward, AllGather<Shape>, ReduceScatter<Shape>>;
  using Outputs = typename CellPass::Outputs;
  static constexpr int kThreadUnits = Shape::kThreadUnits, kBlocks = CellPass::kBlocks;
  static constexpr bool kIsAlone = Shape::kKernel == Kernel::kFastBlock;
  static constexpr uint32_t kStepsAhead = 3;  // of a prefetch, which is two ahead of the loads

  // The bias going forward, and the sum of its gradient going backward.
  struct alignas(16) Bias {
    float sums[kBlocks];
  };

 public:
  using OwnJob = Job<typename CellPass::Arrays>;

  // What a unit keeps from step to step is here, where only its own thread touches it, since
  // registers cannot be indexed by the tile.
  struct Shared {
    typename Exchange::Shared exchange;
    State states[kIsAlone ? 1 : kMostTiles][kThreadUnits][kBlockThreads];
    Bias biases[kIsAlone ? 1 : kMostTiles][kThreadUnits][kBlockThreads];
  };

  __device__ __forceinline__ explicit Worker(const OwnJob& job)
      : job_(job),
        shared_(*reinterpret_cast<Shared*>(SharedMemory())),
        group_(MembershipOf(job)),
        tiles_(kIsAlone ? 1 : job.layout.tiles),
        model_(GroupIndex() / job.layout.groups_of_model),
        first_row_(GroupIndex() % job.layout.groups_of_model * tiles_ * kMmaRows + Shape::Row()),
        batch_(job.call.sizes.batch),
        units_(job.call.sizes.units),
        exchange_(shared_.exchange, group_,
                  job.call.workspace + job.layout.weights_offset +
                      (uint64_t{model_} * group_.blocks + group_.rank) * Shape::kSliceBytes) {}

  __device__ __forceinline__ void Run() {
    // Operands and messages have padding that nothing else writes.
    for (uint32_t i = threadIdx.x; i < sizeof(Shared) / sizeof(Words); i += kBlockThreads) {
      reinterpret_cast<Words*>(&shared_)[i] = {};
    }
    exchange_.link.Open();
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles_; ++tile) Start(tile);
    const uint32_t end = job_.call.sizes.steps * kMostTiles;  // the first message that has no step
    Loop(end);
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles_; ++tile) Finish(end + tile);
    exchange_.link.Close();
  }

 private:
  static __device__ Membership MembershipOf(const OwnJob& job) {
    if (kIsAlone) return {0, 1, nullptr, nullptr, 0};
    const Layout& layout = job.layout;
    const uint32_t group = blockIdx.x / job.blocks;  // in this launch
    return {blockIdx.x % job.blocks,
            job.blocks,
            job.call.workspace + group * kMostTiles * kCounterBytes,
            job.call.workspace + layout.messages_offset + group * kSlots * layout.message_bytes,
            static_cast<uint32_t>(layout.message_bytes)};
  }

  __device__ uint32_t GroupIndex() const { return job_.first_group + blockIdx.x / group_.blocks; }
  __device__ uint32_t RowIn(uint32_t tile) const { return first_row_ + tile * kMmaRows; }
  __device__ uint32_t Unit(int i) const { return group_.rank * Shape::kUnits + Shape::Unit(i); }
  __device__ bool HasUnit(int i) const { return Shape::HasUnits() && Unit(i) < units_; }
  __device__ bool Exists(uint32_t tile, int i) const { return HasUnit(i) && RowIn(tile) < batch_; }
  __device__ Place PlaceAt(uint32_t position, int i) const { return {position, Unit(i), units_}; }
  __device__ Place RowPlace(uint32_t tile, int i) const {
    return PlaceAt(model_ * batch_ + RowIn(tile), i);
  }

  __device__ __forceinline__ void Start(uint32_t tile) {
    float published[kThreadUnits][CellPass::kPublished];
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i) {
      State state{};
      if (Exists(tile, i)) state = CellPass::Start(job_.arrays, RowPlace(tile, i));
      Copy(published[i], CellPass::Idle({}, state).published);
      shared_.states[tile][i][threadIdx.x] = state;
      if (!HasUnit(i)) continue;
      const auto weights = CellPass::LoadWeights(job_.call, job_.arrays, PlaceAt(model_, i));
      Copy(shared_.biases[tile][i][threadIdx.x].sums, weights.bias);
    }
    exchange_.Send(tile, published);
    SyncWarp();  // in the loop, the block's barrier comes between a warp's sends
  }

  __device__ __forceinline__ void Loop(uint32_t end) {
    const uint32_t increment = kMostTiles / tiles_;  // of the message, from turn to turn
    const Streams<Shape> streams(job_.call, job_.arrays, Unit(0));
    State* const states = PinnedShared(&shared_.states[0][0][threadIdx.x]);
    Bias* const biases = PinnedShared(&shared_.biases[0][0][threadIdx.x]);

    // Positions wrap around, so going back in time is adding a large number. From turn to turn the
    // position moves by two amounts in alternation.
    const uint32_t stride = StepStride(), both_moves = Pinned(stride * increment);
    uint32_t position = FirstPosition(0);
    uint32_t move = tiles_ == 1 ? stride : FirstPosition(1) - position;
    const uint32_t ahead = Pinned(kStepsAhead * stride);

    // This thread's units and tiles that exist come before those that are padding.
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i) count += HasUnit(i);
    const uint32_t own_units = Pinned(count), own_tiles = Pinned(Exists(0, 0) + Exists(1, 0));
    const bool saves = Pinned(job_.arrays.saved.old_c && count > 0);

    uint32_t loaded_flags;
    typename CellPass::Inputs loaded[kThreadUnits] = {};
    const auto fetch = [&](uint32_t at) {
      loaded_flags = job_.call.flags[at];
#pragma unroll
      for (uint32_t i = 0; i < kThreadUnits; ++i) {
        if (i == 0 || i < own_units) loaded[i] = CellPass::Fetch(streams.At(at, i));
      }
    };
    fetch(position);

#pragma unroll 1
    for (uint32_t message = 0; message < end; message += increment) {
      const uint32_t tile = kIsAlone ? 0 : TileOf(message);
      const auto kept = [tile](int i) { return (tile * kThreadUnits + i) * kBlockThreads; };
      const bool is_live = loaded_flags & kLive, is_reset = loaded_flags & kReset;
      typename CellPass::Prepared prepared[kThreadUnits];
#pragma unroll
      for (int i = 0; i < kThreadUnits; ++i) {
        typename CellPass::Weights weights{};
        const Bias bias = biases[kept(i)];
        if (Shape::kIsForward) Copy(weights.bias, bias.sums);
        prepared[i] = CellPass::Prepare(job_.call.options, weights, loaded[i]);
      }
      // Past the end, the loads and the prefetch repeat this step's, which needs no branch.
      const uint32_t next = message + increment < end ? position + move : position;
      if (Shape::HasUnits()) {
        fetch(next);
        streams.PrefetchAt(message + kStepsAhead * kMostTiles < end ? position + ahead : position);
      }

      float products[kThreadUnits][CellPass::kProducts] = {};
      exchange_.Receive(message, products);
      Outputs outputs[kThreadUnits];
      float published[kThreadUnits][CellPass::kPublished];
#pragma unroll
      for (uint32_t i = 0; i < kThreadUnits; ++i) {
        // Padding never steps, so it publishes zeros whatever its products are.
        State state = states[kept(i)];
        outputs[i] = CellPass::Advance(job_.call.options, is_live && i < own_units, is_reset,
                                       prepared[i], products[i], state);
        states[kept(i)] = state;
        Copy(published[i], outputs[i].published);
      }
      exchange_.Send(message + kMostTiles, published);

#pragma unroll
      for (uint32_t i = 0; i < kThreadUnits; ++i) {
        if constexpr (!Shape::kIsForward) Add(biases[kept(i)], outputs[i].dsums);
        if (tile < own_tiles && (i == 0 || i < own_units)) {
          CellPass::Store(streams.At(position, i), outputs[i], saves);
        }
      }
      position = next;
      move = both_moves - move;
    }
  }

  // Even the forward pass receives its last messages, so that none is left on its way.
  __device__ __forceinline__ void Finish(uint32_t message) {
    const uint32_t tile = TileOf(message);
    float products[kThreadUnits][CellPass::kProducts] = {};
    exchange_.Receive(message, products);
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i) {
      if (!Exists(tile, i)) continue;
      State state = shared_.states[tile][i][threadIdx.x];
      CellPass::Idle(products[i], state);
      CellPass::Finish(job_.arrays, RowPlace(tile, i), state);
      if constexpr (!Shape::kIsForward) {
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) {
          job_.arrays.row_dbias[RowPlace(tile, i).Index(j, kBlocks)] =
              shared_.biases[tile][i][threadIdx.x].sums[j];
        }
      }
    }
  }

  __device__ bool TimeRunsDown() const { return job_.call.reverse[model_] == Shape::kIsForward; }

  __device__ uint32_t StepStride() const {
    const uint32_t size = job_.call.time_major ? batch_ : 1;
    return TimeRunsDown() ? -size : size;
  }

  // A row past the batch's end repeats the last row's loads, and stores nothing.
  __device__ uint32_t FirstPosition(uint32_t tile) const {
    const uint32_t steps = job_.call.sizes.steps, t = TimeRunsDown() ? steps - 1 : 0;
    const uint32_t row = RowIn(tile) < batch_ ? RowIn(tile) : batch_ - 1;
    return model_ * steps * batch_ + (job_.call.time_major ? t * batch_ + row : row * steps + t);
  }

  static __device__ void Add(Bias& to, const float (&dsums)[kBlocks]) {
    Bias sum = to;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) sum.sums[i] += dsums[i];
    to = sum;
  }

  template <int kSize>
  static __device__ void Copy(float (&to)[kSize], const float (&from)[kSize]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) to[i] = from[i];
  }

  const OwnJob& job_;
  Shared& shared_;
  const Membership group_;
  const uint32_t tiles_, model_, first_row_;
  const uint32_t batch_, units_;
  Exchange exchange_;
};

}  // namespace jaxlstm::cuda::fast
