// Gated DeltaNet for a token and its draft tokens. Grid: (value heads, sequences).
//
// The state S first takes what the last round left pending. This step's updates only go to the log, in the chunkwise
// form: all tokens multiply the same S, independently, and forward substitution then adds what the earlier ones wrote.
#include "delta_head.cuh"

constexpr int WARPS = THREADS / 32;

// Dot products of each token with those up to it, before the L2 norm.
struct Gram {
    float kk[Q_LEN][Q_LEN];
    float qk[Q_LEN][Q_LEN];
    float q_scale[Q_LEN];
    float k_scale[Q_LEN];
};

// With a warp for each token. It also logs the normalised keys.
__device__ inline void fill_gram(const SharedHead& shared, Gram& gram, float* updates, int log_stride) {
    const int lane = threadIdx.x % 32;
    for (int token = threadIdx.x / 32; token < Q_LEN; token += WARPS) {
        float kk[Q_LEN] = {};
        float qk[Q_LEN] = {};
        float qq = 0;
        float own_kk = 0;
#pragma unroll
        for (int i = 0; i < LANE_KEYS / 4; i++) {
            const float q = shared.query(token, i * 32 + lane);
            const float k = shared.key(token, i * 32 + lane);
            qq += q * q;
            own_kk += k * k;
#pragma unroll
            for (int other = 0; other < Q_LEN; other++) {
                kk[other] += k * shared.key(other, i * 32 + lane);
                qk[other] += q * shared.key(other, i * 32 + lane);
            }
        }
        // The two halves of the warp reduce one each.
        const bool upper = lane >= 16;
        auto halves_sum = [&](float low, float high) {
            float sum = (upper ? high : low) + __shfl_xor_sync(FULL_WARP, upper ? low : high, 16);
#pragma unroll
            for (int bit = 1; bit < 16; bit *= 2) sum += __shfl_xor_sync(FULL_WARP, sum, bit);
            return sum;
        };
#pragma unroll
        for (int other = 0; other < Q_LEN; other++) {
            (upper ? gram.qk : gram.kk)[token][other] = halves_sum(kk[other], qk[other]);
        }
        const float k_scale = rsqrtf(warp_sum(own_kk) + float(L2_NORM_EPS));
        gram.k_scale[token] = k_scale;
        gram.q_scale[token] = rsqrtf((warp_sum(qq) + float(L2_NORM_EPS)) * K_DIM);
        for (int i = lane; i < K_DIM; i += 32) updates[token * log_stride + i] = shared.key(token, i) * k_scale;
    }
}

// A reduce-scatter over the eight lanes that share columns. Returns the index of the sum that this lane has in sums[0].
__device__ inline int scatter_sums(float (&sums)[2 * VECTOR_WIDTH]) {
    int index = 0;
#pragma unroll
    for (int round = 0; round < 3; round++) {
        const int bit = 16 >> round;
        const int half = VECTOR_WIDTH >> round;
        const bool upper = threadIdx.x & bit;
        if (half == 0) sums[0] += __shfl_xor_sync(FULL_WARP, sums[0], bit);
#pragma unroll
        for (int i = 0; i < half; i++) {
            const float given = upper ? sums[i] : sums[i + half];
            sums[i] = (upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(FULL_WARP, given, bit);
        }
        if (upper) index += half;
    }
    return index;
}

extern "C" __global__ void __launch_bounds__(THREADS, Q_LEN <= 5 && THREADS <= 256 ? 2 : 1) delta_verify(
    const T* qkvz, const T* ba, T* out, const int* positions, const int* slots, const int* block_table,
    float* ssm_state, const float* conv_state, int state_stride, float* log, int log_stride, const int* pending,
    const CONV_T* conv_weight, const float* A_log, const float* dt_bias, const T* norm_weight, float eps) {
    __shared__ SharedHead shared;
    __shared__ Gram gram;
    __shared__ Update pending_updates[Q_LEN];
    __shared__ float products[Q_LEN][2][V_DIM];  // q S and k S
    // The state and the log are an earlier step's, so they are loaded while the projection before this still runs.
    const int position = positions[blockIdx.y * Q_LEN];
    const size_t page = size_t(block_table[slots[blockIdx.y * Q_LEN]]) * state_stride;
    const PendingUpdates own = reinterpret_cast<const PendingUpdates*>(pending)[blockIdx.y];
    log += Head::row_of(0) * log_stride;
    float* updates = log + blockIdx.x * UPDATE_WIDTH;
    const UpdatesInFlight<Q_LEN> in_flight(updates, log_stride, own.num_tokens);
    ssm_state += blockIdx.x * K_DIM * V_DIM;
    StateTile state;
    if (position > 0) state.load(ssm_state + page);
    Head head(conv_state + page, position, conv_weight, A_log, dt_bias, norm_weight);
    in_flight.store(pending_updates);
    pdl_trigger();
    pdl_wait();
    head.convolve(qkvz, ba, shared);
#pragma unroll
    for (int token = 0; token < Q_LEN; token++) {
        head.store_inputs(token, log + token * log_stride + LAYOUT.log_inputs());
    }
    if (threadIdx.x < Q_LEN) updates[threadIdx.x * log_stride + K_DIM + V_DIM] = shared.decays[threadIdx.x];
    fill_gram(shared, gram, updates, log_stride);
    state.replay(own, pending_updates, ssm_state, state_stride);

#pragma unroll
    for (int token = 0; token < Q_LEN; token++) {
        float sums[2 * VECTOR_WIDTH] = {};
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            const float q = shared.query(token, state.row(i));
            const float k = shared.key(token, state.row(i));
#pragma unroll
            for (int j = 0; j < VECTOR_WIDTH; j++) {
                sums[j] += q * state.rows[i].at[j];
                sums[VECTOR_WIDTH + j] += k * state.rows[i].at[j];
            }
        }
        const int index = scatter_sums(sums);
        const int column = state.column() + index % VECTOR_WIDTH;
        if (column < V_DIM) products[token][index / VECTOR_WIDTH][column] = sums[0];
    }
    __syncthreads();

    // Forward substitution, with a thread for each column.
    if (const int column = threadIdx.x; column < V_DIM) {
        float state_decay = 1;
        float writes[Q_LEN];  // each token's delta over the norm of its key, decayed up to the current token
#pragma unroll
        for (int token = 0; token < Q_LEN; token++) {
            const float decay = shared.decays[token];
            state_decay *= decay;
            float q_state = state_decay * products[token][0][column];
            float k_state = state_decay * products[token][1][column];
#pragma unroll
            for (int other = 0; other < token; other++) {
                writes[other] *= decay;
                q_state += gram.qk[token][other] * writes[other];
                k_state += gram.kk[token][other] * writes[other];
            }
            const float value = shared.mixed_qkv[token][2 * K_DIM + column];
            const float delta = shared.betas[token] * (value - gram.k_scale[token] * k_state);
            updates[token * log_stride + K_DIM + column] = delta;
            writes[token] = delta * gram.k_scale[token];
            shared.attn_out[token][column] = (q_state + gram.qk[token][token] * writes[token]) * gram.q_scale[token];
        }
    }
    head.normalize(shared, eps, out);
}
