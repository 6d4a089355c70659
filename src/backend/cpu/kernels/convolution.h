/* The causal depthwise convolution. Lanes run across channels.
 *
 * Order:   one FMA chain from the bias, or zero, over the taps from the oldest to the newest.
 * Free:    threading over channels and sequences, and pausing between tokens.
 * Padding: never read.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CPU_KERNELS_CONVOLUTION_H
#define ISB_BACKEND_CPU_KERNELS_CONVOLUTION_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/rows.h"

enum {
    MAX_TAPS = 4,
    CONV_AHEAD_ROWS = 4, /* a range's rows are too short for the CPU to prefetch them */
};

/* The channels of a task. Those from `n_channels` on are zeros. */
typedef struct channel_range {
    _Alignas(ISB_LINE_BYTES) float bias[ISB_CONV_CHANNELS];
    float taps[MAX_TAPS][ISB_CONV_CHANNELS];
    float inputs[MAX_TAPS][ISB_CONV_CHANNELS]; /* the last few, the oldest first */
    ptrdiff_t first_channel;
    ptrdiff_t n_channels;
} channel_range;

static void convolve_rows(const isb_conv *given, channel_range *range, isb_extent sequence)
{
    const isb_conv conv = *given;
    const ptrdiff_t newest = conv.width - 1;
    const ptrdiff_t end_row = sequence.first_row + sequence.n_rows;
    for (ptrdiff_t row = sequence.first_row; row < end_row; row++) {
        ptrdiff_t ahead = ISB_MIN(row + CONV_AHEAD_ROWS, end_row - 1);
        for (ptrdiff_t at = 0; at < range->n_channels; at += ISB_LANES) {
            ptrdiff_t channel = range->first_channel + at;
            __builtin_prefetch(isb_locate_value(conv.x, ahead, channel));
            __builtin_prefetch(isb_locate_value(conv.y, ahead, channel));
            vec x = load_values(conv.x, row, channel, range->n_channels - at);
            vec_store(range->inputs[newest] + at, x);
            vec y = vec_load(range->bias + at);
            for (ptrdiff_t tap = 0; tap < newest; tap++) {
                y = vec_fma(vec_load(range->taps[tap] + at), vec_load(range->inputs[tap] + at), y);
                vec_store(range->inputs[tap] + at, vec_load(range->inputs[tap + 1] + at));
            }
            y = vec_fma(vec_load(range->taps[newest] + at), x, y);
            store_values(conv.y, row, channel, range->n_channels - at, conv.silu ? vec_silu(y) : y);
        }
    }
}

static void convolve_task(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const isb_conv_job *job = context;
    const isb_conv *conv = job->conv;
    ptrdiff_t first = (ptrdiff_t)(task / job->n_bands) * ISB_CONV_CHANNELS;
    channel_range range = {.first_channel = first,
                           .n_channels = ISB_MIN(conv->n_channels - first, ISB_CONV_CHANNELS)};
    size_t n_bytes = (size_t)range.n_channels * sizeof(float);
    if (conv->bias)
        memcpy(range.bias, conv->bias + first, n_bytes);
    for (ptrdiff_t tap = 0; tap < conv->width; tap++)
        for (ptrdiff_t at = 0; at < range.n_channels; at++)
            range.taps[tap][at] = conv->weight[(first + at) * conv->width + tap];

    int32_t band = task % job->n_bands;
    int32_t end = isb_share_start(job->n_sequences, job->n_bands, band + 1);
    for (int32_t i = isb_share_start(job->n_sequences, job->n_bands, band); i < end; i++) {
        isb_extent sequence = job->sequences[i];
        float *slot = isb_locate_slot(&conv->state, sequence.slot);
        for (ptrdiff_t tap = 0; tap < conv->width - 1; tap++) {
            if (slot && sequence.resumes)
                memcpy(range.inputs[tap], slot + isb_conv_index(conv, tap, first), n_bytes);
            else
                memset(range.inputs[tap], 0, n_bytes);
        }
        convolve_rows(conv, &range, sequence);
        for (ptrdiff_t tap = 0; slot && tap < conv->width - 1; tap++)
            memcpy(slot + isb_conv_index(conv, tap, first), range.inputs[tap], n_bytes);
    }
}

#endif
