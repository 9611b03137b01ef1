#include "host/io/gif.h"

#include <gif_lib.h>

#include "host/base/memory.h"

enum { MAX_COLOURS = 256 };

struct Gif {
    GifFileType *file; // from the first picture until the end
    ARRAY(uint8_t) bytes;
};

Gif *gif_create(void) {
    return NEW(Gif, 1);
}

void gif_destroy(Gif *gif) {
    if (gif->file) EGifCloseFile(gif->file, NULL);
    free(gif->bytes.items);
    free(gif);
}

static int append_bytes(GifFileType *file, const GifByteType *bytes, int count) {
    Gif *gif = file->UserData;
    ARRAY_APPEND(gif->bytes, bytes, (size_t)count);
    return count;
}

static bool write_header(GifFileType *file, Picture first) {
    static const uint8_t LOOP_FOR_EVER[] = {1, 0, 0};
    EGifSetGifVersion(file, true);
    return EGifPutScreenDesc(file, first.width, first.height, 8, 0, NULL) &&
           EGifPutExtensionLeader(file, APPLICATION_EXT_FUNC_CODE) &&
           EGifPutExtensionBlock(file, 11, "NETSCAPE2.0") &&
           EGifPutExtensionBlock(file, sizeof LOOP_FOR_EVER, LOOP_FOR_EVER) && EGifPutExtensionTrailer(file);
}

// Numbers the picture's colours as they appear. The palette's size is a power of two, as the format requires.
static void index_colours(GifPixelType *indices, ColorMapObject *palette, Picture picture) {
    uint32_t seen[MAX_COLOURS];
    int count = 0;
    for (size_t i = 0; i < (size_t)picture.width * picture.height; i++) {
        uint32_t colour = picture.pixels[i];
        int index = 0;
        while (index < count && seen[index] != colour) index++;
        if (index == count && count < MAX_COLOURS) {
            palette->Colors[count] = (GifColorType){colour >> 16, colour >> 8, colour};
            seen[count++] = colour;
        }
        indices[i] = index % MAX_COLOURS;
    }
    palette->BitsPerPixel = GifBitSize(count);
    palette->ColorCount = 1 << palette->BitsPerPixel;
}

static bool write_picture(GifFileType *file, Picture picture, int centiseconds) {
    GifColorType colours[MAX_COLOURS] = {0};
    ColorMapObject palette = {.Colors = colours};
    int area = picture.width * picture.height;
    GifPixelType *indices = NEW(GifPixelType, area);
    index_colours(indices, &palette, picture);

    GraphicsControlBlock control = {.DelayTime = centiseconds, .TransparentColor = NO_TRANSPARENT_COLOR};
    GifByteType extension[4];
    int extension_size = (int)EGifGCBToExtension(&control, extension);
    bool ok = EGifPutExtension(file, GRAPHICS_EXT_FUNC_CODE, extension_size, extension) &&
              EGifPutImageDesc(file, 0, 0, picture.width, picture.height, false, &palette) &&
              EGifPutLine(file, indices, area);
    free(indices);
    return ok;
}

static bool fail_with(int code, Error *error) {
    return FAIL(error, "can't make a GIF: %s", GifErrorString(code));
}

bool gif_add(Gif *gif, Picture picture, int centiseconds, Error *error) {
    if (!picture.pixels) return FAIL(error, "can't make a GIF of an empty picture");
    if (!gif->file) {
        int code = 0;
        gif->file = EGifOpen(gif, append_bytes, &code);
        if (!gif->file) return fail_with(code, error);
        if (!write_header(gif->file, picture)) return fail_with(gif->file->Error, error);
    }
    if (picture.width != gif->file->SWidth || picture.height != gif->file->SHeight)
        return FAIL(error, "can't make a GIF of pictures that change size");
    return write_picture(gif->file, picture, centiseconds) || fail_with(gif->file->Error, error);
}

const uint8_t *gif_finish(Gif *gif, size_t *size, Error *error) {
    int code = E_GIF_ERR_NOT_WRITEABLE;
    bool ok = (gif->file && EGifCloseFile(gif->file, &code)) || fail_with(code, error);
    gif->file = NULL;
    *size = gif->bytes.count;
    return ok ? gif->bytes.items : NULL;
}
