// An emulator for Lua. lua/types/libretro.lua describes each function.
#include "host/bind/bind.h"
#include "host/io/libretro.h"

enum { FRAMES_A_PICTURE = 3, CENTISECONDS_A_PICTURE = 5 }; // at 60 frames a second

static const HandleKind EMULATOR;

static void destroy_emulator(void *emulator) {
    emulator_close(emulator);
}

static void destroy_gif(void *gif) {
    gif_destroy(gif);
}

static const HandleKind GIF = {"GIF", destroy_gif, (const luaL_Reg[]){{0}}};

static int libretro_open(lua_State *L) {
    Error error;
    const char *core = luaL_checkstring(L, 1), *rom = luaL_checkstring(L, 2);
    void **slot = bind_new_handle(L, &EMULATOR);
    *slot = emulator_open(core, rom, &error);
    if (!*slot) bind_raise(L, &error);
    return 1;
}

static uint16_t check_buttons(lua_State *L, int index) {
    return (uint16_t)bind_integer(L, index, "buttons", 0, UINT16_MAX);
}

static int run(lua_State *L) {
    emulator_run(bind_handle(L, 1, &EMULATOR), check_buttons(L, 2));
    return 0;
}

static int ram(lua_State *L) {
    size_t size;
    const uint8_t *bytes = emulator_ram(bind_handle(L, 1, &EMULATOR), &size);
    lua_pushlstring(L, (const char *)bytes, size);
    return 1;
}

static int save_state(lua_State *L) {
    Error error;
    Emulator *emulator = bind_handle(L, 1, &EMULATOR);
    size_t size = emulator_state_size(emulator);
    char *state = bind_buffer(L, size, 1);
    if (!emulator_save_state(emulator, state, size, &error)) bind_raise(L, &error);
    lua_pushlstring(L, state, size);
    return 1;
}

static int load_state(lua_State *L) {
    Error error;
    size_t size;
    const char *state = luaL_checklstring(L, 2, &size);
    if (!emulator_load_state(bind_handle(L, 1, &EMULATOR), state, size, &error)) bind_raise(L, &error);
    return 0;
}

static int film(lua_State *L) {
    Error error;
    Emulator *emulator = bind_handle(L, 1, &EMULATOR);
    luaL_checktype(L, 2, LUA_TTABLE);
    void **slot = bind_new_handle(L, &GIF);
    Gif *gif = *slot = gif_create();
    int frames = (int)lua_objlen(L, 2);
    for (int frame = 1; frame <= frames; frame++) {
        lua_rawgeti(L, 2, frame);
        uint16_t buttons = check_buttons(L, -1);
        lua_pop(L, 1);
        if ((frames - frame) % FRAMES_A_PICTURE != 0)
            emulator_run(emulator, buttons);
        else if (!gif_add(gif, emulator_run_and_look(emulator, buttons), CENTISECONDS_A_PICTURE, &error))
            bind_raise(L, &error);
    }
    size_t size;
    const uint8_t *bytes = gif_finish(gif, &size, &error);
    if (!bytes) bind_raise(L, &error);
    lua_pushlstring(L, (const char *)bytes, size);
    return 1;
}

static const luaL_Reg METHODS[] = {
    {"run", run}, {"ram", ram}, {"save_state", save_state}, {"load_state", load_state}, {"film", film}, {0},
};
static const HandleKind EMULATOR = {"emulator", destroy_emulator, METHODS};

int bind_libretro_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"open", libretro_open}, {0}});
}
