/* Reads memory as fast as one core can. One word brings in its whole cache line. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line[8];

enum {
    AHEAD_LINES = 64
};

/* Walks `n_streams` equal parts side by side: some prefetchers go faster on several. */
uint64_t read_memory(const line *lines, size_t n_lines, size_t n_streams)
{
    size_t stream_lines = n_lines / n_streams;
    uint64_t seen = 0;
    for (size_t i = 0; i + AHEAD_LINES < stream_lines; i++) {
        for (size_t stream = 0; stream < n_streams; stream++) {
            const line *next = &lines[stream * stream_lines + i];
            __builtin_prefetch(next + AHEAD_LINES, 0, 2);
            seen ^= (*next)[0];
        }
    }
    return seen;
}
