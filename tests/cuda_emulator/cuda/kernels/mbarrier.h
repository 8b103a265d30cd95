// Stands in for ffi/cuda/kernels/mbarrier.h.
#pragma once

#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

using ClusterAddress = uint32_t;

void InitMbarrier(uint64_t* mbarrier);
void ExpectBytes(uint64_t* mbarrier, uint32_t bytes);
bool PhaseHasEnded(uint64_t* mbarrier, uint32_t parity);
ClusterAddress AddressInBlock(const void* shared, int rank);
void StoreAsync(ClusterAddress to, const uint32_t (&words)[4], ClusterAddress mbarrier);

}  // namespace jaxlstm::cuda
