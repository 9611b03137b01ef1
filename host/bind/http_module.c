// HTTP for Lua. lua/types/http.lua describes each function.
#include "host/bind/bind.h"
#include "host/io/http.h"

enum { CLIENT = 1, REQUEST, ON_PROGRESS, HEADERS }; // stack slots during a request

static const HandleKind client_kind;

static void on_header(void *context, const char *name, const char *value) {
    lua_pushstring(context, value);
    lua_setfield(context, HEADERS, name);
}

// This runs inside libcurl, which no Lua error may cross: one that is raised waits on the stack.
static bool on_progress(void *context, int64_t file_size) {
    lua_State *L = context;
    if (lua_gettop(L) > HEADERS) return false;
    lua_pushvalue(L, ON_PROGRESS);
    lua_pushnumber(L, (double)file_size);
    return lua_pcall(L, 1, 0, 0) == 0;
}

// The request's table keeps the string alive.
static const char *optional_string(lua_State *L, const char *key) {
    lua_getfield(L, REQUEST, key);
    const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL;
    if (!text && !lua_isnil(L, -1)) bind_raisef(L, "a request's %s must be a string", key);
    lua_pop(L, 1);
    return text;
}

static void push_response(lua_State *L, const HttpResponse *response) {
    lua_newtable(L);
    lua_pushinteger(L, response->status);
    lua_setfield(L, -2, "status");
    lua_pushvalue(L, HEADERS);
    lua_setfield(L, -2, "headers");
    lua_pushstring(L, response->redirect);
    lua_setfield(L, -2, "redirect");
    lua_pushstring(L, response->failure);
    lua_setfield(L, -2, "failure");
}

static int client_send(lua_State *L) {
    HttpClient *client = bind_handle(L, CLIENT, &client_kind);
    luaL_checktype(L, REQUEST, LUA_TTABLE);
    luaL_checktype(L, ON_PROGRESS, LUA_TFUNCTION);
    lua_getfield(L, REQUEST, "stall_seconds");
    HttpRequest request = {
        .stall_seconds = (int)bind_integer(L, -1, "stall_seconds", 1, INT32_MAX),
        .on_header = on_header,
        .on_progress = on_progress,
        .context = L,
    };
    request.url = optional_string(L, "url");
    request.token = optional_string(L, "token");
    request.path = optional_string(L, "path");
    if (!request.url) bind_raisef(L, "a request needs a url");
    lua_settop(L, ON_PROGRESS);
    lua_newtable(L);

    Error error;
    HttpResponse response;
    bool sent = http_send(client, &request, &response, &error);
    if (lua_gettop(L) > HEADERS) return lua_error(L);
    if (!sent) bind_raise(L, &error);
    push_response(L, &response);
    return 1;
}

static void client_destroy(void *client) {
    http_close(client);
}

static const luaL_Reg methods[] = {{"send", client_send}, {0}};
static const HandleKind client_kind = {"HTTP client", client_destroy, methods};

static int client_open(lua_State *L) {
    Error error;
    void **slot = bind_new_handle(L, &client_kind);
    *slot = http_open(&error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

int bind_http_module(lua_State *L) {
    lua_newtable(L);
    luaL_register(L, NULL, (const luaL_Reg[]){{"open", client_open}, {0}});
    return 1;
}
