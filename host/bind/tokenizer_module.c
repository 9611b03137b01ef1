// qhost.native.tokenizer: tokenizers, and the work on UTF-8 that the library needs.
#include "host/bind/tokenizer_module.h"

#include <utf8proc.h>

#include "host/text/tokenizer.h"

static Text check_text(lua_State *L, int index) {
    Text text;
    if (lua_type(L, index) != LUA_TSTRING)
        bind_raisef(L, "text must be a string, got %s", luaL_typename(L, index));
    text.bytes = lua_tolstring(L, index, &text.size);
    return text;
}

// Returns the buffer to Lua as a string, and frees it.
static int return_buffer(lua_State *L, TextBuffer *buffer) {
    Text text = text_of_buffer(buffer);
    lua_pushlstring(L, text.bytes, text.size);
    free(buffer->items);
    return 1;
}

static void push_tokens(lua_State *L, const Tokens *tokens, bool ends) {
    lua_createtable(L, (int)tokens->count, 0);
    for (size_t i = 0; i < tokens->count; i++) {
        lua_pushinteger(L, ends ? (lua_Integer)tokens->items[i].end : tokens->items[i].id);
        lua_rawseti(L, -2, (int)i + 1);
    }
}

static int encode_by(lua_State *L, bool (*encoder)(Tokenizer *, Tokens *, Text, Error *)) {
    Tokenizer *tokenizer = bind_handle(L, 1, &tokenizer_handle);
    Text text = check_text(L, 2);
    bool with_ends = lua_toboolean(L, 3);
    Tokens tokens = {0};
    Error error;
    bool done = encoder(tokenizer, &tokens, text, &error);
    if (done) push_tokens(L, &tokens, false);
    if (done && with_ends) push_tokens(L, &tokens, true);
    free(tokens.items);
    if (!done) bind_raise(L, &error);
    return with_ends ? 2 : 1;
}

static int start_ids(lua_State *L) {
    push_tokens(L, tokenizer_start(bind_handle(L, 1, &tokenizer_handle)), false);
    return 1;
}

// handle:encode(text, with_ends) returns the ids, and on request the position of each one's last byte.
static int encode(lua_State *L) {
    return encode_by(L, tokenizer_encode);
}

static int encode_plain(lua_State *L) {
    return encode_by(L, tokenizer_encode_plain);
}

static int decode(lua_State *L) {
    const Tokenizer *tokenizer = bind_handle(L, 1, &tokenizer_handle);
    int count;
    const int32_t *ids = bind_token_ids(L, 2, "ids", INT32_MAX, &count);
    TextBuffer text = {0};
    tokenizer_decode(tokenizer, &text, ids, count);
    return return_buffer(L, &text);
}

// handle:find(name) returns a token's id, or nil.
static int find(lua_State *L) {
    int32_t id = tokenizer_find(bind_handle(L, 1, &tokenizer_handle), check_text(L, 2));
    if (id < 0)
        lua_pushnil(L);
    else
        lua_pushinteger(L, id);
    return 1;
}

static int is_added(lua_State *L) {
    const Tokenizer *tokenizer = bind_handle(L, 1, &tokenizer_handle);
    lua_pushboolean(L, tokenizer_is_added(tokenizer, (int32_t)bind_integer(L, 2, "id", 0, INT32_MAX)));
    return 1;
}

static int is_special(lua_State *L) {
    const Tokenizer *tokenizer = bind_handle(L, 1, &tokenizer_handle);
    lua_pushboolean(L, tokenizer_is_special(tokenizer, (int32_t)bind_integer(L, 2, "id", 0, INT32_MAX)));
    return 1;
}

static int token_bytes(lua_State *L) {
    const Tokenizer *tokenizer = bind_handle(L, 1, &tokenizer_handle);
    size_t size;
    const char *bytes =
        tokenizer_token_bytes(tokenizer, (int32_t)bind_integer(L, 2, "id", 0, INT32_MAX), &size);
    lua_pushlstring(L, bytes, size);
    return 1;
}

static void destroy(void *tokenizer) {
    tokenizer_release(tokenizer);
}

static const luaL_Reg methods[] = {{"encode", encode},
                                   {"encode_plain", encode_plain},
                                   {"is_added", is_added},
                                   {"decode", decode},
                                   {"find", find},
                                   {"is_special", is_special},
                                   {"token_bytes", token_bytes},
                                   {"start_ids", start_ids},
                                   {0}};

const HandleKind tokenizer_handle = {"tokenizer", destroy, methods};

static int load(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    void **slot = bind_new_handle(L, &tokenizer_handle);
    Error error;
    *slot = tokenizer_load(path, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

// repair(text) replaces ill-formed UTF-8 with U+FFFD.
static int repair(lua_State *L) {
    TextBuffer repaired = {0};
    unicode_repair(&repaired, check_text(L, 1));
    return return_buffer(L, &repaired);
}

// change_case(text, upper) maps each character to one character.
static int change_case(lua_State *L) {
    Text text = check_text(L, 1);
    if (!unicode_is_valid(text)) bind_raisef(L, "text must be valid UTF-8");
    int32_t (*change)(int32_t) = lua_toboolean(L, 2) ? utf8proc_toupper : utf8proc_tolower;
    TextBuffer changed = {0};
    for (size_t offset = 0; offset < text.size;)
        unicode_append(&changed, change(unicode_next(text, &offset)));
    return return_buffer(L, &changed);
}

// search(text, part, from) is a plain string.find that takes linear time on any input.
static int search(lua_State *L) {
    Text text = check_text(L, 1), part = check_text(L, 2);
    size_t from = bind_integer(L, 3, "from", 1, (int64_t)text.size + 1) - 1;
    const char *found = memmem(text.bytes + from, text.size - from, part.bytes, part.size);
    if (found)
        lua_pushinteger(L, found - text.bytes + 1);
    else
        lua_pushnil(L);
    return 1;
}

int bind_tokenizer_module(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"load", load}, {"repair", repair}, {"change_case", change_case}, {"search", search}, {0}};
    return bind_push_module(L, functions);
}
