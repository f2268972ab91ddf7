// One value head's ssm_state in the registers of a block.
//
// A warp has 4 * VECTOR_WIDTH columns of the state and all of its rows, so the reductions over K_DIM need no barrier.
#pragma once
#include "delta_layout.cuh"

constexpr int LANE_KEYS = ceil_div(K_DIM, 32) * 4;

using StateVector = Vector<float, VECTOR_WIDTH>;
using Update = Vector<float, UPDATE_WIDTH>;

struct StateTile {
    StateVector rows[LANE_KEYS] = {};

    // Four neighbours at a time, so that their queries and keys are one load from shared memory.
    __device__ static int row(int i) { return i / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i % 4; }

    __device__ static int column() { return (threadIdx.x / 32 * 4 + threadIdx.x % 4) * VECTOR_WIDTH; }

    __device__ static bool in_bounds(int i) {
        return (K_DIM % 32 == 0 || row(i) < K_DIM) && (V_DIM % (4 * VECTOR_WIDTH) == 0 || column() < V_DIM);
    }

    __device__ void load(const float* head_state) {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            if (in_bounds(i)) rows[i] = *reinterpret_cast<const StateVector*>(head_state + row(i) * V_DIM + column());
        }
    }

    __device__ void store(float* head_state) const {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            if (in_bounds(i)) *reinterpret_cast<StateVector*>(head_state + row(i) * V_DIM + column()) = rows[i];
        }
    }

    // S = decay * S + outer(key, delta).
    __device__ void update(float decay, const float* key, const StateVector& delta) {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            const float k = K_DIM % 32 == 0 || row(i) < K_DIM ? key[row(i)] : 0.0f;
#pragma unroll
            for (int j = 0; j < VECTOR_WIDTH; j++) rows[i].at[j] = decay * rows[i].at[j] + k * delta.at[j];
        }
    }

    // Applies and stores the pending `updates`. `head_state` is in page 0.
    __device__ void replay(PendingUpdates pending, const Update* updates, float* head_state, int state_stride) {
        auto apply = [&](int first, int stop, int page) {
#pragma unroll 1
            for (int token = first; token < stop; token++) {
                const float* logged = updates[token].at;
                const int first_delta = K_DIM + min(column(), V_DIM - VECTOR_WIDTH);
                StateVector delta;
#pragma unroll
                for (int j = 0; j < VECTOR_WIDTH; j++) delta.at[j] = logged[first_delta + j];
                update(logged[K_DIM + V_DIM], logged, delta);
            }
            store(head_state + size_t(page) * state_stride);
        };
        if (pending.num_tokens == 0) return;
        if (pending.snapshot_token >= 0) apply(0, pending.snapshot_token, pending.snapshot_page);
        apply(max(pending.snapshot_token, 0), pending.num_tokens, pending.page);
    }
};

// A head's first `count` updates on their way from the log to shared memory. Other loads can be issued in between.
template <int MAX_COUNT>
struct UpdatesInFlight {
    static constexpr int THREAD_FLOATS = ceil_div(UPDATE_WIDTH, THREADS);
    float values[MAX_COUNT][THREAD_FLOATS] = {};

    __device__ static int index_of(int i) { return min(int(threadIdx.x) + i * THREADS, UPDATE_WIDTH - 1); }

    __device__ UpdatesInFlight(const float* log, int log_stride, int count) {
#pragma unroll
        for (int token = 0; token < MAX_COUNT; token++) {
#pragma unroll
            for (int i = 0; i < THREAD_FLOATS; i++) {
                if (token < count) values[token][i] = log[token * log_stride + index_of(i)];
            }
        }
    }

    __device__ void store(Update* updates) const {
#pragma unroll
        for (int token = 0; token < MAX_COUNT; token++) {
#pragma unroll
            for (int i = 0; i < THREAD_FLOATS; i++) updates[token].at[index_of(i)] = values[token][i];
        }
    }
};
