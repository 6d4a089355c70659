#include "app/server/head.h"

#include <string.h>
#include <strings.h>

static const char length_header[] = "Content-Length:";
static const char encoding_header[] = "Transfer-Encoding:";

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

static void take_header(isb_string line, const char *name, isb_string *value)
{
    size_t start = strlen(name);
    if (value->text || line.n_bytes < start || strncasecmp(line.text, name, start) != 0)
        return;
    size_t end = line.n_bytes;
    while (start < end && is_space(line.text[start]))
        start++;
    while (start < end && is_space(line.text[end - 1]))
        end--;
    *value = (isb_string){line.text + start, end - start};
}

/* A number too large to hold is given as the largest. */
static bool read_length(isb_string digits, uint64_t *length)
{
    for (size_t i = 0; i < digits.n_bytes; i++) {
        if (digits.text[i] < '0' || digits.text[i] > '9')
            return false;
        *length = *length >= UINT64_MAX / 10 ? UINT64_MAX
                                             : *length * 10 + (uint64_t)(digits.text[i] - '0');
    }
    return true;
}

head_state scan_head(isb_string text, request_head *head)
{
    *head = (request_head){0};
    isb_string length = {0};
    isb_string encoding = {0};
    size_t n_bytes = text.n_bytes < MAX_HEAD_BYTES ? text.n_bytes : MAX_HEAD_BYTES;
    for (int n_lines = 0; n_lines <= 1 + MAX_HEADERS; n_lines++) {
        const char *start = text.text + head->n_bytes;
        const char *end = memchr(start, '\n', n_bytes - head->n_bytes);
        if (!end)
            return n_bytes < MAX_HEAD_BYTES ? HEAD_UNFINISHED : HEAD_BAD;
        isb_string line = {start, (size_t)(end + 1 - start)};
        head->n_bytes += line.n_bytes;
        if (memchr(line.text, '\0', line.n_bytes) ||
            (n_lines == 0 && !memmem(line.text, line.n_bytes, " HTTP/", strlen(" HTTP/"))))
            return HEAD_BAD;
        if (line.n_bytes == 1 || (line.n_bytes == 2 && start[0] == '\r')) {
            head->is_chunked = encoding.text != NULL;
            return read_length(length, &head->body_bytes) ? HEAD_WHOLE : HEAD_BAD;
        }
        take_header(line, length_header, &length);
        take_header(line, encoding_header, &encoding);
        take_header(line, "Authorization:", &head->authorization);
    }
    return HEAD_BAD;
}

size_t strip_body_headers(char *text, size_t n_bytes)
{
    size_t kept = n_bytes;
    for (size_t end = n_bytes, start = 0; end > 0; end = start) {
        const char *before = memrchr(text, '\n', end - 1);
        start = before ? (size_t)(before + 1 - text) : 0;
        isb_string line = {text + start, end - start};
        isb_string value = {0};
        take_header(line, length_header, &value);
        take_header(line, encoding_header, &value);
        if (!value.text) {
            kept -= line.n_bytes;
            memmove(text + kept, line.text, line.n_bytes);
        }
    }
    return kept;
}
