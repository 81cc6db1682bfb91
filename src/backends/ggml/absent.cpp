// The backend of a build that found no ggml.
#include "backends/ggml/backend.h"

namespace sluice::ggml {
namespace {

[[noreturn]] void refuse() { throw Missing("this build of sluice was made without ggml"); }

}  // namespace

std::string version() { refuse(); }
std::vector<DeviceInfo> devices() { refuse(); }
Footprint footprint(const Graph&, const Limits&, const Options&) { refuse(); }
std::unique_ptr<ModelRunner> compile(const Graph&, const Limits&, const Options&) { refuse(); }

}  // namespace sluice::ggml
