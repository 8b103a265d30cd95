// A recurrent layer on our own CPU kernels.
#pragma once

#include <vector>

#include "core/recurrence.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// Both run any number of independent calls of one shape. The same inputs give the same bits for a
// given instruction set and size of pool. They throw std::bad_alloc if scratch memory runs out.
void RunRecurrence(const Kernels& kernels, const ThreadPool& pool, const RecurrenceShape& shape,
                   const std::vector<RecurrenceForward>& calls);
void RunRecurrence(const Kernels& kernels, const ThreadPool& pool, const RecurrenceShape& shape,
                   const std::vector<RecurrenceBackward>& calls);

}  // namespace jaxlstm::simd
