// Plans a chain of matmuls over few rows, and launches it. chain_plan.cuh has the design.
#include <algorithm>
#include <array>

#include "kernels/cuda/hopper/chain_loader.cuh"
#include "kernels/cuda/hopper/chain_multiplier.cuh"
#include "kernels/cuda/path.cuh"

using namespace chained;

namespace {

constexpr int THREADS = WARPS * WARP, MOST_RESIDENT = 2;

// A round is one tile for each multiprocessor. Past either of these limits, tile_matmul is used, since its
// larger tiles read less.
constexpr int MOST_GROUP_ROWS = 24, MOST_ROUNDS = 3;

__global__ __launch_bounds__(THREADS, MOST_RESIDENT) void chain_kernel(const __grid_constant__ Plan plan) {
    extern __shared__ __align__(ALIGNMENT) uint8_t ring[];
    const Schedule &schedule = plan.schedule;
    Tables &tables = *reinterpret_cast<Tables *>(ring + schedule.ring_bytes);
    let_next_kernel_start();
    int first_tile = 0;
    if (threadIdx.x == INPUT_WARP * WARP) first_tile = claim_early(schedule);

    // Each miss of the constant cache would add to a tile's latency.
    static_assert(sizeof schedule <= THREADS * sizeof(uint4));
    if (threadIdx.x < sizeof schedule / sizeof(uint4))
        reinterpret_cast<uint4 *>(&tables.schedule)[threadIdx.x] =
            load_generic(reinterpret_cast<const uint4 *>(&schedule) + threadIdx.x);
    if (threadIdx.x < SLOTS) {
        mbarrier_init(shared_address(&tables.filled[threadIdx.x]), 1 + WARP); // the weights, and the input
        mbarrier_init(shared_address(&tables.emptied[threadIdx.x]), WARPGROUP);
        fence_async_proxy();
    }
    __syncthreads();
    Cursor cursor = {tables, uint32_t(warp_uniform(shared_address(ring)))};
    int warp = warp_uniform(threadIdx.x / WARP);
    if (warp == INPUT_WARP) return InputLoader(plan, cursor).run(first_tile);
    if (warp == WEIGHT_WARP) return WeightLoader(plan, cursor).run();
    if (warp == SIGNALLING_WARP) return send_signals(tables);
    if (threadIdx.x < schedule.maps) prefetch_tensor_map(plan.maps[threadIdx.x]);
    multiply_tiles(cursor);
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
    int most_bands = 0, usual_bands = 0; // of the groups
    int group_rows = 0;                  // usually
    int resident = 1;                    // blocks on a multiprocessor
    int processors;                      // that links without groups may count on
    int64_t most_tiles = 0;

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
        for (int i = 0; i < chain.count; i++) {
            const Matmul &m = links[i]->matmul;
            if (!m.row_starts) continue;
            if (schedule.row_starts && m.weight.count <= schedule.groups) continue;
            schedule.row_starts = m.row_starts, schedule.groups = m.weight.count;
            int usual_rows = chain.usual_rows ? chain.usual_rows : m.out.rows;
            most_bands = std::min(m.out.rows, m.weight.count + m.out.rows / MAX_NVFP4_ROWS);
            usual_bands = std::min(usual_rows, m.weight.count);
            group_rows = ceil_div(usual_rows, m.weight.count);
        }
        return schedule.groups <= Counters::CHAIN_GROUPS && most_bands <= MAX_BANDS &&
               group_rows <= MOST_GROUP_ROWS;
    }

    // They also keep what wgmma reads past the ring's last narrow operand inside the block's memory.
    int tables_bytes() const {
        return std::max<int>(sizeof(Tables) + most_bands * sizeof(Band), PANEL * ROW_BYTES - ALIGNMENT);
    }

    // Decoding NVFP4 takes two blocks to keep up with memory. A block that has its multiprocessor to itself
    // can't start beside another kernel's. So such a chain leaves some out: half if it is small, as a router
    // is, or an eighth if it has few rows.
    void plan_blocks() {
        constexpr int SHARED_BYTES = 228 << 10, RESERVED_BYTES = 1 << 10, SMALL = 4 << 20, FEW_ROWS = 16;
        int rows = links[0]->matmul.out.rows;
        int64_t size = 0;
        for (int i = 0; i < chain.count; i++) {
            const Matmul &m = links[i]->matmul;
            size += int64_t(m.weight.rows) * m.weight.cols * ceil_div(rows, MAX_ROWS);
            if (m.row_starts || m.weight.type == DTYPE_NVFP4) resident = MOST_RESIDENT;
        }
        int eighths = schedule.row_starts || size < SMALL ? 4 : rows <= FEW_ROWS ? 7 : 8;
        processors = std::max(gpu.multiprocessors * eighths / 8, 1);
        schedule.ring_bytes = (SHARED_BYTES / resident - RESERVED_BYTES - tables_bytes()) & -ALIGNMENT;
    }

    static int step_bytes(const Weight &weight, int width) {
        return weight.type == DTYPE_NVFP4 ? width / PANEL * nvfp4::TILE_BYTES : width * ROW_BYTES;
    }

    // Clock cycles for a tile's step: to take in its bytes, or to multiply them.
    static int step_clocks(int rows, int weight_bytes) {
        constexpr int ARRIVING_BYTES = 48; // in a clock
        int height = 8;
        while (height < rows) height *= 2;
        return std::max({(weight_bytes + rows * ROW_BYTES) / ARRIVING_BYTES, PANEL + height, 2 * height});
    }

    // Takes the tile that finishes soonest, given that links with one input run side by side. A short sum
    // keeps whole panels, which leaves blocks free to fetch the next link's weights.
    bool cut_plain(Link &link, const ChainLink &own) const {
        constexpr int SHORT_SUM = 8 * STEP;
        const Matmul &m = own.matmul;
        bool is_nvfp4 = m.weight.type == DTYPE_NVFP4;
        int narrowest = is_nvfp4 || m.transposed || m.in.cols <= SHORT_SUM ? PANEL : 8;
        int64_t least_clocks = INT64_MAX, tiles = 0;
        for (int width = narrowest; width <= PANEL; width += 8) {
            if (tensor_present(own.gate) && STEP % width) continue; // its gates must lie in one step
            int across = 0;
            for (int i = 0; i < chain.count; i++)
                if (!links[i]->matmul.row_starts && input(*links[i]).data == input(own).data)
                    across += ceil_div(links[i]->matmul.out.cols, width);
            for (int height = 16; height <= (is_nvfp4 ? MAX_NVFP4_ROWS : MAX_ROWS / resident); height *= 2) {
                int rows = std::min(height, m.out.rows);
                int64_t count = int64_t(across) * ceil_div(m.out.rows, rows) * m.out.heads;
                int64_t clocks =
                    ceil_div<int64_t>(count, processors) * step_clocks(rows, step_bytes(m.weight, width));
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

    // A slot usually takes a third of a small ring or a quarter of a large one, and at most half. A term's
    // slots are about equally full, and hold a multiple of the steps that its loop takes at once.
    int steps_in_slot(const Link &link, const Term &term, int weight_bytes) const {
        int multiple = term.tiles ? 2 : link.width <= PANEL / 2 && link.band_rows <= 32 ? UNROLLED_STEPS : 1;
        auto fitting = [&](int parts, int rows) {
            int bytes = weight_bytes + (link.grouped ? rows : link.band_rows) * ROW_BYTES;
            return schedule.ring_bytes / parts / bytes / multiple;
        };
        int most =
            std::max(std::min(fitting(link.grouped ? 3 : 4, group_rows), fitting(2, MAX_NVFP4_ROWS)), 1);
        int units = ceil_div(term.steps, multiple);
        return std::min(ceil_div(units, ceil_div(units, most)) * multiple, term.steps);
    }

    bool plan_term(int index, int t, const Tensor &in, const Weight &weight) {
        Link &link = schedule.links[index];
        Term &term = link.terms[t];
        if (!await(term.awaited, index, in)) return false;
        if (!tensor_present(in)) return true;
        if (!in_chunks(in) || in.row_stride == 0 || (in.cols > STEP && in.cols % STEP)) return false;
        term.in = element(in, 0), term.cols = in.cols, term.row_stride = in.row_stride;
        if (t == GATE) {
            term.steps = term.slot_steps = ceil_div(link.width, STEP);
        } else {
            if (weight.type == DTYPE_NVFP4) term.tiles = static_cast<const uint8_t *>(weight.data);
            int bytes = step_bytes(weight, link.width);
            term.steps = ceil_div(in.cols, STEP), term.shared = weight.count == 1;
            term.slot_steps = steps_in_slot(link, term, bytes);
            term.weight_bytes = ceil_div(term.slot_steps * bytes, ALIGNMENT) * ALIGNMENT;
        }

        using Wide = cuuint64_t;
        Wide step = std::min(in.cols, STEP), steps = ceil_div(in.cols, STEP), rows = weight.rows,
             cols = weight.cols;
        if (!link.grouped && !add_map(term.in_map, in.data, {step, Wide(in.rows), steps, Wide(in.heads)},
                                      {Wide(in.row_stride), STEP, Wide(in.heads > 1 ? in.head_stride : STEP)},
                                      link.band_rows, term.slot_steps))
            return false;
        if (t == GATE) return true;
        if (term.tiles) return !link.transposed;
        if (link.transposed)
            return add_map(term.weight_map, weight.data, {cols, step, steps, Wide(weight.count)},
                           {cols, STEP * cols, rows * cols}, STEP, term.slot_steps);
        return add_map(term.weight_map, weight.data, {step, rows, steps, Wide(weight.count)},
                       {cols, STEP, rows * cols}, link.width, term.slot_steps);
    }

    bool plan_link(int index) {
        const ChainLink &own = *links[index];
        const Matmul &m = own.matmul;
        Link &link = schedule.links[index];
        if (m.accumulate || m.is_gradient || tensor_present(own.w4a4_room)) return false;
        if ((m.out.type == DTYPE_BF16 && !in_chunks(m.out)) ||
            ((own.source_rows || own.row_weights) && !m.row_starts))
            return false;
        link.out = m.out, link.scale = m.scale, link.tensor_scales = m.weight.tensor_scales;
        link.grouped = m.row_starts, link.transposed = m.transposed;
        link.bias = element(own.bias, 0), link.bias_stride = own.bias.rows > 1 ? own.bias.row_stride : 0;
        link.row_weights = own.row_weights, link.clamp = own.clamp;
        link.hidden = element(own.hidden, 0), link.hidden_stride = own.hidden.row_stride;
        link.source_rows = own.source_rows;

        // Tiles wait for an adapter's first factor. With few rows there is little else to do, so it is cut.
        bool is_narrow = m.weight.type == DTYPE_BF16 && !m.transposed && m.out.cols <= 2 * PANEL;
        link.width = is_narrow && (group_rows <= 2 || m.out.cols <= PANEL / 2) ? PANEL / 2 : PANEL;
        // Where there are more tiles than multiprocessors, each takes two panels, which share their input.
        if (link.grouped && m.weight.type == DTYPE_NVFP4 && m.out.type == DTYPE_BF16 &&
            usual_bands * ceil_div(m.out.cols, PANEL) > gpu.multiprocessors)
            link.width = MAX_WIDTH;
        if (!link.grouped && !cut_plain(link, own)) return false;
        link.across = ceil_div(m.out.cols, link.width);
        most_tiles += int64_t(link.across) * (link.grouped ? most_bands : link.bands * m.out.heads);
        return plan_term(index, MAIN, input(own), m.weight) && plan_term(index, LOW, m.low, m.low_weight) &&
               plan_term(index, GATE, own.gate, {});
    }

  public:
    Planner(CudaBackend &gpu, const MatmulChain &chain) : gpu(gpu), chain(chain) {}

    bool suits() {
        order_links();
        if (!plan_groups()) return false;
        plan_blocks();
        for (schedule.count = 0; schedule.count < chain.count; schedule.count++)
            if (!plan_link(schedule.count)) return false;
        return true;
    }

    void launch() {
        schedule.claims = &gpu.counters->chain_tiles[gpu.chains_launched++ % Counters::CHAIN_TURNS];
        schedule.finished_rows = gpu.counters->chain_rows;
        if (resident > 1) schedule.arrivals = gpu.counters->chain_arrivals;
        schedule.claims_once = !schedule.row_starts && most_tiles <= resident * gpu.multiprocessors;
        launch_overlapped(gpu, "matmul chain", chain_kernel,
                          std::min<int64_t>(most_tiles, resident * gpu.multiprocessors), THREADS,
                          schedule.ring_bytes + tables_bytes(), plan);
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
