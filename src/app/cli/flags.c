#include "app/cli/flags.h"

#include <string.h>

const named_command all_commands[] = {
    {GENERATE, "generate", "complete prompts", " --chat --prompt \"Why is the sky blue?\""},
    {CONVERSE, "chat", "talk with a model in the terminal", " --system \"Be brief.\""},
    {SCORE, "score", "give the log-probability of each token of a text",
     " -i texts.jsonl -o scores.jsonl"},
    {TOKENIZE, "tokenize", "show the token ids that generate would feed the model",
     " --chat --prompt Hello"},
    {VERIFY, "verify", "check, on this machine, that no batch changes one bit", ""},
    {BENCH, "bench", "measure speed", " --sequences 16 --prompt-tokens 128"},
    {SERVE, "serve", "answer OpenAI's API over HTTP", " --port 8000"},
};

#define AT(field) offsetof(options, field)

const flag all_flags[] = {
    {"Input and output", "", HEADING, EVERY_COMMAND, 0, ""},
    {"model", "M", WORD, EVERY_COMMAND, AT(job.model),
     "or -m, or M alone: a folder, a GGUF file or a hub id"},
    {"revision", "R", WORD, EVERY_COMMAND, AT(revision), "of the hub id; the same as M@R"},
    {"tokenizer", "T", WORD, EVERY_COMMAND, AT(job.tokenizer),
     "a folder or hub id to take the tokenizer from"},
    {"prompt", "TEXT", WORDS, WITH_REQUESTS, AT(job.prompts), "may be repeated"},
    {"input", "FILE", WORD, WITH_REQUESTS, AT(job.input),
     "JSON, *.csv, *.tsv, or prompts in *.txt; - is standard input"},
    {"input-format", "jsonl|csv|tsv", CHOICE, WITH_REQUESTS, AT(input_format),
     "default: by the file's name"},
    {"prompt-key", "NAME", WORD, WITH_REQUESTS, AT(job.prompt_key),
     "the prompt's column or key; the others are carried along"},
    {"output", "FILE", WORD, WITH_RESULTS, AT(job.output), "default: standard output"},
    {"output-format", "jsonl|csv|tsv|openai", CHOICE, WITH_RESULTS, AT(output_format),
     "default: by the file's name"},
    {"served-model-name", "NAME", WORD, GENERATE | SERVE, AT(job.served_name),
     "in answers of OpenAI's form; default: M"},
    {"overwrite", "", SWITCH, WITH_RESULTS, AT(job.overwrite), "replace the output if it exists"},
    {"resume", "", SWITCH, GENERATE | SCORE, AT(job.resume), "carry on with an unfinished output"},
    {"chat", "", SWITCH, WITH_REQUESTS, AT(job.chat), "send each prompt as a user's message"},
    {"system", "TEXT", WORD, WITH_CHATS, AT(job.loading.system),
     "for chats that have no system message; implies --chat"},
    {"chat-template", "FILE", WORD, WITH_CHATS, AT(job.loading.chat_template),
     "in place of the model's"},
    {"date", "YYYY-MM-DD", WORD, WITH_CHATS, AT(job.date),
     "for chat templates that print the date"},
    {"json", "", SWITCH, WITH_RESULTS | BENCH, AT(job.json), "write JSON, not text"},
    {"digest", "", SWITCH, GENERATE | SCORE, AT(job.digest), "add a hash of all the logits"},
    {"quiet", "", SWITCH, EVERY_COMMAND, AT(quiet), "show no progress"},

    {"Engine flags that change results", "", HEADING, WITH_WEIGHTS, 0, ""},
    {"device", "auto|cpu|cuda[:N]", WORD, WITH_WEIGHTS, AT(job.loading.device), ""},
    {"dtype", "auto|bf16|f32", CHOICE, WITH_WEIGHTS, AT(job.loading.dtype), ""},
    {"quantize", "q8_0|q4_0|mxfp4|fp8", CHOICE, WITH_WEIGHTS, AT(job.loading.quantize),
     "quantise the weights as they load"},
    {"adapter", "A", WORD, WITH_WEIGHTS, AT(job.adapter),
     "a folder or hub id of a LoRA adapter to merge"},
    {"random-weights", "", SWITCH, WITH_WEIGHTS, AT(job.loading.random_weights),
     "seeded weights: only config.json is needed"},
    {"config", "KEY=VALUE", WORDS, WITH_WEIGHTS, AT(config), "override a key of config.json"},
    {"hf-overrides", "JSON", WORD, WITH_WEIGHTS, AT(hf_overrides), "the same, as one object"},
    {"max-model-len", "N", COUNT_64, WITH_WEIGHTS, AT(job.loading.max_context),
     "shorten the context"},
    {"generation-config", "auto|none", CHOICE, WITH_WEIGHTS & ~BENCH, AT(generation_config),
     "none: take no sampling defaults from the model"},
    {"passes", "N", COUNT_64, WITH_WEIGHTS, AT(job.loading.passes),
     "through a looped model's layers"},

    {"Engine flags that never do", "", HEADING, WITH_WEIGHTS, 0, ""},
    {"threads", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.threads),
     "default: the cores this process may use"},
    {"max-batch", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.max_batch), "sequences in a step"},
    {"max-step-tokens", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.max_step_tokens),
     "tokens in a step; longer prompts are chunked"},
    {"pad-to", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.pad_to),
     "round each step up to a multiple of N tokens"},
    {"cache-tokens", "N", COUNT_64, WITH_WEIGHTS, AT(job.engine.cache_tokens), "room in the cache"},
    {"gpu-memory-utilization", "X", SHARE, WITH_WEIGHTS, AT(job.gpu_share),
     "share for the weights and the cache"},
    {"no-prefix-cache", "", SWITCH, WITH_WEIGHTS, AT(job.engine.no_prefix_cache),
     "compute shared prefixes again"},
    {"speculate", "auto|off", CHOICE, WITH_WEIGHTS, AT(speculate),
     "check guessed tokens, where that is faster"},
    {"draft-model", "M", WORD, WITH_WEIGHTS, AT(job.draft_model),
     "a smaller model with the same tokenizer, to guess them"},

    {"What to measure (any of the first three replaces the standard cases)", "", HEADING, BENCH, 0,
     ""},
    {"sequences", "N", COUNT_32, BENCH, AT(sequences), "default 1"},
    {"prompt-tokens", "N", COUNT_32, BENCH, AT(prompt_tokens), "default 512"},
    {"new-tokens", "N", COUNT_32, BENCH, AT(new_tokens), "default 64; 1 measures only prefill"},
    {"repeats", "N", COUNT_32, BENCH, AT(repeats), "timed runs after one to warm up; default 3"},

    {"The server", "", HEADING, SERVE, 0, ""},
    {"host", "ADDRESS", WORD, SERVE, AT(serving.host), "default 127.0.0.1"},
    {"port", "N", PORT, SERVE, AT(serving.port), "default 8000; 0 takes a free one"},
    {"api-key", "KEY", WORDS, SERVE, AT(serving.api_keys),
     "may be repeated; default: the lines of $ISOBATCH_API_KEY"},
    {"trainer-routes", "", SWITCH, SERVE, AT(serving.serves_trainer),
     "let the first key pause, sleep and update the weights"},
    {"allow-origin", "ORIGIN", WORDS, SERVE, AT(serving.origins),
     "of a web page that may ask, or *; may be repeated"},
    {"allow-host", "NAME", WORDS, SERVE, AT(serving.hosts),
     "another name for this server, or *; may be repeated"},
    {"max-connections", "N", COUNT_32, SERVE, AT(serving.max_connections), "default 512"},
    {"max-queue", "N", COUNT_32, SERVE, AT(serving.max_queue),
     "sequences beyond a full batch; default 1024"},
    {"max-body-bytes", "N", COUNT_32, SERVE, AT(serving.max_body_bytes), "default 4194304"},
    {"max-held-bytes", "N", COUNT_64, SERVE, AT(serving.max_held_bytes),
     "of all requests and answers; default 1 GiB"},
    {"idle-timeout", "SECONDS", COUNT_32, SERVE, AT(serving.idle_seconds),
     "for a request to arrive; default 60"},
};

const size_t n_commands = COUNT(all_commands);
const size_t n_flags = COUNT(all_flags);

void spell_as_flag(char name[64], const char *text, size_t length)
{
    snprintf(name, 64, "%.*s", (int)length, text);
    for (char *at = strchr(name, '_'); at; at = strchr(at, '_'))
        *at = '-';
}

bool is_choice(const char *value, const char *choices)
{
    for (size_t length = 0; *choices; choices += length + (choices[length] == '|')) {
        length = strcspn(choices, "|");
        if (strlen(value) == length && strncmp(value, choices, length) == 0)
            return true;
    }
    return false;
}
