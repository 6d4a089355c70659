#include "backend/cuda/attention/tasks.h"

#include "base/memory.h"

#include <stdlib.h>

enum {
    MAX_SPLIT_TASKS = 2048,
    /* The keys and values of one pass stay in an H100's L2 cache. Other sizes are no faster. */
    PASS_BYTES = 24 << 20,
    SHORT_JOINT_VISITS = 56, /* on an H200, with heads of 128 */
};

int32_t isb_key_mask_words(int32_t n_keys)
{
    return (int32_t)(4 * ISB_CEIL_DIV((int64_t)n_keys, ISB_MASK_KEYS));
}

isb_key_range isb_unmasked_keys(const isb_attending_seq *seq, int32_t index)
{
    int32_t position = seq->n_keys - seq->n_queries + index;
    return (isb_key_range){seq->window && position >= seq->window ? position - seq->window + 1 : 0,
                           seq->causal ? position + 1 : seq->n_keys};
}

void isb_key_range_join(isb_key_range *range, isb_key_range other)
{
    if (other.end <= other.first)
        return;
    if (range->end <= range->first)
        *range = other;
    *range = (isb_key_range){ISB_MIN(range->first, other.first), ISB_MAX(range->end, other.end)};
}

int64_t isb_max_tasks(const isb_attention_shape *shape, int64_t n_queries, int64_t n_seqs)
{
    return n_queries * shape->group / ISB_TEAM_ROWS + n_seqs + MAX_SPLIT_TASKS;
}

/* Of the queries from `first` to `last`; {0, 0} if they see nothing. */
static isb_key_range visible_keys(const isb_attending_seq *seq, int32_t first, int32_t last)
{
    isb_key_range range = {0, 0};
    if (!seq->visible)
        isb_key_range_join(&range, (isb_key_range){isb_unmasked_keys(seq, first).first,
                                                   isb_unmasked_keys(seq, last).end});
    for (int32_t index = first; seq->visible && index <= last; index++)
        isb_key_range_join(&range, seq->visible[index]);
    return range;
}

void isb_tasks_add(isb_task_writer *writer, const isb_attending_seq *seq)
{
    const isb_attention_shape *shape = &writer->shape;
    bool has_two_teams = writer->queue->hopper && shape->key_width < ISB_WIDEST_HEAD;
    int64_t task_rows = has_two_teams ? 2 * ISB_TEAM_ROWS : ISB_TEAM_ROWS;
    int64_t block_keys = ISB_BLOCK_KEYS(shape->value_width);
    int64_t n_rows = (int64_t)seq->n_queries * shape->group;
    isb_key_range all = visible_keys(seq, 0, seq->n_queries - 1);
    writer->n_keys += all.end - all.first;

    for (int64_t row = 0; row < n_rows; row += task_rows) {
        int64_t end_row = ISB_MIN(row + task_rows, n_rows);
        int32_t first = (int32_t)(row / shape->group);
        isb_key_range own = visible_keys(seq, first, (int32_t)((end_row - 1) / shape->group));
        isb_attention_task *task = &writer->tasks[writer->n_tasks++];
        *task = (isb_attention_task){
            .mask = -1,
            .seen = -1,
            .mask_stride = isb_key_mask_words(seq->n_keys),
            .first_query = seq->first_query + first,
            .first_position = seq->n_keys - seq->n_queries + first,
            .first_head = (int32_t)(row % shape->group),
            .n_rows = (int32_t)(end_row - row),
            .keys = seq->keys,
        };
        if (own.end == 0)
            continue;
        /* Whole blocks load fastest, and keys that other rows see are finite. */
        task->first_key = (int32_t)ISB_MAX(own.first / block_keys * block_keys, all.first);
        task->end_key = (int32_t)ISB_MIN(ISB_ROUND_UP(own.end, block_keys), all.end);
        if (seq->visible) {
            task->mask = seq->mask + (int64_t)first * task->mask_stride;
            task->seen = seq->seen;
        }
    }
}

static int32_t count_keys(const isb_attention_task *task)
{
    return task->end_key - task->first_key;
}

/* Where the segment of a task's `key` ends, or else the task. */
static int32_t end_segment(const isb_task_writer *writer, const isb_attention_task *task,
                           int32_t key)
{
    int32_t segment_keys = writer->shape.segment_keys;
    int32_t block_keys = ISB_BLOCK_KEYS(writer->shape.value_width);
    if (!task->members)
        return (int32_t)ISB_MIN(((int64_t)key / segment_keys + 1) * segment_keys, task->end_key);
    const isb_block_visit *visit = &writer->visits[key / block_keys];
    int64_t end = ((int64_t)visit->first_key / segment_keys + 1) * segment_keys;
    for (; key < task->end_key && visit->first_key < end; visit++)
        key += block_keys;
    return key;
}

/* Segments are folded in order, so only the first piece can hold several. That saves a joint task,
 * whose rows are many, most of its partials. */
static int32_t end_first_piece(const isb_task_writer *writer, const isb_attention_task *task,
                               int64_t most_keys)
{
    int32_t end = end_segment(writer, task, task->first_key);
    while (task->members && end < task->end_key) {
        int32_t next = end_segment(writer, task, end);
        if (next - task->first_key > most_keys)
            break;
        end = next;
    }
    return end;
}

/* A joint task has many rows to fold, so a short one stays whole even if it is somewhat over. */
static bool is_worth_splitting(const isb_task_writer *writer, const isb_attention_task *task,
                               int64_t most_keys)
{
    int32_t n_keys = count_keys(task);
    bool is_short = n_keys <= SHORT_JOINT_VISITS * ISB_BLOCK_KEYS(writer->shape.value_width);
    return n_keys > (task->members && is_short ? 3 * most_keys : most_keys);
}

/* Splits by segment the tasks of few rows that have more than `most_keys`. */
static void split_tasks(isb_task_writer *writer, int64_t most_keys)
{
    const isb_attention_shape *shape = &writer->shape;
    int64_t max_partials =
        ISB_PARTIAL_FLOATS / (shape->value_width + ISB_PARTIAL_EXTRA) / shape->n_kv;
    int32_t n_whole = writer->n_tasks;
    int32_t n_partials = 0;
    for (int32_t i = 0; i < n_whole; i++) {
        isb_attention_task whole = writer->tasks[i];
        if (whole.n_rows > ISB_TEAM_ROWS || !is_worth_splitting(writer, &whole, most_keys))
            continue;
        int32_t first_end = end_first_piece(writer, &whole, most_keys);
        int32_t n_segments = 1;
        for (int32_t key = first_end; key < whole.end_key; key = end_segment(writer, &whole, key))
            n_segments++;
        if (n_segments == 1 || n_partials + (int64_t)n_segments * whole.n_rows > max_partials ||
            writer->n_tasks - n_whole + n_segments > MAX_SPLIT_TASKS)
            continue;
        for (int32_t segment = 0, key = whole.first_key; segment < n_segments; segment++) {
            isb_attention_task *task = &writer->tasks[segment == 0 ? i : writer->n_tasks++];
            *task = whole;
            task->first_key = key;
            task->end_key = key = segment == 0 ? first_end : end_segment(writer, &whole, key);
            task->n_segments = n_segments;
            task->segment = segment;
            task->first_partial = n_partials;
        }
        n_partials += n_segments * whole.n_rows;
    }
}

static int longest_first(const void *left, const void *right)
{
    const isb_attention_task *a = left;
    const isb_attention_task *b = right;
    int32_t longer = count_keys(b) - count_keys(a);
    return longer ? longer : a->first_query - b->first_query;
}

void isb_tasks_finish(isb_task_writer *writer, isb_task_list *list)
{
    const isb_attention_shape *shape = &writer->shape;
    int64_t n_loaded = 0;
    for (int32_t i = 0; i < writer->n_tasks; i++)
        n_loaded += count_keys(&writer->tasks[i]);
    int64_t fair_share = n_loaded / writer->queue->n_multiprocessors * shape->n_kv;
    if (writer->streams)
        fair_share /= ISB_STREAMING_TEAMS;
    split_tasks(writer, writer->splits_all ? 0 : fair_share / 2);
    qsort(writer->tasks, (size_t)writer->n_tasks, sizeof *writer->tasks, longest_first);

    int64_t head_bytes = writer->n_keys * 2 * (shape->key_width + shape->value_width);
    bool rereads_keys = n_loaded > 2 * writer->n_keys;
    int64_t heads_per_pass = rereads_keys ? ISB_MAX(PASS_BYTES / head_bytes, 1) : shape->n_kv;
    *list = (isb_task_list){writer->n_tasks, (int32_t)((int32_t *)writer->tasks - (int32_t *)list),
                            (int32_t)ISB_MIN(heads_per_pass, shape->n_kv)};
}
