/* The input is the start of an HTTP request. */
#include "harness.h"

#include "app/server/head.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    request_head head;
    request_head again;
    if (scan_head((isb_string){data, n_bytes}, &head) != HEAD_WHOLE)
        return 0;
    require(head.n_bytes <= n_bytes);
    require(scan_head((isb_string){data, head.n_bytes - 1}, &again) == HEAD_UNFINISHED);

    char *text = malloc(head.n_bytes);
    require(text != NULL);
    memcpy(text, data, head.n_bytes);
    size_t start = strip_body_headers(text, head.n_bytes);
    if (scan_head((isb_string){text + start, head.n_bytes - start}, &again) == HEAD_WHOLE)
        require(again.body_bytes == 0 && !again.is_chunked &&
                again.authorization.n_bytes == head.authorization.n_bytes);
    free(text);
    return 0;
}
