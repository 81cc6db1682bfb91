// For a build that found no Open MPI.
#include <stdexcept>

#include "distributed/mpi/communicator.h"

namespace sluice::mpi {

std::unique_ptr<Communicator> open_mpi_communicator(const LossHandler& /*on_loss*/) {
  throw std::runtime_error("this build cannot run under mpirun; build it with `make MPI=1`");
}

}  // namespace sluice::mpi
