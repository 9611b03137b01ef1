#include "host/io/libretro.h"

#include <dlfcn.h>
#include <libretro-common/libretro.h>
#include <string.h>

#include "host/base/memory.h"
#include "host/io/file.h"

enum { ROM_LIMIT = 64 << 20 };

// clang-format off
#define CORE_FUNCTIONS(X)                                                                                    \
    X(api_version) X(set_environment) X(set_video_refresh) X(set_audio_sample) X(set_audio_sample_batch)     \
    X(set_input_poll) X(set_input_state) X(init) X(deinit) X(load_game) X(unload_game)                       \
    X(set_controller_port_device) X(run) X(get_memory_data) X(get_memory_size) X(serialize_size)             \
    X(serialize) X(unserialize)
// clang-format on

struct Emulator {
#define DECLARE(name) __typeof__(retro_##name) *name; // NOLINT(bugprone-macro-parentheses): a declarator
    CORE_FUNCTIONS(DECLARE)
    void *library;
    char *folder, *rom; // the core may keep pointers to both
    bool is_started, has_game, is_looking;
    enum retro_pixel_format format;
    uint16_t buttons;
    Picture screen;
};

static Emulator *current; // the core's callbacks carry no context

static bool answer_core(unsigned command, void *data) {
    switch (command) {
    case RETRO_ENVIRONMENT_GET_CAN_DUPE:
        *(bool *)data = true;
        return true;
    case RETRO_ENVIRONMENT_GET_SYSTEM_DIRECTORY:
        *(const char **)data = current->folder;
        return true;
    case RETRO_ENVIRONMENT_SET_PIXEL_FORMAT:
        current->format = *(const enum retro_pixel_format *)data;
        return true;
    case RETRO_ENVIRONMENT_GET_AUDIO_VIDEO_ENABLE:
        *(int *)data = current->is_looking; // bit 0 asks for video, and bit 1 for sound
        return true;
    default:
        return false;
    }
}

static uint32_t read_pixel(const void *row, unsigned x, enum retro_pixel_format format) {
    if (format == RETRO_PIXEL_FORMAT_XRGB8888) return ((const uint32_t *)row)[x] & 0xffffff;
    uint32_t pixel = ((const uint16_t *)row)[x], blue = (pixel & 0x1f) << 3;
    if (format == RETRO_PIXEL_FORMAT_RGB565) return (pixel & 0xf800) << 8 | (pixel & 0x7e0) << 5 | blue;
    return (pixel & 0x7c00) << 9 | (pixel & 0x3e0) << 6 | blue;
}

static void take_picture(const void *pixels, unsigned width, unsigned height, size_t pitch) {
    if (!current->is_looking || !pixels || !width || !height) return; // NULL repeats the last one
    Picture *screen = &current->screen;
    screen->pixels = memory_resize(screen->pixels, (size_t)width * height, sizeof *screen->pixels);
    screen->width = (int)width;
    screen->height = (int)height;
    for (size_t y = 0; y < height; y++)
        for (unsigned x = 0; x < width; x++)
            screen->pixels[y * width + x] = read_pixel((const char *)pixels + y * pitch, x, current->format);
}

static int16_t read_button(unsigned port, unsigned device, unsigned index, unsigned id) {
    bool is_first_pad = port == 0 && device == RETRO_DEVICE_JOYPAD && index == 0;
    return (int16_t)(is_first_pad && id < 16 && (current->buttons >> id & 1));
}

static void ignore_poll(void) {}

static void ignore_sample(int16_t left, int16_t right) {
    (void)left, (void)right;
}

static size_t ignore_samples(const int16_t *samples, size_t count) {
    (void)samples;
    return count;
}

static bool start_core(Emulator *emulator, const char *path, Error *error) {
    emulator->folder = string_format("%s%s", strchr(path, '/') ? "" : "./", path);
    emulator->library = dlopen(emulator->folder, RTLD_NOW | RTLD_LOCAL);
    if (!emulator->library) return FAIL(error, "can't load the libretro core: %s", dlerror());
    strrchr(emulator->folder, '/')[1] = '\0';

#define FIND(name)                                                                                           \
    emulator->name = dlsym(emulator->library, "retro_" #name);                                               \
    if (!emulator->name) return FAIL(error, "%s is not a libretro core: it has no retro_" #name, path);
    CORE_FUNCTIONS(FIND)
    if (emulator->api_version() != RETRO_API_VERSION)
        return FAIL(error, "%s has version %u of the libretro API, not 1", path, emulator->api_version());

    emulator->set_environment(answer_core);
    emulator->set_video_refresh(take_picture);
    emulator->set_audio_sample(ignore_sample);
    emulator->set_audio_sample_batch(ignore_samples);
    emulator->set_input_poll(ignore_poll);
    emulator->set_input_state(read_button);
    emulator->init();
    emulator->is_started = true;
    return true;
}

static bool insert_game(Emulator *emulator, const char *path, Error *error) {
    struct retro_game_info game = {.path = path};
    game.data = emulator->rom = file_read(path, ROM_LIMIT, &game.size, error);
    if (!game.data) return false;
    emulator->has_game = emulator->load_game(&game);
    if (!emulator->has_game) return FAIL(error, "the libretro core can't run %s", path);
    emulator->set_controller_port_device(0, RETRO_DEVICE_JOYPAD);
    if (!emulator->get_memory_data(RETRO_MEMORY_SYSTEM_RAM))
        return FAIL(error, "the libretro core doesn't show the console's RAM");
    return true;
}

Emulator *emulator_open(const char *core_path, const char *rom_path, Error *error) {
    if (current) {
        error_set(error, "another emulator is open");
        return NULL;
    }
    current = NEW(Emulator, 1);
    if (!start_core(current, core_path, error) || !insert_game(current, rom_path, error))
        emulator_close(current);
    return current;
}

void emulator_close(Emulator *emulator) {
    if (emulator->has_game) emulator->unload_game();
    if (emulator->is_started) emulator->deinit();
    if (emulator->library) dlclose(emulator->library);
    free(emulator->screen.pixels);
    free(emulator->folder);
    free(emulator->rom);
    free(emulator);
    current = NULL;
}

void emulator_run(Emulator *emulator, uint16_t buttons) {
    emulator->buttons = buttons;
    emulator->run();
}

Picture emulator_run_and_look(Emulator *emulator, uint16_t buttons) {
    emulator->is_looking = true;
    emulator_run(emulator, buttons);
    emulator->is_looking = false;
    return emulator->screen;
}

const uint8_t *emulator_ram(const Emulator *emulator, size_t *size) {
    *size = emulator->get_memory_size(RETRO_MEMORY_SYSTEM_RAM);
    return emulator->get_memory_data(RETRO_MEMORY_SYSTEM_RAM);
}

size_t emulator_state_size(const Emulator *emulator) {
    return emulator->serialize_size();
}

bool emulator_save_state(Emulator *emulator, void *state, size_t size, Error *error) {
    return emulator->serialize(state, size) || FAIL(error, "the libretro core couldn't make a savestate");
}

bool emulator_load_state(Emulator *emulator, const void *state, size_t size, Error *error) {
    return emulator->unserialize(state, size) || FAIL(error, "the libretro core refused a savestate");
}
