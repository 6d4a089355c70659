/* How a quantised matrix is packed: [panel][chunk of 128 inputs][4 slabs of 8 rows]. A gated panel
 * is 16 gates, then their values. Inputs past the last are zeros.
 *
 * Lane 4r + q of a warp takes 32 weights of a slab's row r, those that the tensor cores want from
 * it: in each of 8 steps of 16 inputs, 2q, 2q + 1, 2q + 8 and 2q + 9. A slab holds the low bits of
 * each lane's codes, then their high bits, then each row's scales. */
#ifndef ISB_BACKEND_CUDA_SLABS_LAYOUT_CUH
#define ISB_BACKEND_CUDA_SLABS_LAYOUT_CUH

#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/ptx.cuh"
#include "base/memory.h"

#include <type_traits>

constexpr int SLAB_ROWS = 8;
constexpr int PANEL_SLABS = ISB_PANEL_ROWS / SLAB_ROWS;
constexpr int CHUNK_INPUTS = 128;
constexpr int CHUNK_STEPS = CHUNK_INPUTS / 16;

enum code_kind {
    WHOLE,  /* the level is the code less a zero */
    CURVED, /* it is in a table */
    E2M1,
    E4M3,
};

enum scale_kind {
    HALVES,    /* an f16 for each group, then with mins another */
    MULTIPLES, /* two f16 factors, a byte for each group, then with mins another or its top half */
    WITH_ZERO, /* an f16 and the zero */
    EXPONENTS, /* a byte for each group */
    EIGHTHS,   /* a float, and an e4m3 for each group */
    ONE_FLOAT,
};

struct slab_form {
    code_kind codes;
    int low_bits, high_bits; /* a lane has as many words of each */
    int zero;
    scale_kind scales;
    int group_values;
    int scale_words;
    bool has_mins = false;

    __host__ __device__ constexpr int scales_at() const
    {
        return 4 * WARP * (low_bits + high_bits);
    }
    __host__ __device__ constexpr int bytes() const
    {
        return scales_at() + 4 * SLAB_ROWS * scale_words;
    }
    /* Where a lane's word of low bits lies. A lane reads up to four at once. */
    __host__ __device__ constexpr int low_at(int lane, int word) const
    {
        return 4 * (word / 4 * 4 * WARP + lane * ISB_MIN(low_bits, 4) + word % 4);
    }
    __host__ __device__ constexpr int high_at(int lane) const
    {
        return 4 * (WARP * low_bits + lane * high_bits);
    }
    /* Then each group has its own place in the words, and one mask takes a code out. */
    __host__ __device__ constexpr bool is_nibbles() const
    {
        return codes == WHOLE && low_bits == 4 && high_bits == 0;
    }
};

__host__ __device__ constexpr slab_form form_of(isb_encoding encoding)
{
    constexpr slab_form forms[] = {
        {WHOLE, 8, 0, 128, HALVES, 32, 2},        /* Q8_0 */
        {WHOLE, 4, 0, 8, HALVES, 32, 2},          /* Q4_0 */
        {WHOLE, 4, 0, 0, HALVES, 32, 4, true},    /* Q4_1 */
        {WHOLE, 4, 1, 16, HALVES, 32, 2},         /* Q5_0 */
        {WHOLE, 4, 1, 0, HALVES, 32, 4, true},    /* Q5_1 */
        {WHOLE, 2, 0, 0, MULTIPLES, 16, 3, true}, /* Q2_K */
        {WHOLE, 2, 1, 4, MULTIPLES, 16, 3},       /* Q3_K */
        {WHOLE, 4, 0, 0, MULTIPLES, 32, 3, true}, /* Q4_K */
        {WHOLE, 4, 1, 0, MULTIPLES, 32, 3, true}, /* Q5_K */
        {WHOLE, 4, 2, 32, MULTIPLES, 16, 3},      /* Q6_K */
        {CURVED, 4, 0, 128, HALVES, 32, 2},       /* IQ4_NL */
        {CURVED, 4, 0, 128, MULTIPLES, 32, 2},    /* IQ4_XS */
        {E2M1, 4, 0, 0, EXPONENTS, 32, 1},        /* MXFP4 */
        {WHOLE, 4, 0, 0, WITH_ZERO, 128, 1},      /* UINT4_128 */
        {E2M1, 4, 0, 0, EIGHTHS, 16, 3},          /* NVFP4_128 */
        {E4M3, 8, 0, 0, ONE_FLOAT, 128, 1},       /* FP8_128 */
    };
    static_assert(ISB_ENCODING_Q8_0 + ISB_COUNT(forms) == ISB_ENCODING_FP8_128 + 1);
    return forms[encoding - ISB_ENCODING_Q8_0];
}

/* Calls `use` with a type whose `value` is the encoding. */
template <int FIRST = ISB_ENCODING_Q8_0, int END = ISB_ENCODING_FP8_128 + 1, typename Use>
__device__ __forceinline__ void choose_encoding(isb_encoding encoding, Use use)
{
    constexpr int middle = (FIRST + END) / 2;
    if constexpr (middle == FIRST)
        use(std::integral_constant<isb_encoding, isb_encoding(FIRST)>{});
    else if (encoding < middle)
        choose_encoding<FIRST, middle>(encoding, use);
    else
        choose_encoding<middle, END>(encoding, use);
}

__host__ __device__ inline int count_chunks(const isb_matrix_shape &shape)
{
    return ISB_CEIL_DIV(shape.n_inputs, CHUNK_INPUTS);
}

__device__ inline char *find_slab(const isb_matrix &matrix, int slab_bytes, int place, int chunk)
{
    int64_t first = int64_t(place / ISB_PANEL_ROWS) * count_chunks(matrix.shape) + chunk;
    return static_cast<char *>(matrix.data) +
           (first * PANEL_SLABS + place % ISB_PANEL_ROWS / SLAB_ROWS) * slab_bytes;
}

/* A masked code is a subnormal float, which needs no conversion. Its scale would then overflow, so
 * weights are made 2^48 times too small, and sums are scaled back. That changes no bit of a value
 * above 2^-78. FP8 has no need of it. */
constexpr int SHRINKING = 48;

__host__ __device__ constexpr float two_to_the(int exponent)
{
    float power = 1;
    for (int i = 0; i < (exponent < 0 ? -exponent : exponent); i++)
        power *= exponent < 0 ? 0.5F : 2;
    return power;
}

__host__ __device__ inline float restoring_factor(isb_encoding encoding)
{
    constexpr float factor = two_to_the(SHRINKING);
    return encoding == ISB_ENCODING_FP8_128 ? 1 : factor;
}

#endif
