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
if(QHOST_CUDA AND CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
  if(nvcc_release AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.5)
    set(with_cuda ON)
  else()
    message(STATUS "${CMAKE_CUDA_COMPILER} is not nvcc 12.5 or later, which the Hopper kernels need")
  endif()
endif()

if(with_cuda)
  # The binary starts without any CUDA library: the runtime is static, and the rest is opened on demand.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
  target_sources(qhost_kernels PRIVATE ${cuda_sources})
  set_target_properties(qhost_kernels PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF)
  target_compile_options(qhost_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--extended-lambda;-lineinfo;-Xcompiler=-Wall>")
  find_package(CUDAToolkit REQUIRED)
  set_source_files_properties(kernels/cuda/cublas.cu PROPERTIES
    COMPILE_DEFINITIONS QHOST_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")

  # tools/bench/products.py loads this.
  set_target_properties(qhost_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
  add_library(bench_products MODULE tools/bench/products.c)
  target_link_libraries(bench_products PRIVATE qhost_kernels)
  add_executable(bench_attention tools/bench/attention.c)
  target_link_libraries(bench_attention PRIVATE qhost_kernels)
else()
  message(STATUS "Building without CUDA")
  target_sources(qhost_kernels PRIVATE kernels/no_cuda.c)
endif()
