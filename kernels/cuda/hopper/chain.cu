// Plans a chain of matmuls over few rows, and launches it. chain_plan.cuh has the design.
#include <algorithm>
#include <numeric>

#include "kernels/cuda/both/this_path.cuh"
#include "kernels/cuda/hopper/chain_loader.cuh"
#include "kernels/cuda/hopper/chain_multiplier.cuh"
#include "kernels/cuda/hopper/tensor_map.cuh"

using namespace chained;

namespace {

int knob(const char *name, int otherwise) { // KNOB
    const char *text = getenv(name);
    return text && *text ? atoi(text) : otherwise;
}

constexpr int THREADS = WARPGROUP + WARP, MOST_RESIDENT = 4;

__global__ __launch_bounds__(THREADS, MOST_RESIDENT) void chain_kernel(const __grid_constant__ Plan plan) {
    extern __shared__ __align__(1024) uint8_t ring[];
    const Schedule &schedule = plan.schedule;
    Cursor cursor = {ring, reinterpret_cast<Tables *>(ring + schedule.slots * schedule.slot_bytes),
                     schedule.slots, schedule.slot_bytes};
    let_next_kernel_start();
    int first_tile = 0;
    if (threadIdx.x == WARPGROUP) first_tile = atomicAdd(&schedule.claims->taken, 1);

    // Each miss of the constant cache would add to a tile's latency.
    int chunks = (offsetof(Schedule, links) + schedule.count * sizeof(Link)) / sizeof(uint4);
    for (int i = threadIdx.x; i < chunks; i += THREADS)
        reinterpret_cast<uint4 *>(&cursor.tables->schedule)[i] =
            load_generic(reinterpret_cast<const uint4 *>(&schedule) + i);
    if (threadIdx.x < MAX_SLOTS) {
        mbarrier_init(shared_address(&cursor.tables->filled[threadIdx.x]), WARP + 1);
        mbarrier_init(shared_address(&cursor.tables->emptied[threadIdx.x]), WARPGROUP);
        fence_async_proxy();
    }
    __syncthreads();
    if (warp_uniform(threadIdx.x / WARPGROUP)) return Loader(plan, cursor).run(first_tile);
    if (threadIdx.x < 2 * schedule.count) {
        const Term &term = cursor.tables->schedule.links[threadIdx.x / 2].terms[threadIdx.x % 2];
        if (term.steps && !term.tiles) prefetch_tensor_map(plan.weights[threadIdx.x / 2][threadIdx.x % 2]);
    }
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
    int64_t most_tiles = 0, usual_tiles = 0;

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

    // A factor that all groups share meets them one by one too.
    bool plan_groups() {
        schedule.groups = 1;
        for (int i = 0; i < chain.count; i++) {
            const Matmul &m = links[i]->matmul;
            if (!m.row_starts || (schedule.row_starts && m.weight.count <= schedule.groups)) continue;
            schedule.row_starts = m.row_starts, schedule.groups = m.weight.count;
            int usual_rows = chain.usual_rows ? chain.usual_rows : m.out.rows;
            most_bands = std::min(m.out.rows, m.weight.count + m.out.rows / MAX_NVFP4_ROWS);
            usual_bands = std::min(usual_rows, m.weight.count);
            group_rows = ceil_div(usual_rows, m.weight.count);
        }
        return schedule.groups <= Counters::CHAIN_GROUPS && most_bands <= MAX_BANDS &&
               group_rows <= knob("X_GROUP_ROWS", 24);
    }
    int group_rows = 0; // usually

    // Links with one input run side by side. A step of a tile takes the tensor cores' latency, or the time
    // for its bytes to reach one multiprocessor.
    bool cut_plain(Link &link, const ChainLink &own) const {
        constexpr int STEP_CLOCKS = 96, BYTES_A_CLOCK = 48;
        const Matmul &m = own.matmul;
        int processors = schedule.row_starts ? gpu.multiprocessors / 2 : gpu.multiprocessors, cols = 0;
        for (int i = 0; i < chain.count; i++)
            if (!links[i]->matmul.row_starts && input(*links[i]).data == input(own).data)
                cols += links[i]->matmul.out.cols;
        bool is_nvfp4 = m.weight.type == DTYPE_NVFP4;
        int64_t least_clocks = INT64_MAX, tiles = 0;
        for (int width = tiled::PANEL;
             width >= (is_nvfp4 || m.transposed ? tiled::PANEL : knob("X_MIN_WIDTH", 16)); width /= 2) {
            for (int height = is_nvfp4 ? MAX_NVFP4_ROWS : MAX_ROWS; height >= 16; height -= 8) {
                int rows = std::min(height, m.out.rows);
                int64_t count = int64_t(ceil_div(cols, width)) * ceil_div(m.out.rows, rows) * m.out.heads;
                int bytes = rows * ROW_BYTES + (is_nvfp4 ? nvfp4::TILE_BYTES : width * ROW_BYTES);
                int64_t clocks =
                    ceil_div<int64_t>(count, processors) * std::max(STEP_CLOCKS, bytes / BYTES_A_CLOCK);
                if (clocks >= least_clocks) continue;
                least_clocks = clocks, tiles = count, link.width = width, link.band_rows = rows;
            }
        }
        link.bands = ceil_div(m.out.rows, link.band_rows);
        // With more, tile_matmul's larger tiles read less.
        return m.out.rows <= MAX_NVFP4_ROWS || tiles <= knob("X_WAVES", 3) * gpu.multiprocessors;
    }

    bool plan_term(int index, int t, const Tensor &in, const Weight &weight) {
        Link &link = schedule.links[index];
        Term &term = link.terms[t];
        if (!tensor_present(in)) return true;
        term.in = element(in, 0), term.cols = in.cols, term.steps = ceil_div(in.cols, STEP);
        term.row_stride = in.row_stride, term.head_stride = in.head_stride;
        term.shared = weight.count == 1;
        if (!in_chunks(in) || !await(term.awaited, index, in)) return false;
        if (weight.type == DTYPE_BF16) return map_weight(gpu, plan.weights[index][t], weight, link.width);
        term.tiles = static_cast<const uint8_t *>(weight.data);
        return !link.transposed;
    }

    bool plan_link(int index) {
        const ChainLink &own = *links[index];
        const Matmul &m = own.matmul;
        Link &link = schedule.links[index];
        if (m.accumulate || m.is_gradient || tensor_present(own.w4a4_room)) return false;
        if (m.out.type == DTYPE_BF16 && !in_chunks(m.out)) return false;
        link.out = m.out, link.scale = m.scale, link.tensor_scales = m.weight.tensor_scales;
        link.grouped = m.row_starts, link.transposed = m.transposed;
        link.bias = element(own.bias, 0), link.row_weights = own.row_weights;
        link.gate = element(own.gate, 0), link.gate_stride = own.gate.row_stride;
        link.hidden = element(own.hidden, 0), link.hidden_stride = own.hidden.row_stride;
        link.terms[0].source_rows = own.source_rows;

        // An adapter's first factor is cut so that its tiles take no longer than the matmul's that wait for
        // them.
        bool is_narrow = m.weight.type == DTYPE_BF16 && !m.transposed && m.out.cols <= 2 * tiled::PANEL;
        link.width = !is_narrow ? tiled::PANEL : knob("X_LORA_WIDTH", group_rows > 8 ? 32 : 16);
        if (!link.grouped && !cut_plain(link, own)) return false;
        link.across = ceil_div(m.out.cols, link.width);
        most_tiles += int64_t(link.across) * (link.grouped ? most_bands : link.bands * m.out.heads);
        usual_tiles += int64_t(link.across) * (link.grouped ? usual_bands : link.bands * m.out.heads);
        return plan_term(index, 0, input(own), m.weight) && plan_term(index, 1, m.low, m.low_weight) &&
               await(link.awaited_gate, index, own.gate);
    }

  public:
    Planner(CudaBackend &gpu, const MatmulChain &chain) : gpu(gpu), chain(chain) {}

    bool suits() {
        order_links();
        if (!plan_groups()) return false;
        for (schedule.count = 0; schedule.count < chain.count; schedule.count++)
            if (!plan_link(schedule.count)) return false;
        return true;
    }

    // Few tiles each want a deep ring. Many want more blocks, to keep up with decoding NVFP4.
    void launch() {
        constexpr int SHARED_BYTES = 228 << 10, RESERVED_BYTES = 1 << 10;
        constexpr int LARGEST_STEP_BYTES = (MAX_ROWS + tiled::PANEL) * ROW_BYTES;
        bool streams = schedule.row_starts && usual_tiles > 3 * gpu.multiprocessors;
        int resident = knob("X_RESIDENT", streams ? 3 : 2);
        int ring_bytes = SHARED_BYTES / resident - RESERVED_BYTES - TABLE_BYTES;
        schedule.slots = std::min(knob("X_SLOTS", 4), ring_bytes / LARGEST_STEP_BYTES);
        schedule.slot_bytes = ring_bytes / schedule.slots / 1024 * 1024;
        schedule.claims = &gpu.counters->chain_tiles[gpu.chains_launched++ % Counters::CHAIN_TURNS];
        schedule.finished_rows = gpu.counters->chain_rows;
        schedule.variant = knob("X_VARIANT", 0);
        launch_overlapped(gpu, "matmul chain", chain_kernel,
                          std::min<int64_t>(most_tiles, resident * gpu.multiprocessors), THREADS,
                          schedule.slots * schedule.slot_bytes + TABLE_BYTES, plan);
    }
};

} // namespace

bool hopper::fused_chain(CudaBackend &gpu, const MatmulChain &chain) {
    if (knob("X_OFF", 0)) return false;
    Planner planner(gpu, chain);
    if (!planner.suits()) return false;
    planner.launch();
    return true;
}
