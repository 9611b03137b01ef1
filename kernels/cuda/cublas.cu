// bf16 matmuls through cuBLASLt, which is loaded on demand so that qhost starts where it isn't installed.
#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <map>
#include <string>

#include "kernels/cuda/cublas.cuh"

#define CUBLAS_FUNCTIONS(X)                                                                                  \
    X(cublasLtCreate)                                                                                        \
    X(cublasLtDestroy)                                                                                       \
    X(cublasLtGetStatusString)                                                                               \
    X(cublasLtGetVersion)                                                                                    \
    X(cublasLtMatmul)                                                                                        \
    X(cublasLtMatmulAlgoGetHeuristic)                                                                        \
    X(cublasLtMatmulDescInit_internal)                                                                       \
    X(cublasLtMatmulDescSetAttribute)                                                                        \
    X(cublasLtMatmulPreferenceInit_internal)                                                                 \
    X(cublasLtMatmulPreferenceSetAttribute)                                                                  \
    X(cublasLtMatrixLayoutInit_internal)                                                                     \
    X(cublasLtMatrixLayoutSetAttribute)

struct Cublas {
#define DECLARE(name) decltype(&::name) name;
    CUBLAS_FUNCTIONS(DECLARE)
#undef DECLARE
    cublasLtHandle_t handle;
    void *workspace;
    std::map<std::array<int64_t, 12>, cublasLtMatmulAlgo_t> algorithms;
};

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20;

// out = scale * in W^T, or in W
struct Term {
    Tensor out, in;
    Weight weight;
    float scale;
    bool transposed, accumulate;
};

// cuBLASLt is column-major, so it computes the transpose of `out`, with the weight on the left.
struct Description {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, in, out;
};

void describe_matrices(const Cublas &lt, cublasLtMatrixLayoutOpaque_t &layout, const Tensor &t, int rows) {
    cudaDataType type = t.type == DTYPE_F32 ? CUDA_R_32F : CUDA_R_16BF;
    lt.cublasLtMatrixLayoutInit_internal(&layout, sizeof layout, type, t.cols, rows, t.row_stride);
    if (t.heads == 1) return;
    lt.cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &t.heads,
                                        sizeof t.heads);
    lt.cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &t.head_stride,
                                        sizeof t.head_stride);
}

void describe(const Cublas &lt, Description &d, const Term &term, int rows) {
    cublasOperation_t turn = term.transposed ? CUBLAS_OP_N : CUBLAS_OP_T;
    lt.cublasLtMatmulDescInit_internal(&d.operation, sizeof d.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    lt.cublasLtMatmulDescSetAttribute(&d.operation, CUBLASLT_MATMUL_DESC_TRANSA, &turn, sizeof turn);
    Tensor stack = tensor_matrix(term.weight.data, DTYPE_BF16, term.weight.rows, term.weight.cols);
    stack.heads = term.in.heads;
    stack.head_stride = term.weight.count == 1 ? 0 : int64_t(stack.rows) * stack.cols;
    describe_matrices(lt, d.weight, stack, stack.rows);
    describe_matrices(lt, d.in, term.in, rows);
    describe_matrices(lt, d.out, term.out, rows);
}

bool search(const Cublas &lt, cublasLtMatmulAlgo_t &algorithm, const Term &term, int rows) {
    cublasLtMatmulPreferenceOpaque_t preference;
    lt.cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference);
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        lt.cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(WORKSPACE_BYTES));
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    for (auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        prefer(operand, uint32_t(16));

    Description d;
    describe(lt, d, term, rows);
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    lt.cublasLtMatmulAlgoGetHeuristic(lt.handle, &d.operation, &d.weight, &d.in, &d.out, &d.out, &preference,
                                      1, &best, &found);
    algorithm = best.algo;
    return found > 0;
}

// Rounds up to three significant bits. Row counts change from call to call, and a search costs many launches.
int size_class(int rows) {
    int step = 1;
    while (rows > 8 * step) step *= 2;
    return ceil_div(rows, step) * step;
}

const cublasLtMatmulAlgo_t *algorithm_for(Cublas &lt, const Term &t) {
    int rows = size_class(t.in.rows);
    std::array<int64_t, 12> key = {
        rows,         t.in.heads,       t.in.cols,         t.in.row_stride, t.in.head_stride,
        t.out.cols,   t.out.row_stride, t.out.head_stride, t.out.type,      t.weight.count,
        t.transposed, t.accumulate};
    auto known = lt.algorithms.find(key);
    if (known != lt.algorithms.end()) return &known->second;
    cublasLtMatmulAlgo_t algorithm;
    return search(lt, algorithm, t, rows) ? &(lt.algorithms[key] = algorithm) : nullptr;
}

void multiply(CudaBackend &gpu, const Term &term) {
    Cublas &lt = *gpu.cublas;
    Description d;
    describe(lt, d, term, term.in.rows);
    float kept = term.accumulate ? 1 : 0;
    auto run = [&](const cublasLtMatmulAlgo_t *algorithm) {
        return lt.cublasLtMatmul(lt.handle, &d.operation, &term.scale, term.weight.data, &d.weight,
                                 term.in.data, &d.in, &kept, term.out.data, &d.out, term.out.data, &d.out,
                                 algorithm, lt.workspace, WORKSPACE_BYTES, gpu.stream);
    };
    cublasStatus_t status = run(algorithm_for(lt, term));
    // A size class's algorithm may refuse one of its members. Without one, cuBLASLt searches for itself.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) status = run(nullptr);
    if (status != CUBLAS_STATUS_SUCCESS)
        gpu.fail("cuBLASLt failed on %d rows and a %d x %d weight: %s", term.in.rows, term.weight.rows,
                 term.weight.cols, lt.cublasLtGetStatusString(status));
}

// The library stays loaded for the life of the process.
bool load_functions(CudaBackend &gpu, Cublas &lt) {
    std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    void *library = dlopen(name.c_str(), RTLD_NOW);
    if (!library) library = dlopen((QHOST_CUDA_LIBRARIES "/" + name).c_str(), RTLD_NOW);
    bool loaded = library;
#define LOAD(name) loaded = loaded && (lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(library, #name)));
    CUBLAS_FUNCTIONS(LOAD)
#undef LOAD
    if (!loaded) gpu.fail("cannot load cuBLASLt; add its folder to LD_LIBRARY_PATH: %s", dlerror());
    return loaded;
}

} // namespace

bool CudaBackend::open_cublas() {
    cublas = new Cublas();
    if (!load_functions(*this, *cublas)) return false;
    cublas_version = int(cublas->cublasLtGetVersion());
    cublasStatus_t status = cublas->cublasLtCreate(&cublas->handle);
    if (status != CUBLAS_STATUS_SUCCESS)
        fail("cannot start cuBLASLt: %s", cublas->cublasLtGetStatusString(status));
    return !failed && check(cudaMalloc(&cublas->workspace, WORKSPACE_BYTES), "opening the GPU");
}

void CudaBackend::close_cublas() {
    if (!cublas) return;
    cudaFree(cublas->workspace);
    if (cublas->handle) cublas->cublasLtDestroy(cublas->handle);
    delete cublas;
}

// The small term goes first, where its rounding costs least.
void cublas_matmul(CudaBackend &gpu, const Matmul &p) {
    bool has_low = tensor_present(p.low);
    if (has_low) multiply(gpu, {p.out, p.low, p.low_weight, 1, p.transposed, p.accumulate});
    multiply(gpu, {p.out, p.in, p.weight, p.scale, p.transposed, p.accumulate || has_low});
}

bool cublas_fp4_matmul(CudaBackend &gpu, Tensor out, PackedRows in, PackedRows weight, int cols) {
#if CUBLAS_VERSION >= 120800
    const Cublas &lt = *gpu.cublas;
    Description d;
    lt.cublasLtMatmulDescInit_internal(&d.operation, sizeof d.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    bool described = true;
    auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
        described &= lt.cublasLtMatmulDescSetAttribute(&d.operation, attribute, &value, sizeof value) ==
                     CUBLAS_STATUS_SUCCESS;
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, in.scales);
    lt.cublasLtMatrixLayoutInit_internal(&d.weight, sizeof d.weight, CUDA_R_4F_E2M1, cols, out.cols, cols);
    lt.cublasLtMatrixLayoutInit_internal(&d.in, sizeof d.in, CUDA_R_4F_E2M1, cols, out.rows, cols);
    describe_matrices(lt, d.out, out, out.rows);
    float one = 1, zero = 0;
    return described && lt.cublasLtMatmul(lt.handle, &d.operation, &one, weight.codes, &d.weight, in.codes,
                                          &d.in, &zero, out.data, &d.out, out.data, &d.out, nullptr,
                                          lt.workspace, WORKSPACE_BYTES, gpu.stream) == CUBLAS_STATUS_SUCCESS;
#else
    return false;
#endif
}
