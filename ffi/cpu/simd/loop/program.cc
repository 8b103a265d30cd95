#include "cpu/simd/loop/program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "core/types.h"

namespace jaxlstm::simd {
namespace {

// Every size and stride is below this, so that no sum of a few of their products overflows.
constexpr int64_t kLimit = int64_t{1} << 30;
constexpr int64_t kMostInt8Depth = 1 << 17;

struct Axis {
  int64_t size, stride;
};

class Checker {
 public:
  Checker(const Loop& loop, size_t index) : loop_(loop), index_(index) {}

  void Check() const {
    const Instruction& in = loop_.instructions[index_];
    Require(static_cast<size_t>(in.operation) < Operations().size(), "has no known operation");
    for (int64_t size : {in.outer, in.inner, in.depth}) {
      Require(size >= 1 && size < kLimit, "has a size that is out of range");
    }
    CheckOrder(in);
    Require(MemoryOf(in.to).storage != Storage::kArgument, "writes to an argument");
    const bool is_shared = MemoryOf(in.to).storage == Storage::kResult && loop_.rows > 1 &&
                           MemoryOf(in.to).row_stride == 0;
    Require(!is_shared || in.form() == Form::kSum, "writes every row to one place");
    in.form() >= Form::kProduct ? CheckProductOrSum(in) : CheckWithinRows(in);
  }

 private:
  void Require(bool holds, const char* fault) const {
    if (holds) return;
    throw std::invalid_argument("instruction " + std::to_string(index_) + " of a loop " + fault);
  }

  const Memory& MemoryOf(const Place& place) const {
    Require(static_cast<size_t>(place.memory) < loop_.memories.size(), "names no known memory");
    return loop_.memories[place.memory];
  }

  void Inside(const Place& place, std::initializer_list<Axis> axes, int bytes = 4) const {
    Require(MemoryOf(place).element_bytes == bytes, "has an operand of the wrong type");
    Require(place.offset >= 0 && place.offset < kLimit, "starts outside its memory");
    int64_t lowest = place.offset, highest = place.offset;
    for (const Axis& axis : axes) {
      Require(axis.stride > -kLimit && axis.stride < kLimit, "has a stride that is out of range");
      (axis.stride < 0 ? lowest : highest) += (axis.size - 1) * axis.stride;
    }
    Require(lowest >= 0 && highest < MemoryOf(place).width, "reaches outside its memory");
  }

  void CheckOrder(const Instruction& in) const {
    Require(in.phase >= Phase::kBeforeSteps && in.phase <= Phase::kSums, "has no known phase");
    Require((in.phase == Phase::kSums) == (in.form() == Form::kSum), "is in the wrong phase");
    if (index_ == 0) return;
    const Instruction& last = loop_.instructions[index_ - 1];
    const bool is_alike =
        in.phase == last.phase && (in.form() == Form::kProduct) == (last.form() == Form::kProduct);
    Require(in.phase >= last.phase && (in.stage != last.stage || is_alike), "is out of order");
  }

  void CheckWithinRows(const Instruction& in) const {
    const OperationInfo& info = InfoOf(in.operation);
    const auto lines = [&](const Place& place, int bytes, Axis entries = {1, 0}) {
      Inside(place, {{in.outer, place.outer_stride}, {in.inner, place.inner_stride}, entries},
             bytes);
    };
    lines(in.to, info.result_bytes);
    const Place* const sources[] = {&in.a, &in.b, &in.c, &in.d};
    for (int i = 0; i < info.sources; ++i) lines(*sources[i], info.source_bytes);
    if (info.form == Form::kLookUp) return lines(in.a, 4, {in.depth, in.stride});
    if (info.form == Form::kCopy) return;
    Require(info.form == Form::kReduceInner || in.to.inner_stride == 1, "has gaps in its result");
    for (int i = 0; i < info.sources; ++i) {
      const int64_t stride = sources[i]->inner_stride;
      Require(stride == 0 || stride == 1, "has gaps in a source");
    }
  }

  void CheckProductOrSum(const Instruction& in) const {
    const auto lines = [&](const Place& place, int64_t length) {
      Inside(place, {{in.outer, place.outer_stride}, {length, 1}});
      const Storage storage = MemoryOf(place).storage;
      const bool lasts = storage != Storage::kStep || in.phase == Phase::kEachStep;
      Require(storage != Storage::kTile && lasts, "has an operand that does not last");
    };
    const bool is_sum = in.form() == Form::kSum;
    lines(in.a, in.depth);
    lines(is_sum ? in.b : in.to, in.inner);
    const Place& matrix = is_sum ? in.to : in.b;
    if (in.operation == Operation::int8_product) {
      Require(in.depth <= kMostInt8Depth, "is too deep for its sums to fit 32 bits");
      Inside(
          matrix,
          {{RoundUp(in.depth, kQuad), RoundUp(in.inner, kStrip)}, {RoundUp(in.inner, kStrip), 1}},
          /*bytes=*/1);
      Inside(in.c, {{in.inner, 1}});
      CheckShared(in.c, Storage::kArgument);
    } else {
      Inside(matrix, {{in.depth, in.inner}, {in.inner, 1}});
    }
    CheckShared(matrix, is_sum ? Storage::kResult : Storage::kArgument);
    Require(in.operation != Operation::sum_of_rows || in.depth == 1, "has a sum of the wrong size");
  }

  void CheckShared(const Place& place, Storage storage) const {
    const Memory& memory = MemoryOf(place);
    Require(memory.storage == storage && memory.step_stride == 0 && memory.row_stride == 0,
            "has a matrix that the steps and rows do not share");
  }

  const Loop& loop_;
  const size_t index_;
};

void Require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("a loop's ") + rule);
}

Memory MemoryOf(const Loop& loop, const LoopBuffer& buffer) {
  const auto [steps, models, rows, width] = buffer.sizes;
  const auto fits = [](int64_t size, int64_t whole) { return size == whole || size == 1; };
  Require(fits(steps, loop.steps) && fits(models, loop.models) && fits(rows, loop.rows),
          "buffers must have its steps, models and rows, or share them");
  Require(buffer.storage == Storage::kArgument || models == loop.models,
          "results must have its models");
  const int64_t row = width * buffer.element_bytes, model = rows * row, step = models * model;
  return {buffer.storage,       width,
          buffer.element_bytes, static_cast<char*>(buffer.data),
          steps > 1 ? step : 0, models > 1 ? model : 0,
          rows > 1 ? row : 0,   steps * step};
}

}  // namespace

const std::vector<OperationInfo>& Operations() {
#define JAXLSTM_INFO(name, form, ...) {#name, Form::form, __VA_ARGS__},
  static const auto* const operations =
      new std::vector<OperationInfo>{JAXLSTM_LOOP_OPERATIONS(JAXLSTM_INFO)};
  return *operations;
}

Loop ReadLoop(Loop loop, const std::vector<LoopBuffer>& buffers, Numbers scratch,
              Numbers instructions) {
  for (const LoopBuffer& buffer : buffers) loop.memories.push_back(MemoryOf(loop, buffer));
  Require(scratch.size % 2 == 0, "scratch must be a list of pairs");
  for (size_t i = 0; i < scratch.size; i += 2) {
    const auto storage = static_cast<Storage>(scratch.data[i]);
    Require(storage >= Storage::kTile && storage < Storage::kArgument, "scratch has no known kind");
    loop.memories.push_back({storage, scratch.data[i + 1]});
  }
  for (const Memory& memory : loop.memories) {
    Require(memory.width >= 1 && memory.width < kLimit, "rows must have from 1 to 2^30 elements");
  }
  const size_t bytes = instructions.size * sizeof(int64_t);
  Require(bytes % sizeof(Instruction) == 0, "instructions must be whole");
  loop.instructions.resize(bytes / sizeof(Instruction));
  if (bytes > 0) std::memcpy(loop.instructions.data(), instructions.data, bytes);
  for (size_t index = 0; index < loop.instructions.size(); ++index) Checker(loop, index).Check();
  return loop;
}

}  // namespace jaxlstm::simd
