// Chooses between native and emulated W4A4, and checks the native form against the emulation before use.
#include "kernels/cuda/w4a4/w4a4.cuh"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "kernels/numbers.h"

namespace {

// Each matrix costs the native form five launches and a copy, which about this many rows should repay.
constexpr int NATIVE_ROWS = 512;

void emulate(CudaBackend &gpu, Matmul p, const float *input_scales, Tensor room) {
    round_inputs(gpu, room, p, input_scales);
    p.in = room;
    gpu.ops->matmul(&gpu, &p);
}

// The native form waits for the groups' sizes, which a graph can't, and cuBLASLt isn't exact.
bool suits_native(const CudaBackend &gpu, const Matmul &p) {
    return gpu.fp4 != Fp4::EMULATED && !gpu.exact && !gpu.capturing && p.out.type == DTYPE_BF16 &&
           p.weight.rows % 8 == 0 && p.weight.cols % 32 == 0 &&
           (gpu.fp4 != Fp4::NATIVE_IF_LARGE || p.in.rows / p.weight.count >= NATIVE_ROWS);
}

void w4a4_matmul(Backend *backend, const Matmul *p, const float *input_scales, Tensor room) {
    CudaBackend &gpu = cuda(backend);
    if (!suits_native(gpu, *p) || !native_matmul(gpu, *p, input_scales)) emulate(gpu, *p, input_scales, room);
}

// A seeded matmul with partly filled tiles on every side.
class Trial {
    static constexpr int ROWS = 300, OUTPUTS = 328, COLS = 288;
    CudaBackend &gpu;
    std::vector<void *> held;

    void *take(size_t bytes) {
        held.push_back(gpu.ops->allocate(&gpu, bytes));
        if (!held.back()) gpu.fail("out of GPU memory");
        return held.back();
    }
    Tensor matrix(int rows, int cols) {
        return tensor_matrix(take(sizeof(bf16) * rows * cols), DTYPE_BF16, rows, cols);
    }
    std::vector<uint16_t> read(const Tensor &t) {
        std::vector<uint16_t> values(t.rows * t.cols);
        gpu.ops->download(&gpu, values.data(), t.data, values.size() * sizeof(bf16));
        return values;
    }

  public:
    explicit Trial(CudaBackend &gpu) : gpu(gpu) {}
    ~Trial() {
        for (void *memory : held) gpu.ops->release(&gpu, memory);
    }

    // The native result's relative distance from the emulated one, or -1 if there is none.
    double error() {
        Tensor values = matrix(OUTPUTS, COLS), room = matrix(ROWS, COLS);
        auto *codes = static_cast<uint8_t *>(take(OUTPUTS * COLS)), *scales = codes + OUTPUTS * COLS / 2;
        Weight weight = {take(gpu.ops->nvfp4_bytes(OUTPUTS, COLS)), DTYPE_NVFP4, 1, OUTPUTS, COLS,
                         static_cast<float *>(take(sizeof(float)))};
        Matmul p = {matrix(ROWS, OUTPUTS), matrix(ROWS, COLS), weight};
        if (gpu.failed) return -1;
        float tensor_scale = nvfp4_tensor_scale(NOISE_BELL_MAX);
        p.scale = 1;
        gpu.ops->fill_noise(&gpu, p.in, 1, 1);
        gpu.ops->fill_noise(&gpu, values, 2, 1);
        gpu.ops->nvfp4_quantize(&gpu, codes, scales, values, tensor_scale);
        gpu.ops->nvfp4_store(&gpu, weight, 0, codes, scales);
        gpu.ops->upload(&gpu, weight.tensor_scales, &tensor_scale, sizeof tensor_scale);
        gpu.ops->zero(&gpu, p.out.data, sizeof(bf16) * ROWS * OUTPUTS);
        if (!native_matmul(gpu, p, nullptr)) return -1;
        std::vector<uint16_t> native = read(p.out);
        emulate(gpu, p, nullptr, room);
        std::vector<uint16_t> emulated = read(p.out);
        double squares = 0, error_squares = 0;
        for (size_t i = 0; i < native.size(); i++) {
            squares += pow(bf16_decode(emulated[i]), 2);
            error_squares += pow(bf16_decode(native[i]) - bf16_decode(emulated[i]), 2);
        }
        return sqrt(error_squares / squares);
    }
};

Fp4 wanted_form(CudaBackend &gpu) {
    const char *variable = getenv("QHOST_FP4");
    std::string wanted = variable && *variable ? variable : "auto";
    int device = 0, major = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (wanted == "auto") return major >= 10 ? Fp4::NATIVE_IF_LARGE : Fp4::EMULATED;
    if (wanted == "native") return Fp4::NATIVE;
    if (wanted == "simulated") return Fp4::SIMULATED;
    if (wanted != "emulated")
        gpu.fail("QHOST_FP4 must be auto, emulated, native or simulated, got '%.100s'", variable);
    return Fp4::EMULATED;
}

const char *start_w4a4(Backend *backend, char *why, size_t why_size) {
    constexpr double TOLERANCE = 0.01; // each form rounds to bf16 twice, which gives about 0.003
    CudaBackend &gpu = cuda(backend);
    gpu.fp4 = wanted_form(gpu);
    if (gpu.fp4 == Fp4::EMULATED) return "emulated";
    double error = Trial(gpu).error();
    if (error >= 0 && error <= TOLERANCE) return gpu.fp4 == Fp4::SIMULATED ? "simulated" : "native";
    if (error < 0)
        snprintf(why, why_size, "cuBLASLt has no FP4 matmul for this GPU; it takes Blackwell and CUDA 12.8");
    else
        snprintf(why, why_size, "the native FP4 matmul is %.2g%% away from the emulation", 100 * error);
    gpu.fp4 = Fp4::EMULATED;
    return "emulated";
}

} // namespace

void cuda_add_w4a4_ops(BackendOps &ops) {
    ops.start_w4a4 = start_w4a4;
    ops.w4a4_matmul = w4a4_matmul;
    ops.nvfp4_pack = pack_inputs;
}
