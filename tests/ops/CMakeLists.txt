# One program: ops_test [--cpu] [FILTER ...]
file(GLOB ops_sources CONFIGURE_DEPENDS *.c)
add_executable(ops_test ${ops_sources})
target_link_libraries(ops_test PRIVATE qhost_kernels)
add_test(NAME ops/twins COMMAND ops_test)
add_test(NAME ops/portable_twins COMMAND ops_test)
set_tests_properties(ops/twins ops/portable_twins PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(ops/portable_twins PROPERTIES ENVIRONMENT QHOST_KERNELS=portable)
