// Linked into every program of a sanitized build.
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>

// qhost never exits with 86. An allocation keeps only its direct caller, so a suppression can't hide one of
// ours that a library's callback made. ASAN_OPTIONS=malloc_context_size=30 shows the rest of a report's
// stacks.
const char *__asan_default_options(void) {
    return "exitcode=86:malloc_context_size=2:print_suppressions=0:allocator_may_return_null=1";
}

// What other libraries allocate and never free.
const char *__lsan_default_suppressions(void) {
    return "leak:<unknown module>\n" // an emulator's core or an OpenMPI plug-in, unloaded since
           "leak:libstdc++.so\n"     // the core again: nothing of ours is C++ in this build
           "leak:libtinfo.so\n"
           "leak:wcsdup\n"; // libedit's copy of a function's name
}
