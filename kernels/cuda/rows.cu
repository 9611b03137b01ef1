// Moving and adding rows.
#include "kernels/cuda/lines.cuh"

namespace {

__device__ void accumulate(Float8 &sum, const Float8 &term, float weight = 1) {
    for (int i = 0; i < 8; i++) sum[i] += weight * term[i];
}

__device__ void copy_line(const Tensor &out, int out_row, const Tensor &in, int in_row, Line line) {
    auto *to = static_cast<uint4 *>(tensor_at(out, out_row, 0, 0));
    auto *from = static_cast<const uint4 *>(tensor_at(in, in_row, 0, 0));
    for (int chunk : line.columns<1>(out.cols * dtype_size(out.type) / sizeof(uint4)))
        to[chunk] = from[chunk];
}

// Rows must be whole 16-byte chunks, since copy_line copies nothing smaller.
bool check_chunks(Backend *backend, const char *name, const Tensor &t) {
    bool is_whole = t.cols * dtype_size(t.type) % sizeof(uint4) == 0;
    if (!is_whole) cuda(backend).fail("%s: rows of %d columns aren't a multiple of 16 bytes", name, t.cols);
    return is_whole;
}

bool in_runs_of_8(const Tensor &t) {
    return (t.cols | t.row_stride | t.head_stride) % 8 == 0 && reinterpret_cast<uintptr_t>(t.data) % 16 == 0;
}

void copy(Backend *backend, Tensor out, Tensor in) {
    if (in_runs_of_8(out) && in_runs_of_8(in))
        for_weight_lines(backend, "copy", out, [=] __device__(Line line) {
            for (int col : line.columns(out.cols)) store_any8(out, line, col, load_any8(in, line, col));
        });
    else
        for_weight_lines(backend, "copy", out, [=] __device__(Line line) {
            for (int col : line.columns<1>(out.cols))
                write_element(out, line, col, read_element(in, line, col));
        });
}

void add(Backend *backend, Tensor out, Tensor a, Tensor b) {
    for_lines(backend, "add", out, [=] __device__(Line line) {
        for (int col : line.columns(out.cols)) {
            Float8 sum = load8(line.at(a, col));
            accumulate(sum, load8(line.at(b, col)));
            store8(line.at(out, col), sum);
        }
    });
}

void gather_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows) {
    if (!check_chunks(backend, "gather_rows", out)) return;
    for_lines(backend, "gather_rows", out, [=] __device__(Line line) {
        if (rows[line.row] >= 0) copy_line(out, line.row, in, rows[line.row], line);
    });
}

void scatter_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows) {
    if (!check_chunks(backend, "scatter_rows", out)) return;
    for_lines(backend, "scatter_rows", in, [=] __device__(Line line) {
        if (rows[line.row] >= 0) copy_line(out, rows[line.row], in, line.row, line);
    });
}

void sum_rows(Backend *backend, Tensor out, Tensor in, const int32_t *rows, const int32_t *starts,
              const float *weights, bool adds) {
    constexpr int AT_ONCE = 8; // loads in flight
    int terms = in.rows / out.rows;
    for_lines<8>(backend, "sum_rows", out, [=] __device__(Line line) {
        int first = starts ? starts[line.row] : line.row * terms,
            end = starts ? starts[line.row + 1] : first + terms;
        for (int col : line.columns(out.cols)) {
            Float8 sum = adds ? load8(line.at(out, col)) : Float8{};
            for (int next = first; next < end; next += AT_ONCE) {
                int indices[AT_ONCE];
                uint4 values[AT_ONCE];
#pragma unroll
                for (int k = 0, j = next; k < AT_ONCE; k++, j++)
                    indices[k] = j >= end ? -1 : rows ? rows[j] : (j - first) * out.rows + line.row;
#pragma unroll
                for (int k = 0; k < AT_ONCE; k++)
                    if (indices[k] >= 0)
                        values[k] = *reinterpret_cast<const uint4 *>(element(in, indices[k], 0, col));
#pragma unroll
                for (int k = 0; k < AT_ONCE; k++)
                    if (indices[k] >= 0)
                        accumulate(sum, unpack8(values[k]), weights ? weights[indices[k]] : 1);
            }
            store8(line.at(out, col), sum);
        }
    });
}

void weigh_rows_backward(Backend *backend, Tensor d_rows, float *d_weights, Tensor rows,
                         const float *weights) {
    for_lines(backend, "weigh_rows_backward", rows, [=] __device__(Line line) {
        float weight = weights[line.row], d_weight = 0;
        if (weight < 0) return;
        for (int col : line.columns(rows.cols)) {
            Float8 d = load8(line.at(d_rows, col)), values = load8(line.at(rows, col));
            for (int i = 0; i < 8; i++) d_weight += d[i] * values[i], d[i] *= weight;
            store8(line.at(d_rows, col), d);
        }
        d_weight = line.sum(d_weight);
        if (line.member == 0) d_weights[line.row] = d_weight;
    });
}

} // namespace

void cuda_add_row_ops(BackendOps &ops) {
    ops.copy = copy;
    ops.add = add;
    ops.gather_rows = gather_rows;
    ops.scatter_rows = scatter_rows;
    ops.sum_rows = sum_rows;
    ops.weigh_rows_backward = weigh_rows_backward;
}
