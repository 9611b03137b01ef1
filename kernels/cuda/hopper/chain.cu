// Plans a chain of matmuls over few rows, and launches it. chain_plan.cuh has the design.
#include <algorithm>
#include <array>

#include "kernels/cuda/hopper/chain_loader.cuh"
#include "kernels/cuda/hopper/chain_multiplier.cuh"
#include "kernels/cuda/path.cuh"

using namespace chained;

namespace {

constexpr int LOADING_WARP = WARPGROUP / WARP,
              SIGNALLING_WARP = LOADING_WARP + 1; // after the multiplying ones
constexpr int THREADS = WARPGROUP + 2 * WARP, MOST_RESIDENT = 2;

// A round is one tile for each multiprocessor. Past either of the first two limits, tile_matmul is used,
// since its larger tiles read less.
constexpr int MOST_GROUP_ROWS = 24, MOST_ROUNDS = 3;
// With many rounds of groups' tiles, each takes two panels, which share the reading of their input. With
// plenty, short ones are claimed in runs of about RUN_STEPS.
constexpr int MANY_ROUNDS = 8, PLENTY_OF_ROUNDS = 16, RUN_STEPS = 32;

__global__ __launch_bounds__(THREADS, MOST_RESIDENT) void chain_kernel(const __grid_constant__ Plan plan) {
    extern __shared__ __align__(1024) uint8_t ring[];
    const Schedule &schedule = plan.schedule;
    Cursor cursor = {ring, reinterpret_cast<Tables *>(ring + SLOTS * schedule.slot_bytes),
                     schedule.slot_bytes};
    let_next_kernel_start();
    int first_run = 0;
    if (threadIdx.x == WARPGROUP) first_run = atomicAdd(&schedule.claims->taken, 1);

    // Each miss of the constant cache would add to a tile's latency.
    int chunks = (offsetof(Schedule, links) + schedule.count * sizeof(Link)) / sizeof(uint4);
    for (int i = threadIdx.x; i < chunks; i += THREADS)
        reinterpret_cast<uint4 *>(&cursor.tables->schedule)[i] =
            load_generic(reinterpret_cast<const uint4 *>(&schedule) + i);
    if (threadIdx.x < SLOTS) {
        mbarrier_init(shared_address(&cursor.tables->filled[threadIdx.x]), 1);
        mbarrier_init(shared_address(&cursor.tables->emptied[threadIdx.x]), WARPGROUP);
        fence_async_proxy();
    }
    __syncthreads();
    int warp = warp_uniform(threadIdx.x / WARP);
    if (warp == LOADING_WARP) return Loader(plan, cursor).run(first_run);
    if (warp == SIGNALLING_WARP) return send_signals(*cursor.tables);
    if (threadIdx.x < schedule.maps) prefetch_tensor_map(plan.maps[threadIdx.x]);
    multiply_tiles(cursor, warp);
}

bool overlap(const Tensor &a, const Tensor &b) {
    auto end = [](const Tensor &t) { return tensor_at(t, t.rows - 1, t.heads - 1, t.cols); };
    return tensor_present(a) && tensor_present(b) && a.data < end(b) && b.data < end(a);
}

bool in_chunks(const Tensor &t) {
    return (t.cols | t.row_stride | t.head_stride) % 8 == 0;
}

class Planner {
    CudaBackend &gpu;
    const MatmulChain &chain;
    const ChainLink *links[MAX_LINKS]; // in the order of their tiles
    Plan plan = {};
    Schedule &schedule = plan.schedule;
    int most_bands = 0, group_rows = 0; // of the groups; the latter as it usually is
    int usual_rounds = 0;               // their tiles for each multiprocessor
    int resident;                       // blocks on a multiprocessor
    int64_t most_runs = 0;

    static const Tensor &input(const ChainLink &link) {
        return link.source_rows ? link.source : link.matmul.in;
    }

    static bool writes(const ChainLink &link, const Tensor &t) {
        return overlap(link.matmul.out, t) || overlap(link.hidden, t);
    }

    // A link whose input another writes can't start, so it goes after those that can.
    void order_links() {
        int depths[MAX_LINKS] = {};
        for (int i = 0; i < chain.count; i++) {
            const ChainLink &link = *(links[i] = &chain.links[i]);
            for (int j = 0; j < i; j++) {
                if (writes(chain.links[j], input(link))) depths[i] = std::max(depths[i], depths[j] + 1);
                if (writes(chain.links[j], link.matmul.low) || writes(chain.links[j], link.gate))
                    depths[i] = std::max(depths[i], depths[j]);
            }
        }
        std::stable_sort(links, links + chain.count,
                         [&](auto *a, auto *b) { return depths[a - chain.links] < depths[b - chain.links]; });
    }

    // False if the kernel can't wait for all that writes `t`.
    bool await(int &awaited, int reader, const Tensor &t) {
        awaited = NO_LINK;
        for (int i = 0; i < reader; i++) {
            if (!writes(*links[i], t)) continue;
            if (awaited != NO_LINK || schedule.links[i].grouped != schedule.links[reader].grouped)
                return false;
            schedule.links[awaited = i].is_awaited = true;
        }
        return true;
    }

    // A LoRA factor that all groups share is still applied group by group.
    bool plan_groups() {
        schedule.groups = 1;
        int usual_bands = 0, tiles_across = 0;
        for (int i = 0; i < chain.count; i++) {
            const Matmul &m = links[i]->matmul;
            if (!m.row_starts) continue;
            tiles_across += ceil_div(m.out.cols, PANEL);
            if (schedule.row_starts && m.weight.count <= schedule.groups) continue;
            schedule.row_starts = m.row_starts, schedule.groups = m.weight.count;
            int usual_rows = chain.usual_rows ? chain.usual_rows : m.out.rows;
            most_bands = std::min(m.out.rows, m.weight.count + m.out.rows / MAX_NVFP4_ROWS);
            usual_bands = std::min(usual_rows, m.weight.count);
            group_rows = ceil_div(usual_rows, m.weight.count);
        }
        usual_rounds = usual_bands * tiles_across / gpu.multiprocessors;
        return schedule.groups <= Counters::CHAIN_GROUPS && most_bands <= MAX_BANDS &&
               group_rows <= MOST_GROUP_ROWS;
    }

    int tables_bytes() const {
        return sizeof(Tables) + most_bands * sizeof(Band);
    }

    // Without groups, a block gets all of a multiprocessor's shared memory if its tiles are tall, or if the
    // chain starts with much to read.
    void plan_ring() {
        constexpr int SHARED_BYTES = 228 << 10, RESERVED_BYTES = 1 << 10, MANY_WEIGHTS = 4 << 20;
        resident = MOST_RESIDENT;
        for (int i = 0; i < chain.count && !schedule.row_starts; i++)
            if (links[i]->matmul.out.rows > MAX_ROWS / 2) resident = 1;
        const Weight &first = links[0]->matmul.weight;
        if (!schedule.row_starts && first.type == DTYPE_BF16 &&
            int64_t(first.rows) * first.cols >= MANY_WEIGHTS)
            resident = 1;
        int ring_bytes = SHARED_BYTES / resident - RESERVED_BYTES - tables_bytes();
        schedule.slot_bytes = ring_bytes / SLOTS / 1024 * 1024;
    }

    // Clock cycles for a step of a multiprocessor's tiles. A block waits for its sum and for its ring to
    // fill, and all the blocks' bytes pass through one shared memory.
    int64_t step_clocks(int64_t tiles, int width, int rows, int weight_bytes) const {
        constexpr int SUM_CLOCKS = 150, LOAD_CLOCKS = 2600;
        constexpr int ARRIVING_BYTES = 48, SHARED_BYTES = 128; // in a clock
        int bytes = weight_bytes + rows * ROW_BYTES;
        int read_bytes =
            std::min(PANEL / width, ceil_div(rows, 8)) * weight_bytes + width / 16 * rows * ROW_BYTES;
        if (width == PANEL && rows > MAX_NVFP4_ROWS) read_bytes = bytes; // by wgmma
        int latency = std::max(SUM_CLOCKS, LOAD_CLOCKS * bytes / ((SLOTS - 1) * schedule.slot_bytes));
        return std::max(ceil_div<int64_t>(tiles, resident) * latency,
                        tiles * std::max(bytes / ARRIVING_BYTES, (bytes + read_bytes) / SHARED_BYTES));
    }

    // Takes the tile that finishes soonest, given that links with one input run side by side.
    bool cut_plain(Link &link, const ChainLink &own) const {
        const Matmul &m = own.matmul;
        int processors = schedule.row_starts ? gpu.multiprocessors / 2 : gpu.multiprocessors, cols = 0;
        for (int i = 0; i < chain.count; i++)
            if (!links[i]->matmul.row_starts && input(*links[i]).data == input(own).data)
                cols += links[i]->matmul.out.cols;
        bool is_nvfp4 = m.weight.type == DTYPE_NVFP4;
        int64_t least_clocks = INT64_MAX, tiles = 0;
        for (int width = PANEL; width >= (is_nvfp4 || m.transposed ? PANEL : 16); width /= 2) {
            for (int height = is_nvfp4                        ? MAX_NVFP4_ROWS
                              : width < PANEL || resident > 1 ? MAX_ROWS / 2
                                                              : MAX_ROWS;
                 height >= 16; height /= 2) {
                int rows = std::min(height, ceil_div(m.out.rows, 8) * 8);
                int64_t count = int64_t(ceil_div(cols, width)) * ceil_div(m.out.rows, rows) * m.out.heads;
                int64_t clocks = step_clocks(ceil_div<int64_t>(count, processors), width, rows,
                                             is_nvfp4 ? nvfp4::TILE_BYTES : width * ROW_BYTES);
                if (clocks >= least_clocks) continue;
                least_clocks = clocks, tiles = count, link.width = width, link.band_rows = rows;
            }
        }
        link.bands = ceil_div(m.out.rows, link.band_rows);
        return m.out.rows <= MAX_NVFP4_ROWS || tiles <= MOST_ROUNDS * gpu.multiprocessors;
    }

    // An array [sizes[3], sizes[2], sizes[1], sizes[0]], in boxes of 1 x steps x rows x STEP.
    bool add_map(int &index, const void *data, std::array<cuuint64_t, 4> sizes,
                 std::array<cuuint64_t, 3> strides, cuuint32_t rows, cuuint32_t steps) {
        const cuuint32_t box[4] = {STEP, rows, steps, 1}, every_element[4] = {1, 1, 1, 1};
        for (cuuint64_t &stride : strides) stride *= sizeof(bf16);
        index = schedule.maps++;
        return index < MAX_MAPS &&
               gpu.encode_tensor_map(&plan.maps[index], CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4,
                                     const_cast<void *>(data), sizes.data(), strides.data(), box,
                                     every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                     CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    }

    bool plan_term(int index, int t, const Tensor &in, const Weight &weight) {
        Link &link = schedule.links[index];
        Term &term = link.terms[t];
        term.in = element(in, 0), term.cols = in.cols, term.row_stride = in.row_stride;
        term.steps = ceil_div(in.cols, STEP), term.shared = weight.count == 1;
        if (weight.type == DTYPE_NVFP4) term.tiles = static_cast<const uint8_t *>(weight.data);
        term.weight_bytes = term.tiles ? link.width / PANEL * nvfp4::TILE_BYTES : link.width * ROW_BYTES;
        int most_rows = link.grouped ? MAX_NVFP4_ROWS : link.band_rows, padding = link.grouped ? 2048 : 0;
        int fitting = (schedule.slot_bytes - padding) / (term.weight_bytes + most_rows * ROW_BYTES);
        term.box_steps = link.grouped && term.tiles ? 1 : std::clamp(term.steps, 1, fitting);
        if (!await(link.awaited[t], index, in)) return false;
        if (!tensor_present(in)) return true;
        if (!in_chunks(in) || in.row_stride == 0 || (in.cols > STEP && in.cols % STEP)) return false;

        using Wide = cuuint64_t;
        Wide step = std::min(in.cols, STEP), steps = term.steps, rows = weight.rows, cols = weight.cols;
        if (!link.grouped && !add_map(term.in_map, in.data, {step, Wide(in.rows), steps, Wide(in.heads)},
                                      {Wide(in.row_stride), STEP, Wide(in.heads > 1 ? in.head_stride : STEP)},
                                      link.band_rows, term.box_steps))
            return false;
        if (term.tiles) return !link.transposed;
        if (link.transposed)
            return add_map(term.weight_map, weight.data, {cols, step, steps, Wide(weight.count)},
                           {cols, STEP * cols, rows * cols}, STEP, term.box_steps);
        return add_map(term.weight_map, weight.data, {step, rows, steps, Wide(weight.count)},
                       {cols, STEP, rows * cols}, link.width, term.box_steps);
    }

    bool plan_link(int index) {
        const ChainLink &own = *links[index];
        const Matmul &m = own.matmul;
        Link &link = schedule.links[index];
        if (m.accumulate || m.is_gradient || tensor_present(own.w4a4_room)) return false;
        if ((m.out.type == DTYPE_BF16 && !in_chunks(m.out)) || (own.source_rows && !m.row_starts))
            return false;
        link.out = m.out, link.scale = m.scale, link.tensor_scales = m.weight.tensor_scales;
        link.grouped = m.row_starts, link.transposed = m.transposed;
        link.bias = element(own.bias, 0), link.bias_stride = own.bias.rows > 1 ? own.bias.row_stride : 0;
        link.row_weights = own.row_weights, link.clamp = own.clamp;
        link.gate = element(own.gate, 0), link.gate_stride = own.gate.row_stride;
        link.hidden = element(own.hidden, 0), link.hidden_stride = own.hidden.row_stride;
        link.terms[0].source_rows = own.source_rows;

        // An adapter's first factor is cut so that its tiles take no longer than those that wait for them.
        bool is_narrow = m.weight.type == DTYPE_BF16 && !m.transposed && m.out.cols <= 2 * PANEL;
        link.width = !is_narrow ? PANEL : group_rows > 2 ? 32 : 16;
        if (link.grouped && m.weight.type == DTYPE_NVFP4 && m.out.type == DTYPE_BF16 &&
            usual_rounds >= MANY_ROUNDS)
            link.width = MAX_WIDTH;
        if (!link.grouped && !cut_plain(link, own)) return false;
        link.across = ceil_div(m.out.cols, link.width);
        bool is_plenty = link.grouped && !is_narrow && usual_rounds >= PLENTY_OF_ROUNDS;
        link.run = is_plenty ? std::max(RUN_STEPS / ceil_div(m.in.cols, STEP), 1) : 1;
        link.runs = ceil_div(link.across, link.run);
        most_runs += int64_t(link.runs) * (link.grouped ? most_bands : link.bands * m.out.heads);
        return plan_term(index, 0, input(own), m.weight) && plan_term(index, 1, m.low, m.low_weight) &&
               await(link.awaited[GATE], index, own.gate);
    }

  public:
    Planner(CudaBackend &gpu, const MatmulChain &chain) : gpu(gpu), chain(chain) {}

    bool suits() {
        order_links();
        if (!plan_groups()) return false;
        plan_ring();
        for (schedule.count = 0; schedule.count < chain.count; schedule.count++)
            if (!plan_link(schedule.count)) return false;
        return true;
    }

    void launch() {
        schedule.claims = &gpu.counters->chain_tiles[gpu.chains_launched++ % Counters::CHAIN_TURNS];
        schedule.finished_rows = gpu.counters->chain_rows;
        schedule.claims_once = !schedule.row_starts && most_runs <= resident * gpu.multiprocessors;
        launch_overlapped(gpu, "matmul chain", chain_kernel,
                          std::min<int64_t>(most_runs, resident * gpu.multiprocessors), THREADS,
                          SLOTS * schedule.slot_bytes + tables_bytes(), plan);
    }
};

} // namespace

namespace hopper {

bool fused_chain(CudaBackend &gpu, const MatmulChain &chain) {
    Planner planner(gpu, chain);
    if (!planner.suits()) return false;
    planner.launch();
    return true;
}

} // namespace hopper
