// Whole files and folders. Errors name the path.
#pragma once

#include <cjson/cJSON.h>
#include <stddef.h>
#include <stdio.h>

#include "host/base/error.h"

bool file_exists(const char *path);
bool folder_exists(const char *path);

// Makes the folder and its missing parents.
bool folder_make(const char *path, Error *error);

// Removes a file, a link or a whole folder, never what a link points to. A missing path is no error.
bool path_remove(const char *path, Error *error);

// Calls fsync on a file or a folder.
bool path_sync(const char *path, Error *error);

// The file's bytes and a final NUL, to be freed. `size` may be NULL. Refuses a file over `limit` bytes.
char *file_read(const char *path, size_t limit, size_t *size, Error *error);
// The same, but it doesn't block on a named pipe with no writer, which an unpacked archive can hold.
char *file_read_untrusted(const char *path, size_t limit, size_t *size, Error *error);

// Reads a file that holds one JSON object. Release it with cJSON_Delete.
cJSON *file_read_json(const char *path, Error *error);

// A file that appears whole or not at all: it is written beside its path, then synced and renamed.
typedef struct {
    FILE *stream;
    char *path, *temporary_path;
} AtomicFile;

bool atomic_file_open(AtomicFile *file, const char *path, Error *error);
bool atomic_file_commit(AtomicFile *file, Error *error); // reports any failed write; always closes it
void atomic_file_discard(AtomicFile *file);

// These write atomically.
bool file_write(const char *path, const void *bytes, size_t size, Error *error);
bool file_write_json(const char *path, const cJSON *json, Error *error);
