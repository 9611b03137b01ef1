// The records of a data set's file, by number. lua/types/records.lua describes each function.
#include <errno.h>
#include <glob.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "host/bind/bind.h"
#include "host/io/records.h"
#include "host/io/text_file.h"

enum { HEAD_BYTES = 4096 };

typedef struct {
    FILE *text;
    RecordSpans spans;
    int64_t size;
    struct timespec modified;
} RecordFile;

static const HandleKind file_kind;

static void destroy_file(void *object) {
    RecordFile *file = object;
    fclose(file->text);
    free(file->spans.items);
    free(file);
}

static struct timespec modification_time(FILE *text) {
    struct stat status;
    return fstat(fileno(text), &status) == 0 ? status.st_mtim : (struct timespec){0};
}

static int64_t size_of(FILE *text) {
    return fseeko(text, 0, SEEK_END) == 0 ? ftello(text) : 0;
}

static FILE *open_bytes(const char *bytes, size_t size) {
    FILE *stream = fdopen(memfd_create("data", MFD_CLOEXEC), "w+b");
    if (!stream || (fwrite(bytes, 1, size, stream) == size && fflush(stream) == 0)) return stream;
    fclose(stream);
    return NULL;
}

static int open_file(lua_State *L) {
    size_t size;
    const char *path = luaL_checkstring(L, 1), *bytes = luaL_optlstring(L, 2, NULL, &size);
    void **slot = bind_new_handle(L, &file_kind);
    FILE *stream = bytes ? open_bytes(bytes, size) : fopen(path, "rbe");
    if (!stream) bind_raisef(L, "can't read %s: %s", path, strerror(errno));
    Error error;
    FILE *text = text_file_open(stream, &error);
    if (!text) bind_raisef(L, "%s: %s", path, error.message);
    RecordFile *file = *slot = NEW(RecordFile, 1);
    *file = (RecordFile){.text = text, .size = size_of(text), .modified = modification_time(text)};
    lua_pushnumber(L, (double)file->size);
    return 2;
}

static void push_bytes(lua_State *L, const RecordFile *file, int64_t offset, size_t size) {
    char *bytes = bind_buffer(L, size + 1, 1);
    if (fseeko(file->text, offset, SEEK_SET) != 0 || fread(bytes, 1, size, file->text) != size)
        bind_raisef(L, "%s", ferror(file->text) ? strerror(errno) : "the file shrank while it was in use");
    lua_pushlstring(L, bytes, size);
}

static int head(lua_State *L) {
    const RecordFile *file = bind_handle(L, 1, &file_kind);
    push_bytes(L, file, 0, (size_t)MIN(file->size, HEAD_BYTES));
    return 1;
}

static int find(lua_State *L) {
    RecordFile *file = bind_handle(L, 1, &file_kind);
    RecordLayout layout = luaL_checkoption(L, 2, NULL, (const char *[]){"lines", "values", "rows", NULL});
    const char *separator = luaL_optstring(L, 3, ",");
    if (strlen(separator) != 1 || strchr(" \"\r\n", *separator))
        bind_raisef(L, "a separator must be one byte, and not a space, quote or line break");
    size_t limit = lua_isnoneornil(L, 4) ? SIZE_MAX : (size_t)bind_integer(L, 4, "limit", 1, INT32_MAX);
    Error error;
    file->spans.count = 0;
    bool ok = records_find(&file->spans, file->text, layout, *separator, limit, &error);
    lua_pushnumber(L, (double)file->spans.count);
    lua_pushstring(L, ok ? NULL : error.message);
    return 2;
}

static int record(lua_State *L) {
    const RecordFile *file = bind_handle(L, 1, &file_kind);
    RecordSpan span = file->spans.items[bind_integer(L, 2, "index", 1, (int64_t)file->spans.count) - 1];
    struct timespec now = modification_time(file->text);
    if (now.tv_sec != file->modified.tv_sec || now.tv_nsec != file->modified.tv_nsec)
        bind_raisef(L, "the file changed while it was in use");
    push_bytes(L, file, span.offset, span.size);
    lua_pushnumber(L, span.line);
    return 2;
}

static int matching_paths(lua_State *L) {
    glob_t found = {0};
    glob(luaL_checkstring(L, 1), GLOB_TILDE, NULL, &found);
    lua_newtable(L);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        lua_pushstring(L, found.gl_pathv[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    globfree(&found);
    return 1;
}

static const HandleKind file_kind = {
    "data file", destroy_file, (const luaL_Reg[]){{"head", head}, {"find", find}, {"record", record}, {0}}};

int bind_records_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"open", open_file}, {"glob", matching_paths}, {0}});
}
