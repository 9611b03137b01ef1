#include "host/io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/io/json_limits.h"

bool file_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

bool folder_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool folder_make(const char *path, Error *error) {
    if (!*path) return FAIL(error, "can't make a folder with an empty name");
    char *prefix = string_format("%s/", path);
    bool made = true;
    for (char *slash = strchr(prefix + 1, '/'); made && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        int cause = mkdir(prefix, 0777) == 0 ? 0 : errno;
        if (cause && !folder_exists(prefix))
            made = FAIL(error, "can't make the folder %s: %s", prefix, strerror(cause));
        *slash = '/';
    }
    free(prefix);
    return made;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

bool path_remove(const char *path, Error *error) {
    enum { OPEN_FOLDERS = 16 };
    char *name = string_copy(path); // without final slashes, which would follow a link
    for (size_t end = strlen(name); end > 0 && name[end - 1] == '/'; end--) name[end - 1] = '\0';
    const char *slash = strrchr(name, '/'), *last = slash ? slash + 1 : name;
    bool removed = true;
    if (!*last || strcmp(last, ".") == 0 || strcmp(last, "..") == 0) {
        removed = FAIL(error, "can't remove '%s': the path must end in a name", path);
    } else if (nftw(name, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT) {
        removed = FAIL(error, "can't remove %s: %s", path, strerror(errno));
    }
    free(name);
    return removed;
}

bool path_sync(const char *path, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    // Some file systems can't sync a folder, and say so with EINVAL.
    bool synced = (descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL)) ||
                  FAIL(error, "can't sync %s: %s", path, strerror(errno));
    if (descriptor >= 0) close(descriptor);
    return synced;
}

static char *read_stream(FILE *stream, size_t limit, size_t *size, Error *error) {
    struct stat status;
    size_t capacity = 4096, used = 0;
    char *bytes = NULL;
    if (fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode) && (size_t)status.st_size > limit)
        used = status.st_size;
    for (; used <= limit && !feof(stream) && !ferror(stream); capacity *= 2) {
        capacity = MIN(capacity, limit + 1);
        bytes = memory_resize(bytes, capacity + 1, 1);
        used += fread(bytes + used, 1, capacity - used, stream);
    }
    if (used > limit) {
        error_set(error, "it is over the limit of %zu bytes", limit);
    } else if (!bytes || ferror(stream)) {
        error_set(error, "%s", strerror(errno));
    } else {
        bytes[used] = '\0';
        if (size) *size = used;
        return bytes;
    }
    free(bytes);
    return NULL;
}

static char *read_and_close(FILE *stream, const char *path, size_t limit, size_t *size, Error *error) {
    if (!stream) {
        error_set(error, "can't read %s: %s", path, strerror(errno));
        return NULL;
    }
    char *bytes = read_stream(stream, limit, size, error);
    if (!bytes) error_prefix(error, "can't read %s", path);
    fclose(stream);
    return bytes;
}

char *file_read(const char *path, size_t limit, size_t *size, Error *error) {
    return read_and_close(fopen(path, "rbe"), path, limit, size, error);
}

char *file_read_untrusted(const char *path, size_t limit, size_t *size, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor >= 0) fcntl(descriptor, F_SETFL, 0); // a pipe that has a writer is read to its end
    return read_and_close(descriptor >= 0 ? fdopen(descriptor, "rb") : NULL, path, limit, size, error);
}

cJSON *file_read_json(const char *path, Error *error) {
    size_t size;
    char *text = file_read_untrusted(path, JSON_MAX_FILE_BYTES, &size, error);
    if (!text) return NULL;
    if (!json_within_limits(text, size, error)) {
        error_prefix(error, "%s", path);
        free(text);
        return NULL;
    }
    const char *end = text;
    cJSON *json = cJSON_ParseWithOpts(text, &end, true);
    if (!json) {
        int line = 1;
        for (const char *c = text; c < end; c++) line += *c == '\n';
        error_set(error, "%s:%d: not valid JSON", path, line);
    } else if (!cJSON_IsObject(json)) {
        error_set(error, "%s: expected a JSON object", path);
        cJSON_Delete(json);
        json = NULL;
    }
    free(text);
    return json;
}

bool atomic_file_open(AtomicFile *file, const char *path, Error *error) {
    *file = (AtomicFile){.path = string_copy(path),
                         .temporary_path = string_format("%s.%d.part", path, getpid())};
    file->stream = fopen(file->temporary_path, "wbe");
    if (file->stream) return true;
    error_set(error, "can't write %s: %s", path, strerror(errno));
    atomic_file_discard(file);
    return false;
}

bool atomic_file_commit(AtomicFile *file, Error *error) {
    bool whole = fflush(file->stream) == 0 && !ferror(file->stream) && fsync(fileno(file->stream)) == 0 &&
                 rename(file->temporary_path, file->path) == 0;
    if (!whole) error_set(error, "can't write %s: %s", file->path, strerror(errno));
    atomic_file_discard(file);
    return whole;
}

void atomic_file_discard(AtomicFile *file) {
    if (file->stream) {
        fclose(file->stream);
        unlink(file->temporary_path);
    }
    free(file->path);
    free(file->temporary_path);
    *file = (AtomicFile){0};
}

bool file_write(const char *path, const void *bytes, size_t size, Error *error) {
    AtomicFile file;
    if (!atomic_file_open(&file, path, error)) return false;
    fwrite(bytes, 1, size, file.stream);
    return atomic_file_commit(&file, error);
}

bool file_write_json(const char *path, const cJSON *json, Error *error) {
    char *text = cJSON_Print(json);
    if (!text) return FAIL(error, "can't write %s: out of memory", path);
    bool written = file_write(path, text, strlen(text), error);
    free(text);
    return written;
}
