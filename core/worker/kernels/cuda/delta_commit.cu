// Replays the accepted tokens that delta_verify.cu logged on the recurrent states of all layers, which it reads and
// writes once. Grid: (value heads of all layers, sequences).
//
// It takes no part in PDL, so the next step's kernels may load the states before their own wait.
#include "delta_layout.cuh"

constexpr int STATE_VECTORS = K_DIM * V_DIM / VECTOR_WIDTH;
constexpr int THREAD_VECTORS = ceil_div(STATE_VECTORS, THREADS);
// A token's delta, key and decay, in whole vectors.
constexpr int UPDATE_WIDTH = V_DIM + K_DIM + 1;
constexpr int UPDATE_STRIDE = ceil_div(UPDATE_WIDTH, 4) * 4;

// As in interface.py.
struct LoggedHead {
    int ssm_offset;
    int conv_offset;
    int log_offset;
    Layout layout;
    int head;
};

// One channel of the convolution's ring buffer, as it is after the first `count` tokens, from `source` to `target`.
__device__ inline void advance_ring(
    const float* source, float* target, int conv_dim, const float* inputs, int log_stride, int position, int count) {
    float values[TAPS];
#pragma unroll
    for (int row = 0; row < TAPS; row++) {
        const int token = count - 1 - (position + count - 1 - row + TAPS) % TAPS;  // the latest in this row
        values[row] = token >= 0 ? inputs[token * log_stride] : position > 0 ? source[row * conv_dim] : 0.0f;
    }
#pragma unroll
    for (int row = 0; row < TAPS; row++) target[row * conv_dim] = values[row];
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_commit(
    const int* heads, const int* positions, const int* slots, const int* block_table, const int* num_accepted,
    const int* snapshot_pages, float* ssm_state, float* conv_state, int state_stride, const float* log, int log_stride,
    int q_len) {
    __shared__ Vector<float, UPDATE_STRIDE> updates[MAX_Q_LEN];
    const LoggedHead own = reinterpret_cast<const LoggedHead*>(heads)[blockIdx.x];
    const int position = positions[blockIdx.y * q_len];
    const int count = 1 + num_accepted[blockIdx.y];
    const int snapshot_page = snapshot_pages[blockIdx.y];
    const int page = block_table[slots[blockIdx.y * q_len]];
    if (page == PADDING_PAGE) return;
    // The token before which the snapshot is taken, if it is committed.
    const int snapshot_token = snapshot_page == PADDING_PAGE ? count : -position & (PAGE_TOKENS - 1);
    log += size_t(blockIdx.y) * q_len * log_stride + own.log_offset;

    auto in_bounds = [&](int i) { return STATE_VECTORS % THREADS == 0 || threadIdx.x + i * THREADS < STATE_VECTORS; };
    auto vectors_of = [&](int page) {
        float* head_state = ssm_state + size_t(page) * state_stride + own.ssm_offset + own.head * K_DIM * V_DIM;
        return reinterpret_cast<StateVector*>(head_state) + threadIdx.x;
    };
    StateVector state[THREAD_VECTORS] = {};
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; i++) {
        if (position > 0 && in_bounds(i)) state[i] = vectors_of(page)[i * THREADS];
    }
    auto store_state = [&](int page) {
#pragma unroll
        for (int i = 0; i < THREAD_VECTORS; i++) {
            if (in_bounds(i)) vectors_of(page)[i * THREADS] = state[i];
        }
    };

    for (int index = threadIdx.x; index < UPDATE_WIDTH; index += THREADS) {
        const int source = index < V_DIM           ? own.layout.log_delta(own.head) + index
                           : index < V_DIM + K_DIM ? own.layout.log_key(own.head) + index - V_DIM
                                                   : own.layout.log_decay(own.head);
#pragma unroll
        for (int token = 0; token < MAX_Q_LEN; token++) {
            if (token < count) updates[token].at[index] = __ldg(log + token * log_stride + source);
        }
    }
    for (int index = threadIdx.x; index < HEAD_CHANNELS; index += THREADS) {
        if (!own.layout.writes(own.head, index)) continue;
        const int channel = own.layout.channel_of(own.head, index);
        const int conv_dim = own.layout.conv_dim();
        const float* inputs = log + own.layout.log_inputs() + channel;
        auto ring_of = [&](int page) { return conv_state + size_t(page) * state_stride + own.conv_offset + channel; };
        if (snapshot_token < count) {
            advance_ring(ring_of(page), ring_of(snapshot_page), conv_dim, inputs, log_stride, position, snapshot_token);
        }
        advance_ring(ring_of(page), ring_of(page), conv_dim, inputs, log_stride, position, count);
    }
    __syncthreads();

    for (int token = 0; token < count; token++) {
        if (token == snapshot_token) store_state(snapshot_page);
        const float* update = updates[token].at;
        const float decay = update[V_DIM + K_DIM];
#pragma unroll
        for (int i = 0; i < THREAD_VECTORS; i++) {
            const u32 element = (in_bounds(i) ? threadIdx.x + i * THREADS : 0) * VECTOR_WIDTH;
            const float key = update[V_DIM + element / V_DIM];
#pragma unroll
            for (int j = 0; j < VECTOR_WIDTH; j++) {
                state[i].at[j] = decay * state[i].at[j] + key * update[element % V_DIM + j];
            }
        }
    }
    store_state(page);
}
