#include <future>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/devices.h"
#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {
namespace {

// Takes a whole multiprocessor, as our largest blocks do. It is asked about, and never launched.
__global__ void __launch_bounds__(kThreads) WholeMultiprocessor() {}

Device Describe(int ordinal) {
  const auto get = [ordinal](cudaDeviceAttr attribute) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, attribute, ordinal));
    return value;
  };
  return WithNominalClusters(
      {10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor),
       get(cudaDevAttrMultiProcessorCount), get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
       get(cudaDevAttrClusterLaunch) ? kLargestCluster : 1,
       get(cudaDevAttrCooperativeLaunch) != 0});
}

// Finds how many clusters of this size fit on the card at once.
void CountClusters(Device& device, unsigned size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {size, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = size;
  config.blockDim = kThreads;
  config.dynamicSmemBytes = device.shared_bytes;
  config.attrs = &attribute;
  config.numAttrs = 1;
  int count = 0;
  const cudaError_t error = cudaOccupancyMaxActiveClusters(&count, WholeMultiprocessor, &config);
  // A lack of memory passes, so it must not be remembered as a limit of the card.
  if (error == cudaErrorMemoryAllocation) Check(error);
  // A driver that refuses one size must not cost the kernels that have no use for it.
  if (error != cudaSuccess) device.cluster_error = cudaGetErrorString(error);
  device.clusters[size] = error == cudaSuccess ? count : 0;
}

// A partitioned card holds smaller clusters than its architecture allows.
Device WithOccupancy(Device device) {
  Check(cudaFuncSetAttribute(WholeMultiprocessor, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes));
  int resident = 0;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, WholeMultiprocessor, kThreads,
                                                      device.shared_bytes));
  device.cooperative = device.cooperative && resident >= 1;
  // A build for sm_80 alone runs on newer cards from its PTX, which has no clusters.
  cudaFuncAttributes built{};
  Check(cudaFuncGetAttributes(&built, WholeMultiprocessor));
  if (built.ptxVersion < 90) device.cluster_blocks = 1;
  if (device.cluster_blocks > 1) {
    Check(cudaFuncSetAttribute(WholeMultiprocessor, cudaFuncAttributeNonPortableClusterSizeAllowed,
                               1));
  }
  device.clusters = {};
  for (int size = 2, largest = std::exchange(device.cluster_blocks, 1); size <= largest; ++size) {
    CountClusters(device, size);
    if (device.clusters[size] > 0) device.cluster_blocks = size;
  }
  return device;
}

}  // namespace

Cards FindCards() {
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return {{}, "there is no NVIDIA driver"};
  }
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return {{}, cudaGetErrorString(error), error == cudaErrorInsufficientDriver};
  }
  Cards cards;
  for (int ordinal = 0; ordinal < count; ++ordinal) cards.devices.push_back(Describe(ordinal));
  return cards;
}

Device CurrentDevice() {
  int ordinal = 0;
  Check(cudaGetDevice(&ordinal));
  static auto& known = *new std::map<int, Device>;  // outlives XLA's threads
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!known.count(ordinal)) known[ordinal] = WithOccupancy(Describe(ordinal));
  return known[ordinal];
}

Device MeasureCard(int ordinal) {
  // On a thread of its own, so that the caller's current context stays as it is.
  const auto measure = [ordinal] {
    Check(cudaSetDevice(ordinal));
    return CurrentDevice();
  };
  return std::async(std::launch::async, measure).get();
}

}  // namespace jaxlstm::cuda
