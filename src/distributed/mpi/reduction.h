// Sums arrays over all ranks. MPI's own sum orders its terms by the array's size, which would make a
// request's logits depend on its batch mates. This one always adds in the order of the ranks.
#pragma once

#include <vector>

#include "distributed/mpi/link.h"

namespace sluice::mpi {

class Reduction {
 public:
  explicit Reduction(Communicator& link) : link_(link) {}

  // Every rank calls it with as many values. It allocates only for an array longer than any before.
  void sum(std::span<float> values);

 private:
  Communicator& link_;
  std::vector<float> terms_;  // [ranks, the values that this rank sums]
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

}  // namespace sluice::mpi
