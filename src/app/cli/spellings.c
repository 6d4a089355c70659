#include "app/cli/spellings.h"

#include "requests/failure.h"

#include <stdio.h>
#include <string.h>

static const char *const names[][2] = {
    /* Mamba's generation script */
    {"model-name", "model"},
    {"topp", "top-p"},
    {"topk", "top-k"},
    {"minp", "min-p"},
    {"genlen", "max-tokens"},
    /* vLLM */
    {"max-num-seqs", "max-batch"},
    {"max-num-batched-tokens", "max-step-tokens"},
    {"no-enable-prefix-caching", "no-prefix-cache"},
    {"default-chat-template-kwargs", "chat-template-kwargs"},
    {"system-prompt", "system"},
    {"input-file", "input"},
    {"output-file", "output"},
};

static const char *const short_names[][2] = {
    {"m", "model"},
    {"i", "input"},
    {"o", "output"},
    {"p", "prompt"},
    {"tp", "tensor-parallel-size"},
    {"pp", "pipeline-parallel-size"},
};

static const char *const values[][3] = {
    {"dtype", "bfloat16", "bf16"},
    {"dtype", "float32", "f32"},
    {"dtype", "float", "f32"},
    {"generation-config", "vllm", "none"},
};

/* The parsers of tools and thinking are found from the chat template. */
static const idle_flag idle_flags[] = {
    {"enable-auto-tool-choice", false, NULL},
    {"tool-call-parser", true, NULL},
    {"reasoning-parser", true, NULL},
    {"trust-remote-code", false, NULL},
    {"enforce-eager", false, NULL},
    {"enable-prefix-caching", false, NULL},
    {"enable-chunked-prefill", false, NULL},
    {"async-scheduling", false, NULL},
    {"language-model-only", false, NULL},
    {"disable-log-stats", false, NULL},
    {"disable-log-requests", false, NULL},
    {"no-enable-log-requests", false, NULL},
    {"disable-uvicorn-access-log", false, NULL},
    {"uvicorn-log-level", true, NULL},
    {"limit-mm-per-prompt", true, NULL},
    {"swap-space", true, NULL},
    {"block-size", true, NULL},
    {"max-logprobs", true, NULL},
    {"tensor-parallel-size", true, "1"},
    {"pipeline-parallel-size", true, "1"},
    {"data-parallel-size", true, "1"},
    {"cpu-offload-gb", true, "0"},
    {"kv-cache-dtype", true, "auto"},
    {"quantization", true,
     "awq|awq_marlin|gptq|gptq_marlin|compressed-tensors|modelopt|modelopt_fp4|gguf"},
    {"tokenizer-mode", true, "auto|hf|slow"},
    {"load-format", true, "auto|safetensors|pt|gguf"},
    {"config-format", true, "auto|hf"},
    {"runner", true, "auto|generate"},
    {"task", true, "auto|generate"},
};

const char *own_flag_name(const char *name)
{
    for (size_t i = 0; i < COUNT(names); i++)
        if (strcmp(name, names[i][0]) == 0)
            return names[i][1];
    return name;
}

const char *long_flag_name(const char *letters)
{
    for (size_t i = 0; i < COUNT(short_names); i++)
        if (strcmp(letters, short_names[i][0]) == 0)
            return short_names[i][1];
    return NULL;
}

const char *own_flag_value(const char *own_name, const char *value)
{
    for (size_t i = 0; i < COUNT(values); i++)
        if (strcmp(own_name, values[i][0]) == 0 && strcmp(value, values[i][1]) == 0)
            return values[i][2];
    return value;
}

const idle_flag *find_idle_flag(const char *name)
{
    for (size_t i = 0; i < COUNT(idle_flags); i++)
        if (strcmp(name, idle_flags[i].name) == 0)
            return &idle_flags[i];
    return NULL;
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Letters to add, drop or change; two that are swapped count as one. */
static size_t count_edits(const char *a, const char *b)
{
    size_t edits[65][65];
    size_t n_a = strnlen(a, 64);
    size_t n_b = strnlen(b, 64);
    for (size_t i = 0; i <= n_a; i++) {
        for (size_t j = 0; j <= n_b; j++) {
            edits[i][j] = i + j;
            if (i > 0 && j > 0)
                edits[i][j] = least(edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]),
                                    least(edits[i - 1][j], edits[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                edits[i][j] = least(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    }
    return edits[n_a][n_b];
}

void consider_name(guess *closest, const char *name)
{
    size_t length = strlen(closest->typed);
    size_t distance = count_edits(closest->typed, name);
    bool is_short_for_it = length >= 4 && strncmp(closest->typed, name, length) == 0;
    distance = is_short_for_it ? least(distance, 2) : distance;
    if ((distance <= (length + 1) / 3 || is_short_for_it) &&
        (!closest->best[0] || distance < closest->distance)) {
        snprintf(closest->best, sizeof closest->best, "%s", name);
        closest->distance = distance;
    }
}

void consider_other_engines(guess *closest)
{
    for (size_t i = 0; i < COUNT(names); i++)
        consider_name(closest, names[i][0]);
    for (size_t i = 0; i < COUNT(idle_flags); i++)
        consider_name(closest, idle_flags[i].name);
}
