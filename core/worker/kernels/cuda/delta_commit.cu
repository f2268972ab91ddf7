// Advances the conv_state of all layers by the accepted tokens of a verify step, and marks their logged updates of
// ssm_state as pending. Grid: (value heads of all layers, sequences).
//
// It takes no part in PDL, so the next step's kernels may load what it writes before their own wait.
#include "delta_layout.cuh"

// One channel of the ring buffer as it is after the first `count` tokens, from `source` to `target`.
__device__ inline void advance_ring(
    const float* source, float* target, int conv_dim, const float* inputs, int log_stride, int position, int count) {
    float values[TAPS];
    bool changed[TAPS];
#pragma unroll
    for (int row = 0; row < TAPS; row++) {
        const int token = count - 1 - (position + count - 1 - row + TAPS) % TAPS;  // the latest in this row
        changed[row] = token >= 0 || position == 0 || source != target;
        if (!changed[row]) continue;
        values[row] = token >= 0 ? inputs[token * log_stride] : position > 0 ? source[row * conv_dim] : 0.0f;
    }
#pragma unroll
    for (int row = 0; row < TAPS; row++) {
        if (changed[row]) target[row * conv_dim] = values[row];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_commit(
    const int* heads, const int* positions, const int* slots, const int* block_table, const int* num_accepted,
    const int* snapshot_pages, int* pending, float* ssm_state, float* conv_state, int state_stride, const float* log,
    int log_stride, int q_len) {
    const LoggedHead own = reinterpret_cast<const LoggedHead*>(heads)[blockIdx.x];
    const int position = positions[blockIdx.y * q_len];
    const int accepted = num_accepted[blockIdx.y];
    const int snapshot_page = snapshot_pages[blockIdx.y];
    const int page = block_table[slots[blockIdx.y * q_len]];
    const int count = page == PADDING_PAGE ? 0 : 1 + accepted;
    const int page_start = -position & (PAGE_TOKENS - 1);
    const int snapshot_token = snapshot_page != PADDING_PAGE && page_start < count ? page_start : -1;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        reinterpret_cast<PendingUpdates*>(pending)[blockIdx.y] = {count, page, snapshot_token, snapshot_page};
    }
    if (count == 0) return;
    if (position == 0) {
        float* head_state = ssm_state + size_t(page) * state_stride + own.ssm_offset + own.head * K_DIM * V_DIM;
        for (int index = threadIdx.x; index < K_DIM * V_DIM; index += THREADS) head_state[index] = 0;
    }

    log += size_t(blockIdx.y) * q_len * log_stride + own.log_offset + own.layout.log_inputs();
    const int conv_dim = own.layout.conv_dim();
    for (int index = threadIdx.x; index < HEAD_CHANNELS; index += THREADS) {
        if (!own.layout.writes(own.head, index)) continue;
        const int channel = own.layout.channel_of(own.head, index);
        const float* inputs = log + channel;
        auto ring_of = [&](int page) { return conv_state + size_t(page) * state_stride + own.conv_offset + channel; };
        if (snapshot_token >= 0) {
            advance_ring(ring_of(page), ring_of(snapshot_page), conv_dim, inputs, log_stride, position, snapshot_token);
        }
        advance_ring(ring_of(page), ring_of(page), conv_dim, inputs, log_stride, position, count);
    }
}
