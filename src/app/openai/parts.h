/* Splits a chat's answer into thinking, content and tool calls, as Qwen writes them:
 *
 *     <think> ... </think> ... <tool_call> {"name": ..., "arguments": {...}} </tool_call>
 *
 * The parts do not depend on where the text is cut as it arrives. White space beside a tag is
 * dropped. What only looks like a tool call stays content. */
#ifndef ISB_APP_OPENAI_PARTS_H
#define ISB_APP_OPENAI_PARTS_H

#include "requests/failure.h"

#include <jansson.h>

enum {
    N_THINKING_TAGS = 2,
    N_PART_TAGS = 4,
};

/* Those of thinking come first. */
extern const char *const part_tags[N_PART_TAGS];

typedef enum part_state {
    BEFORE_THINKING,
    THINKING,
    CONTENT,
    TOOL_CALL,
} part_state;

typedef struct bytes {
    char *data;
    size_t n, capacity;
} bytes;

typedef struct part_splitter {
    part_state state;
    bool finds_calls, follows_tag;
    bytes held;
    /* Of a tool call: where its JSON begins in `held`, and how far that has been read. */
    size_t call_start, n_scanned;
    bool in_string;

    /* What the last split_parts gave. A call is {"name": ..., "arguments": their JSON text}. */
    bytes thinking, content;
    json_t *calls;
} part_splitter;

/* `prompt_end` is the text of the prompt's last tokens, which may have opened the thinking. */
part_splitter start_parts(isb_string prompt_end, bool finds_calls);

/* `text` is whole characters. False if memory runs out. */
bool split_parts(part_splitter *splitter, isb_string text, bool is_last);
void release_parts(part_splitter *splitter);

#endif
