// Where a value head of Gated DeltaNet has its channels of the convolution, and its parts of a row of the log.
#pragma once
#include "numeric.cuh"

constexpr int HEAD_CHANNELS = 2 * K_DIM + V_DIM;

using StateVector = Vector<float, VECTOR_WIDTH>;

struct Layout {
    int k_heads;
    int v_heads;

    __device__ constexpr int conv_dim() const { return 2 * k_heads * K_DIM + v_heads * V_DIM; }

    __device__ constexpr int key_head(int head) const { return head / (v_heads / k_heads); }

    // From an index into a head's concatenated q, k and v to its channel.
    __device__ constexpr int channel_of(int head, int index) const {
        if (index >= 2 * K_DIM) return 2 * k_heads * K_DIM + head * V_DIM + index - 2 * K_DIM;
        return (index / K_DIM * k_heads + key_head(head)) * K_DIM + index % K_DIM;
    }

    // Of the value heads that share q and k, the first writes whatever belongs to those.
    __device__ constexpr bool writes(int head, int index) const {
        return index < HEAD_CHANNELS && (index >= 2 * K_DIM || head % (v_heads / k_heads) == 0);
    }

    // In the order of RecurrentState.log_widths.
    __device__ constexpr int log_delta(int head) const { return head * V_DIM; }
    __device__ constexpr int log_key(int head) const { return v_heads * V_DIM + key_head(head) * K_DIM; }
    __device__ constexpr int log_inputs() const { return v_heads * V_DIM + k_heads * K_DIM; }
    __device__ constexpr int log_decay(int head) const { return log_inputs() + conv_dim() + head; }
};
