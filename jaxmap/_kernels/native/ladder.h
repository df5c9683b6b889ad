// One thread's rungs of one kernel on a CPU, from the builds of `cpu.cc` that suit the processor.
//
// No function here is inline, or the linker might keep a copy built for another processor.
#pragma once
#include <vector>

#include "cpu.h"

namespace jaxmap {

enum InstructionSet { kBaseline, kAvx2, kAvx512 };
InstructionSet best_instruction_set();

// The scratch memory that the solver in this row of the table takes, on hardware with this many
// lanes. `arithmetic` counts from 0, for floats. Returns −1 if memory ran out.
Index scratch_bytes(const Shape& shape, int solver, int arithmetic, int lanes);

class Ladder {
 public:
  explicit Ladder(const Shape& shape);
  Ladder(const Ladder&) = delete;
  ~Ladder();

  // Tries each rung in turn on datasets `first` up to `last`, until none of them is unfinished.
  // Returns false if memory ran out.
  bool run(const Job& job, Index first, Index last);

 private:
  struct Rung {
    const Entry* entry;
    char* memory;  // taken when a dataset first reaches the rung
  };

  const Shape shape_;
  std::vector<Rung> rungs_;
};

}  // namespace jaxmap
