# One program, fuzzer, runs each of targets/*.lua. Here each only replays its seeds; tools/fuzz runs them for long.
add_executable(fuzzer fuzzer.c)
target_link_libraries(fuzzer PRIVATE qhost_host)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

file(GLOB targets CONFIGURE_DEPENDS targets/*.lua)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  add_test(NAME fuzz/${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND fuzzer --target=${name} --folder=${folder} -runs=0 -detect_leaks=0 -artifact_prefix=${folder}/
                   ${folder}/seeds)
endforeach()
