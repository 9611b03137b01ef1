// The activation quantizer's codes and swizzled scales against ModelOpt's and torchao's, byte for byte, on
// the CPU and on the GPU if there is one. tools/reference/w4a4.py writes the fixture.
#include "host/io/safetensors.h"
#include "kernels/backend.h"
#include "kernels/numbers.h"
#include "tests/unit/check.h"

static TensorFiles *fixture;
static Error error;

static void *stored(const char *scheme, const char *part, size_t *bytes) {
    char *name = string_format("%s%s", scheme, part);
    const StoredTensor *tensor = tensor_files_find(fixture, name);
    free(name);
    *bytes = tensor->bytes;
    return tensor_files_read(fixture, tensor, &error);
}

static void *uploaded(Backend *backend, const char *scheme, const char *part) {
    size_t bytes;
    void *host = stored(scheme, part, &bytes), *memory = backend->ops->allocate(backend, bytes);
    backend->ops->upload(backend, memory, host, bytes);
    free(host);
    return memory;
}

// Releases the memory.
static bool equals_stored(Backend *backend, void *memory, size_t size, const char *scheme, const char *part) {
    size_t bytes;
    void *wanted = stored(scheme, part, &bytes), *got = NEW(char, size);
    backend->ops->download(backend, got, memory, size);
    backend->ops->release(backend, memory);
    bool equal = bytes == size && memcmp(got, wanted, size) == 0;
    free(wanted);
    free(got);
    return equal;
}

static void test_scheme(Backend *backend, Tensor in, const char *scheme) {
    const BackendOps *ops = backend->ops;
    size_t codes = (size_t)in.rows * in.cols / 2, scales = swizzled_scale_bytes(in.rows, in.cols);
    size_t tensor_scales = in.rows * sizeof(float);
    PackedRows packed = {ops->allocate(backend, codes), ops->allocate(backend, scales),
                         ops->allocate(backend, tensor_scales)};
    float *input_scale = strcmp(scheme, "dynamic") == 0 ? NULL : uploaded(backend, scheme, ".tensor_scales");
    ops->nvfp4_pack(backend, packed, in, input_scale);
    CHECK(equals_stored(backend, packed.codes, codes, scheme, ".codes"));
    CHECK(equals_stored(backend, packed.scales, scales, scheme, ".scales"));
    CHECK(equals_stored(backend, packed.tensor_scales, tensor_scales, scheme, ".tensor_scales"));
    ops->release(backend, input_scale);
}

static void test_backend(Backend *backend) {
    const int64_t *shape = tensor_files_find(fixture, "input")->shape;
    Tensor halves = tensor_matrix(uploaded(backend, "input", ""), DTYPE_BF16, (int)shape[0], (int)shape[1]);
    Tensor in = halves;
    in.type = backend->activation_type;
    in.data = backend->ops->allocate(backend, sizeof(float) * in.rows * in.cols);
    backend->ops->copy(backend, in, halves);
    test_scheme(backend, in, "stored");
    test_scheme(backend, in, "odd");
    test_scheme(backend, in, "dynamic");
    CHECK(!backend->ops->wait(backend));
    printf("checked on %s\n", backend->description);
    backend->ops->release(backend, in.data);
    backend->ops->release(backend, halves.data);
    backend->ops->close(backend);
}

// It tests the CPU, or with an argument, the GPU.
int main(int argc, char **argv) {
    (void)argv;
    Backend *backend =
        argc > 1 ? cuda_backend_open(0, error.message, sizeof error.message) : cpu_backend_open();
    if (!backend) return no_gpu_status(error.message);
    fixture = tensor_files_open("tests/fixtures/w4a4.safetensors", &error);
    if (!fixture) return puts(error.message), 1;
    test_backend(backend);
    tensor_files_close(fixture);
    return check_status();
}
