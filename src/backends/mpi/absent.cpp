// For a build that found no Open MPI.
#include <stdexcept>

#include "backends/mpi/link.h"

namespace sluice::mpi {

std::unique_ptr<Link> open_mpi_link(const LossHandler& /*on_loss*/) {
  throw std::runtime_error("this build cannot run under mpirun; build it with `make MPI=1`");
}

}  // namespace sluice::mpi
