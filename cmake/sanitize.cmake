# The build of tools/sanitize and tools/fuzz: Clang's ASan and UBSan, whose first finding ends the process, and
# tests/fuzz.
option(QHOST_SANITIZE "Build with ASan, UBSan and libFuzzer's targets" OFF)
if(NOT QHOST_SANITIZE)
  return()
endif()
if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang" OR QHOST_CUDA)
  message(FATAL_ERROR "QHOST_SANITIZE needs -DCMAKE_C_COMPILER=clang and -DQHOST_CUDA=OFF")
endif()

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
set(CMAKE_C_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
add_compile_options(${sanitizers} -Wno-pass-failed) # loops with checks in them can't be vectorized
add_link_options(${sanitizers})
set_source_files_properties(host/bind/modules.c PROPERTIES COMPILE_DEFINITIONS QHOST_SANITIZED)

add_library(sanitizer_options INTERFACE)
target_sources(sanitizer_options INTERFACE ${PROJECT_SOURCE_DIR}/tests/sanitizer_options.c)
link_libraries(sanitizer_options)
link_libraries(stdc++) # an emulator's core throws, and ASan looks for __cxa_throw only as it starts

# Coverage steers the fuzzers, and would only slow the rest.
file(GLOB parsers CONFIGURE_DEPENDS host/base/*.c host/bind/*.c host/io/*.c host/text/*.c host/adapter/peft*.c
     host/blocks/*.c host/model/declare.c host/model/rope.c host/model/shard.c host/model/spec.c host/weights/format.c
     host/weights/source.c)
set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
