#include "cpu/simd/loop/workspace.h"

#include <utility>

#include "core/types.h"

namespace jaxlstm::simd {
namespace {

constexpr int64_t kLineFloats = 16;

// Lets a tile of narrow rows, such as a norm's means, fill whole vectors.
void FlattenIfDense(BoundInstruction& in) {
  const OperationInfo& info = InfoOf(in.operation);
  Operand* const operands[] = {&in.to, &in.a, &in.b, &in.c, &in.d};
  in.is_flat = info.form <= Form::kCopy && in.outer == 1;
  for (int i = 0; i <= info.sources && in.is_flat; ++i) {
    const Operand& x = *operands[i];
    const int64_t bytes = i == 0 ? info.result_bytes : info.source_bytes;
    in.is_flat = in.inner > 1 ? x.row_stride == in.inner * x.inner_stride
                              : x.row_stride == bytes || (x.row_stride == 0 && i > 0);
  }
  if (!in.is_flat || in.inner > 1) return;
  for (Operand* operand : operands) operand->inner_stride = operand->row_stride;
}

}  // namespace

LoopScratch::LoopScratch(const Loop& loop, int64_t rows, int64_t steps)
    : is_for_tiles_(steps == 0), data_(LayOut(loop, rows, steps)) {}

int64_t LoopScratch::LayOut(const Loop& loop, int64_t rows, int64_t steps) {
  int64_t size = 0;
  for (const Memory& memory : loop.memories) {
    // Rows that lie a large power of two apart would compete for the same few sets of the cache.
    const bool is_padded = !is_for_tiles_ && memory.width % 128 == 0;
    const int64_t row_stride = memory.width + is_padded * kLineFloats;
    const bool has_steps = memory.storage == Storage::kChunk;
    regions_.push_back({size, has_steps * rows * row_stride, row_stride});
    if (is_for_tiles_ ? memory.storage == Storage::kTile
                      : has_steps || memory.storage == Storage::kStep) {
      size += RoundUp((has_steps ? steps : 1) * rows * row_stride, kLineFloats);
    }
  }
  return size;
}

Operand LoopScratch::operator[](size_t memory) const {
  const Region& region = regions_[memory];
  constexpr int64_t kBytes = sizeof(float);
  const int64_t row_stride = region.row_stride * kBytes;
  return {reinterpret_cast<char*>(data_.data() + region.offset),
          region.step_stride * kBytes,
          is_for_tiles_ ? 0 : row_stride,
          row_stride,
          0,
          0};
}

Workspace::Workspace(const Loop& loop, int64_t tile_rows, int64_t most_lines)
    : lines(most_lines),
      results(most_lines),
      loop_(loop),
      tiles_(loop, tile_rows, /*steps=*/0),
      memories_(loop.memories.size()),
      instructions_(loop.instructions.size()) {}

void Workspace::Bind(const LoopScratch& scratch, int64_t model, int64_t first_row,
                     int64_t first_step) {
  const std::array<int64_t, 3> where{model, first_row, first_step};
  if (std::exchange(bound_to_, where) == where) return;
  const int64_t time = loop_.reverse ? loop_.steps - 1 - first_step : first_step;
  for (size_t i = 0; i < memories_.size(); ++i) {
    const Memory& memory = loop_.memories[i];
    if (memory.storage < Storage::kArgument) {
      memories_[i] = memory.storage == Storage::kTile ? tiles_[i] : scratch[i];
      continue;
    }
    char* const start = memory.data + time * memory.step_stride + model * memory.model_stride +
                        first_row * memory.row_stride;
    const int64_t step_stride = loop_.reverse ? -memory.step_stride : memory.step_stride;
    memories_[i] = {start, step_stride, memory.row_stride, memory.row_stride, 0, 0};
  }

  const auto bind = [&](const Place& place) {
    const int64_t bytes = loop_.memories[place.memory].element_bytes;
    Operand operand = memories_[place.memory];
    operand.data += place.offset * bytes;
    operand.outer_stride = place.outer_stride * bytes;
    operand.inner_stride = place.inner_stride * bytes;
    return operand;
  };
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const Instruction& in = loop_.instructions[i];
    const int sources = InfoOf(in.operation).sources;
    const int64_t stride = in.operation == Operation::look_up ? in.stride * sizeof(float) : 0;
    instructions_[i] = {in.operation,
                        /*is_flat=*/false,
                        in.outer,
                        in.inner,
                        in.depth,
                        stride,
                        bind(in.to),
                        bind(in.a),
                        sources > 1 ? bind(in.b) : Operand{},
                        sources > 2 ? bind(in.c) : Operand{},
                        sources > 3 ? bind(in.d) : Operand{}};
    FlattenIfDense(instructions_[i]);
  }
}

}  // namespace jaxlstm::simd
