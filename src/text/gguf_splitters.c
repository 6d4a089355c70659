/* What llama.cpp's names of pre-tokenizers mean. The patterns are those of the models' own
 * tokenizer.json, some of which llama.cpp only approximates. */
#include "text/gguf.h"

#include <stdio.h>

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define BY_WORD(digits) \
    CONTRACTION "|" LEAD "\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define BY_CASE(ending, digits)                                                    \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending "|" digits \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES

static const char llama3[] = BY_WORD("\\p{N}{1,3}");
static const char qwen2[] = BY_WORD("\\p{N}");
static const char qwen35[] =
    CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES;
static const char tekken[] = BY_CASE("", "\\p{N}");
static const char o200k[] = BY_CASE(CONTRACTION "?", "\\p{N}{1,3}");

static const isb_named_splitter splitters[] = {
    {"llama-bpe", llama3, .ignore_merges = true, .adds_bos = true},
    {"llama3", llama3, .ignore_merges = true, .adds_bos = true},
    {"llama-v3", llama3, .ignore_merges = true, .adds_bos = true},
    {"smaug-bpe", .pattern = llama3},
    {"dbrx", .pattern = llama3},
    {"qwen2", qwen2, .nfc = true},
    {"deepseek-r1-qwen", qwen2, .nfc = true},
    {"qwen35", qwen35, .nfc = true},
    {"tekken", tekken, .ignore_merges = true, .adds_bos = true},
    {"pixtral", tekken, .ignore_merges = true, .adds_bos = true},
    {"gpt-4o", .pattern = o200k},
    {"smollm", .isolates_digits = true},
    {"gpt-2", .pattern = NULL},
    /* GPT-NeoX's tokenizer, which Mamba2 uses, goes by both. */
    {"mpt", .nfc = true},
    {"olmo", .nfc = true},
};

isb_status isb_find_named_splitter(const json_t *name, const isb_named_splitter **out,
                                   isb_error *err)
{
    char known[256] = "";
    for (size_t i = 0; i < ISB_COUNT(splitters); i++) {
        *out = &splitters[i];
        if (isb_json_is(name, splitters[i].name))
            return ISB_OK;
        (void)snprintf(known + strlen(known), sizeof known - strlen(known), ", %s",
                       splitters[i].name);
    }
    return isb_fail(err, ISB_UNSUPPORTED,
                    "pre-tokenizer \"%.64s\" is not supported, only%s. Name the original model as "
                    "the tokenizer",
                    json_is_string(name) ? json_string_value(name) : "(none)", known + 1);
}

isb_status isb_make_named_splitter(const isb_named_splitter *named, isb_splitter **out,
                                   isb_error *err)
{
    static const char digits_first[] =
        "{\"type\": \"Sequence\", \"pretokenizers\": [{\"type\": \"Digits\", "
        "\"individual_digits\": true}, {\"type\": \"ByteLevel\"}]}";
    if (named->pattern)
        return isb_splitter_compile(named->pattern, out, err);
    json_t *config = NULL;
    ISB_TRY(isb_json_load(
        isb_string_of(named->isolates_digits ? digits_first : "{\"type\": \"ByteLevel\"}"),
        (isb_json_rules){0}, &config, err));
    isb_status status = isb_splitter_read(config, out, err);
    json_decref(config);
    return status;
}
