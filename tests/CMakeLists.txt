# A test that exits with 77 was skipped, and has said why.

# tests/unit/NAME_test.c is a program.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/*_test.c)
foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE qhost_host)
  add_test(NAME unit/${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(unit/${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
foreach(simulated clock_gettime passes_run ngrams_test ngrams_learn ngrams_draft)
  target_link_options(speculation_test PRIVATE -Wl,--wrap=${simulated})
endforeach()
add_test(NAME unit/w4a4_test_gpu COMMAND w4a4_test --gpu WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(unit/w4a4_test_gpu PROPERTIES SKIP_RETURN_CODE 77)

# tests/lua/NAME_test.lua runs inside qhost, from the repository's root.
file(GLOB lua_tests CONFIGURE_DEPENDS lua/*_test.lua)
foreach(source IN LISTS lua_tests)
  get_filename_component(name ${source} NAME_WE)
  add_test(NAME lua/${name} COMMAND qhost ${source} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # A file that forgets t.finish() exits with 0 whatever failed.
  set_tests_properties(lua/${name} PROPERTIES SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "(^|\n)FAILED ")
endforeach()

# The benchmark still runs. Its times are not judged.
add_test(NAME bench/host COMMAND bench_host --device cpu tools/bench/host.lua sequences=16 tokens=8 turns=2
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# tests/ops holds each CUDA operation against the CPU reference.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ops/CMakeLists.txt)
  add_subdirectory(ops)
endif()

if(QHOST_SANITIZE)
  add_subdirectory(fuzz)
endif()

# tests/nccl has stand-ins for NCCL and NVML, and a rank that joins through them, for test_fabric.py.
add_library(nccl_stand_in SHARED nccl/libraries.c)
add_executable(nccl_rank nccl/rank.c)
target_link_libraries(nccl_rank PRIVATE qhost_host)
