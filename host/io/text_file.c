#include "host/io/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "host/base/memory.h"

enum {
    CHUNK = 1 << 16,
    FREE_EXPANSION = 64 << 20, // bytes of output that are always allowed
    MAX_EXPANSION = 500,       // the ratio allowed after those; text has 3 to 20, one repeated line 350
};

// Reads the file `from` to its end. A failed write is left for the caller to find with ferror.
typedef bool Conversion(FILE *to, int from, Error *error);

// zlib passes on unchanged what isn't gzip, so this copies a pipe too.
static bool gunzip(FILE *to, int from, Error *error) {
    gzFile zip = gzdopen(fcntl(from, F_DUPFD_CLOEXEC, 0), "rb");
    if (!zip) return FAIL(error, "%s", strerror(errno));
    char chunk[CHUNK];
    bool ok = true;
    for (int size; ok && !ferror(to) && (size = gzread(zip, chunk, CHUNK)) > 0;) {
        fwrite(chunk, 1, (size_t)size, to);
        if (gztell(zip) > FREE_EXPANSION && gzoffset(zip) > 0 && gztell(zip) / gzoffset(zip) > MAX_EXPANSION)
            ok = FAIL(error, "the gzip data expands over %d times; if that is right, gunzip it first",
                      MAX_EXPANSION);
    }
    int status;
    gzerror(zip, &status);
    if (status == Z_ERRNO)
        ok = FAIL(error, "%s", strerror(errno));
    else if (status != Z_OK)
        ok = FAIL(error, "the gzip data is %s", status == Z_BUF_ERROR ? "cut short" : "damaged");
    gzclose(zip);
    return ok;
}

// iconv's name for the file's encoding, or NULL if it isn't UTF-16. Without a byte-order mark, the first
// character is ASCII beside a zero byte, which no UTF-8 text has.
static const char *utf16_encoding(int file) {
    unsigned char start[2];
    if (pread(file, start, 2, 0) != 2) return NULL;
    int pair = start[0] << 8 | start[1];
    if (pair == 0xfffe || pair == 0xfeff) return "UTF-16";
    if (pair == 0 || (pair & 0x8080)) return NULL;
    return start[1] == 0 ? "UTF-16LE" : start[0] == 0 ? "UTF-16BE" : NULL;
}

static bool from_utf16(FILE *to, int from, Error *error) {
    const char *encoding = utf16_encoding(from);
    iconv_t converter = iconv_open("UTF-8", encoding ? encoding : "UTF-16");
    if ((intptr_t)converter == -1) return FAIL(error, "can't read UTF-16: %s", strerror(errno));
    char input[CHUNK], output[2 * CHUNK];
    off_t offset = 0;
    ssize_t size;
    // A chunk that ends inside a character is converted up to it, and the next one starts there.
    while ((size = pread(from, input, CHUNK, offset)) > 0) {
        char *unread = input, *unwritten = output;
        iconv(converter, &unread, &(size_t){(size_t)size}, &unwritten, &(size_t){sizeof output});
        if (unread == input) break;
        fwrite(output, 1, (size_t)(unwritten - output), to);
        offset += unread - input;
    }
    iconv_close(converter);
    if (size < 0) return FAIL(error, "%s", strerror(errno));
    return size == 0 || FAIL(error, "byte %jd is not valid UTF-16", (intmax_t)offset + 1);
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
    bool ok = to && conversion(to, fileno(from), error);
    if (!to || ferror(to) || fflush(to) != 0)
        ok =
            FAIL(error, "can't unpack it into %s: %s; set TMPDIR to another folder", folder, strerror(errno));
    fclose(from);
    if (ok) return to;
    if (to) fclose(to);
    return NULL;
}

static bool starts_with(FILE *stream, const char magic[2]) {
    char start[2];
    return pread(fileno(stream), start, 2, 0) == 2 && memcmp(start, magic, 2) == 0;
}

FILE *text_file_open(FILE *stream, Error *error) {
    bool is_pipe = lseek(fileno(stream), 0, SEEK_SET) != 0;
    if (is_pipe || starts_with(stream, "\x1f\x8b")) stream = convert(stream, gunzip, error);
    if (stream && utf16_encoding(fileno(stream))) stream = convert(stream, from_utf16, error);
    return stream;
}
