/* The input is a rule and, after a NUL, bytes that each pick one of the tokens that it allows. */
#include "harness.h"

#include "grammar/matcher.h"

#include <stdio.h>

enum {
    END_TOKEN = 256,
    N_TOKENS,
    MAX_STEPS = 200,
};

/* A token for each byte. GPT-2's alphabet moves the unprintable ones to U+0100 and on. */
static const isb_token_index *open_index(void)
{
    static isb_token_index *index;
    static isb_tokenizer *tokenizer;
    if (index)
        return index;
    static char text[8192];
    char *end =
        text + sprintf(text, "{\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {");
    for (int byte = 0, moved = 256; byte < 256; byte++) {
        bool is_printable = (byte > ' ' && byte < 127) || (byte > 160 && byte != 173);
        end +=
            sprintf(end, "%s\"\\u%04x\": %d", byte ? "," : "", is_printable ? byte : moved++, byte);
    }
    sprintf(end,
            "}}, \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"use_regex\": false},"
            " \"added_tokens\": [{\"id\": 256, \"content\": \"<|end|>\", \"special\": true}]}");
    write_file("tokenizer.json", isb_string_of(text));
    require(isb_tokenizer_open(scratch_folder(), &tokenizer, NULL) == ISB_OK &&
            isb_token_index_create(tokenizer, N_TOKENS, &index, NULL) == ISB_OK);
    return index;
}

static void wander(isb_matcher *matcher, isb_string picks)
{
    for (size_t i = 0; i < picks.n_bytes && i < MAX_STEPS; i++) {
        const uint32_t *mask = isb_matcher_mask(matcher);
        int32_t token = -1;
        for (uint32_t k = 0; k < N_TOKENS && token < 0; k++)
            if (isb_has_bit(mask, ((uint8_t)picks.text[i] + k) % N_TOKENS))
                token = (int32_t)(((uint8_t)picks.text[i] + k) % N_TOKENS);
        if (isb_matcher_status(matcher, NULL) != ISB_OK)
            return;
        require(token >= 0 || isb_matcher_is_satisfied(matcher)); /* no dead ends */
        if (token < 0)
            return;
        isb_matcher_take(matcher, token);
    }
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    isb_error err = {ISB_OK, ""};
    isb_rule *rule = NULL;
    isb_matcher *matcher = NULL;
    if (accepted(isb_rule_create(open_index(), take_field(&rest), &rule, &err), &err)) {
        require(isb_matcher_create(rule, &matcher, NULL) == ISB_OK);
        wander(matcher, rest);
    }
    isb_matcher_destroy(matcher);
    isb_rule_destroy(rule);
    return 0;
}
