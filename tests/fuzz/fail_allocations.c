/* Usage: fail_allocations FOLDER
 * Loads the model and answers a chat, over and over, each time failing the next allocation that our
 * code makes. Prints a line each time: how many blocks, mappings and files were left behind, and
 * the error or a hash of the answer. The first line is of a run in which nothing fails. */
#include <isobatch/isobatch.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static atomic_long n_before_failure, n_blocks, n_mapped_bytes;

static bool fails_now(void)
{
    bool fails = n_before_failure-- == 0;
    if (fails)
        errno = ENOMEM;
    return fails;
}

static void *counted(void *block)
{
    n_blocks += block != NULL;
    return block;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void *__real_malloc(size_t n_bytes);
void *__real_calloc(size_t n_items, size_t item_bytes);
void *__real_realloc(void *block, size_t n_bytes);
char *__real_strdup(const char *text);
char *__real_strndup(const char *text, size_t n_bytes);
int __real_posix_memalign(void **block, size_t alignment, size_t n_bytes);
void __real_free(void *block);
void *__real_mmap(void *at, size_t n_bytes, int access, int flags, int file, off_t offset);
int __real_munmap(void *at, size_t n_bytes);

void *__wrap_malloc(size_t n_bytes)
{
    return fails_now() ? NULL : counted(__real_malloc(n_bytes));
}

void *__wrap_calloc(size_t n_items, size_t item_bytes)
{
    return fails_now() ? NULL : counted(__real_calloc(n_items, item_bytes));
}

void *__wrap_realloc(void *block, size_t n_bytes)
{
    if (!block)
        return __wrap_malloc(n_bytes);
    return fails_now() ? NULL : __real_realloc(block, n_bytes);
}

char *__wrap_strdup(const char *text)
{
    return fails_now() ? NULL : counted(__real_strdup(text));
}

char *__wrap_strndup(const char *text, size_t n_bytes)
{
    return fails_now() ? NULL : counted(__real_strndup(text, n_bytes));
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t n_bytes)
{
    int error = fails_now() ? ENOMEM : __real_posix_memalign(block, alignment, n_bytes);
    n_blocks += error == 0;
    return error;
}

void __wrap_free(void *block)
{
    n_blocks -= block != NULL;
    __real_free(block);
}

void *__wrap_mmap(void *at, size_t n_bytes, int access, int flags, int file, off_t offset)
{
    void *mapped = fails_now() ? MAP_FAILED : __real_mmap(at, n_bytes, access, flags, file, offset);
    n_mapped_bytes += mapped == MAP_FAILED ? 0 : (long)n_bytes;
    return mapped;
}

int __wrap_munmap(void *at, size_t n_bytes)
{
    n_mapped_bytes -= (long)n_bytes;
    return __real_munmap(at, n_bytes);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static int count_open_files(void)
{
    int n_open = 0;
    for (int descriptor = 0; descriptor < 64; descriptor++)
        n_open += fcntl(descriptor, F_GETFD) >= 0;
    return n_open;
}

static isb_status submit_with_rule(const isb_model *model, isb_engine *engine, isb_request request,
                                   isb_error *err)
{
    static const char format[] =
        "{\"type\": \"json_schema\", \"json_schema\": {\"type\": \"object\", \"required\": [\"a\"],"
        " \"patternProperties\": {\"^[ab]$\": {\"items\": {\"$ref\": \"#\"}}}}}";
    isb_rule *rule = NULL;
    isb_status status = isb_rule_compile(model, format, sizeof format - 1, &rule, err);
    request.rule = rule;
    request.max_tokens = 6;
    request.n_allowed_token_ids = 0;
    if (status == ISB_OK)
        status = isb_engine_submit(engine, &request, NULL, err);
    isb_rule_destroy(rule);
    return status;
}

static isb_status submit(const isb_model *model, isb_engine *engine, isb_error *err)
{
    isb_chat chat = {.size = sizeof chat,
                     .messages_json = "[{\"role\": \"user\", \"content\": \"It's e\\u0301 12\"}]"};
    isb_request request = {.size = sizeof request};
    isb_request_init(&request, model);
    int32_t *ids = NULL;
    isb_status status = isb_tokenizer_encode_chat(isb_model_tokenizer(model), &chat, &ids,
                                                  &request.n_prompt_tokens, err);
    request.prompt = ids;
    request.score_from = request.top_logprobs = request.seed = 1;
    request.max_tokens = 20;
    request.repetition_penalty = request.frequency_penalty = 1.5F;
    request.ignore_eos = request.digests = true;
    request.stop = &(isb_string){"never", 5};
    request.stop_token_ids = &(int32_t){1};
    request.logit_bias = &(isb_token_value){1, -100};
    request.n_stop = request.n_stop_token_ids = request.n_logit_bias = 1;
    request.allowed_token_ids = (const int32_t[]){3, 4, 5};
    request.n_allowed_token_ids = 3;
    request.bad_words = &(isb_token_list){request.allowed_token_ids, 2};
    request.n_bad_words = 1;
    for (; status == ISB_OK && request.sample_index < 2; request.sample_index++)
        status = isb_engine_submit(engine, &request, NULL, err);
    if (status == ISB_OK)
        status = submit_with_rule(model, engine, request, err);
    isb_free(ids);
    return status;
}

static uint64_t hash_result(const isb_result *result)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < result->n_reported; i++)
        hash = hash * 31 + result->digests[i];
    for (size_t i = 0; i < result->text_bytes; i++)
        hash = hash * 31 + (uint8_t)result->text[i];
    return hash;
}

/* Goes on after a failure, as a server would. */
static isb_status drain(isb_engine *engine, uint64_t *hash, isb_error *err)
{
    *err = (isb_error){ISB_OK, ""};
    while (isb_engine_busy(engine)) {
        (void)isb_engine_step(engine, NULL);
        for (const isb_result *result; (result = isb_engine_next_result(engine));) {
            if (result->error)
                *err = *result->error;
            else if (result->finish != ISB_UNFINISHED)
                *hash += hash_result(result);
        }
    }
    return err->status;
}

static void print_outcome(const char *folder)
{
    isb_model_options loading = {.size = sizeof loading, .device = "cpu"};
    isb_engine_options limits = {sizeof limits, .threads = 1, .max_batch = 2, .max_step_tokens = 16,
                                 .cache_tokens = 256};
    isb_error err = {ISB_OK, ""};
    isb_model *model = NULL;
    isb_engine *engine = NULL;
    uint64_t hash = 0;
    int n_files = count_open_files();
    n_blocks = n_mapped_bytes = 0;
    bool failed = isb_model_open(folder, &loading, &model, &err) ||
                  isb_engine_create(model, &limits, &engine, &err) || submit(model, engine, &err) ||
                  drain(engine, &hash, &err);
    isb_engine_destroy(engine);
    isb_model_destroy(model);
    printf("%ld,%ld,%d ", (long)n_blocks, (long)n_mapped_bytes, count_open_files() - n_files);
    if (failed)
        printf("%s %s\n", err.status == ISB_NO_MEMORY ? "no-memory" : "other", err.message);
    else
        printf("answered %016" PRIx64 "\n", hash);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    n_before_failure = -1;
    print_outcome(argv[1]);
    for (long n_allocations = -1 - n_before_failure, i = 0; i < n_allocations; i++) {
        n_before_failure = i;
        print_outcome(argv[1]);
    }
    return 0;
}
