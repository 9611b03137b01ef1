// libFuzzer's way into a Lua target: fuzzer --target=NAME --folder=DIR [--cpu-seconds=N] [its own flags]
// It runs from the repository's root. tests/fuzz/harness.lua is the other half.
#include <lualib.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/bind/bind.h"

enum { HARNESS = 1 };       // on Lua's stack
enum { HANG_SECONDS = 10 }; // of CPU, since libFuzzer's -timeout would blame an input for a busy machine

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t max_size);

static lua_State *lua;
static double cpu_budget;

// libFuzzer reads this section beside the coverage of C. A counter stands for a move from one line to
// another.
__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t moves[1 << 15];
static uint64_t previous_line;

__attribute__((no_sanitize("address", "undefined"))) static void count_line(lua_State *L, lua_Debug *place) {
    lua_getinfo(L, "S", place);
    uint64_t line = ((uintptr_t)place->source * 4099 + place->currentline) * 0x9E3779B97F4A7C15u >> 32;
    uint8_t *counter = &moves[(line ^ previous_line) % sizeof moves];
    *counter += *counter < UINT8_MAX;
    previous_line = line >> 1;
}

static void on_hang(int number) {
    (void)number;
    static const char message[] = "fault: the input takes too long\n";
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    abort();
}

static void set_hang_timer(int seconds) {
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_sec = seconds}, NULL);
}

static void call(int arguments, int results) {
    if (lua_pcall(lua, arguments, results, 0) == 0) return;
    fprintf(stderr, "fault: %s\n", lua_tostring(lua, -1));
    abort();
}

// libFuzzer passes over flags with two dashes.
static const char *flag(char **arguments, const char *prefix) {
    for (; *arguments; arguments++)
        if (strncmp(*arguments, prefix, strlen(prefix)) == 0) return *arguments + strlen(prefix);
    return "";
}

int LLVMFuzzerInitialize(const int *count, char ***arguments) {
    (void)count;
    cpu_budget = strtod(flag(*arguments, "--cpu-seconds="), NULL);
    signal(SIGVTALRM, on_hang);
    lua = bind_new_state();
    luaL_openlibs(lua);
    bind_register_modules(lua);
    if (luaL_loadfile(lua, "tests/fuzz/harness.lua")) lua_error(lua);
    lua_pushstring(lua, flag(*arguments, "--target="));
    lua_pushstring(lua, flag(*arguments, "--folder="));
    call(2, 1);
    return 0;
}

static void stop_if_budget_is_spent(void) {
    double seconds = (double)clock() / CLOCKS_PER_SEC;
    if (cpu_budget == 0 || seconds < cpu_budget) return;
    cpu_budget = 0;
    __lsan_do_leak_check();
    fprintf(stderr, "stat::cpu_seconds: %.0f\n", seconds);
    raise(SIGUSR1); // libFuzzer's way to end well
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    lua_getfield(lua, HARNESS, "run");
    lua_pushlstring(lua, (const char *)bytes, size);
    previous_line = 0;
    set_hang_timer(HANG_SECONDS);
    lua_sethook(lua, count_line, LUA_MASKLINE, 0);
    call(1, 0);
    lua_sethook(lua, NULL, 0, 0);
    set_hang_timer(0);
    stop_if_budget_is_spent();
    return 0;
}

// Changing bytes seldom leaves JSON valid, so half of the time the harness changes a value instead.
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed) {
    if (seed % 2) return LLVMFuzzerMutate(bytes, size, max_size);
    lua_getfield(lua, HARNESS, "mutate");
    lua_pushlstring(lua, (const char *)bytes, size);
    lua_pushnumber(lua, seed);
    call(2, 1);
    size_t changed_size;
    const char *changed = lua_tolstring(lua, -1, &changed_size);
    bool fits = changed && changed_size <= max_size;
    if (fits) memcpy(bytes, changed, changed_size);
    lua_pop(lua, 1);
    return fits ? changed_size : LLVMFuzzerMutate(bytes, size, max_size);
}
