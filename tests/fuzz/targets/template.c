/* The input is a chat template, its variables and the messages, with NULs between. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

/* NULL if it is empty. */
static char *copy_field(isb_string *rest)
{
    isb_string field = take_field(rest);
    return field.n_bytes ? strndup(field.text, field.n_bytes) : NULL;
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    isb_tokenizer *tokenizer = open_with_template(take_field(&rest));
    char *variables = copy_field(&rest);
    char *messages = copy_field(&rest);
    isb_chat chat = {sizeof chat,
                     messages ? messages : "[{\"role\": \"user\", \"content\": \"ab\"}]", variables,
                     .date = "2031-02-03"};
    isb_error err = {ISB_OK, ""};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    require(accepted(isb_tokenizer_encode_chat(tokenizer, &chat, &ids, &n_ids, &err), &err) ||
            !ids);
    isb_free(ids);
    free(variables);
    free(messages);
    isb_tokenizer_destroy(tokenizer);
    return 0;
}
