#include "host/cli/stack_guard.h"

#include <signal.h>
#include <stdint.h>
#include <sys/resource.h>
#include <unistd.h>

enum { HANDLER_STACK_SIZE = 64 << 10, LARGEST_FRAME = 1 << 20 };

static uintptr_t stack_top, stack_size; // the main thread's, which grows down
static struct sigaction earlier;        // the default, or a sanitizer's report

static void on_fault(int number, siginfo_t *fault, void *context) {
    (void)context;
    uintptr_t address = (uintptr_t)fault->si_addr;
    if (address < stack_top && stack_top - address < stack_size + LARGEST_FRAME) {
        static const char message[] = "qhost: stack overflow: a function calls itself without end\n";
        (void)!write(STDERR_FILENO, message, sizeof message - 1);
        _exit(1);
    }
    sigaction(number, &earlier, NULL);
    if (fault->si_code <= 0) raise(number); // a sent signal needs raising; a real fault repeats by itself
}

void stack_guard_install(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_STACK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
    stack_top = (uintptr_t)__builtin_frame_address(0);
    stack_size = limit.rlim_cur;

    static char handler_stack[HANDLER_STACK_SIZE];
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGSEGV, &action, &earlier);
}
