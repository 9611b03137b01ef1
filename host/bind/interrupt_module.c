// What Ctrl-C, SIGTERM and SIGUSR1 do. A signal handler may only set a hook, which runs at Lua's next
// interpreted instruction. A native call or a compiled loop can put that off, so there is always a way out
// without the hook.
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
static volatile sig_atomic_t defers_stops, noted_signal;

void bind_hold_interrupt(bool is_held) {
    holds_error = is_held;
}

bool bind_interrupt_is_held(void) {
    return holds_error;
}

bool bind_take_interrupt(void) {
    if (!is_pending || action != RAISE) return false;
    lua_sethook(main_state, NULL, 0, 0);
    is_pending = false;
    return true;
}

bool bind_stop_is_pending(void) {
    return noted_signal != 0;
}

static void say(const char *text) {
    (void)!write(STDERR_FILENO, text, strlen(text));
}

// Ends by the signal itself, which tells a shell to stop its loop too.
static void exit_by(int number) {
    if (is_terminal) say("\r\033[K");
    watch_dismiss(number); // NOLINT(bugprone-signal-handler): it is written for one
    signal(number, SIG_DFL);
    raise(number);
}

static void exit_interrupted(int number) {
    (void)number;
    say(is_terminal ? "\r\033[Kqhost: interrupted\n" : "qhost: interrupted\n");
    exit_by(SIGINT);
}

// Launchers and other ranks repeat these signals, so a second one means nothing more.
static void on_stop(int number) {
    if (noted_signal) return;
    noted_signal = number;
    if (!defers_stops) {
        exit_by(number);
        return;
    }
    if (is_terminal) say("\r\033[K");
    say("qhost: stopping cleanly at the next safe point; Ctrl-C quits at once\n");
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
    if (is_pending || noted_signal) exit_interrupted(number);
    if (defers_stops && action == EXIT) {
        on_stop(number);
        return;
    }
    is_pending = true;
    lua_sethook(main_state, on_next_instruction, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    signal(SIGALRM, on_slow_response);
    alarm(GRACE_SECONDS);
}

// A write past the limit on a file's size then fails, as on a full disk.
static void on_file_limit(int number) {
    (void)number;
}

// What the parent ignores stays ignored, as Ctrl-C is in a shell's background jobs.
static void handle(int number, void (*handler)(int), bool resumes_reads) {
    struct sigaction inherited;
    sigaction(number, NULL, &inherited);
    if (inherited.sa_handler == SIG_IGN) return;
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = resumes_reads ? SA_RESTART : 0},
              NULL);
}

// Ctrl-C ends a blocked read, unless the step is to be finished first.
static void set_deferral(bool is_deferred) {
    defers_stops = is_deferred;
    if (main_state) handle(SIGINT, on_interrupt, is_deferred && action == EXIT);
    if (is_deferred || !noted_signal) return;
    fflush(NULL);
    exit_by(noted_signal);
}

static int defer_stops(lua_State *L) {
    luaL_checktype(L, 1, LUA_TBOOLEAN);
    set_deferral(lua_toboolean(L, 1));
    return 0;
}

static int pending_stop(lua_State *L) {
    int number = noted_signal;
    lua_pushstring(L, !number             ? NULL
                      : number == SIGINT  ? "SIGINT"
                      : number == SIGTERM ? "SIGTERM"
                                          : "SIGUSR1");
    return 1;
}

static int set_action(lua_State *L) {
    action = luaL_checkoption(L, 1, NULL, action_names);
    if (action == IGNORE) set_deferral(false); // at a prompt, no safe point is coming
    if (main_state) return 0;
    main_state = L;
    is_terminal = isatty(STDERR_FILENO);
    handle(SIGINT, on_interrupt, false);
    handle(SIGTERM, on_stop, true);
    handle(SIGUSR1, on_stop, true);
    handle(SIGXFSZ, on_file_limit, true);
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
    luaL_register(
        L, NULL,
        (const luaL_Reg[]){
            {"set_action", set_action}, {"defer_stops", defer_stops}, {"pending_stop", pending_stop}, {0}});
    return 1;
}
