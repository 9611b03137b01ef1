// What Ctrl-C does. A signal handler may only set a hook, which runs at Lua's next interpreted instruction.
// A native call or a compiled loop can put that off, so there is always a way out without the hook.
#include "host/bind/interrupt_module.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "host/bind/bind.h"
#include "host/dist/watch.h"

enum { GRACE_SECONDS = 1 };
enum { EXIT, RAISE, IGNORE };
static const char *const action_names[] = {"exit", "raise", "ignore", NULL};

static lua_State *main_state;
static volatile sig_atomic_t action, is_pending, is_terminal, holds_error;

void bind_hold_interrupt(bool is_held) {
    holds_error = is_held;
}

static void say(const char *text) {
    (void)!write(STDERR_FILENO, text, strlen(text));
}

// Ends by the signal itself, which tells a shell to stop its loop too.
static void exit_interrupted(int number) {
    (void)number;
    say(is_terminal ? "\r\033[Kqhost: interrupted\n" : "qhost: interrupted\n");
    watch_dismiss(); // NOLINT(bugprone-signal-handler): it is written for one
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

static void on_next_instruction(lua_State *L, lua_Debug *place) {
    (void)place;
    if (holds_error && action == RAISE) return;
    lua_sethook(L, NULL, 0, 0);
    is_pending = false;
    if (action == RAISE) bind_raisef(L, "interrupted");
    if (action == EXIT) {
        fflush(NULL);
        exit_interrupted(SIGINT);
    }
}

static void on_slow_response(int number) {
    if (!is_pending) return;
    if (action == EXIT) exit_interrupted(number);
    if (action == RAISE) say("\nqhost: waiting for the current call to end; Ctrl-C again quits\n");
}

static void on_interrupt(int number) {
    if (action == IGNORE) return;
    if (is_pending) exit_interrupted(number);
    is_pending = true;
    lua_sethook(main_state, on_next_instruction, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    signal(SIGALRM, on_slow_response);
    alarm(GRACE_SECONDS);
}

static int set_action(lua_State *L) {
    action = luaL_checkoption(L, 1, NULL, action_names);
    if (main_state) return 0;
    main_state = L;
    is_terminal = isatty(STDERR_FILENO);
    struct sigaction inherited;
    sigaction(SIGINT, NULL, &inherited);
    // A shell starts background jobs with Ctrl-C ignored. No SA_RESTART, so that a blocked read ends.
    if (inherited.sa_handler != SIG_IGN)
        sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    return 0;
}

static int restore_default(lua_State *L) {
    (void)L;
    if (signal(SIGINT, SIG_DFL) == SIG_IGN) signal(SIGINT, SIG_IGN);
    return 0;
}

int bind_interrupt_module(lua_State *L) {
    // The handler must not outlive the Lua state, so a finalizer removes it.
    lua_newuserdata(L, 0);
    lua_newtable(L);
    lua_pushcfunction(L, restore_default);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    luaL_ref(L, LUA_REGISTRYINDEX);

    lua_newtable(L);
    luaL_register(L, NULL, (const luaL_Reg[]){{"set_action", set_action}, {0}});
    return 1;
}
