// Linked into every program of a sanitized build.
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>

// qhost never exits with 86. An allocation keeps only its direct caller, so a suppression can't hide one of
// ours that a library's callback made. ASAN_OPTIONS=malloc_context_size=30 shows the rest of a report's
// stacks.
const char *__asan_default_options(void) {
    return "exitcode=86:malloc_context_size=2:print_suppressions=0:allocator_may_return_null=1:"
           "intercept_tls_get_addr=0"; // or the leak check crashes on the thread-local storage of NCCL
}

// What other libraries allocate and never free.
const char *__lsan_default_suppressions(void) {
    // OpenMPI, its plug-ins and its libraries.
    return "leak:libmpi.so\nleak:libopen-pal.so\nleak:libopen-rte.so\nleak:/mca_\nleak:libpmix.so\n"
           "leak:libhwloc.so\nleak:libevent\nleak:vasprintf\n"
           // An emulator's core. Nothing of ours is C++ in this build.
           "leak:_libretro.so\nleak:libstdc++.so\n"
           // libedit.
           "leak:libtinfo.so\nleak:wcsdup\n";
}

// A library that has been unloaded has no name to be known by.
int dlclose(void *library) {
    (void)library;
    return 0;
}
