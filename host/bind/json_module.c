// The native half of lua/qhost/json.lua.
#include <cjson/cJSON.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "host/bind/bind.h"
#include "host/io/json_limits.h"

enum { TEXT = 1, NULL_VALUE, KEY_ORDERS, LITERALS }; // the arguments of decode

// cJSON ends a string at \u0000 and rounds large integers, so the tree is walked together with its text:
// `cursor` stays just after the last string or number that was converted.
typedef struct {
    lua_State *L;
    const char *text, *cursor, *end;
} Decoder;

static _Noreturn void raise_at(lua_State *L, const char *text, const char *fault) {
    size_t line = 1, column = 1;
    for (const char *c = text; c < fault; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xc0) != 0x80);
    }
    if (!strchr(text, '\n')) bind_raisef(L, "not valid JSON at column %zu", column);
    bind_raisef(L, "not valid JSON at line %zu, column %zu", line, column);
}

static void push_string(Decoder *decoder, const char *decoded) {
    const char *start = strchr(decoder->cursor, '"') + 1, *end = json_string_end(start, decoder->end);
    const char *c = memchr(start, '\\', end - start);
    decoder->cursor = end + 1;
    if (!c) {
        lua_pushlstring(decoder->L, start, end - start);
        return;
    }
    // cJSON wrote on past each NUL, so the whole string is there: one C string more for each \u0000.
    size_t length = strlen(decoded);
    for (; c < end; c++) {
        if (*c != '\\' || *++c != 'u') continue;
        for (int i = 1; i <= 4; i++)
            if (!isxdigit((unsigned char)c[i])) raise_at(decoder->L, decoder->text, c - 1);
        if (strncmp(c, "u0000", 5) == 0) length += 1 + strlen(decoded + length + 1);
    }
    lua_pushlstring(decoder->L, decoded, length);
}

// Sets LITERALS[container][key]. `container` is a stack index, and the key is just below the top.
static void note_literal(lua_State *L, int container, const char *literal, size_t length) {
    lua_pushvalue(L, container);
    lua_rawget(L, LITERALS);
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_newtable(L);
        lua_pushvalue(L, container);
        lua_pushvalue(L, -2);
        lua_rawset(L, LITERALS);
    }
    lua_pushvalue(L, -3);
    lua_pushlstring(L, literal, length);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

// Notes the literal where the value alone loses it: 1.10, 2e3, or an integer beyond 2^53.
static void push_number(Decoder *decoder, int container, double value) {
    const char *literal = strpbrk(decoder->cursor, "-0123456789");
    size_t length = strspn(literal, "-+.eE0123456789");
    decoder->cursor = literal + length;
    bool is_integer = strspn(literal, "-0123456789") == length, is_rounded = false;
    bool is_large = is_integer && (value >= 0x1p53 || value <= -0x1p53);
    if (is_large) {
        char digits[80];
        is_rounded = (size_t)snprintf(digits, sizeof digits, "%.0f", value) != length ||
                     strncmp(digits, literal, length) != 0;
    }
    if (is_rounded) {
        lua_pushlstring(decoder->L, literal, length);
    } else {
        lua_pushnumber(decoder->L, value);
    }
    bool is_styled = !is_integer && (literal[length - 1] == '0' || strspn(literal, "-.0123456789") < length);
    if (container && (is_large || is_styled)) note_literal(decoder->L, container, literal, length);
}

// The value's key is on top of the stack, and `container` is the index of its table, or 0 for the root.
static void push_value(Decoder *decoder, int container, const cJSON *json);

static void push_array(Decoder *decoder, const cJSON *json) {
    lua_newtable(decoder->L);
    int array = lua_gettop(decoder->L), count = 0;
    for (const cJSON *item = json->child; item; item = item->next) {
        lua_pushinteger(decoder->L, ++count);
        push_value(decoder, array, item);
        lua_rawset(decoder->L, array);
    }
}

static void push_object(Decoder *decoder, const cJSON *json) {
    lua_State *L = decoder->L;
    lua_newtable(L);
    int object = lua_gettop(L), count = 0;
    lua_pushvalue(L, object);
    lua_newtable(L);
    for (const cJSON *item = json->child; item; item = item->next) {
        push_string(decoder, item->string);
        lua_pushvalue(L, -1);
        lua_rawseti(L, -3, ++count);
        push_value(decoder, object, item);
        lua_rawset(L, object);
    }
    lua_rawset(L, KEY_ORDERS);
}

static void push_value(Decoder *decoder, int container, const cJSON *json) {
    luaL_checkstack(decoder->L, LUA_MINSTACK, "JSON is nested too deeply");
    if (cJSON_IsObject(json)) {
        push_object(decoder, json);
    } else if (cJSON_IsArray(json)) {
        push_array(decoder, json);
    } else if (cJSON_IsString(json)) {
        push_string(decoder, json->valuestring);
    } else if (cJSON_IsNumber(json)) {
        push_number(decoder, container, json->valuedouble);
    } else if (cJSON_IsBool(json)) {
        lua_pushboolean(decoder->L, cJSON_IsTrue(json));
    } else {
        lua_pushvalue(decoder->L, NULL_VALUE);
    }
}

static void destroy_tree(void *tree) {
    cJSON_Delete(tree);
}

static const HandleKind tree_kind = {"JSON tree", destroy_tree, (const luaL_Reg[]){{0}}};

// cJSON reads a string a byte at a time, and push_string needs no help with one that has no escapes. So
// cJSON gets the text with the long ones emptied, such as a reply's megabytes of base64.
static const char *without_long_strings(lua_State *L, const char *text, size_t size) {
    enum { LONG = 4096 };
    if (size < LONG) return text;
    const char *copied = text, *end = text + size;
    luaL_Buffer rest;
    luaL_buffinit(L, &rest);
    for (const char *at = text, *start; at < end && (start = memchr(at, '"', end - at)); at++) {
        at = json_string_end(++start, end);
        if (at == end) break;
        if (at - start < LONG || memchr(start, '\\', at - start)) continue;
        luaL_addlstring(&rest, copied, start - copied);
        copied = at;
    }
    if (copied == text) return text;
    luaL_addlstring(&rest, copied, end - copied);
    luaL_pushresult(&rest);
    return lua_tostring(L, -1);
}

static int decode(lua_State *L) {
    size_t size;
    const char *text = luaL_checklstring(L, TEXT, &size), *end = text;
    luaL_checktype(L, KEY_ORDERS, LUA_TTABLE);
    luaL_checktype(L, LITERALS, LUA_TTABLE);
    Error error;
    if (!json_within_limits(text, size, &error)) bind_raise(L, &error);
    void **tree = bind_new_handle(L, &tree_kind);
    if (strlen(text) == size) *tree = cJSON_ParseWithOpts(without_long_strings(L, text, size), NULL, true);
    if (!*tree) {
        cJSON_Delete(cJSON_ParseWithOpts(text, &end, true)); // for the fault's place in the whole text
        raise_at(L, text, end);
    }
    push_value(&(Decoder){L, text, text, text + size}, 0, *tree);
    destroy_tree(*tree);
    *tree = NULL;
    return 1;
}

int bind_json_module(lua_State *L) {
    bind_push_module(L, (const luaL_Reg[]){{"decode", decode}, {0}});
    bind_set_number(L, "max_file_bytes", JSON_MAX_FILE_BYTES);
    return 1;
}
