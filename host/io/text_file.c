#include "host/io/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>
#include <zlib.h>

#include "host/base/memory.h"

enum {
    CHUNK = 1 << 16,
    FREE_EXPANSION = 64 << 20, // bytes that any gzip file may give
    MAX_EXPANSION = 500,       // beyond them. Text gives 3 to 20, and one line repeated about 350.
};

// Reads `from` to its end. A failed read or write is left for the caller to find with ferror.
typedef bool Conversion(FILE *to, FILE *from, Error *error);

static bool copy(FILE *to, FILE *from, Error *error) {
    (void)error;
    char chunk[CHUNK];
    while (!feof(from) && !ferror(from) && !ferror(to)) fwrite(chunk, 1, fread(chunk, 1, CHUNK, from), to);
    return true;
}

static bool inflate_members(FILE *to, FILE *from, z_stream *zip, unsigned char input[CHUNK], Error *error) {
    unsigned char output[CHUNK];
    int64_t consumed = 0, produced = 0;
    int status = Z_OK;
    while (!ferror(to)) {
        if (zip->avail_in == 0) {
            zip->next_in = input;
            zip->avail_in = (uInt)fread(input, 1, CHUNK, from);
            consumed += zip->avail_in;
        }
        if (status == Z_STREAM_END) {
            if (zip->avail_in == 0) break;
            inflateReset(zip); // files that were joined with cat, or written by pigz or bgzip
        }
        zip->next_out = output;
        zip->avail_out = CHUNK;
        status = inflate(zip, Z_NO_FLUSH);
        if (status == Z_BUF_ERROR) return FAIL(error, "the gzip data is cut short");
        if (status != Z_OK && status != Z_STREAM_END)
            return FAIL(error, "the gzip data is damaged: %s", zip->msg ? zip->msg : zError(status));
        produced += CHUNK - zip->avail_out;
        if (produced > FREE_EXPANSION && produced > MAX_EXPANSION * (consumed - zip->avail_in))
            return FAIL(error, "the gzip data expands over %d times; if that is right, gunzip it first",
                        MAX_EXPANSION);
        fwrite(output, 1, CHUNK - zip->avail_out, to);
    }
    return true;
}

static bool gunzip(FILE *to, FILE *from, Error *error) {
    z_stream zip = {0};
    unsigned char input[CHUNK];
    if (inflateInit2(&zip, 16 + MAX_WBITS) != Z_OK) return FAIL(error, "zlib can't start");
    bool ok = inflate_members(to, from, &zip, input, error);
    inflateEnd(&zip);
    return ok;
}

enum { NO_UNIT = -1, HALF_UNIT = 0xdc00 }; // half a unit is as wrong as a lone low surrogate

static int32_t read_unit(FILE *from, bool big_endian) {
    int first = getc_unlocked(from);
    if (first == EOF) return NO_UNIT;
    int second = getc_unlocked(from);
    if (second == EOF) return HALF_UNIT;
    return big_endian ? first << 8 | second : second << 8 | first;
}

static bool from_utf16(FILE *to, FILE *from, bool big_endian, Error *error) {
    size_t line = 1;
    for (int32_t character; (character = read_unit(from, big_endian)) != NO_UNIT;) {
        if (character >= 0xd800 && character < 0xe000) {
            int32_t low = character < 0xdc00 ? read_unit(from, big_endian) : 0;
            if (low < 0xdc00 || low >= 0xe000) return FAIL(error, "line %zu is not valid UTF-16", line);
            character = 0x10000 + ((character - 0xd800) << 10) + (low - 0xdc00);
        }
        line += character == '\n';
        uint8_t bytes[4];
        fwrite_unlocked(bytes, 1, (size_t)utf8proc_encode_char(character, bytes), to);
    }
    return true;
}

static bool from_utf16_little(FILE *to, FILE *from, Error *error) {
    return from_utf16(to, from, false, error);
}

static bool from_utf16_big(FILE *to, FILE *from, Error *error) {
    return from_utf16(to, from, true, error);
}

static FILE *open_scratch(const char *folder) {
    char *path = string_format("%s/qhost-data-XXXXXX", folder);
    int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor >= 0) unlink(path);
    free(path);
    return descriptor >= 0 ? fdopen(descriptor, "w+b") : NULL;
}

// Closes `from`.
static FILE *convert(FILE *from, Conversion *conversion, Error *error) {
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder) folder = "/tmp";
    FILE *to = open_scratch(folder);
    bool ok = to && conversion(to, from, error);
    if (!to || ferror(to) || fflush(to) != 0)
        ok =
            FAIL(error, "can't unpack it into %s: %s; set TMPDIR to another folder", folder, strerror(errno));
    if (ferror(from)) ok = FAIL(error, "%s", strerror(errno));
    fclose(from);
    if (ok) return to;
    if (to) fclose(to);
    return NULL;
}

// The first two bytes, high then low, or -1. Leaves the stream at its start.
static int first_pair(FILE *stream) {
    unsigned char bytes[2];
    bool has_both = fseeko(stream, 0, SEEK_SET) == 0 && fread(bytes, 1, 2, stream) == 2;
    return fseeko(stream, 0, SEEK_SET) == 0 && has_both ? bytes[0] << 8 | bytes[1] : -1;
}

FILE *text_file_open(FILE *stream, Error *error) {
    if (fseeko(stream, 0, SEEK_SET) != 0) stream = convert(stream, copy, error);
    if (stream && first_pair(stream) == 0x1f8b) stream = convert(stream, gunzip, error);
    int pair = stream ? first_pair(stream) : -1;
    if (pair <= 0) return stream;
    // Without a byte-order mark, UTF-16 shows in the zero half of an ASCII character.
    if (pair == 0xfffe || (pair & 0x80ff) == 0) return convert(stream, from_utf16_little, error);
    if (pair == 0xfeff || pair < 0x80) return convert(stream, from_utf16_big, error);
    return stream;
}
