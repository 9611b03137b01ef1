#include "host/cli/stack_guard.h"

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <unistd.h>

enum { HANDLER_STACK_SIZE = 64 << 10, LARGEST_FRAME = 1 << 20 };

static uintptr_t stack_limit; // the lowest address to which the main thread's stack can grow

static void on_fault(int number, siginfo_t *fault, void *context) {
    (void)context;
    uintptr_t address = (uintptr_t)fault->si_addr;
    if (address + LARGEST_FRAME > stack_limit && address < stack_limit + LARGEST_FRAME) {
        static const char message[] = "qhost: stack overflow: a function calls itself without end\n";
        (void)!write(STDERR_FILENO, message, sizeof message - 1);
        _exit(1);
    }
    raise(number); // SA_RESETHAND has restored the default
}

void stack_guard_install(void) {
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
    void *lowest;
    size_t size;
    pthread_attr_getstack(&attributes, &lowest, &size);
    pthread_attr_destroy(&attributes);
    stack_limit = (uintptr_t)lowest;

    static char handler_stack[HANDLER_STACK_SIZE];
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND};
    sigaction(SIGSEGV, &action, NULL);
}
