// What the emulated instructions need of the scheduler.
#pragma once

namespace jaxlstm::cuda {

// Leaves `data` for the warp and waits for all 32 lanes. The last to come runs `together` on
// everyone's data, by lane.
void MeetWarp(void* data, void (*together)(void* const (&lanes)[32]));

}  // namespace jaxlstm::cuda
