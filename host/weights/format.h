// The ways in which a checkpoint stores a matrix. Each format says how to recognize, check and read one, and
// everything else works from what it reads. docs/architecture.md says how to add one.
#pragma once

#include "host/io/safetensors.h"
#include "host/model/model.h"

// One matrix of a checkpoint, [rows, cols]. It need not be there until its format has checked it.
typedef struct {
    TensorFiles *files;
    Name stem; // its tensors are STEM.weight, STEM.weight_scale and so on
    int rows, cols;
    BlockSize fp8_block;
    // Or else it is expert `matrix` of this module's stack, whose values are in this tensor.
    const Module *module;
    int matrix;
    StoredTensor *stack;
} StoredMatrix;

// Memory of the caller's, which a format reads into if it takes the values and scales as they are stored.
typedef struct {
    void *values;
    uint8_t *scales;
} Place;

// A slice of one, in host memory.
typedef struct {
    DType type;
    void *values;    // for NVFP4, the codes
    uint8_t *scales; // NVFP4 only, as is the next
    float tensor_scale;
    size_t rounded; // weights that NVFP4 can't hold as they are stored
    Place place;    // optional
} HostMatrix;

typedef struct Format Format;

struct Format {
    DType type;        // that it is read as; a GPU holds F32 as BF16
    bool is_quantized; // so a plain checkpoint can't copy it
    bool divides;      // by its tensor and input scales, where others multiply
    bool (*holds)(const StoredMatrix *);
    bool (*check)(const Format *, const StoredMatrix *, Error *); // takes its tensors
    bool (*read)(const Format *, HostMatrix *, const StoredMatrix *, Slice, Error *);

    // What follows the stem in its tensors' names, or a stack's name; or NULL.
    const char *values, *scales, *tensor_scale, *input_scale;
};

// Never NULL: what no format holds gets the last, whose check says what is wrong.
const Format *format_of(const StoredMatrix *matrix);

// The tensor that holds the values of all the module's experts, or NULL.
StoredTensor *stored_stack(const TensorFiles *files, const Module *module);

StoredTensor *stored_part(const StoredMatrix *matrix, const char *suffix); // NULL if absent
Name stored_name(const StoredMatrix *matrix, const char *suffix);

// These two follow the format's check. Call host_matrix_free whether or not the first succeeds. It takes a
// `host` that is zeroed but for its place.
bool stored_read(HostMatrix *host, const StoredMatrix *matrix, Slice slice, Error *error);
// It adds HostMatrix.rounded to `rounded`, unless that is NULL.
bool stored_decode(float *values, const StoredMatrix *matrix, Slice slice, size_t *rounded, Error *error);
void host_matrix_free(HostMatrix *host);

static inline bool host_matrix_is_in_place(const HostMatrix *host) {
    return host->values && host->values == host->place.values;
}
