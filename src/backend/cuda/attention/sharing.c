#include "backend/cuda/attention/sharing.h"

#include "base/memory.h"

#include <stdlib.h>

enum {
    MAX_VISITS = 1 << 16, /* of a view in a step; later sequences attend alone */
    /* See find_limit. Measured on an H200, at Llama-3.1-8B's and Qwen3-0.6B's shapes. */
    LIMIT_FACTOR = 6,
    LEAST_LIMIT = 16,
};

size_t isb_joint_task_bytes(int64_t n_seqs, int64_t n_pages)
{
    return (size_t)n_seqs * sizeof(isb_task_member) +
           (size_t)ISB_MIN(n_pages, MAX_VISITS) * sizeof(isb_block_visit);
}

/* Only full pages are shared. A chunk of a prompt has rows enough of its own. */
static int32_t count_sharable_pages(const isb_reader *reader)
{
    return reader->n_queries == 1 ? reader->n_keys / ISB_PAGE_TOKENS : 0;
}

static int by_pages(const void *left, const void *right)
{
    const isb_reader *a = left;
    const isb_reader *b = right;
    int32_t n_a = count_sharable_pages(a);
    int32_t n_b = count_sharable_pages(b);
    int order = memcmp(a->pages, b->pages, (size_t)ISB_MIN(n_a, n_b) * sizeof *a->pages);
    return order ? order : n_a - n_b;
}

void isb_readers_sort(isb_reader *readers, int32_t n_readers)
{
    qsort(readers, (size_t)n_readers, sizeof *readers, by_pages);
}

static int32_t count_common_keys(const isb_reader *a, const isb_reader *b)
{
    int32_t most = ISB_MIN(count_sharable_pages(a), count_sharable_pages(b));
    int32_t n_pages = 0;
    while (n_pages < most && a->pages[n_pages] == b->pages[n_pages])
        n_pages++;
    return n_pages * ISB_PAGE_TOKENS;
}

static int32_t count_shared(const isb_reader *reader)
{
    return ISB_MAX(reader->end_shared - reader->first_shared, 0);
}

/* The visits that it adds to a task. */
static int32_t count_own(const isb_reader *reader, int32_t block_keys)
{
    return ISB_CEIL_DIV(reader->n_keys, block_keys) - reader->first_key / block_keys -
           count_shared(reader);
}

/* Returns how many blocks neighbours have in common. */
static int64_t link_readers(isb_reader *readers, int32_t n_readers, int32_t window,
                            int32_t block_keys)
{
    int64_t n_shared = 0;
    for (isb_reader *reader = readers; reader < readers + n_readers; reader++) {
        reader->first_key = window ? ISB_MAX(reader->n_keys - window, 0) : 0;
        reader->first_shared = reader->end_shared = 0;
        if (reader == readers)
            continue;
        reader->first_shared = ISB_MAX(reader->first_key, reader[-1].first_key) / block_keys;
        reader->end_shared = count_common_keys(reader, reader - 1) / block_keys;
        n_shared += count_shared(reader);
    }
    return n_shared;
}

/* Tasks of m members still read 1/m of the shared blocks, and the longer they are, the longer the
 * GPU waits for its last one. The sum of both is least where m times the visits that members add
 * is a few times a multiprocessor's part of the shared blocks. */
static int64_t find_limit(const isb_task_writer *writer, int64_t n_shared)
{
    int64_t part = n_shared * writer->shape.n_kv / writer->queue->n_multiprocessors;
    return ISB_MAX(LIMIT_FACTOR * part, LEAST_LIMIT);
}

/* How many readers, from the first, go into one task. */
static int32_t choose_members(const isb_reader *readers, int32_t n_readers, int64_t limit,
                              const isb_attention_shape *shape)
{
    int32_t block_keys = ISB_BLOCK_KEYS(shape->value_width);
    int64_t n_added = 0;
    int32_t n_fit = 1;
    for (;; n_fit++) {
        if (n_fit == n_readers || count_shared(&readers[n_fit]) == 0)
            return n_fit;
        n_added += count_own(&readers[n_fit], block_keys);
        if ((n_fit + 1) * shape->group > ISB_TEAM_ROWS || (n_fit + 1) * n_added > limit)
            break;
    }
    /* Where all share a system prompt, it is best to end between two requests' samples. */
    int32_t n_members = n_fit;
    for (int32_t n = n_fit - 1; 2 * n >= n_fit; n--)
        if (count_shared(&readers[n]) < count_shared(&readers[n_members]))
            n_members = n;
    return n_members;
}

/* Unlinks each task's first reader from the one before it. Returns how many visits there are. */
static int32_t cut_readers(const isb_task_writer *writer, isb_reader *readers, int32_t n_readers,
                           int64_t limit)
{
    int32_t block_keys = ISB_BLOCK_KEYS(writer->shape.value_width);
    int32_t n_visits = 0;
    for (int32_t first = 0, n_members; first < n_readers; first += n_members) {
        readers[first].end_shared = 0;
        n_members = choose_members(readers + first, n_readers - first, limit, &writer->shape);
        int64_t n_more = 0;
        for (int32_t i = first; i < first + n_members; i++)
            n_more += count_own(&readers[i], block_keys);
        /* Hopper's kernel for heads of 256 has no registers left for joint tasks. */
        if (writer->splits_all || writer->shape.key_width == 256 || n_visits + n_more > MAX_VISITS)
            n_members = 1;
        n_visits += n_members > 1 ? (int32_t)n_more : 0;
    }
    return n_visits;
}

static int32_t place_of(const void *data, const isb_task_list *list)
{
    return (int32_t)((const int32_t *)data - (const int32_t *)list);
}

/* Block after block, so that each member meets its own in order. Returns their end. */
static isb_block_visit *write_visits(isb_block_visit *visit, const isb_task_list *list,
                                     const isb_reader *readers, int32_t n_members,
                                     int32_t block_keys)
{
    isb_key_range all = {0, 0};
    for (int32_t i = 0; i < n_members; i++)
        isb_key_range_join(&all, (isb_key_range){readers[i].first_key, readers[i].n_keys});
    for (int32_t block = all.first / block_keys; block <= (all.end - 1) / block_keys; block++) {
        int32_t start = block * block_keys;
        for (int32_t i = 0; i < n_members; i++) {
            const isb_reader *reader = &readers[i];
            int32_t first_key = ISB_MAX(start, reader->first_key);
            int32_t end_key = start + ISB_MIN(block_keys, reader->n_keys - start);
            if (block >= reader->first_shared && block < reader->end_shared) {
                visit[-1].first_key = ISB_MIN(visit[-1].first_key, first_key);
                visit[-1].end_member++;
            } else if (first_key < end_key) {
                *visit++ = (isb_block_visit){place_of(reader->pages, list), first_key, end_key,
                                             (int16_t)i, (int16_t)(i + 1)};
            }
        }
    }
    return visit;
}

static void add_alone(isb_task_writer *writer, const isb_task_list *list, const isb_reader *reader,
                      int32_t window)
{
    isb_tasks_add(writer, &(isb_attending_seq){.first_query = reader->first_query,
                                               .n_queries = reader->n_queries,
                                               .n_keys = reader->n_keys,
                                               .keys = place_of(reader->pages, list),
                                               .causal = true,
                                               .window = window});
}

int64_t isb_tasks_add_readers(isb_task_writer *writer, const isb_task_list *list,
                              isb_reader *readers, int32_t n_readers, int32_t window)
{
    int32_t block_keys = ISB_BLOCK_KEYS(writer->shape.value_width);
    int64_t limit = find_limit(writer, link_readers(readers, n_readers, window, block_keys));
    int32_t n_visits = cut_readers(writer, readers, n_readers, limit);
    isb_block_visit *visit = (isb_block_visit *)writer->tasks;
    isb_task_member *members = (isb_task_member *)(visit + n_visits);
    writer->visits = visit;
    writer->tasks = (isb_attention_task *)(members + (n_visits > 0 ? n_readers : 0));

    int64_t n_shared = 0;
    for (int32_t first = 0, end = 1; first < n_readers; first = end++) {
        for (; end < n_readers && count_shared(&readers[end]) > 0; end++)
            n_shared += count_shared(&readers[end]);
        if (end - first == 1) {
            add_alone(writer, list, &readers[first], window);
            continue;
        }
        for (int32_t i = first; i < end; i++)
            members[i] = (isb_task_member){readers[i].first_query, readers[i].first_key};
        int32_t first_key = (int32_t)(visit - writer->visits) * block_keys;
        visit = write_visits(visit, list, readers + first, end - first, block_keys);
        int32_t end_key = (int32_t)(visit - writer->visits) * block_keys;
        writer->n_keys += end_key - first_key;
        writer->tasks[writer->n_tasks++] = (isb_attention_task){
            .mask = -1,
            .seen = -1,
            .first_query = readers[first].first_query,
            .n_rows = (end - first) * writer->shape.group,
            .first_key = first_key,
            .end_key = end_key,
            .keys = place_of(writer->visits, list),
            .members = place_of(members + first, list),
        };
    }
    return n_shared * block_keys;
}
