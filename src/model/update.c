/* Overwriting a model's weights with a caller's tensors. */
#include "base/memory.h"
#include "model/model.h"
#include "model/weights/load.h"

#include <stdio.h>
#include <stdlib.h>

/* The same for all the names that one weight goes by. */
typedef struct weight_key {
    char text[128];
} weight_key;

typedef struct given_tensor {
    weight_key key;
    isb_tensor tensor;
    const char *memory;
    bool on_device, used;
    bool is_spare; /* no weight need use it */
} given_tensor;

typedef struct update {
    isb_network *network;
    isb_loader loader;
    given_tensor *given; /* sorted by key */
    size_t n_given, capacity;
    bool needs_widening; /* some matrix is held in a type that would round its new values */
} update;

static const char place[] = "the new weights";

/* Without the parts that DDP, torch.compile, FSDP and activation checkpointing add, at any depth.
 */
static weight_key unwrap(const char *name)
{
    static const char *const wrappers[] = {"module.", "_orig_mod.", "_fsdp_wrapped_module.",
                                           "_checkpoint_wrapped_module."};
    weight_key plain = {""};
    for (size_t n_bytes = 0; *name; name += n_bytes) {
        n_bytes = strcspn(name, ".");
        n_bytes += name[n_bytes] == '.';
        bool is_wrapper = false;
        for (size_t i = 0; i < ISB_COUNT(wrappers); i++)
            is_wrapper |= strncmp(name, wrappers[i], strlen(wrappers[i])) == 0;
        size_t used = strlen(plain.text);
        if (!is_wrapper)
            (void)snprintf(plain.text + used, sizeof plain.text - used, "%.*s", (int)n_bytes, name);
    }
    return plain;
}

/* Files and transformers differ in the name of the stack, and in that of the embeddings. */
static weight_key key_of(const isb_network *network, const char *given_name)
{
    static const char *const stacks[] = {"model.", "backbone."};
    static const char *const tables[] = {"embed_tokens.weight", "embedding.weight",
                                         "embeddings.weight", "wte.weight",
                                         "gpt_neox.embed_in.weight"};
    isb_tensor_name plain = isb_respell(&network->weights.spelling, unwrap(given_name).text);
    const char *name = plain.text;
    if (network->head == network->embeddings && strcmp(name, "lm_head.weight") == 0)
        name = tables[0];
    for (size_t i = 0; i < ISB_COUNT(stacks); i++)
        if (strncmp(name, stacks[i], strlen(stacks[i])) == 0)
            name += strlen(stacks[i]);
    for (size_t i = 0; i < ISB_COUNT(tables); i++)
        if (strcmp(name, tables[i]) == 0)
            name = tables[0];
    return unwrap(name);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const given_tensor *)a)->key.text, ((const given_tensor *)b)->key.text);
}

static int compare_addresses(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const given_tensor *)left)->memory;
    uintptr_t b = (uintptr_t)((const given_tensor *)right)->memory;
    return (a > b) - (a < b);
}

static isb_source source_of(const given_tensor *given)
{
    return (isb_source){&given->tensor, given->memory, given->on_device};
}

static isb_status take_pieces(update *job, const isb_named_tensor *named, const isb_tensor *whole,
                              isb_error *err)
{
    const isb_weights *weights = &job->network->weights;
    size_t n_pieces = isb_count_pieces(&weights->spelling, whole);
    if (!ISB_GROW(job->given, job->capacity, job->n_given + n_pieces))
        return isb_fail_memory(err);
    for (size_t i = 0; i < n_pieces; i++) {
        isb_tensor_name name;
        isb_tensor piece = isb_take_piece(&weights->spelling, whole, i, &name);
        piece.name = (char *)named->name;
        job->given[job->n_given++] = (given_tensor){
            .key = key_of(job->network, name.text),
            .tensor = piece,
            .memory = (const char *)named->data + piece.skipped_bytes,
            .on_device = named->on_device,
            .is_spare = isb_weights_skip(weights, name.text),
        };
    }
    return ISB_OK;
}

static isb_status take_tensor(update *job, const isb_named_tensor *theirs, isb_error *err)
{
    isb_named_tensor named = {0};
    ISB_TRY(isb_read_sized(&named, sizeof named, theirs, "isb_named_tensor", err));
    if (!named.name)
        return isb_fail(err, ISB_INVALID, "%s: a tensor has no name", place);
    if (isb_is_beside_text(unwrap(named.name).text))
        return ISB_OK;
    if (!named.data || !named.dims || named.n_dims < 1 || named.n_dims > ISB_MAX_DIMS ||
        (size_t)named.element > ISB_F32)
        return isb_fail(err, ISB_INVALID,
                        "%s: tensor %s needs data, 1 to %d dims and an isb_element", place,
                        named.name, ISB_MAX_DIMS);

    weight_key name = unwrap(named.name);
    isb_tensor whole = {
        .name = name.text, .n_dims = named.n_dims, .encoding = isb_plain_encoding(named.element)};
    /* This may wrap, but is not used until the shape has been checked. */
    uint64_t n_values = 1;
    for (int32_t dim = 0; dim < named.n_dims; dim++) {
        whole.dims[dim] = named.dims[dim];
        n_values *= (uint64_t)named.dims[dim];
    }
    whole.n_bytes = isb_encoded_bytes(whole.encoding, n_values);
    return take_pieces(job, &named, &whole, err);
}

/* The first with the part's key, or NULL. */
static given_tensor *find_given(const update *job, const isb_weight *weight, int32_t part)
{
    given_tensor wanted = {.key = key_of(job->network, weight->parts[part].name)};
    given_tensor *found = bsearch(&wanted, job->given, job->n_given, sizeof wanted, compare_keys);
    while (found && found > job->given && compare_keys(found - 1, found) == 0)
        found--;
    return found;
}

static isb_status check_twins(update *job, const given_tensor *a, const given_tensor *b,
                              isb_error *err)
{
    if (strcmp(a->tensor.name, b->tensor.name) == 0)
        return isb_fail(err, ISB_INVALID, "%s: tensor %s is given twice", place, a->tensor.name);
    if (a->memory == b->memory && a->tensor.encoding == b->tensor.encoding)
        return ISB_OK;
    uint64_t hashes[2][2];
    ISB_TRY(isb_loader_hash(&job->loader, source_of(a), hashes[0], err));
    ISB_TRY(isb_loader_hash(&job->loader, source_of(b), hashes[1], err));
    if (memcmp(hashes[0], hashes[1], sizeof hashes[0]) != 0)
        return isb_fail(err, ISB_INVALID, "%s: %s and %s differ, and the model ties them", place,
                        a->tensor.name, b->tensor.name);
    return ISB_OK;
}

static isb_status check_part(update *job, const isb_weight *weight, int32_t part, isb_error *err)
{
    isb_encoding held = weight->matrix.shape.encoding;
    bool takes_any = !isb_weight_is_matrix(weight) || job->loader.device->dtype == ISB_BF16 ||
                     held == ISB_ENCODING_F32 || weight->rounding;
    given_tensor *first = find_given(job, weight, part);
    for (given_tensor *given = first;
         given && given < job->given + job->n_given && compare_keys(given, first) == 0; given++) {
        const isb_tensor *tensor = &given->tensor;
        ISB_TRY(isb_weight_check_shape(weight, part, tensor, place, ISB_INVALID, err));
        job->needs_widening |= (!takes_any && tensor->encoding != held) ||
                               isb_weight_is_stored_fp8(weight, job->loader.device);
        if (given != first)
            ISB_TRY(check_twins(job, given - 1, given, err));
        given->used = true;
    }
    return ISB_OK;
}

/* Two weights in one place mean that a buffer was filled again, and one of them is gone. */
static isb_status check_apart(update *job, isb_error *err)
{
    qsort(job->given, job->n_given, sizeof *job->given, compare_addresses);
    const given_tensor *furthest[2] = {NULL, NULL}; /* on the host, and on the device */
    uintptr_t ends[2] = {0, 0};
    for (const given_tensor *given = job->given; given < job->given + job->n_given; given++) {
        uintptr_t start = (uintptr_t)given->memory;
        const given_tensor *other = furthest[given->on_device];
        if (!given->used)
            continue;
        if (other && start < ends[given->on_device] && compare_keys(other, given) != 0)
            return isb_fail(err, ISB_INVALID,
                            "%s: %s and %s share memory: make a call for each filling of a buffer",
                            place, other->tensor.name, given->tensor.name);
        if (start + given->tensor.n_bytes > ends[given->on_device]) {
            ends[given->on_device] = start + given->tensor.n_bytes;
            furthest[given->on_device] = given;
        }
    }
    qsort(job->given, job->n_given, sizeof *job->given, compare_keys);
    return ISB_OK;
}

static isb_status check_all(update *job, const isb_named_tensor *const *tensors, size_t n_tensors,
                            isb_error *err)
{
    const isb_weights *weights = &job->network->weights;
    for (size_t i = 0; i < n_tensors; i++)
        ISB_TRY(take_tensor(job, tensors ? tensors[i] : NULL, err));
    qsort(job->given, job->n_given, sizeof *job->given, compare_keys);
    for (const isb_weight *weight = weights->first; weight; weight = weight->next)
        for (int32_t part = 0; part < weight->n_parts; part++)
            ISB_TRY(check_part(job, weight, part, err));
    for (const given_tensor *given = job->given; given < job->given + job->n_given; given++)
        if (!given->used && !given->is_spare)
            return isb_fail(err, ISB_INVALID, "%s: no weight is named %s", place,
                            given->tensor.name);
    return check_apart(job, err);
}

static isb_source find_source(const void *job, const isb_weight *weight, int32_t part)
{
    const given_tensor *given = find_given(job, weight, part);
    return given ? source_of(given) : (isb_source){0};
}

static isb_status write_all(update *job, isb_error *err)
{
    isb_sources sources = {find_source, job, 0};
    for (size_t i = 0; i < job->n_given; i++)
        sources.n_bytes += job->given[i].used ? job->given[i].tensor.n_bytes : 0;
    return isb_weights_write(&job->network->weights, sources, (isb_progress){0}, err);
}

isb_status isb_model_check_updatable(const isb_model *model, isb_error *err)
{
    ISB_TRY(isb_model_check_awake(model, err));
    const isb_weight *fixed = isb_weights_find_fixed(&model->network.weights);
    if (fixed)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s is quantised in its file, so the model takes no new weights; a 16-bit "
                        "model that is loaded with quantize does",
                        fixed->parts[0].name);
    return ISB_OK;
}

isb_status isb_model_update(isb_model *model, const isb_named_tensor *const *tensors,
                            size_t n_tensors, isb_error *err)
{
    ISB_TRY(isb_model_check_updatable(model, err));
    update job = {.network = &model->network,
                  .loader = {.device = model->device},
                  .given = calloc(ISB_MAX(n_tensors, 1), sizeof *job.given),
                  .capacity = ISB_MAX(n_tensors, 1)};
    if (!job.given)
        return isb_fail_memory(err);
    isb_status status = check_all(&job, tensors, n_tensors, err);
    if (status == ISB_OK && job.needs_widening) {
        status = isb_weights_widen(&model->network.weights, err);
        if (status == ISB_OK)
            status = isb_model_fill_info(model, err);
    }
    if (status == ISB_OK) {
        /* Even if the device fails half way, these are no longer the old weights. */
        status = write_all(&job, err);
        model->n_changes++;
        isb_weights_take_stock(&model->network.weights);
        isb_model_take_fingerprint(model);
    }
    isb_host_buffer_release(&job.loader.piece, model->device);
    free(job.given);
    return status;
}
