// Runs a loop's program for all its steps and rows.
#pragma once

#include <deque>
#include <vector>

#include "cpu/simd/loop/matrices.h"
#include "cpu/simd/loop/sum_group.h"
#include "cpu/simd/loop/workspace.h"

namespace jaxlstm::simd {

// Runs every model. The loop's carries are results, and must hold their first values.
void RunLoop(const Kernels& kernels, const ThreadPool& pool, const Loop& loop);

// The scratch with which a team runs one model after another. Its arguments must outlive it.
class LoopRunner {
 public:
  LoopRunner(const Kernels& kernels, const Loop& loop, const LoopPlan& plan);

  // The team has the plan's size. Unless the loop has sums, this allocates nothing.
  void Run(int64_t model, const LoopMatrices& matrices, Team& team);

 private:
  // A run of instructions.
  struct Stage {
    Phase phase;
    bool has_products;
    size_t first, last;
  };

  // Some rows of one model, in some steps.
  struct Chunk {
    int64_t model;
    Range rows, steps;
    const LoopMatrices& matrices;
  };

  // Which of the threads that share some rows this one is.
  struct Member {
    int index, count;
  };

  void ByRow(const Chunk& chunk, Team& team);
  void ByColumn(const Chunk& chunk, Team& team);
  template <class Function>
  void ForEachStage(int64_t steps, Function run) const;
  void RunStage(Workspace& workspace, const Chunk& chunk, const Stage& stage, Range steps,
                Member member) const;
  void AddToSums(const Chunk& chunk, Team& team);

  const Kernels& kernels_;
  const Loop& loop_;
  const LoopPlan& plan_;
  std::vector<Stage> stages_;
  std::deque<LoopScratch> scratch_;  // for each group of threads that share their rows
  std::deque<Workspace> workspaces_;
  std::deque<SumGroup> sums_;
  int64_t runs_ = 0;
};

}  // namespace jaxlstm::simd
