// Files and folders for Lua. lua/types/files.lua describes each function.
#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/bind/bind.h"
#include "host/io/digest.h"
#include "host/io/file.h"
#include "host/io/fingerprint.h"

static const size_t READ_LIMIT = 0x7fffff00; // LuaJIT's longest string

static const char *check_path(lua_State *L, int index) {
    if (lua_type(L, index) != LUA_TSTRING)
        bind_raisef(L, "a path must be a string, got %s", luaL_typename(L, index));
    const char *path = lua_tostring(L, index);
    if (strlen(path) != lua_objlen(L, index)) bind_raisef(L, "the path %s... has a NUL byte", path);
    return path;
}

static int files_exists(lua_State *L) {
    const char *path = check_path(L, 1);
    lua_pushboolean(L, file_exists(path) || folder_exists(path));
    return 1;
}

static int files_is_folder(lua_State *L) {
    lua_pushboolean(L, folder_exists(check_path(L, 1)));
    return 1;
}

static int files_free_space(lua_State *L) {
    const char *path = check_path(L, 1);
    struct statvfs disk;
    if (statvfs(path, &disk)) bind_raisef(L, "%s: %s", path, strerror(errno));
    lua_pushnumber(L, disk.f_blocks ? (double)disk.f_bavail * (double)disk.f_frsize : HUGE_VAL);
    return 1;
}

static int files_make_folder(lua_State *L) {
    Error error;
    if (!folder_make(check_path(L, 1), &error)) bind_raise(L, &error);
    return 0;
}

static int files_read(lua_State *L) {
    Error error;
    size_t size;
    const char *path = check_path(L, 1);
    char *bytes =
        lua_isnoneornil(L, 2)
            ? file_read(path, READ_LIMIT, &size, &error)
            : file_read_untrusted(path, bind_integer(L, 2, "limit", 0, (int64_t)READ_LIMIT), &size, &error);
    if (!bytes) bind_raise(L, &error);
    lua_pushlstring(L, bytes, size);
    free(bytes);
    return 1;
}

static int files_write(lua_State *L) {
    Error error;
    size_t size;
    const char *path = check_path(L, 1), *bytes = luaL_checklstring(L, 2, &size);
    if (!file_write(path, bytes, size, &error)) bind_raise(L, &error);
    return 0;
}

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int compare_names(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

static int files_list(lua_State *L) {
    const char *path = check_path(L, 1);
    struct dirent **entries;
    int count = scandir(path, &entries, is_child, compare_names);
    if (count < 0) bind_raisef(L, "can't list %s: %s", path, strerror(errno));
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushstring(L, entries[i]->d_name);
        lua_rawseti(L, -2, i + 1);
        free(entries[i]);
    }
    free(entries);
    return 1;
}

static int files_rename(lua_State *L) {
    const char *from = check_path(L, 1), *to = check_path(L, 2);
    if (rename(from, to) != 0) bind_raisef(L, "can't rename %s to %s: %s", from, to, strerror(errno));
    return 0;
}

static int files_remove(lua_State *L) {
    Error error;
    if (!path_remove(check_path(L, 1), &error)) bind_raise(L, &error);
    return 0;
}

static int files_sync(lua_State *L) {
    Error error;
    if (!path_sync(check_path(L, 1), &error)) bind_raise(L, &error);
    return 0;
}

static int files_size(lua_State *L) {
    struct stat status;
    if (stat(check_path(L, 1), &status) != 0) return 0;
    lua_pushnumber(L, (double)status.st_size);
    return 1;
}

static int files_link(lua_State *L) {
    const char *target = check_path(L, 1), *path = check_path(L, 2);
    if (symlink(target, path) != 0) bind_raisef(L, "can't make the link %s: %s", path, strerror(errno));
    return 0;
}

static int files_truncate(lua_State *L) {
    const char *path = check_path(L, 1);
    if (truncate(path, (off_t)bind_integer(L, 2, "size", 0, BIND_MAX_INTEGER)) != 0)
        bind_raisef(L, "can't shorten %s: %s", path, strerror(errno));
    return 0;
}

static int files_digest(lua_State *L) {
    Error error;
    char text[DIGEST_TEXT_SIZE];
    size_t prefix_size;
    const char *path = check_path(L, 1), *prefix = luaL_optlstring(L, 3, "", &prefix_size);
    if (!digest_file(text, luaL_checkstring(L, 2), prefix, prefix_size, path, &error)) bind_raise(L, &error);
    lua_pushstring(L, text);
    return 1;
}

static int files_fingerprint_model(lua_State *L) {
    Error error;
    char text[FINGERPRINT_TEXT_SIZE];
    if (!fingerprint_model(text, check_path(L, 1), &error)) bind_raise(L, &error);
    lua_pushstring(L, text);
    return 1;
}

static void unlock(void *stream) {
    fclose(stream);
}

static const HandleKind lock_kind = {"file lock", unlock, (const luaL_Reg[]){{0}}};

static int files_try_lock(lua_State *L) {
    const char *path = check_path(L, 1);
    void **slot = bind_new_handle(L, &lock_kind);
    *slot = fopen(path, "ae");
    if (!*slot) bind_raisef(L, "can't lock %s: %s", path, strerror(errno));
    // Some cluster file systems have no locks at all. The work then goes on without one.
    if (flock(fileno(*slot), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return 1;
    unlock(*slot);
    *slot = NULL;
    return 0;
}

int bind_files_module(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"exists", files_exists},
        {"is_folder", files_is_folder},
        {"make_folder", files_make_folder},
        {"read", files_read},
        {"write", files_write},
        {"list", files_list},
        {"rename", files_rename},
        {"remove", files_remove},
        {"sync", files_sync},
        {"size", files_size},
        {"free_space", files_free_space},
        {"link", files_link},
        {"truncate", files_truncate},
        {"digest", files_digest},
        {"fingerprint_model", files_fingerprint_model},
        {"try_lock", files_try_lock},
        {0},
    };
    return bind_push_module(L, functions);
}
