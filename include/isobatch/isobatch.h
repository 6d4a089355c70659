/* isobatch: inference in which every sequence gets the bits it would get alone.
 *
 *     #include <isobatch/isobatch.h>
 *     #include <stdio.h>
 *     #include <string.h>
 *
 *     int main(int argc, char **argv)
 *     {
 *         const char *prompt = "The capital of France is";
 *         isb_error err = {ISB_INVALID, "give a model folder"};
 *         isb_model *model = NULL;
 *         isb_engine *engine = NULL;
 *         int32_t *ids = NULL;
 *         isb_request request = {.size = sizeof request};
 *
 *         bool failed = argc < 2 || isb_model_open(argv[1], NULL, &model, &err) ||
 *                       isb_engine_create(model, NULL, &engine, &err);
 *         if (!failed) {
 *             isb_request_init(&request, model);
 *             request.max_tokens = 16;
 *             request.temperature = 0;
 *             failed = isb_tokenizer_encode(isb_model_tokenizer(model), prompt, strlen(prompt), 0,
 *                                           &ids, &request.n_prompt_tokens, &err);
 *             request.prompt = ids;
 *         }
 *         failed = failed || isb_engine_submit(engine, &request, NULL, &err);
 *         while (!failed && isb_engine_busy(engine)) {
 *             failed = isb_engine_step(engine, &err);
 *             for (const isb_result *result; (result = isb_engine_next_result(engine));)
 *                 if (result->finish != ISB_UNFINISHED)
 *                     puts(result->text);
 *         }
 *         if (failed)
 *             fprintf(stderr, "%s\n", err.message);
 *         isb_free(ids);
 *         isb_engine_destroy(engine);
 *         isb_model_destroy(model);
 *         return failed;
 *     }
 *
 * Conventions
 *
 * - A call that can fail returns an isb_status and, unless `err` is NULL, says why in `err`. It
 *   then sets its outputs to NULL or 0. After success `err` means nothing. The library never
 *   prints, exits or aborts.
 * - A struct that the caller fills begins with `size`: zero the struct and set that to its sizeof.
 *   Later releases add fields at the end. An options pointer may be NULL, and a zero field means
 *   the default. A struct that the library hands out grows at the end too: never copy arrays of it.
 * - Arguments are read during the call and not kept, unless their comment says otherwise.
 * - Every _destroy function accepts NULL.
 * - Text is UTF-8. Where it comes with a length it may hold NUL; text handed out also ends in one.
 * - Any number of threads may share a tokenizer or a model, except during the calls under
 *   "Training". An engine takes one call at a time. */
#ifndef ISOBATCH_ISOBATCH_H
#define ISOBATCH_ISOBATCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ISB_API __attribute__((visibility("default")))

/* ---- Basics ---------------------------------------------------------------------------------- */

typedef enum isb_status {
    ISB_OK = 0,
    ISB_INVALID,     /* a wrong argument or request */
    ISB_NOT_FOUND,   /* no such file, model or device */
    ISB_DAMAGED,     /* a file is not what its format says */
    ISB_UNSUPPORTED, /* a well-formed input needs something that isobatch does not implement */
    ISB_NO_MEMORY,   /* on the host or the device */
    ISB_IO,          /* the disk or the network failed */
    ISB_DEVICE,      /* the GPU or its driver failed */
    ISB_INTERRUPTED, /* a progress callback returned false */
} isb_status;

typedef struct isb_error {
    isb_status status;
    char message[1024]; /* names the file, tensor or field, and the cause */
} isb_error;

/* The release, such as "0.1.0". */
ISB_API const char *isb_version(void);

/* Rises whenever a release changes any bit of any result. */
ISB_API int32_t isb_numerics_version(void);

/* Frees what a function here says the caller must free. Accepts NULL. */
ISB_API void isb_free(void *memory);

/* Reports, on the calling thread, that `done` of the `total` bytes of `what` are finished. `total`
 * is 0 when it is not known. Return false to give up with ISB_INTERRUPTED. */
typedef bool (*isb_progress_fn)(void *user, const char *what, uint64_t done, uint64_t total);

/* ---- Finding a model ------------------------------------------------------------------------- */

typedef struct isb_locate_options {
    size_t size;
    bool skip_weights; /* download only the config and the tokenizer */
    isb_progress_fn progress;
    void *progress_user;
    bool offline; /* use only the cache, as under HF_HUB_OFFLINE */
    /* NULL, or how the model will be opened. Before any weights are fetched, the config must show
     * that isobatch can run them; with this, also that the device can hold them. */
    const struct isb_model_options *opening;
    /* NULL, or told of a choice made for the user, such as an older commit. Gets progress_user. */
    void (*notice)(void *user, const char *message);
} isb_locate_options;

/* Turns `name`, a folder or a Hugging Face id with an optional "@revision", into a folder, which
 * the caller frees. An id is downloaded into the hub's standard cache, unless it is there already.
 * Honours the variables of huggingface_hub, such as HF_TOKEN, HF_HOME and HF_HUB_OFFLINE. If it is
 * an adapter, its base model is downloaded too. Only the three _locate functions use the network.
 *
 * A GGUF file stands for a folder, here and wherever a model's or a tokenizer's is named. The id
 * "OWNER/NAME:Q4_K_M" gives the repository's file of that type, or its first part. */
ISB_API isb_status isb_model_locate(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err);

/* Gives the folder for isb_model_options.tokenizer, which the caller frees. `name` is a folder or
 * an id, of which only the tokenizer's files are downloaded. If it is NULL, a Mamba2 model with no
 * tokenizer borrows that of EleutherAI/gpt-neox-20b, and an adapter with none takes its base's. Any
 * other model gives NULL: its own. */
ISB_API isb_status isb_tokenizer_locate(const char *model_folder, const char *name,
                                        const isb_locate_options *options, char **folder,
                                        isb_error *err);

/* Gives the folder for isb_model_options.adapter, which the caller frees. `name` is a folder or an
 * id, of which only the adapter's files are downloaded. */
ISB_API isb_status isb_adapter_locate(const char *name, const isb_locate_options *options,
                                      char **folder, isb_error *err);

/* If `folder` holds only an adapter, gives the folder from which isb_model_open will take the
 * config and the base weights, which the caller frees. Otherwise it gives NULL. */
ISB_API isb_status isb_model_find_base(const char *folder, char **base, isb_error *err);

/* ---- Text ------------------------------------------------------------------------------------ */

typedef struct isb_tokenizer isb_tokenizer;

/* Reads tokenizer.json or tiktoken.model, and the chat template, from a model's folder. Fails with
 * ISB_NOT_FOUND if the folder has no tokenizer. */
ISB_API isb_status isb_tokenizer_open(const char *folder, isb_tokenizer **out, isb_error *err);
ISB_API void isb_tokenizer_destroy(isb_tokenizer *tokenizer);

/* The id of a token that the folder names, such as "eos_token" or "bos_token"; -1 if it has none.
 */
ISB_API int32_t isb_tokenizer_named_token(const isb_tokenizer *tokenizer, const char *name);

/* Encoding `text` gives at least this many ids. It takes little time and no memory, so a text that
 * is far too long can be refused unread. */
ISB_API size_t isb_tokenizer_least_tokens(const isb_tokenizer *tokenizer, const char *text,
                                          size_t text_bytes);

/* Takes the chat template from the file `template_path`, and puts the system message `system`
 * before each chat that begins with none. Either may be NULL. Call it before any other use of
 * `tokenizer`. */
ISB_API isb_status isb_tokenizer_set_chat(isb_tokenizer *tokenizer, const char *template_path,
                                          const char *system, isb_error *err);

/* The source of the chat template, which lives as long as the tokenizer; NULL if there is none. */
ISB_API const char *isb_tokenizer_chat_template(const isb_tokenizer *tokenizer);

enum {
    ISB_ENCODE_BARE = 1, /* add no token around the text, such as BOS */
    /* The text goes on from another, so SentencePiece-style BPE puts no space before it. */
    ISB_ENCODE_CONTINUATION = 2,
};

/* Gives the ids that the `tokenizers` library gives, so a special token spelled out in `text`
 * becomes that token. The caller frees `*ids`. Invalid UTF-8 and a NULL tokenizer are refused. */
ISB_API isb_status isb_tokenizer_encode(const isb_tokenizer *tokenizer, const char *text,
                                        size_t text_bytes, uint32_t flags, int32_t **ids,
                                        size_t *n_ids, isb_error *err);

#define ISB_DATE_BYTES sizeof "YYYY-MM-DD"

typedef struct isb_chat {
    size_t size;
    const char *messages_json;  /* [{"role": "user", "content": "Hello"}, ...] */
    const char *variables_json; /* NULL, or an object of more variables for the template */
    const char *date;           /* "YYYY-MM-DD" for templates that print it; NULL is today */
    /* Special tokens spelled out in a message stay text, so that a user cannot forge a turn. Set
     * this to turn them into tokens, as transformers does. */
    bool parse_special;
    /* NULL, or room for ISB_DATE_BYTES. It gets the day if the template asks for it, or else "". */
    char *date_used;
} isb_chat;

/* Renders the model's chat template and encodes the result. Messages are taken as OpenAI's clients
 * send them. The prompt ends by opening the assistant's turn, unless the variable
 * add_generation_prompt is false; if continue_final_message is true, it ends inside the last
 * message. The caller frees `*ids`. */
ISB_API isb_status isb_tokenizer_encode_chat(const isb_tokenizer *tokenizer, const isb_chat *chat,
                                             int32_t **ids, size_t *n_ids, isb_error *err);

/* The same prompt as text, which the caller frees. */
ISB_API isb_status isb_tokenizer_render_chat(const isb_tokenizer *tokenizer, const isb_chat *chat,
                                             char **text, size_t *text_bytes, isb_error *err);

enum {
    ISB_DECODE_SKIP_SPECIAL = 1,
    ISB_DECODE_RAW = 2, /* give the tokens' bytes as they are, though they be no UTF-8 */
};

/* Ids that the tokenizer does not know decode to nothing, and bytes that are no UTF-8 to U+FFFD.
 * A tokenizer that puts a space before a text takes it off again, unless the bytes are raw. The
 * caller frees `*text`. */
ISB_API isb_status isb_tokenizer_decode(const isb_tokenizer *tokenizer, const int32_t *ids,
                                        size_t n_ids, uint32_t flags, char **text,
                                        size_t *text_bytes, isb_error *err);

/* ---- Models ---------------------------------------------------------------------------------- */

/* Weights on a device. Any number of engines may run one model. */
typedef struct isb_model isb_model;

typedef struct isb_model_options {
    size_t size;

    /* These change results, and so the fingerprint. */
    const char *device;  /* "auto" (a GPU if one can run the model), "cpu", "cuda" or "cuda:N" */
    const char *dtype;   /* "auto", "bf16" or "f32" (CPU only) */
    bool random_weights; /* seeded weights made on the device: only config.json is needed */
    /* "KEY=VALUE" replaces a key of config.json. VALUE is JSON, or failing that a string. */
    const char *const *config_overrides;
    size_t n_config_overrides;

    /* These never do. */
    const char *isa; /* one of isb_cpu_isa; default: $ISOBATCH_ISA, else the fastest */
    isb_progress_fn progress;
    void *progress_user;

    /* A folder to take the tokenizer from; default: the model's own. With a Mamba2 config in
     * transformers' format it also says which ids are padding, and so is in the fingerprint. */
    const char *tokenizer;

    /* How many times a looped model (Ouro) runs its layers; default: the config's total_ut_steps.
     * It changes results, and so the fingerprint. */
    int64_t passes;

    /* Nonzero: requests take no sampling defaults from generation_config.json. End tokens stay. */
    int64_t no_sampling_defaults;

    /* The folder of a PEFT LoRA adapter, which is merged into the weights as they load, and so is
     * in the fingerprint. Default: the model's own folder, if that holds one. */
    const char *adapter;

    /* For isb_tokenizer_set_chat, on the model's tokenizer. */
    const char *chat_template, *system;

    /* 0, or the longest sequence, if that is less than the model's context. With LongRoPE it
     * chooses the factors, and so is in the fingerprint. */
    int64_t max_context;

    /* NULL, "q8_0", "q4_0", "mxfp4" or "fp8": matrices are quantised as they load and as they are
     * updated. It changes results, and so the fingerprint. */
    const char *quantize;
} isb_model_options;

/* The instruction sets that this CPU can run, from index 0, "scalar", until NULL. */
ISB_API const char *isb_cpu_isa(size_t index);

/* Loads a folder in Hugging Face layout, or a GGUF file. A config feature that is not implemented
 * is refused by name with ISB_UNSUPPORTED, and a model too big for the device with ISB_NO_MEMORY.
 */
ISB_API isb_status isb_model_open(const char *folder, const isb_model_options *options,
                                  isb_model **out, isb_error *err);

/* Destroy the model's engines first. */
ISB_API void isb_model_destroy(isb_model *model);

typedef struct isb_model_info {
    /* A hash of the weights, the config, the padding ids, the dtype, the kind of device and the
     * numerics version. Under equal fingerprints, equal token ids and settings give equal results.
     */
    const char *fingerprint;
    const char *family;      /* config.json's model_type */
    const char *device;      /* "cpu" or "cuda:N" */
    const char *device_name; /* the instruction set, or the GPU's name */
    const char *dtype;       /* "bf16" or "f32" */
    const char *notice;      /* NULL, or a choice made for the user that they should hear of */
    int32_t vocab_size;      /* token ids run from 0 to below this */
    int32_t context_tokens;  /* the longest sequence, prompt and completion together */
    uint64_t n_parameters;
    uint64_t weight_bytes;             /* as held on the device */
    uint64_t step_weight_bytes;        /* of those, what a step of one token must read */
    uint64_t cache_bytes_per_token;    /* of the attention cache */
    uint64_t state_bytes_per_sequence; /* of recurrent layers, whatever the length */
    int64_t max_new_tokens;            /* from generation_config.json; 0 if it has none */

    /* For isb_layer_record. */
    int32_t hidden_size;
    int32_t n_layers;        /* that a token runs through. A transformer block is two */
    int32_t n_token_experts; /* that a token takes in a layer, shared ones included; or 0 */
    int32_t n_sampled_ids;   /* ids from here on only pad the vocabulary */

    /* Layers with a sliding window cache only so many tokens of a sequence. 0: there are none. */
    int32_t window_tokens;
    uint64_t window_bytes_per_token; /* their part of cache_bytes_per_token */

    uint64_t device_bytes; /* all of the GPU's memory; 0 on the CPU */
} isb_model_info;

/* Both live as long as the model. The tokenizer is NULL if the folder has none. */
ISB_API const isb_model_info *isb_model_describe(const isb_model *model);
ISB_API const isb_tokenizer *isb_model_tokenizer(const isb_model *model);

/* The model's config.json with its overrides, or the one that its GGUF file stands for. The caller
 * frees the text. */
ISB_API isb_status isb_model_config(const isb_model *model, char **json, isb_error *err);

/* ---- Training -------------------------------------------------------------------------------- */

/* No other call on the model or its engines may run during these. A request that is in an engine
 * when the weights change or sleep fails, so finish those first. */

typedef enum isb_element {
    ISB_BF16,
    ISB_F16,
    ISB_F32,
} isb_element;

typedef struct isb_named_tensor {
    size_t size;
    const char *name; /* as in a checkpoint of the model's family */
    const void *data; /* dense and row-major, and no longer being written */
    isb_element element;
    int32_t n_dims;
    const int64_t *dims;
    bool on_device; /* `data` is memory of the model's device, and not of the host */
} isb_named_tensor;

/* Overwrites any of the weights. Results and the fingerprint are then those of a model opened with
 * these tensors in its files, and the model's engines drop their cached prefixes.
 *
 * Nothing changes unless every name, shape and type fits. Tied embeddings may come under either
 * name, or both if they are equal; no other two weights may share memory. The parts that DDP, FSDP
 * and torch.compile add to names are left out. An f32 model holds 16-bit matrices as they were
 * stored, until an update brings another type: from then on they take twice the memory. */
ISB_API isb_status isb_model_update(isb_model *model, const isb_named_tensor *const *tensors,
                                    size_t n_tensors, isb_error *err);

/* Updates every weight from a folder's files, which are first read whole into the host's memory.
 * Nothing changes if a tensor is missing, unreadable or does not fit, or if the folder has a
 * config.json that contradicts the model's. `options` are those that the model was opened with, for
 * their overrides of that config. The tokenizer and the sampling defaults stay, and no adapter is
 * merged. */
ISB_API isb_status isb_model_update_from(isb_model *model, const char *folder,
                                         const isb_model_options *options, isb_error *err);

/* Moves a GPU's weights to the host until isb_model_wake. The model's engines take no request from
 * then on: destroy them, which frees their caches, and create others after waking. Either call does
 * nothing if it is repeated or if it fails. The host's memory is pinned and kept for the next
 * sleep, until the model is discarded or destroyed. */
ISB_API isb_status isb_model_sleep(isb_model *model, isb_error *err);
ISB_API isb_status isb_model_wake(isb_model *model, isb_error *err);

/* Sleeps without keeping the weights, on any device, and changes the fingerprint. After waking,
 * requests are refused until updates have given every weight again. A model whose files are
 * quantised takes no updates, so it only sleeps. */
ISB_API void isb_model_discard(isb_model *model);

/* Where the engine leaves what a layer saw, so that a trainer can differentiate the layer at
 * exactly those values. Both are memory of the model's device, or NULL if they are not wanted. */
typedef struct isb_layer_record {
    float *inputs;    /* [rows][hidden_size]: the residual stream before the layer */
    int32_t *experts; /* [rows][n_token_experts], ascending. A layer with none writes nothing */
} isb_layer_record;

/* ---- Structured output ----------------------------------------------------------------------- */

/* What a completion must look like. Any number of threads and requests may share one. */
typedef struct isb_rule isb_rule;

/* Compiles a format of docs/structured.md, such as {"type": "regex", "pattern": "[0-9]+"} or
 * {"type": "json_schema", "json_schema": {...}}, for the model's tokens. What cannot be enforced is
 * refused by name. isb_request_parse does this for structured_outputs and response_format. */
ISB_API isb_status isb_rule_compile(const isb_model *model, const char *json, size_t json_bytes,
                                    isb_rule **out, isb_error *err);

/* Requests that were submitted with the rule keep it until they end. It is of no use once its model
 * is destroyed. */
ISB_API void isb_rule_destroy(isb_rule *rule);

/* ---- Requests -------------------------------------------------------------------------------- */

#define ISB_MAX_TOP_LOGPROBS 128

typedef struct isb_token_value {
    int32_t token;
    float value;
} isb_token_value;

typedef struct isb_string {
    const char *text;
    size_t n_bytes;
} isb_string;

typedef struct isb_token_list {
    const int32_t *ids;
    size_t n_ids;
} isb_token_list;

/* One sequence to continue, to score, or both. Zero is not the default here: start from
 * isb_request_init. */
typedef struct isb_request {
    size_t size;
    void *user; /* comes back in each result */

    const int32_t *prompt;
    size_t n_prompt_tokens;
    /* Report the log-probabilities of the prompt's tokens from this index on. Token 0 has none, so
     * 1 scores the whole prompt, as vLLM's prompt_logprobs does; 0 scores nothing. */
    size_t score_from;
    /* 0 only scores. The end of the model's context also ends a completion, with ISB_LENGTH. */
    int32_t max_tokens;

    /* The sampler applies these in the order they stand. Ties go to the lowest token id. */
    float repetition_penalty; /* 1 is off; once per distinct token of prompt and completion */
    float presence_penalty;   /* subtracted once per distinct token of the completion */
    float frequency_penalty;  /* subtracted per occurrence in the completion */
    const isb_token_value *logit_bias; /* added; -INFINITY bans a token */
    size_t n_logit_bias;
    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 is off */
    float top_p;       /* 1 is off */
    float min_p;       /* 0 is off */

    /* Each draw depends on the seed, the sample's index and the tokens so far, and nothing else.
     * For n distinct samples of a prompt, submit it with indices 0 to n - 1. */
    int64_t seed; /* negative: take a fresh one below 2^53, which the results report */
    int32_t sample_index;

    const isb_string *stop; /* the text ends before the first of these to appear */
    size_t n_stop;
    const int32_t *stop_token_ids; /* these end the completion as the model's end tokens do */
    size_t n_stop_token_ids;
    bool ignore_eos; /* the model's own end tokens do not end it */

    int32_t top_logprobs;    /* how many of the likeliest tokens to report at each position */
    bool processed_logprobs; /* for the completion, report the sampler's distribution */
    bool digests;            /* report a hash of all the logits at each position */

    /* NULL, or [n_prompt_tokens][vocab_size] on the host, to fill with the logits that follow each
     * token. It is kept until the request ends. max_tokens and score_from must be 0. */
    float *prompt_logits;
    bool final_only; /* give one result, when the request ends, and none for each token */

    /* To score a completion as it was sampled: the prompt's tokens from this index on count as
     * generated, for the penalties and for processed_logprobs. 0: none do. */
    size_t completion_from;

    /* Neither changes a result. The prefix cache is shared only by requests with equal salts. */
    isb_string cache_salt;
    /* Groups take turns. The requests of one group start in the order they came. */
    uint64_t group;

    /* Special tokens to keep in the text, such as tags that the caller will parse. */
    const int32_t *shown_token_ids;
    size_t n_shown_token_ids;

    /* With max_tokens 0: the prompt may pass the context by its last token, which is never run. */
    bool scores_past_context;

    /* The next three ban tokens, as a logit_bias of -INFINITY does. */
    const int32_t *allowed_token_ids; /* if any are listed, all others are banned */
    size_t n_allowed_token_ids;
    /* The last token of each is banned wherever the completion ends in its other tokens. */
    const isb_token_list *bad_words;
    size_t n_bad_words;
    /* The completion's first min_tokens hold no end token or stop token, and no stop string that
     * ends in them counts. It may not exceed a max_tokens above 0. */
    int32_t min_tokens;

    bool keep_special_tokens;        /* in the text: vLLM's skip_special_tokens=False */
    bool include_stop_str_in_output; /* the text keeps the stop string or token that ended it */

    /* NULL, or n_layers + 1 records, of which the last gets the input of the final norm. They are
     * kept until the request ends, and many requests may share them. Each token but the prompt's
     * last fills a row, from first_record_row on. max_tokens must be 0, and score_from 1. */
    const isb_layer_record *records;
    size_t first_record_row;

    /* NULL, or bans the tokens that would break it. A completion that ends with ISB_STOP then
     * satisfies it: end tokens and stop strings count only where it is satisfied. */
    const isb_rule *rule;

    /* For checks, under ISB_SPECULATE_ALWAYS: the draft of each token of the completion. */
    isb_token_list drafts;
} isb_request;

/* Fills a request whose `size` is set: first from the model's generation_config.json, then with
 * temperature 1, max_tokens 256, a fresh seed and everything else off. */
ISB_API void isb_request_init(isb_request *request, const isb_model *model);

/* A request that was read from JSON. It owns all that it points to. */
typedef struct isb_parsed_request {
    isb_request *request;   /* its seed is negative if the JSON has none */
    size_t n_prompt_tokens; /* without a completion that is to be scored */
    int32_t n_samples;      /* submit it with each sample_index below this, under one seed */
    const char *date;       /* NULL, or the day that the chat template asked for */
    /* How many of the likeliest tokens were asked for: the request's top_logprobs is the larger. */
    int32_t n_completion_top;
    int32_t n_prompt_top; /* by prompt_logprobs, which also sets score_from; -1 without it */
} isb_parsed_request;

typedef enum isb_purpose {
    ISB_TO_GENERATE,
    ISB_TO_SCORE,    /* it may have a completion, and generates nothing */
    ISB_TO_TOKENIZE, /* it may have a completion, and any length */
} isb_purpose;

/* Reads one request of the command line, such as {"prompt": "Hi", "temperature": 0}. The commands,
 * the server and Python all use this reader. What the JSON leaves out is as isb_request_init sets
 * it. */
ISB_API isb_status isb_request_parse(const isb_model *model, const char *json, size_t json_bytes,
                                     isb_purpose purpose, isb_parsed_request **out, isb_error *err);
ISB_API void isb_parsed_request_destroy(isb_parsed_request *parsed);

typedef enum isb_finish {
    ISB_UNFINISHED = 0,
    ISB_STOP,      /* an end token, a stop string, or a rule that lets nothing follow */
    ISB_LENGTH,    /* max_tokens or the end of the context; also a finished scoring */
    ISB_CANCELLED, /* by isb_engine_cancel */
    ISB_FAILED,    /* see `error` */
} isb_finish;

/* All that a request has produced so far. Successive results of a request only append. */
typedef struct isb_result {
    uint64_t id;
    void *user;
    isb_finish finish;
    const isb_error *error; /* NULL unless the request failed */
    int64_t seed;

    size_t n_prompt_tokens;
    size_t n_cached_tokens; /* of the prompt, how many came from the prefix cache */
    size_t n_tokens;
    const int32_t *token_ids; /* [n_tokens]: the prompt, then the completion with its end token */

    /* The next three describe token_ids[first_reported] onwards, so each has n_reported entries.
     * first_reported is score_from, or without scoring n_prompt_tokens. */
    size_t first_reported;
    size_t n_reported;
    const float *logprobs;
    const uint64_t *digests; /* XXH3 of the fp32 logits behind each token; NULL unless asked for */
    /* [n_reported][n_top], likeliest first. Where fewer tokens are possible, the rest are -1. */
    const isb_token_value *top_logprobs;
    int32_t n_top;

    /* The completion, by default without special tokens or its end token; empty without a
     * tokenizer. It never ends inside a character, or in what may yet become a stop string. */
    const char *text;
    size_t text_bytes;

    /* vLLM's stop_reason. At most one is not -1, and neither at the tokenizer's own end token. */
    int32_t stop_index; /* of the request's stop string that ended it */
    int32_t stop_token; /* that ended it */
} isb_result;

/* ---- Reasoning and tool calls ---------------------------------------------------------------- */

typedef enum isb_part_kind {
    ISB_PART_REASONING,
    ISB_PART_CONTENT,
    ISB_PART_CALL,
} isb_part_kind;

typedef enum isb_part_state {
    ISB_PART_OPEN, /* its text may grow. Only the last part can be open */
    ISB_PART_WHOLE,
    ISB_PART_BROKEN, /* a call that went wrong: do not run it. What the model wrote is content */
} isb_part_state;

typedef struct isb_answer_part {
    isb_part_kind kind;
    isb_part_state state;
    isb_string text;       /* never empty. A whole call's is its arguments, as a JSON object */
    const char *name, *id; /* of a call; otherwise NULL */
} isb_answer_part;

/* Splits the text of one sample of a chat into parts, in the syntax of the model's chat template.
 * The parts do not depend on where the text is cut as it arrives. It takes one call at a time. */
typedef struct isb_answer_parser isb_answer_parser;

/* `chat` has messages, or this fails with ISB_INVALID. The sample's seed and index decide the
 * calls' ids. */
ISB_API isb_status isb_answer_parser_create(const isb_parsed_request *chat, int64_t seed,
                                            int32_t sample_index, isb_answer_parser **out,
                                            isb_error *err);
ISB_API void isb_answer_parser_destroy(isb_answer_parser *parser);

/* Takes the next piece of a result's text, which is whole characters. */
ISB_API isb_status isb_answer_parser_feed(isb_answer_parser *parser, const char *text,
                                          size_t text_bytes, bool is_last, isb_error *err);

/* The parts so far, from index 0 until NULL. They last until the parser is fed again. */
ISB_API const isb_answer_part *isb_answer_parser_part(const isb_answer_parser *parser,
                                                      size_t index);

/* ---- Engines --------------------------------------------------------------------------------- */

/* A queue of requests, a cache and the threads or stream that run them. */
typedef struct isb_engine isb_engine;

/* A step may also run drafts, which are guesses at a sequence's next tokens, and so give it
 * several. They come from a draft model, or from the text of the sequence and its sibling samples:
 * those of one group, salt, seed and prompt that were submitted in a row, with rising indices. */
typedef enum isb_speculate {
    ISB_SPECULATE_AUTO, /* where that saves time, by the clock: the number of steps then varies */
    ISB_SPECULATE_OFF,
    ISB_SPECULATE_ALWAYS, /* for checks: up to four drafts a step, whatever they cost */
} isb_speculate;

/* None of these changes one bit of a result. */
typedef struct isb_engine_options {
    size_t size;
    int32_t threads;         /* default: the cores this process may use */
    int32_t max_batch;       /* sequences in a step */
    int32_t max_step_tokens; /* tokens in a step; longer prompts are chunked */
    int32_t pad_to;          /* round each step up to a multiple of this many tokens */
    int64_t cache_tokens;    /* room in the cache, rounded up to whole pages */
    bool no_prefix_cache;
    bool poison; /* for checks: fill padding and every page with NaN before it is used */
    /* Without cache_tokens: the cache takes no more memory than this, though more be free. */
    int64_t max_cache_bytes;
    int64_t speculate; /* an isb_speculate */
    /* NULL, or a smaller model with the same tokenizer. It must outlive the engine. If it sleeps,
     * the engine does without it from then on. */
    const isb_model *draft_model;
} isb_engine_options;

/* The engine keeps `model`, which must outlive it. */
ISB_API isb_status isb_engine_create(const isb_model *model, const isb_engine_options *options,
                                     isb_engine **out, isb_error *err);

/* Drops any requests still in the engine. */
ISB_API void isb_engine_destroy(isb_engine *engine);

/* Checks and queues a request, and gives its id unless `id` is NULL. Refuses an empty prompt, one
 * too long for the model or the cache, a token id out of range and settings out of range, with
 * ISB_INVALID. A refused request leaves the engine as it was. */
ISB_API isb_status isb_engine_submit(isb_engine *engine, const isb_request *request, uint64_t *id,
                                     isb_error *err);

/* Ends a request. The next step reports it as ISB_CANCELLED. Returns false if it had finished. */
ISB_API bool isb_engine_cancel(isb_engine *engine, uint64_t id);

/* Forgets every cached prefix. Returns false, and forgets nothing, while a request is in the
 * engine.
 */
ISB_API bool isb_engine_reset_prefix_cache(isb_engine *engine);

/* Whether any request has yet to be reported as finished by a step. */
ISB_API bool isb_engine_busy(const isb_engine *engine);

/* Runs the model once, over as many tokens of as many requests as the limits allow. A request that
 * goes wrong fails alone, in its result. The call itself fails only if the device does, and then
 * every request in the engine fails with it.
 *
 * A GPU may be running the next step when this returns. A request that is submitted then starts in
 * the step after that. */
ISB_API isb_status isb_engine_step(isb_engine *engine, isb_error *err);

/* Gives, one per call and then NULL, the requests that gained tokens or finished in the last
 * step. A result and what it points to last until the next step; what was not read by then is
 * dropped. */
ISB_API const isb_result *isb_engine_next_result(isb_engine *engine);

typedef struct isb_engine_stats {
    /* The limits in force, with defaults resolved. */
    int32_t threads;
    int32_t max_batch;
    int32_t max_step_tokens;
    int32_t page_tokens;
    int64_t cache_tokens;

    /* Now. */
    uint64_t n_waiting;
    uint64_t n_running;
    uint64_t cache_tokens_held; /* in pages of running requests or of the prefix cache */

    /* Since the engine was created. */
    uint64_t n_steps;
    uint64_t n_computed_tokens; /* run through the model */
    uint64_t n_generated_tokens;
    uint64_t n_padding_tokens;
    uint64_t n_mixed_steps; /* held both prefill and decode */
    uint64_t n_prompt_cuts; /* times a prompt went on in a later step */
    uint64_t n_page_crossings;
    uint64_t n_preemptions;
    uint64_t n_prefix_hit_tokens;
    uint64_t n_graph_replays; /* GPU only */

    /* Models with recurrent layers only. */
    int32_t state_slots;        /* for running sequences and snapshots together */
    uint64_t n_snapshots_taken; /* of a state, for the prefix cache */

    /* Cached tokens that a layer did not read again, because the sequences that share them attended
     * together. Since the engine was created. */
    uint64_t n_shared_keys;

    uint64_t window_tokens_held; /* now: as cache_tokens_held, in layers with a sliding window */

    /* Since the engine was created: the drafts that steps ran, and those that were right. */
    uint64_t n_drafted_tokens;
    uint64_t n_accepted_tokens;

    uint64_t n_overlapped_steps; /* GPU only: launched before the one before them had ended */
} isb_engine_stats;

/* Lives as long as the engine, and is brought up to date by each call of this function. */
ISB_API const isb_engine_stats *isb_engine_describe(isb_engine *engine);

#ifdef __cplusplus
}
#endif

#endif
