# The library qhost_kernels: the CPU back end, and the CUDA one where the toolkit is installed.
file(GLOB cpu_sources CONFIGURE_DEPENDS kernels/cpu/*.c)
add_library(qhost_kernels STATIC ${cpu_sources} kernels/attention.c kernels/chain.c)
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
    message(STATUS "${CMAKE_CUDA_COMPILER} is not nvcc 12.5 or later, which the CUDA code needs")
  endif()
endif()

if(with_cuda)
  # The binary starts without any CUDA library: the runtime is static, and the rest is opened on demand.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  include(cmake/cuda_targets.cmake)
  choose_cuda_targets(cuda_targets)

  function(compile_cuda library) # then nvcc's -gencode options
    set(options --extended-lambda -lineinfo -Xcompiler=-Wall ${ARGN})
    set_target_properties(${library} PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF)
    target_compile_options(${library} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  endfunction()

  # The portable path is compiled once, to sm_80's PTX, and that is assembled for each target. So Hopper tests the
  # very PTX that the other cards run. The binary keeps it too, for the driver to assemble on any other card.
  list(TRANSFORM cuda_targets REPLACE "([0-9]+)a?" "-gencode=arch=compute_80,code=sm_\\1" OUTPUT_VARIABLE codes)
  list(APPEND codes -gencode=arch=compute_80,code=compute_80)
  file(GLOB portable_sources CONFIGURE_DEPENDS kernels/cuda/portable/*.cu kernels/cuda/both/*.cu)
  add_library(qhost_portable OBJECT ${portable_sources})
  compile_cuda(qhost_portable ${codes})
  set_target_properties(qhost_portable PROPERTIES POSITION_INDEPENDENT_CODE ON)

  # The kernels that both paths share get Hopper's own PTX as well, which lets them start early (launch.cuh).
  list(TRANSFORM codes REPLACE "compute_80,code=sm_90" "compute_90,code=sm_90")
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
  list(FILTER cuda_sources EXCLUDE REGEX "/kernels/cuda/(hopper|portable|both)/")
  target_sources(qhost_kernels PRIVATE ${cuda_sources} $<TARGET_OBJECTS:qhost_portable>)
  compile_cuda(qhost_kernels ${codes})

  list(JOIN cuda_targets " sm_" target_names)
  set(path_definitions QHOST_CUDA_TARGETS="sm_${target_names}")
  if("90a" IN_LIST cuda_targets)
    file(GLOB hopper_sources CONFIGURE_DEPENDS kernels/cuda/hopper/*.cu kernels/cuda/both/*.cu)
    add_library(qhost_hopper OBJECT ${hopper_sources})
    compile_cuda(qhost_hopper -gencode=arch=compute_90a,code=sm_90a)
    target_compile_definitions(qhost_hopper PRIVATE QHOST_FOR_HOPPER)
    set_target_properties(qhost_hopper PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_sources(qhost_kernels PRIVATE $<TARGET_OBJECTS:qhost_hopper>)
    list(APPEND path_definitions QHOST_HAS_HOPPER)
  endif()
  set_source_files_properties(kernels/cuda/path.cu kernels/cuda/facts.cu PROPERTIES COMPILE_DEFINITIONS "${path_definitions}")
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
