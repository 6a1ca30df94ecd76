// Reads and writes the shared memory of any block of the cluster, this one included.
//
// Use these, and never make a pointer to another block's memory. When one pointer may lead to either block, nvcc 13.5
// moves it to the cluster's address space and puts 0 for the start of shared memory, so it reads 1,024 bytes too low.
#pragma once

#include <cstdint>

namespace mirgemm {

// The address in block `rank` of what lies at `local` in this block.
__device__ inline uint32_t cluster_address(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(uint32_t(__cvta_generic_to_shared(local))), "r"(rank));
  return address;
}

__device__ inline void cluster_load(uint32_t address, float (&to)[4]) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
               : "r"(address)
               : "memory");
}

__device__ inline void cluster_store(uint32_t address, float4 from) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(from.x), "f"(from.y),
               "f"(from.z), "f"(from.w)
               : "memory");
}

}  // namespace mirgemm
