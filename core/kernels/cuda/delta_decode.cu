// Gated DeltaNet's recurrent form, for decoding and for verifying drafts. A block takes COLUMNS of one value head of one
// sequence, and holds that part of the state in registers for all tokens. A warp has 4 * WIDTH columns and all rows,
// so the sums over keys need no barrier.
//
// For a single token, a block has a whole head and also applies the gated norm. Drafts store a state each, faster than one multiprocessor
// can, so their heads are cut into several blocks, which leave the norm's input in `unnormed`.
#include "numeric.cuh"

constexpr bool FUSED_NORM = MAX_TOKENS == 1;
constexpr int HEAD_CHANNELS = 2 * KEY_DIM + COLUMNS;
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM;
constexpr int ROW = CHANNELS + HEADS * VALUE_DIM;
constexpr int THREAD_CHANNELS = ceil_div(HEAD_CHANNELS, THREADS);
constexpr int LANE_KEYS = ceil_div(KEY_DIM, 8);
constexpr int LANE_VALUES = ceil_div(VALUE_DIM, 32);

using Cells = Vector<float, WIDTH>;

// From a place among the block's query, key and values to its channel of the convolution.
__device__ inline int channel_of(int head, int place) {
    if (place >= 2 * KEY_DIM) return 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + blockIdx.z * COLUMNS + place - 2 * KEY_DIM;
    return (place / KEY_DIM * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_DIM + place % KEY_DIM;
}

// Sequence blockIdx.y has `tokens` rows, at most MAX_TOKENS. The first updates the sequence's own state; draft i leaves
// the state after it in first_draft_state + i. gates is [rows, 2 * HEADS]: b, then a.
extern "C" __global__ void __launch_bounds__(THREADS, MAX_TOKENS == 1 && THREADS <= 256 ? 2 : 1) delta_decode(
    const T* qkvz, const T* gates, T* out, float* unnormed, const int* positions, const int* slots, const int* slot_states,
    float* ssm_state, float* conv_state, int state_stride, int first_draft_state, int tokens, const CONV_T* conv_weight,
    const float* A_log, const float* dt_bias, const T* norm_weight, float eps) {
    __shared__ float mixed[MAX_TOKENS][HEAD_CHANNELS];
    __shared__ float read[MAX_TOKENS][COLUMNS];
    __shared__ float betas[MAX_TOKENS];
    __shared__ float decays[MAX_TOKENS];
    const int head = blockIdx.x;
    const int first_row = blockIdx.y * tokens;
    const int lane = threadIdx.x % 32;
    const int column = (threadIdx.x / 32 * 4 + lane % 4) * WIDTH;

    // The state is an earlier step's, so it is loaded while the product before this kernel still runs.
    const int position = positions[first_row];
    const size_t own_state = size_t(slot_states[slots[first_row]]) * state_stride;
    auto state_after = [&](int token) { return token == 0 ? own_state : size_t(first_draft_state + token - 1) * state_stride; };
    auto key_of = [&](int i) { return i * 8 + lane / 4; };
    auto inside = [&](int i) { return (KEY_DIM % 8 == 0 || key_of(i) < KEY_DIM) && (COLUMNS % (4 * WIDTH) == 0 || column < COLUMNS); };
    auto cells = [&](size_t state, int i) {
        return reinterpret_cast<Cells*>(ssm_state + state + (head * KEY_DIM + key_of(i)) * VALUE_DIM + blockIdx.z * COLUMNS + column);
    };
    Cells state[LANE_KEYS] = {};
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        if (position > 0 && inside(i)) state[i] = *cells(own_state, i);
    }

    // A channel's inputs, the oldest first.
    float window[THREAD_CHANNELS][TAPS - 1 + MAX_TOKENS];
    float filter[THREAD_CHANNELS][TAPS];
    auto place_of = [&](int i) { return int(threadIdx.x) + i * THREADS; };
#pragma unroll
    for (int i = 0; i < THREAD_CHANNELS; i++) {
        const int channel = channel_of(head, min(place_of(i), HEAD_CHANNELS - 1));
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            const int earlier = position - (TAPS - 1) + tap;
            filter[i][tap] = to_float(conv_weight[channel * TAPS + tap]);
            if (tap < TAPS - 1) window[i][tap] = earlier < 0 ? 0.0f : conv_state[own_state + earlier % TAPS * CHANNELS + channel];
        }
    }
    auto value_of = [&](int i) { return min(i * 32 + lane, VALUE_DIM - 1); };
    float norm[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) norm[i] = to_float(norm_weight[value_of(i)]);
    const float rate = expf(A_log[head]);
    const float step_bias = dt_bias[head];
    pdl_trigger();
    pdl_wait();

    // Rows past the last repeat it, so that all loads are in flight together.
    auto row_of = [&](int token) { return size_t(first_row + min(token, tokens - 1)); };
    float z[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) z[i] = to_float(qkvz[row_of(0) * ROW + CHANNELS + head * VALUE_DIM + value_of(i)]);
#pragma unroll
    for (int token = 0; token < MAX_TOKENS; token++) {
        const T* row = qkvz + row_of(token) * ROW;
#pragma unroll
        for (int i = 0; i < THREAD_CHANNELS; i++) {
            window[i][TAPS - 1 + token] = to_float(row[channel_of(head, min(place_of(i), HEAD_CHANNELS - 1))]);
        }
    }
    if (const int token = THREADS - 1 - threadIdx.x; token < tokens) {
        const T* own = gates + row_of(token) * 2 * HEADS + head;
        const float step = to_float(own[HEADS]) + step_bias;
        betas[token] = sigmoid(to_float(own[0]));
        // Slow heads have tiny steps, which a softplus without log1p would round away.
        decays[token] = expf(-rate * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))));
    }

#pragma unroll
    for (int token = 0; token < MAX_TOKENS; token++) {
        if (token >= tokens) break;
#pragma unroll
        for (int i = 0; i < THREAD_CHANNELS; i++) {
            if (place_of(i) >= HEAD_CHANNELS) continue;
            float* ring = conv_state + state_after(token) + channel_of(head, place_of(i));
            // Of the blocks that share a query and a key, one keeps their history.
            const bool keeps = place_of(i) >= 2 * KEY_DIM || (head % (HEADS / KEY_HEADS) == 0 && blockIdx.z == 0);
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                sum += window[i][token + tap] * filter[i][tap];
                // Of its own ring a sequence overwrites only the row that no block reads.
                if (keeps && (token > 0 || tap == TAPS - 1)) ring[(position + token + 1 + tap) % TAPS * CHANNELS] = window[i][token + tap];
            }
            mixed[token][place_of(i)] = sum * sigmoid(sum);
        }
    }
    __syncthreads();

    // q S' is decay * q S + (q . k) * delta, so one round of shuffles serves both reads of the state and both L2 norms.
    for (int token = 0; token < (MAX_TOKENS == 1 ? 1 : tokens); token++) {
        auto key = [&](int i) { return KEY_DIM % 8 == 0 || key_of(i) < KEY_DIM ? mixed[token][KEY_DIM + key_of(i)] : 0.0f; };
        Cells by_query = {};
        Cells by_key = {};
        float qq = 0;
        float kk = 0;
        float qk = 0;
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            const float q = KEY_DIM % 8 == 0 || key_of(i) < KEY_DIM ? mixed[token][key_of(i)] : 0.0f;
            const float k = key(i);
            qq += q * q;
            kk += k * k;
            qk += q * k;
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                by_query.at[j] += q * state[i].at[j];
                by_key.at[j] += k * state[i].at[j];
            }
        }
        const float query_scale = rsqrtf((warp_sum<4>(qq) + float(UNIT_EPS)) * KEY_DIM);
        const float key_scale = rsqrtf(warp_sum<4>(kk) + float(UNIT_EPS));
        const float overlap = warp_sum<4>(qk);
        const float decay = decays[token];
        Cells delta;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            const float value = mixed[token][2 * KEY_DIM + min(column + j, COLUMNS - 1)];
            delta.at[j] = betas[token] * (value - decay * key_scale * warp_sum<4>(by_key.at[j])) * key_scale;
            const float result = (decay * warp_sum<4>(by_query.at[j]) + overlap * delta.at[j]) * query_scale;
            if (lane < 4 && column < COLUMNS) read[token][column + j] = result;
        }
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
#pragma unroll
            for (int j = 0; j < WIDTH; j++) state[i].at[j] = decay * state[i].at[j] + key(i) * delta.at[j];
            if (inside(i)) *cells(state_after(token), i) = state[i];
        }
    }
    __syncthreads();

    const size_t first_output = (size_t(first_row) * HEADS + head) * VALUE_DIM + blockIdx.z * COLUMNS;
    if constexpr (!FUSED_NORM) {
        for (int i = threadIdx.x; i < tokens * COLUMNS; i += THREADS) {
            unnormed[first_output + i / COLUMNS * HEADS * VALUE_DIM + i % COLUMNS] = read[i / COLUMNS][i % COLUMNS];
        }
    } else if (threadIdx.x < 32) {
        float squares = 0;
        for (int i = lane; i < COLUMNS; i += 32) squares += read[0][i] * read[0][i];
        const float inverse_rms = rsqrtf(warp_sum(squares) / VALUE_DIM + eps);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            out[first_output + value_of(i)] = from_float<T>(read[0][value_of(i)] * inverse_rms * norm[i] * z[i] * sigmoid(z[i]));
        }
    }
}
