// Starts Lua, and hands the command line to lua/qhost/cli.
#include <luajit.h>
#include <lualib.h>
#include <signal.h>
#include <sys/resource.h>

#include "host/base/memory.h"
#include "host/bind/bind.h"
#include "host/cli/stack_guard.h"
#include "host/dist/job.h"

typedef struct {
    char **arguments; // ends with NULL
    int status;
} Command;

static int run_command(lua_State *L) {
    Command *command = lua_touserdata(L, 1);
    luaL_openlibs(L);
    // lua/qhost/cli/init.lua turns the compiler on, if this LuaJIT's is sound.
    luaJIT_setmode(L, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF);
    bind_register_modules(L);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "qhost.cli");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "main");
    lua_newtable(L);
    for (int i = 0; command->arguments[i]; i++) {
        lua_pushstring(L, command->arguments[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_call(L, 1, 1);
    command->status = (int)lua_tointeger(L, -1);
    return 0;
}

// The usual 1,024 are too few: rank 0 has three sockets for each rank, a load opens all of a checkpoint's
// shards, and rollouts and serving take a socket for each request.
static void allow_many_open_files(void) {
    enum { WANTED = 1 << 18 };
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, WANTED));
    setrlimit(RLIMIT_NOFILE, &limit);
}

int main(int argc, char **argv) {
    stack_guard_install();
    allow_many_open_files();
    signal(SIGPIPE, SIG_DFL);         // `qhost ... | head` ends with its reader, whatever the parent set
    setvbuf(stdout, NULL, _IOLBF, 0); // a log keeps stdout and stderr in order, and loses neither

    Error error;
    if (!job_join(&error)) {
        error_make_printable(&error);
        fprintf(stderr, "qhost: %s\n", error.message);
        return 1;
    }

    lua_State *L = bind_new_state();
    if (!L) {
        fputs("qhost: out of memory\n", stderr);
        return 1;
    }
    Command command = {.arguments = argv + (argc > 0), .status = 1};
    if (lua_cpcall(L, run_command, &command) != 0) {
        error_set(&error, "%s", lua_isstring(L, -1) ? lua_tostring(L, -1) : "unknown error");
        error_make_printable(&error);
        fprintf(stderr, "qhost: %s\n", error.message);
    }
    lua_close(L);

    if ((fflush(stdout) != 0 || ferror(stdout)) && command.status == 0) {
        fputs("qhost: can't write to standard output\n", stderr);
        return 1;
    }
    return command.status;
}
