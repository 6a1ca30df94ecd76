// Programmatic dependent launch (PDL): a kernel starts while the previous one on its stream still runs.
// docs/architecture.md has the rules that every kernel follows.
#pragma once

namespace mirgemm {

__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace mirgemm
