// One rung on a GPU. NVRTC compiles this for each shape, which `cuda.py` gives as macros.
#include JAXMAP_HEADER

using namespace JAXMAP_BUILD;

// A team's scratch memory is in `scratch`, or in shared memory if that is null.
extern "C" __global__ void __launch_bounds__(JAXMAP_THREADS)
    run_rung(const __grid_constant__ Job job, char* scratch, Index scratch_bytes) {
  extern __shared__ __align__(64) char shared_scratch[];
  const int block_teams = JAXMAP_THREADS / JAXMAP_TEAM;
  const int in_block = threadIdx.x / JAXMAP_TEAM;
  const Index own = Index(blockIdx.x) * block_teams + in_block,
              teams = Index(gridDim.x) * block_teams;
  Arena arena{
      JAXMAP_SHARED ? shared_scratch + in_block * scratch_bytes : scratch + own * scratch_bytes,
      JAXMAP_TEAM};
  Known shape = job.shape;
  JAXMAP_RUNG<JAXMAP_INPUT, JAXMAP_REAL> rung(shape, arena);
  const Index grain = job.batch.grain, datasets = job.batch.datasets;
  for (Index first = own * grain; first < datasets; first += teams * grain)
    rung.run(job, first, lesser(first + grain, datasets), JAXMAP_FIRST && !shape.resumes);
}
