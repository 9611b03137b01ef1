// Ctrl-C, and the other signals that ask for a stop. A signal handler can't call Lua, so it sets a hook,
// which runs at the next interpreted instruction. A native call or a compiled loop can delay that, so an
// alarm or a second Ctrl-C can always exit without it.
#include "host/bind/interrupt_module.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "host/base/clock.h"
#include "host/base/memory.h"
#include "host/bind/bind.h"
#include "host/dist/watch.h"

enum { GRACE_SECONDS = 1, LEAST_PATIENCE_SECONDS = 10, STUCK_RINGS = 4 };
enum { EXIT, RAISE, IGNORE };
static const char *const action_names[] = {"exit", "raise", "ignore", NULL};

static lua_State *main_state;
static volatile sig_atomic_t action, is_pending, is_terminal, holds_error;
static volatile sig_atomic_t defers_stops, noted_signal, has_had_ctrl_c;

// A deferred stop waits for a safe point until `due_at`, and then calls the registry's GIVE_UP.
static const char GIVE_UP[] = "qhost.give_up";
static volatile sig_atomic_t can_give_up, is_overdue, overdue_rings;
static _Atomic double noted_at, due_at;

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

// os.execute and a pipe's close go on waiting through any signal, until their command ends.
static void end_children(void) {
    char list[4096];
    int file = open("/proc/thread-self/children", O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, list, sizeof list);
    for (pid_t at = 0, child = 0; at < size; at++) {
        if (list[at] == ' ' && child > 0 && getsid(child) == getsid(0)) kill(child, SIGTERM);
        child = list[at] == ' ' ? 0 : 10 * child + list[at] - '0';
    }
    if (file >= 0) close(file);
}

static void give_up(lua_State *L, lua_Debug *place) {
    (void)place;
    if (holds_error) return;
    lua_sethook(L, NULL, 0, 0);
    alarm(0);
    lua_getfield(L, LUA_REGISTRYINDEX, GIVE_UP);
    if (lua_isfunction(L, -1)) lua_pcall(L, 0, 0, 0);
    end_children();
    fflush(NULL);
    exit_by(noted_signal);
}

static void on_overdue(int number);

// The alarm ends a blocked read too.
static void set_alarm(double seconds) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_overdue}, NULL);
    alarm(seconds < INT32_MAX ? (unsigned)MAX(seconds, 1) : 0);
}

static void on_overdue(int number) {
    (void)number;
    if (is_overdue) end_children();
    if (++overdue_rings == STUCK_RINGS)
        say("qhost: still inside one native call, such as a pattern that backtracks, and nothing can be "
            "saved "
            "until it returns; Ctrl-C or SIGKILL loses the steps since the last checkpoint\n");
    is_overdue = true;
    lua_sethook(main_state, give_up, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    set_alarm(GRACE_SECONDS);
}

static void watch_deadline(void) {
    if (!noted_signal || is_overdue) return;
    set_alarm(can_give_up ? MAX(due_at, noted_at + LEAST_PATIENCE_SECONDS) - clock_seconds() : INFINITY);
}

// Launchers and other ranks repeat these signals, so a second one means nothing more.
static void on_stop(int number) {
    if (noted_signal) return;
    noted_signal = number;
    if (!defers_stops) {
        exit_by(number);
        return;
    }
    noted_at = clock_seconds();
    watch_deadline();
    if (is_terminal) say("\r\033[K");
    say("qhost: stopping cleanly at the next safe point; Ctrl-C doesn't wait for it\n");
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
    // Ctrl-C also kills the reader of a pipe, so its SIGPIPE may arrive first.
    bool is_second = noted_signal && (noted_signal != SIGPIPE || has_had_ctrl_c);
    has_had_ctrl_c = true;
    if (is_second && can_give_up && !is_overdue && isfinite(due_at)) {
        say("qhost: saving the steps that are done; Ctrl-C again quits at once\n");
        on_overdue(number);
        return;
    }
    if (is_pending || is_second) exit_interrupted(number);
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

// A signal that the parent ignores stays ignored, as SIGINT is in a shell's background jobs.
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
    if (!lua_isnoneornil(L, 2)) luaL_checktype(L, 2, LUA_TFUNCTION);
    lua_settop(L, 2);
    can_give_up = lua_isfunction(L, 2);
    lua_setfield(L, LUA_REGISTRYINDEX, GIVE_UP);
    set_deferral(lua_toboolean(L, 1));
    return 0;
}

static int allow(lua_State *L) {
    double moment = clock_seconds() + luaL_checknumber(L, 1);
    due_at = lua_toboolean(L, 2) ? MAX(moment, due_at) : moment;
    watch_deadline();
    return 0;
}

static int pending_stop(lua_State *L) {
    static const char *const names[] = {[SIGHUP] = "SIGHUP",
                                        [SIGINT] = "SIGINT",
                                        [SIGPIPE] = "SIGPIPE",
                                        [SIGTERM] = "SIGTERM",
                                        [SIGUSR1] = "SIGUSR1"};
    lua_pushstring(L, names[noted_signal]);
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
    handle(SIGHUP, on_stop, true);
    handle(SIGPIPE, on_stop, true);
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

    return bind_push_module(L, (const luaL_Reg[]){{"set_action", set_action},
                                                  {"defer_stops", defer_stops},
                                                  {"allow", allow},
                                                  {"pending_stop", pending_stop},
                                                  {0}});
}
