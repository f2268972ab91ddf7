// Gated DeltaNet's recurrent form, for one token a sequence. Grid: (value heads, sequences).
#include "delta_head.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, THREADS <= 256 ? 2 : 1) delta_decode(
    const T* qkvz, const T* ba, T* out, const int* positions, const int* slots, const int* block_table,
    float* ssm_state, float* conv_state, int state_stride, const CONV_T* conv_weight, const float* A_log,
    const float* dt_bias, const T* norm_weight, float eps) {
    __shared__ SharedHead shared;
    // The state is an earlier step's, so it is loaded while the projection before this kernel still runs.
    const int position = positions[blockIdx.y];
    const size_t page = size_t(block_table[slots[blockIdx.y]]) * state_stride;
    float* head_state = ssm_state + page + blockIdx.x * K_DIM * V_DIM;
    StateTile state;
    if (position > 0) state.load(head_state);
    Head head(conv_state + page, position, conv_weight, A_log, dt_bias, norm_weight);
    pdl_trigger();
    pdl_wait();
    head.convolve(qkvz, ba, shared);
    // This overwrites the one row of the ring that no block reads.
    head.store_inputs(0, conv_state + page + u32(position) % TAPS * CONV_DIM);

    // q S' is decay * q S + (q . k) * delta, so one round of shuffles serves both reads of the state and both L2 norms.
    StateVector q_state = {};
    StateVector k_state = {};
    float qq = 0;
    float kk = 0;
    float qk = 0;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        const float q = shared.query(0, state.row(i));
        const float k = shared.key(0, state.row(i));
        qq += q * q;
        kk += k * k;
        qk += q * k;
#pragma unroll
        for (int j = 0; j < VECTOR_WIDTH; j++) {
            q_state.at[j] += q * state.rows[i].at[j];
            k_state.at[j] += k * state.rows[i].at[j];
        }
    }
    const float q_scale = rsqrtf((warp_sum<4>(qq) + float(L2_NORM_EPS)) * K_DIM);
    const float k_scale = rsqrtf(warp_sum<4>(kk) + float(L2_NORM_EPS));
    const float qk_sum = warp_sum<4>(qk);
    const float decay = shared.decays[0];
    const int column = state.column();
    StateVector delta;
#pragma unroll
    for (int j = 0; j < VECTOR_WIDTH; j++) {
        const float value = shared.mixed_qkv[0][2 * K_DIM + min(column + j, V_DIM - 1)];
        delta.at[j] = shared.betas[0] * (value - decay * k_scale * warp_sum<4>(k_state.at[j])) * k_scale;
        const float result = (decay * warp_sum<4>(q_state.at[j]) + qk_sum * delta.at[j]) * q_scale;
        if (threadIdx.x % 32 < 4 && column < V_DIM) shared.attn_out[0][column + j] = result;
    }
    state.update(decay, shared.mixed_qkv[0] + K_DIM, delta);
    state.store(head_state);
    head.normalize(shared, eps, out);
}
