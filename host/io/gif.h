// A looping GIF, made in memory from pictures of few colours.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "host/base/error.h"

typedef struct {
    uint32_t *pixels; // [height, width], each 0xRRGGBB
    int width, height;
} Picture;

typedef struct Gif Gif;

Gif *gif_create(void);
void gif_destroy(Gif *gif);

// Every picture has the first one's size. Colours past a picture's 256th are drawn as its first.
bool gif_add(Gif *gif, Picture picture, int centiseconds, Error *error);

// Ends the animation. The file's bytes last as long as `gif`.
const uint8_t *gif_finish(Gif *gif, size_t *size, Error *error);
