// How either path cuts up a matmul. A tile is some rows of one group or head, by some panels of the output's
// columns. A warp owns 32 adjacent columns, as two blocks of 16, and all the tile's rows.
#pragma once

#include "kernels/cuda/nvfp4_layout.cuh"
#include "kernels/cuda/ptx.cuh"

namespace tiled {

constexpr int STEP = 64;          // columns of the input that are summed at a time
constexpr int PANEL = 64;         // output columns that one copy of weights serves
constexpr int STRIP = 16;         // rows that one copy of the input serves
constexpr int BLOCKS = 2;         // of a warp
constexpr int SLICES = STEP / 16; // of a step: one instruction of the tensor cores sums a slice
static_assert(STEP == nvfp4::TILE && PANEL == nvfp4::TILE);

struct Tiles {
    Tensor out;
    RowStarts row_starts;
    int groups;                   // or heads
    int tile_strips, tile_panels; // at most
    int bands;                    // of rows, in a matmul with one matrix and one head; or else 0
};

struct alignas(16) Tile {
    int group, first_row, first_col;
    int rows; // 0 once there are no more tiles

    __device__ int strips() const {
        return ceil_div(rows, STRIP);
    }
    __device__ int panels(const Tiles &plan) const {
        return min(ceil_div(plan.out.cols - first_col, PANEL), plan.tile_panels);
    }
    __device__ int end_col(const Tiles &plan) const {
        return min(first_col + plan.tile_panels * PANEL, plan.out.cols);
    }
    __device__ int head(const Tiles &plan) const {
        return plan.row_starts ? 0 : group;
    }
};

// Finds tiles by number, in rising order: by group, then by rows, then by columns. It looks at 32 groups at a
// time, one in each lane. A group's rows are cut into the fewest bands that fit a tile, all about as tall.
// One matrix may be far larger than L2, so there several bands take each of its columns together.
class TileFinder {
    static constexpr int SHARING_BANDS = 8;
    const Tiles &plan;
    int first_group = -WARP;
    int first_row = 0, rows = 0;
    int bands_end = 0; // of all groups up to and including this lane's

    __device__ int bands_in(int group_rows) const {
        return ceil_div(group_rows, plan.tile_strips * STRIP);
    }

    __device__ void look_further() {
        int lane = threadIdx.x % WARP, group = (first_group += WARP) + lane;
        first_row = rows = 0;
        if (group < plan.groups) {
            first_row = plan.row_starts ? plan.row_starts[group] : 0;
            rows = plan.row_starts ? plan.row_starts[group + 1] - first_row : plan.out.rows;
        }
        int bands = bands_in(rows);
        for (int step = 1; step < WARP; step *= 2) {
            int before = __shfl_up_sync(ALL_LANES, bands, step);
            if (lane >= step) bands += before;
        }
        bands_end = __shfl_sync(ALL_LANES, bands_end, WARP - 1) + bands;
    }

  public:
    __device__ explicit TileFinder(const Tiles &plan) : plan(plan) {}

    __device__ Tile find(int number) {
        int width = plan.tile_panels * PANEL, across = ceil_div(plan.out.cols, width);
        int band = number / across, column = number % across;
        if (band < plan.bands) {
            int first = band - band % SHARING_BANDS, sharing = min(SHARING_BANDS, plan.bands - first);
            int within = number - first * across;
            band = first + within % sharing, column = within / sharing;
        }
        unsigned later;
        while (!(later = __ballot_sync(ALL_LANES, band < bands_end))) {
            if (first_group + WARP >= plan.groups) return {};
            look_further();
        }
        int owner = __ffs(later) - 1, group_rows = __shfl_sync(ALL_LANES, rows, owner);
        int bands = bands_in(group_rows), strips = ceil_div(group_rows, STRIP);
        band -= __shfl_sync(ALL_LANES, bands_end, owner) - bands;
        int height = strips / bands, taller = strips % bands;
        int skipped = (band * height + min(band, taller)) * STRIP;
        return {first_group + owner, __shfl_sync(ALL_LANES, first_row, owner) + skipped, column * width,
                min((height + (band < taller)) * STRIP, group_rows - skipped)};
    }
};

// A warp's weights for one step, read from a stored tile in shared memory and decoded in registers.
template <bool transposed, int COUNT = BLOCKS>
struct Nvfp4Blocks {
    static_assert(!transposed || COUNT == 2);
    int lane, first_block;
    uint32_t units[COUNT][SLICES], scales[COUNT][SLICES];

    __device__ void read(const uint8_t *tile) {
        for (int b = 0; b < COUNT; b++) {
            int block = first_block + b, slice = lane / 8;
            int offset = transposed ? nvfp4::unit_row_offset(slice, block, lane % 8)
                                    : nvfp4::unit_row_offset(block, slice, lane % 8);
            load_matrices<transposed>(units[b], shared_address(tile + offset));
        }
        load_scales(tile);
    }

    __device__ void load_scales(const uint8_t *tile) {
        if constexpr (transposed) {
            for (int slice = 0; slice < SLICES; slice++) {
                uint2 words = *reinterpret_cast<const uint2 *>(
                    tile + nvfp4::scale_word_offset(slice, first_block, lane % 4));
                scales[0][slice] = words.x, scales[1][slice] = words.y;
            }
        } else {
            for (int b = 0; b < COUNT; b++) {
                uint4 words = *reinterpret_cast<const uint4 *>(
                    tile + nvfp4::scale_word_offset(first_block + b, 0, lane / 8));
                scales[b][0] = words.x, scales[b][1] = words.y, scales[b][2] = words.z,
                scales[b][3] = words.w;
            }
        }
    }

    // As a left operand: a[2 j + h] is for output column 8 h + lane / 4, and from 8 j along the sum.
    __device__ void fragment(uint32_t (&a)[4], int b, int slice) const {
        uint32_t word = scales[b][slice];
        __nv_bfloat162 of_half[2]; // the upper and lower rows of the stored block
        if constexpr (transposed) {
            for (int h = 0; h < 2; h++) of_half[h] = nvfp4::decode_scales(word, h, h + 2);
        } else {
            int byte = lane / 4 % 2 * 2;
            __nv_bfloat162 both = nvfp4::decode_scales(word, byte, byte + 1);
            of_half[0] = __low2bfloat162(both), of_half[1] = __high2bfloat162(both);
        }
        for (int j = 0; j < 2; j++)
            for (int h = 0; h < 2; h++)
                a[transposed ? 2 * h + j : 2 * j + h] =
                    bit_cast<uint32_t>(__hmul2(nvfp4::decode_corner(2 * j + h, units[b][slice]), of_half[h]));
    }
};

} // namespace tiled
