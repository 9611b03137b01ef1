# The library qhost_kernels: the CPU back end, and the CUDA one where the toolkit is installed.
file(GLOB cpu_sources CONFIGURE_DEPENDS kernels/cpu/*.c)
add_library(qhost_kernels STATIC ${cpu_sources})
target_link_libraries(qhost_kernels PUBLIC OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})

# No implicit fused multiply-add: a row's bits must not depend on which loop the compiler gave it.
set(cpu_options -O3 -ffp-contract=off -fno-math-errno -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(QHOST_CPU_ARCH x86-64-v3 CACHE STRING "The -march of the CPU back end")
  list(APPEND cpu_options -march=${QHOST_CPU_ARCH})
endif()
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "${cpu_options}")

if(QHOST_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
if(QHOST_CUDA AND CMAKE_CUDA_COMPILER AND cuda_sources)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  target_sources(qhost_kernels PRIVATE ${cuda_sources})
  set_target_properties(qhost_kernels PROPERTIES CUDA_STANDARD 17)
  target_compile_options(qhost_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;-lineinfo;-Xcompiler=-Wall>")
else()
  message(STATUS "Building without CUDA")
  target_sources(qhost_kernels PRIVATE kernels/no_cuda.c)
endif()
