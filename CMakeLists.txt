cmake_minimum_required(VERSION 3.22)
project(qhost VERSION 0.1.0 LANGUAGES C)

option(QHOST_CUDA "Build the CUDA back end if the toolkit is installed" ON)
option(QHOST_TESTS "Build the tests" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE QHOST_VERSION="${PROJECT_VERSION}")
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(GIF 5.1 REQUIRED)
find_path(LIBRETRO_HEADERS libretro-common/libretro.h REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET
  luajit libcjson libcurl libmicrohttpd libcrypto libpcre2-8 libedit libutf8proc zlib)

include(cmake/sanitize.cmake)
include(cmake/kernels.cmake)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS host/*.c)
list(FILTER host_sources EXCLUDE REGEX "/host/cli/[^/]*$")
file(GLOB cli_sources CONFIGURE_DEPENDS host/cli/*.c)
file(GLOB_RECURSE module_sources CONFIGURE_DEPENDS lua/qhost/*.lua python/qhost/*.py host/bind/*_module.c)

add_custom_command(
  OUTPUT modules.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=modules.c
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_modules.cmake
  DEPENDS ${module_sources} cmake/embed_modules.cmake
  VERBATIM)

add_library(qhost_host STATIC ${host_sources} ${PROJECT_BINARY_DIR}/modules.c)
target_link_libraries(qhost_host PUBLIC qhost_kernels PkgConfig::LIBRARIES GIF::GIF ${CMAKE_DL_LIBS})
target_include_directories(qhost_host SYSTEM PRIVATE ${LIBRETRO_HEADERS})

# Their loops run over every token of a step or every weight, and -O2 leaves them scalar. No value changes.
set_source_files_properties(host/train/route.c host/bind/array_module.c host/bind/routes_module.c
                            host/adapter/merge.c host/weights/format.c
                            PROPERTIES COMPILE_OPTIONS "${cpu_options};-fno-trapping-math")

add_executable(qhost ${cli_sources})
# host/cli/threads.c says why OpenMP's runtime is static.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.a
                OUTPUT_VARIABLE static_openmp OUTPUT_STRIP_TRAILING_WHITESPACE)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND EXISTS "${static_openmp}")
  target_link_libraries(qhost PRIVATE -Wl,--whole-archive ${static_openmp} -Wl,--no-whole-archive)
endif()
target_link_libraries(qhost PRIVATE qhost_host)

# qhost over a device that computes nothing, for tools/bench/host.lua.
add_executable(bench_host ${cli_sources} tools/bench/idle_device.c)
target_link_libraries(bench_host PRIVATE qhost_host -Wl,--wrap=cpu_backend_open,--wrap=mpi_collectives
                      -Wl,--export-dynamic-symbol=collective_seconds,--export-dynamic-symbol=transfer_seconds)

include(cmake/package.cmake)

if(QHOST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
