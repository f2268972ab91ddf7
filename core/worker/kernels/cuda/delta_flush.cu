// Replays the pending updates on the ssm_state of all layers. Grid: (value heads of all layers, sequences).
//
// It takes no part in PDL, so the next step's kernels may load the states before their own wait.
#include "delta_state.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, THREADS <= 256 ? 2 : 1) delta_flush(
    const int* heads, const int* pending, float* ssm_state, int state_stride, const float* log, int log_stride,
    int q_len) {
    __shared__ Update updates[MAX_Q_LEN];
    const LoggedHead own = reinterpret_cast<const LoggedHead*>(heads)[blockIdx.x];
    const PendingUpdates record = reinterpret_cast<const PendingUpdates*>(pending)[blockIdx.y];
    if (record.num_tokens == 0) return;
    ssm_state += own.ssm_offset + own.head * K_DIM * V_DIM;
    log += size_t(blockIdx.y) * q_len * log_stride + own.log_offset + own.head * UPDATE_WIDTH;
    StateTile state;
    state.load(ssm_state + size_t(record.page) * state_stride);
    UpdatesInFlight<MAX_Q_LEN>(log, log_stride, record.num_tokens).store(updates);
    __syncthreads();
    state.replay(record, updates, ssm_state, state_stride);
}
