#include "cpu/simd/loop/runner.h"

#include <algorithm>

namespace jaxlstm::simd {

using Split = LoopPlan::Split;

void RunLoop(const Kernels& kernels, const ThreadPool& pool, const Loop& loop) {
  const LoopPlan plan = PlanLoop(kernels.gemm, loop, pool.threads, /*is_stream=*/false);
  const auto run = [&](Team& team, Range models) {
    LoopMatrices matrices(kernels, loop, plan);
    LoopRunner runner(kernels, loop, plan);
    for (int64_t model = models.begin; model < models.end; ++model) {
      matrices.Pack(loop, model, team);
      runner.Run(model, matrices, team);
    }
  };
  Team team(pool, plan.threads);
  std::vector<Output> sequences;
  for (const Memory& memory : loop.memories) {
    if (memory.storage != Storage::kResult || memory.step_stride == 0) continue;
    sequences.push_back({memory.data, memory.bytes});
  }
  TouchHugePages(sequences, team);
  if (plan.split != Split::kModels) return run(team, {0, loop.models});
  team.Run([&](int thread) {
    Team alone;
    run(alone, Part(loop.models, team.size(), thread));
  });
}

LoopRunner::LoopRunner(const Kernels& kernels, const Loop& loop, const LoopPlan& plan)
    : kernels_(kernels), loop_(loop), plan_(plan) {
  int64_t most_lines = 0;
  for (size_t i = 0; i < loop.instructions.size(); ++i) {
    const Instruction& in = loop.instructions[i];
    const bool is_product = in.form() == Form::kProduct;
    if (i == 0 || in.stage != loop.instructions[i - 1].stage) {
      stages_.push_back({in.phase, is_product, i, i});
    }
    ++stages_.back().last;
    if (is_product) most_lines = std::max(most_lines, in.outer);
  }
  most_lines *= plan.chunk_steps * plan.group_rows();
  for (int i = 0; i < plan.groups(); ++i) {
    scratch_.emplace_back(loop, plan.group_rows(), plan.chunk_steps);
  }
  for (int i = 0; i < plan.team_size(); ++i) {
    workspaces_.emplace_back(loop, plan.tile_rows, most_lines);
  }
}

void LoopRunner::Run(int64_t model, const LoopMatrices& matrices, Team& team) {
  sums_.clear();
  for (size_t i = 0; i < loop_.instructions.size(); ++i) {
    if (loop_.instructions[i].phase != Phase::kSums) continue;
    const int64_t tokens = plan_.block_rows * plan_.chunk_steps;
    i += sums_.emplace_back(kernels_.gemm, loop_, i, model, tokens, team.size()).size() - 1;
  }
  for (int64_t row = 0; row < loop_.rows; row += plan_.block_rows) {
    for (int64_t step = 0; step < loop_.steps; step += plan_.chunk_steps) {
      const Chunk chunk{model,
                        {row, std::min(row + plan_.block_rows, loop_.rows)},
                        {step, std::min(step + plan_.chunk_steps, loop_.steps)},
                        matrices};
      plan_.split == Split::kColumns ? ByColumn(chunk, team) : ByRow(chunk, team);
      AddToSums(chunk, team);
    }
  }
  ++runs_;
}

void LoopRunner::ByRow(const Chunk& whole, Team& team) {
  team.Run([&](int thread) {
    const Range part = Part(whole.rows.size(), team.size(), thread);
    if (part.size() == 0) return;
    const Range rows{whole.rows.begin + part.begin, whole.rows.begin + part.end};
    const Chunk chunk{whole.model, rows, whole.steps, whole.matrices};
    const int64_t steps = chunk.steps.size();
    Workspace& workspace = workspaces_[thread];
    workspace.Bind(scratch_[thread], chunk.model, rows.begin, chunk.steps.begin);
    ForEachStage(steps, [&](const Stage& stage, Range some) {
      RunStage(workspace, chunk, stage, some, {0, 1});
    });
    for (SumGroup& sum : sums_) sum.List(workspace, steps, rows.size(), part.begin * steps);
  });
}

void LoopRunner::ByColumn(const Chunk& chunk, Team& team) {
  const auto run = [&](const Stage& stage, Range steps, Member member) {
    Workspace& workspace = workspaces_[member.index];
    workspace.Bind(scratch_[0], chunk.model, chunk.rows.begin, chunk.steps.begin);
    RunStage(workspace, chunk, stage, steps, member);
  };
  ForEachStage(chunk.steps.size(), [&](const Stage& stage, Range steps) {
    if (chunk.rows.size() == 1 && !stage.has_products) {  // which is nothing to meet for
      return run(stage, steps, {0, 1});
    }
    team.Run([&](int thread) { run(stage, steps, {thread, team.size()}); });
  });
  workspaces_[0].Bind(scratch_[0], chunk.model, chunk.rows.begin, chunk.steps.begin);
  for (SumGroup& sum : sums_) sum.List(workspaces_[0], chunk.steps.size(), chunk.rows.size(), 0);
}

// Calls run(stage, steps) in the order of a chunk's phases.
template <class Function>
void LoopRunner::ForEachStage(int64_t steps, Function run) const {
  const auto run_phase = [&](Phase phase, Range some) {
    for (const Stage& stage : stages_) {
      if (stage.phase == phase) run(stage, some);
    }
  };
  run_phase(Phase::kBeforeSteps, {0, steps});
  for (int64_t step = 0; step < steps; ++step) run_phase(Phase::kEachStep, {step, step + 1});
  run_phase(Phase::kAfterSteps, {0, steps});
}

void LoopRunner::RunStage(Workspace& workspace, const Chunk& chunk, const Stage& stage, Range steps,
                          Member member) const {
  const BoundInstruction* const program = workspace.instructions();
  const int64_t rows = chunk.rows.size();
  if (stage.has_products) {
    for (size_t i = stage.first; i < stage.last; ++i) {
      const BoundInstruction& in = program[i];
      ListLines(in.a, steps, rows, in.outer, workspace.lines.data());
      ListLines(in.to, steps, rows, in.outer, workspace.results.data());
      chunk.matrices.Multiply(i, workspace.lines.data(), workspace.results.data(),
                              steps.size() * rows * in.outer, member.count, member.index,
                              runs_ + steps.begin);
    }
    return;
  }
  const Range part = Part(rows, member.count, member.index);
  for (int64_t step = steps.begin; step < steps.end; ++step) {
    for (int64_t row = part.begin; row < part.end; row += plan_.tile_rows) {
      const RowTile tile{step, row, std::min(plan_.tile_rows, part.end - row)};
      kernels_.loop.run(program + stage.first, program + stage.last, tile);
    }
  }
}

// All the threads form each sum together, so none needs a copy of a weight's gradient.
void LoopRunner::AddToSums(const Chunk& chunk, Team& team) {
  if (sums_.empty()) return;
  const int64_t tokens = chunk.rows.size() * chunk.steps.size();
  const bool accumulate = chunk.rows.begin > 0 || chunk.steps.begin > 0;
  team.Run([&](int thread) {
    for (SumGroup& sum : sums_) sum.Gather(tokens, thread);
  });
  team.Run([&](int thread) {
    for (SumGroup& sum : sums_) sum.Add(tokens, accumulate, thread);
  });
}

}  // namespace jaxlstm::simd
