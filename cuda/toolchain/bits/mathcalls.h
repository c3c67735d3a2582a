// Lets nvcc 12.9 and 13.0 compile on glibc 2.42 and later, whose rsqrt is noexcept where CUDA's is
// not. This hides glibc's C23 functions from CUDA files, which use none on the host.
//
// glibc includes this file once for each floating type, so it has no guard.
#pragma GCC system_header

#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
