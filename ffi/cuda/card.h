// What a launch has to know of a card.
#pragma once

#include <array>

namespace jaxlstm::cuda {

constexpr int kLargestCluster = 16;

struct Device {
  int capability;       // 90 for sm_90
  int multiprocessors;  // each is given one block at a time
  int shared_bytes;     // the most that a block may ask for
  int cluster_blocks;   // the largest cluster; 1 if there are none
  bool cooperative;     // whether a cooperative launch may be used
  // For each size of cluster, how many are on the card at once.
  std::array<int, kLargestCluster + 1> clusters{};
  // Why the driver would not count clusters of some size, which are then taken not to fit.
  const char* cluster_error = "";
};

// For a card that cannot be asked. A cluster stays within one part of the card, and the parts are
// of uneven sizes, so clusters reach only about 120 of an H100's 132 multiprocessors.
constexpr Device WithNominalClusters(Device device) {
  for (int size = 2; size <= device.cluster_blocks && size <= kLargestCluster; ++size) {
    device.clusters[size] = device.multiprocessors * 10 / 11 / size;
  }
  return device;
}

}  // namespace jaxlstm::cuda
