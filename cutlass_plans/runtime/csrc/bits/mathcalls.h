// Stands in front of glibc's header of this name. From 2.42 on it declares C23's rsqrt as noexcept, which clashes with
// the declaration in CUDA 13.0 and 13.1. No kernel calls a C23 function on the host, so they are all left out.
// glibc includes this file once for each floating-point type, so it has no guard.
#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
