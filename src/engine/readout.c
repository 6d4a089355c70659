#include "engine/readout.h"

#include "base/memory.h"

#include <stdlib.h>
#include <xxhash.h>

isb_status isb_readout_init(isb_readout *readout, isb_forward *forward, isb_error *err)
{
    const isb_runner_limits *limits = &forward->limits;
    size_t n_rows = (size_t)limits->max_logit_rows;
    *readout = (isb_readout){
        .forward = forward,
        .adjustments = calloc((size_t)limits->max_adjustments, sizeof *readout->adjustments),
        .host_logits = calloc((size_t)limits->vocab_size, sizeof *readout->host_logits),
        .sequences = calloc(n_rows, sizeof(isb_sequence *)),
        .positions = calloc(n_rows, sizeof *readout->positions),
        .step_rows = calloc(n_rows, sizeof *readout->step_rows),
        .rows = calloc(n_rows, sizeof *readout->rows),
        .digests = calloc(n_rows, sizeof *readout->digests),
        .chosen = calloc(n_rows, sizeof *readout->chosen),
        .top = calloc(n_rows * ISB_MAX_TOP_LOGPROBS, sizeof *readout->top),
    };
    bool complete = readout->adjustments && readout->host_logits && readout->sequences &&
                    readout->positions && readout->step_rows && readout->rows && readout->digests &&
                    readout->chosen && readout->top;
    return complete ? ISB_OK : isb_fail_memory(err);
}

void isb_readout_release(isb_readout *readout)
{
    free(readout->adjustments);
    free(readout->host_logits);
    free(readout->sequences);
    free(readout->positions);
    free(readout->step_rows);
    free(readout->rows);
    free(readout->digests);
    free(readout->chosen);
    free(readout->top);
}

static isb_status download_logits(isb_readout *readout, isb_error *err)
{
    isb_forward *forward = readout->forward;
    size_t vocab_size = (size_t)forward->limits.vocab_size;
    for (int32_t row = 0; row < readout->n_rows; row++) {
        const isb_sequence *sequence = readout->sequences[row];
        if (!sequence->digests && !sequence->prompt_logits)
            continue;
        float *logits = sequence->prompt_logits
                            ? sequence->prompt_logits + (size_t)readout->positions[row] * vocab_size
                            : readout->host_logits;
        ISB_TRY(forward->ops->download(forward->runner, logits,
                                       forward->logits + (size_t)row * vocab_size,
                                       vocab_size * sizeof(float), err));
        if (sequence->digests)
            readout->digests[row] = XXH3_64bits(logits, vocab_size * sizeof(float));
    }
    return ISB_OK;
}

static isb_status flush(isb_readout *readout, isb_error *err)
{
    isb_forward *forward = readout->forward;
    isb_forward_logits(forward, readout->step_rows, readout->n_rows);
    ISB_TRY(download_logits(readout, err));
    isb_sampling sampling = {
        .logits = forward->logits,
        .n_rows = readout->n_rows,
        .rows = readout->rows,
        .adjustments = readout->adjustments,
        .n_adjustments = readout->n_adjustments,
        .chosen = readout->chosen,
        .top = readout->top,
    };
    ISB_TRY(forward->ops->sample(forward->runner, &sampling, err));
    for (int32_t row = 0; row < readout->n_rows; row++)
        if (readout->sequences[row]->result.finish == ISB_UNFINISHED)
            isb_sequence_accept(readout->sequences[row], readout->chosen[row],
                                readout->top + (size_t)row * ISB_MAX_TOP_LOGPROBS,
                                readout->digests[row]);
    readout->n_rows = readout->n_adjustments = 0;
    return ISB_OK;
}

static isb_status add_row(isb_readout *readout, isb_sequence *sequence, int32_t position,
                          int32_t step_row, isb_error *err)
{
    const isb_runner_limits *limits = &readout->forward->limits;
    isb_sample_row row = isb_sequence_sample_row(sequence, position);
    if (readout->n_rows == limits->max_logit_rows ||
        readout->n_adjustments + row.n_adjustments > limits->max_adjustments)
        ISB_TRY(flush(readout, err));

    row.first_adjustment = readout->n_adjustments;
    if (row.n_adjustments > 0)
        isb_penalties_write(&sequence->penalties, readout->adjustments + row.first_adjustment);
    readout->n_adjustments += row.n_adjustments;
    readout->sequences[readout->n_rows] = sequence;
    readout->positions[readout->n_rows] = position;
    readout->step_rows[readout->n_rows] = step_row;
    readout->rows[readout->n_rows++] = row;
    return ISB_OK;
}

isb_status isb_readout_step(isb_readout *readout, const isb_piece *pieces, int32_t n_pieces,
                            isb_error *err)
{
    readout->n_rows = readout->n_adjustments = 0;
    int32_t first_row = 0;
    for (const isb_piece *piece = pieces; piece < pieces + n_pieces; piece++) {
        for (int32_t i = ISB_MAX(piece->job->first_logit - piece->start, 0); i < piece->n_tokens;
             i++)
            ISB_TRY(
                add_row(readout, (isb_sequence *)piece->job, piece->start + i, first_row + i, err));
        first_row += piece->n_tokens;
    }
    isb_forward *forward = readout->forward;
    return readout->n_rows > 0 ? flush(readout, err) : forward->ops->wait(forward->runner, err);
}
