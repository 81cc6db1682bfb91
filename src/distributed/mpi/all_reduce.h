// A deterministic all-reduce. MPI_Allreduce orders its terms by the array's size, which would make a
// request's logits depend on the rest of its batch. This one always adds in rank order.
#pragma once

#include <vector>

#include "distributed/mpi/communicator.h"

namespace sluice::mpi {

class AllReducer {
 public:
  explicit AllReducer(Communicator& communicator) : communicator_(communicator) {}

  // Every rank calls it with as many values. It allocates only for an array longer than any before.
  void sum(std::span<float> values);

 private:
  Communicator& communicator_;
  std::vector<float> terms_;  // [ranks, the values that this rank sums]
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

}  // namespace sluice::mpi
