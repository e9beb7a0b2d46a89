// The stand-in's own interface, which device.py wraps.
#include <sstream>
#include <utility>

#include "device.h"

namespace {

std::string launch_log;  // a JSON object on each line
Kernel* latest_kernel;
int most_programs = -1;  // of each launch, or all

const char* returned(std::string text) {
  static std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

void run_and_log(Kernel& kernel, const Launch& launch, int device, void* stream) {
  if (most_programs == 0) return;
  Counts counts{};
  try {
    u32 stride = most_programs > 0 ? std::max(1u, launch.programs / most_programs) : 1;
    counts = run_kernel(kernel, launch, stride);
    if (counts.races) throw Fault(Fault::illegal_address, "a race in " + counts.first_race);
  } catch (const Fault& fault) {
    fprintf(stderr, "stand-in GPU: %s: %s\n", kernel.name.c_str(), fault.what());
    kernel_error = cudaError_t(fault.code);
  }
  latest_kernel = &kernel;
  const std::pair<const char*, u64> fields[] = {
      {"device", device},
      {"stream", u64(stream)},
      {"programs", launch.programs},
      {"warps", launch.threads / LANES},
      {"shared_bytes", launch.shared_bytes},
      {"programs_run", counts.programs_run},
      {"instructions", counts.instructions},
      {"longest_warp", counts.longest_warp},
      {"barriers", counts.barriers},
      {"shuffles", counts.shuffles},
      {"matrix_instructions", counts.matrix_instructions},
      {"shared_waves", counts.shared_waves},
      {"loaded_bytes", counts.loaded_bytes},
      {"loaded_sectors", counts.loaded_sectors},
      {"stored_bytes", counts.stored_bytes},
      {"stored_sectors", counts.stored_sectors},
  };
  std::ostringstream line;
  line << "{\"name\": \"" << kernel.name << '"';
  for (auto [name, value] : fields) line << ", \"" << name << "\": " << value;
  launch_log += line.str() + "}\n";
}

extern "C" {

const char* standin_take_log() { return returned(std::exchange(launch_log, "")); }

const char* standin_profile() {
  std::string lines;
  if (latest_kernel)
    for (auto& each : latest_kernel->code)
      lines += std::to_string(each.executions) + " " + each.text + "\n";
  return returned(lines);
}

void standin_sample(int programs) { most_programs = programs; }

u64 standin_synchronisations() { return synchronisations; }

int standin_take_error() {
  last_error = cudaSuccess;
  return std::exchange(kernel_error, cudaSuccess);
}

int standin_enqueue(void* stream, void (*work)()) { return enqueue(stream, work); }
}
