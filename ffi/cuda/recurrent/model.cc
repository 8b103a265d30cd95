#include "cuda/recurrent/model.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/recurrent/fast/layout.h"
#include "cuda/recurrent/general/layout.h"

namespace jaxlstm::cuda::model {
namespace {

// Everything in this block is an assumption, and docs/cuda-kernels.md lists the main ones. Times
// are in microseconds, and rates are for one multiprocessor in one microsecond.
constexpr double kCycles = 1980;
constexpr double kMemoryBytes = 3e6 / 132;
constexpr double kCacheBytes = 4e6 / 132;         // from L2, while all the others read too
constexpr double kLoneCacheBytes = 64 * kCycles;  // from L2, at best
constexpr double kSharedBytes = 128 * kCycles;
constexpr double kLibraryMultiplyAdds = 400e6 / 132;  // of cuBLAS, in 16 bits
constexpr double kMmaMultiplyAdds = 2048 * kCycles;   // of the general kernels, in 16 bits
constexpr double kExactMultiplyAdds = 128 * kCycles;  // without the tensor cores
constexpr double kCacheCapacity = 32e6 / 132;         // bytes of weights that stay in L2
constexpr double kLaunch = 2.5;                       // of a kernel that waits for the one before
constexpr double kClusterExchange = 0.45, kGlobalExchange = 1.2;
constexpr double kRemoteStore = 4 / kCycles;  // by one warp, to another block's shared memory

// The most device operations in a step of the lean loop, which tests/test_lean_loop.py holds it to.
constexpr double kLeanOperations = 7;

// From the sm_90 machine code of an LSTM. When they drift from the build's, a test in
// tests/test_cuda_build.py fails and gives the new ones.
struct Cycles {
  fast::Variant variant;
  int forward, backward;
};
constexpr Cycles kFastCycles[] = {
    {{Kernel::kFastBlock, 2, 64}, 700, 602},      {{Kernel::kFastBlock, 2, 128}, 1210, 1052},
    {{Kernel::kFastCluster, 2, 256}, 640, 578},   {{Kernel::kFastCluster, 2, 512}, 729, 642},
    {{Kernel::kFastStaged, 2, 512}, 1303, 1327},  {{Kernel::kFastStaged, 2, 768}, 1336, 1443},
    {{Kernel::kFastStaged, 2, 1024}, 1374, 1756}, {{Kernel::kFastBlock, 4, 64}, 774, 745},
    {{Kernel::kFastCluster, 4, 256}, 773, 785},   {{Kernel::kFastStaged, 4, 256}, 1408, 1324},
    {{Kernel::kFastStaged, 4, 512}, 1472, 1359}};
static_assert(std::size(kFastCycles) == std::size(fast::kVariants));

// What a general kernel's thread spends on each of its units in a step, after the product. Like
// those above, they are for the longest way through the sm_90 machine code of an LSTM.
constexpr double kGeneralForwardCycles = 3700, kGeneralBackwardCycles = 1600;

// Groups that are not all on the card at once take turns.
struct Turns {
  Turns(const Sizes& sizes, const Plan& plan, const Device& device) {
    // Blocks that need not meet are scheduled one by one.
    const int64_t room = plan.groups > 0 ? plan.groups * plan.blocks : device.multiprocessors;
    const int64_t blocks = plan.Groups(sizes) * plan.blocks;
    count = CeilDiv(blocks, room);
    cache_rate =
        std::min(kLoneCacheBytes, kCacheBytes * device.multiprocessors / std::min(blocks, room));
  }

  double count;
  double cache_rate;  // the bytes that each block gets from L2 in a microsecond
};

// The time to move so many bytes of device memory for every unit of every row.
double SequenceTime(const Sizes& sizes, const Device& device, double bytes) {
  return bytes * sizes.models * sizes.batch * sizes.units / (kMemoryBytes * device.multiprocessors);
}

// The time to read the recurrent weights once, from L2 if they stay there.
double WeightsTime(const Sizes& sizes, const Device& device) {
  const double bytes = static_cast<double>(sizes.models) * sizes.gates * sizes.units * sizes.units *
                       SizeOf(sizes.type) / device.multiprocessors;
  return bytes / (bytes <= kCacheCapacity ? kCacheBytes : kMemoryBytes);
}

// TF32 has half the rate of the 16-bit types.
double MultiplyAddRate(const Sizes& sizes, double in_16_bits) {
  return sizes.is_exact ? kExactMultiplyAdds : in_16_bits * 2 / SizeOf(sizes.type);
}

double FastStep(const Sizes& sizes, const Plan& plan, const Turns& turns, Pass pass) {
  const fast::Layout layout(sizes, plan, pass);
  const double work = FastCycles(sizes, plan, pass) / kCycles;
  double exchange = plan.kernel == Kernel::kFastCluster ? kClusterExchange : 0, traffic = 0;
  if (plan.kernel == Kernel::kFastStaged) {
    // Each block writes its share of the group's message. Going forward it then reads all of the
    // message, and going backward only its share.
    const double share = static_cast<double>(layout.message_bytes) / plan.blocks;
    exchange = kGlobalExchange;
    traffic = (share + (pass == Pass::kForward ? layout.message_bytes : share)) / turns.cache_rate;
  }
  // A second tile is worked on while the first one's message is on its way.
  return turns.count * std::max({layout.tiles * work, work + exchange, layout.tiles * traffic});
}

double GeneralStep(const Sizes& sizes, const Plan& plan, const Turns& turns, Pass pass) {
  const general::Layout layout(sizes, plan, pass);
  const double outputs = layout.packing.outputs, operand = layout.operand_bytes / 2;
  const double loaded = CeilDiv(plan.rows, general::kBandRows) * layout.weights_bytes +
                        outputs / kMmaOutputs * operand;
  const double multiply_adds = outputs * layout.depth * plan.rows;
  double product =
      std::max(multiply_adds / MultiplyAddRate(sizes, kMmaMultiplyAdds), loaded / kSharedBytes);
  double exchange = 0;
  if (plan.kernel == Kernel::kCluster) {
    const double published = layout.packing.depth.gates * plan.units * plan.rows;
    exchange = kClusterExchange + published / 32 * plan.blocks * kRemoteStore;
  } else if (plan.kernel == Kernel::kCooperative) {
    exchange = kGlobalExchange;
    product = std::max(product, operand / turns.cache_rate);
  } else if (plan.kernel == Kernel::kStep) {
    product = std::max(product, (operand + layout.weights_bytes) / turns.cache_rate);
  }
  const double cycles = pass == Pass::kForward ? kGeneralForwardCycles : kGeneralBackwardCycles;
  const double update = CeilDiv(plan.units * plan.rows, kThreads) * cycles / kCycles;
  return turns.count * (product + update + exchange);
}

double PassTime(const Sizes& sizes, const Plan& plan, const Device& device, Pass pass) {
  const Turns turns(sizes, plan, device);
  const double step = (IsFast(plan.kernel) ? FastStep : GeneralStep)(sizes, plan, turns, pass);
  // Each pass moves x's product or its cotangent, the saved gates and c, and y or its cotangent.
  // One gate is always float32, and so are the others outside the standard cells.
  const double stored = sizes.may_be_fast ? SizeOf(sizes.type) : sizeof(float);
  const double memory =
      SequenceTime(sizes, device, 2 * sizes.gates * stored + sizeof(float) + SizeOf(sizes.type));
  // The step kernel reads the weights at every step. The others read them once in each turn.
  const bool is_persistent = plan.kernel != Kernel::kStep;
  const double weights = WeightsTime(sizes, device);
  const double loading = is_persistent ? weights * CeilDiv(sizes.batch, plan.rows) : 0;
  // A cooperative launch has another before it, which clears its counters.
  const bool clears = plan.kernel == Kernel::kFastStaged || plan.kernel == Kernel::kCooperative;
  const double launching = Launches(sizes, plan) * (clears ? 2 : 1) * kLaunch;
  return std::max(step, memory + (is_persistent ? 0 : weights)) +
         (loading + launching) / std::max<int64_t>(sizes.steps, 1);
}

}  // namespace

double KernelTime(const Sizes& sizes, const Plan& plan, const Device& device) {
  return PassTime(sizes, plan, device, Pass::kForward) +
         PassTime(sizes, plan, device, Pass::kBackward);
}

double LeanLoopTime(const Sizes& sizes, const Device& device) {
  const double multiply_adds = static_cast<double>(sizes.models) * sizes.batch * sizes.gates *
                               sizes.units * sizes.units / device.multiprocessors;
  const double product = std::max(multiply_adds / MultiplyAddRate(sizes, kLibraryMultiplyAdds),
                                  WeightsTime(sizes, device));
  // For each gate, five passes in float32: x's product is read, and h's product and the saved gate
  // are written and read. Its cotangent is written and read in the call's type. The states and
  // their cotangents take eight more of float32, and y and its cotangent one each.
  const double narrow = SizeOf(sizes.type), wide = sizeof(float);
  const double bytes = sizes.gates * (5 * wide + 2 * narrow) + 8 * wide + 2 * narrow;
  return kLeanOperations * kLaunch + 2 * product + SequenceTime(sizes, device, bytes);
}

int64_t Launches(const Sizes& sizes, const Plan& plan) {
  if (plan.kernel == Kernel::kStep) return sizes.steps + 1;
  return plan.kernel == Kernel::kFastStaged ? CeilDiv(plan.Groups(sizes), plan.groups) : 1;
}

int FastCycles(const Sizes& sizes, const Plan& plan, Pass pass) {
  for (const auto& [variant, forward, backward] : kFastCycles) {
    if (variant.kernel == plan.kernel && variant.element_bytes == SizeOf(sizes.type) &&
        variant.width == plan.width) {
      return pass == Pass::kForward ? forward : backward;
    }
  }
  throw std::invalid_argument("the model has no cycles for this kernel and width");
}

}  // namespace jaxlstm::cuda::model
