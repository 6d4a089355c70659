#include "harness.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/utf8.h"
#include "formats/fp8.h"
#include "formats/spelling.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void give_up(const char *condition, const char *file, int line)
{
    (void)fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

isb_string take_field(isb_string *rest)
{
    isb_string field = {rest->text, strnlen(rest->text, rest->n_bytes)};
    size_t n_taken = field.n_bytes + (field.n_bytes < rest->n_bytes);
    *rest = (isb_string){rest->text + n_taken, rest->n_bytes - n_taken};
    return field;
}

const char *scratch_folder(void)
{
    static isb_path folder;
    if (!folder.text[0]) {
        const char *parent = getenv("TMPDIR");
        require(!isb_path_format(&folder, NULL, "%s/fuzz-XXXXXX", parent ? parent : "/tmp"));
        require(mkdtemp(folder.text));
    }
    return folder.text;
}

const char *write_file(const char *name, isb_string content)
{
    static isb_path path;
    require(!isb_path_format(&path, NULL, "%s/%s", scratch_folder(), name));
    /* Not O_TRUNC, after which ext4 writes to the disk at each close. */
    int file = open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    require(write(file, content.text, content.n_bytes) == (ssize_t)content.n_bytes);
    require(ftruncate(file, (off_t)content.n_bytes) == 0 && close(file) == 0);
    return path.text;
}

void write_safetensors(const char *name, isb_string header, isb_string data)
{
    isb_buffer file = {0};
    isb_buffer_append(&file, &(uint64_t){header.n_bytes}, sizeof(uint64_t));
    isb_buffer_append(&file, header.text, header.n_bytes);
    isb_buffer_append(&file, data.text, data.n_bytes);
    write_file(name, (isb_string){file.bytes, file.n_bytes});
    free(file.bytes);
}

static bool is_utf8(const char *text, size_t n_bytes)
{
    return isb_utf8_valid_bytes(text, n_bytes) == n_bytes;
}

bool accepted(isb_status status, const isb_error *err)
{
    require(status == ISB_OK || (err->status == status && err->message[0] &&
                                 is_utf8(err->message, strlen(err->message))));
    return status == ISB_OK;
}

void read_tensors(const isb_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->n_tensors; i++) {
        const isb_tensor *tensor = &checkpoint->tensors[i];
        require(isb_checkpoint_find(checkpoint, tensor->name) == tensor);
        char *values = malloc(tensor->n_bytes + 1);
        require(values && (isb_tensor_read(tensor, 0, values, tensor->n_bytes, NULL) == ISB_OK ||
                           tensor->shuffle.values == ISB_STORED_AS_DECAYS || tensor->packing ||
                           tensor->exponents_file));
        free(values);
    }
}

void exercise_checkpoint(void)
{
    isb_error err = {ISB_OK, ""};
    isb_checkpoint *checkpoint = NULL;
    if (!accepted(isb_checkpoint_open(scratch_folder(), NULL, &checkpoint, &err), &err))
        return;
    read_tensors(checkpoint);
    isb_tensor_spelling spelling = {.transposed = (const char *const[]){"down_proj", NULL}};
    if (accepted(isb_checkpoint_widen_fp8(checkpoint, 2, 2, &err), &err) &&
        accepted(isb_checkpoint_respell(checkpoint, &spelling, &err), &err))
        read_tensors(checkpoint);
    isb_checkpoint_destroy(checkpoint);
}

void exercise_tokenizer(isb_string text)
{
    exercise_tokenizer_at(scratch_folder(), text);
}

void exercise_tokenizer_at(const char *path, isb_string text)
{
    isb_error err = {ISB_OK, ""};
    isb_tokenizer *tokenizer = NULL;
    int32_t *ids = NULL;
    size_t n_ids = 0;
    if (accepted(isb_tokenizer_open(path, &tokenizer, &err), &err) &&
        accepted(isb_tokenizer_encode(tokenizer, text.text, text.n_bytes, 0, &ids, &n_ids, &err),
                 &err)) {
        char *decoded = NULL;
        size_t n_bytes = 0;
        require(isb_tokenizer_decode(tokenizer, ids, n_ids, 0, &decoded, &n_bytes, NULL) == ISB_OK);
        require(is_utf8(text.text, text.n_bytes) && is_utf8(decoded, n_bytes));
        isb_free(decoded);
    }
    isb_free(ids);
    isb_tokenizer_destroy(tokenizer);
}

isb_tokenizer *open_with_template(isb_string source)
{
    static const char vocabulary[] =
        "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2},"
        " \"merges\": [\"a b\"]},"
        " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"use_regex\": false},"
        " \"added_tokens\": [{\"id\": 3, \"content\": \"<|end|>\", \"special\": true}]}";
    write_file("tokenizer.json", isb_string_of(vocabulary));
    write_file("chat_template.jinja", source);
    isb_tokenizer *tokenizer = NULL;
    require(isb_tokenizer_open(scratch_folder(), &tokenizer, NULL) == ISB_OK);
    return tokenizer;
}
