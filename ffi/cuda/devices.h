// What the CUDA runtime says of this machine's cards.
#pragma once

#include <string>
#include <vector>

#include "cuda/card.h"

namespace jaxlstm::cuda {

struct Cards {
  std::vector<Device> devices;
  std::string error;            // why there are none
  bool driver_too_old = false;  // there is a driver, but not one that can run this build
};

// Creates no context, and so takes no memory on any card.
Cards FindCards();

// The card of the calling thread's context, with its limits checked against the kernels' needs.
// Throws std::runtime_error if CUDA fails, as it does when the build has no code that the card and
// its driver can run, and std::bad_alloc if the card is out of memory.
Device CurrentDevice();

// What CurrentDevice will say on that card. It creates the card's context if there is none yet.
Device MeasureCard(int ordinal);

}  // namespace jaxlstm::cuda
