#include "host/dist/joint_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "host/base/memory.h"
#include "host/dist/world.h"

enum { BLOCK_BYTES = 4096, RUN_BYTES = 8 << 20, LEAST_DIRECT_BYTES = 128 << 10 };

static uint32_t term_of(uLong range_checksum, int64_t bytes_after) {
    return (uint32_t)crc32_combine(range_checksum, 0, bytes_after);
}

static bool fail_to_write(const JointFile *file, Error *error) {
    return FAIL(error, "can't write %s: %s", file->target.path, strerror(errno));
}

// Allocating the whole file first finds a full disk before anything is written.
static bool create(JointFile *file, const char *path, Error *error) {
    if (!atomic_file_open(&file->target, path, error)) return false;
    int descriptor = fileno(file->target.stream);
    return fallocate(descriptor, 0, 0, file->size) == 0 ||
           (errno == EOPNOTSUPP && ftruncate(descriptor, file->size) == 0) || fail_to_write(file, error);
}

static bool join(JointFile *file, const char *path, const char *temporary_path, Error *error) {
    int descriptor = open(temporary_path, O_WRONLY | O_CLOEXEC);
    file->target = (AtomicFile){descriptor < 0 ? NULL : fdopen(descriptor, "wb"), string_copy(path)};
    return file->target.stream ||
           FAIL(error, "rank %d can't write %s: %s; every node must reach its folder by the same path",
                world_rank(), path, strerror(errno));
}

bool joint_file_open(JointFile *file, const char *path, int64_t size, bool is_summed, Error *error) {
    *file = (JointFile){.size = size, .is_summed = is_summed};
    if (!world_agree(world_rank() > 0 || create(file, path, error), error)) return false;
    const char *own = file->target.temporary_path;
    char *temporary_path = world_gather(own, own ? strlen(own) + 1 : 0, NULL);
    bool opened = world_rank() == 0 || join(file, path, temporary_path, error);
    file->run = aligned_alloc(BLOCK_BYTES, RUN_BYTES);
    file->direct = file->run ? open(temporary_path, O_WRONLY | O_CLOEXEC | O_DIRECT) : -1;
    opened = opened && (file->run || FAIL(error, "out of host memory"));
    free(temporary_path);
    return world_agree(opened, error);
}

static bool write_range(const JointFile *file, int descriptor, size_t start, size_t end) {
    while (start < end) {
        ssize_t written = pwrite(descriptor, file->run + start, end - start, file->run_base + (int64_t)start);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) start += written;
    }
    return true;
}

// The page cache allows one writer of a file at a time, and fills memory with a second copy. So a long run's
// whole blocks are written with O_DIRECT, where the file system allows it.
static bool write_run(JointFile *file, Error *error) {
    size_t start = file->run_start, end = file->run_end;
    size_t first = round_up(start, BLOCK_BYTES), last = end - end % BLOCK_BYTES;
    int cached = fileno(file->target.stream);
    if (file->is_summed)
        file->term ^= term_of(crc32_z(0, (Bytef *)file->run + start, end - start),
                              file->size - file->run_base - (int64_t)end);
    if (last < first + LEAST_DIRECT_BYTES || !write_range(file, file->direct, first, last))
        first = last = end;
    file->run_start = end;
    return (write_range(file, cached, start, first) && write_range(file, cached, last, end)) ||
           fail_to_write(file, error);
}

bool joint_file_write(JointFile *file, int64_t offset, const void *bytes, size_t size, Error *error) {
    for (size_t done = 0, count; done < size; done += count, offset += (int64_t)count) {
        if (file->run_end == RUN_BYTES || offset != file->run_base + (int64_t)file->run_end) {
            if (!write_run(file, error)) return false;
            file->run_start = file->run_end = offset % BLOCK_BYTES;
            file->run_base = offset - offset % BLOCK_BYTES;
        }
        count = MIN(size - done, RUN_BYTES - file->run_end);
        memcpy(file->run + file->run_end, (const char *)bytes + done, count);
        file->run_end += count;
    }
    return true;
}

bool joint_file_sync(JointFile *file, Error *error) {
    return write_run(file, error) && (fsync(fileno(file->target.stream)) == 0 || fail_to_write(file, error));
}

void joint_file_close(JointFile *file) {
    if (file->run && file->direct >= 0) close(file->direct);
    free(file->run);
    file->run = NULL;
    if (file->target.stream && !file->target.temporary_path) {
        fclose(file->target.stream);
        file->target.stream = NULL;
    }
    atomic_file_discard(&file->target);
}

static bool sum_share(uint32_t *term, int descriptor) {
    enum { BLOCK = 1 << 18 };
    struct stat status;
    if (fstat(descriptor, &status) != 0) return false;
    int64_t share = status.st_size / world_size() + 1, at = MIN(share * world_rank(), status.st_size),
            end = MIN(at + share, status.st_size);
    Bytef *block = NEW(Bytef, BLOCK);
    uLong checksum = 0;
    for (ssize_t got; at < end && (got = pread(descriptor, block, MIN(end - at, BLOCK), at)) > 0; at += got)
        checksum = crc32_z(checksum, block, got);
    free(block);
    *term = term_of(checksum, status.st_size - end);
    return at == end;
}

bool joint_file_checksum(uint32_t *checksum, const char *path, Error *error) {
    uint32_t term = 0;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool read = (descriptor >= 0 && sum_share(&term, descriptor)) ||
                FAIL(error, "can't read %s: %s", path, strerror(errno));
    if (descriptor >= 0) close(descriptor);
    uint32_t *terms = world_gather(&term, sizeof term, NULL);
    *checksum = 0;
    for (int rank = 0; rank < world_size(); rank++) *checksum ^= terms[rank];
    free(terms);
    return world_agree(read, error);
}
