#include "app/jobs/table_writer.h"

#include "requests/values.h"

#include <csv.h>
#include <stdlib.h>

/* Without it Excel takes UTF-8 for the system's own encoding. */
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define SYMBOL_FOR_NUL "\xE2\x90\x80"

/* The cells from the seed or the date on never hold a delimiter: see plain_cell. */
static const char *const generation_keys[] = {
    "id",     "input",         "text",   "reasoning_content", "tool_calls", "finish_reason",
    "error",  "prompt_tokens", "tokens", "logprob",           "seed",       "date",
    "digest", "fingerprint",   NULL};
static const char *const score_keys[] = {"id",      "input", "error",  "prompt_tokens", "tokens",
                                         "logprob", "date",  "digest", "fingerprint",   NULL};
static const char *const token_keys[] = {"id",    "input",  "token_ids", "text",
                                         "error", "tokens", "date",      NULL};

/* A row or a header that is being written. */
typedef struct row_text {
    FILE *file;
    char *bytes;
    size_t n_bytes;
    char delimiter;
    size_t n_cells;
    bool has_failed;
} row_text;

static bool open_text(row_text *row, char delimiter)
{
    *row = (row_text){.delimiter = delimiter};
    row->file = open_memstream(&row->bytes, &row->n_bytes);
    return row->file != NULL;
}

static char *close_text(row_text *row)
{
    row->has_failed |= ferror(row->file) != 0;
    if (fclose(row->file) == 0 && !row->has_failed)
        return row->bytes;
    free(row->bytes);
    return NULL;
}

static void begin_cell(row_text *row)
{
    if (row->n_cells++ > 0)
        fputc(row->delimiter, row->file);
}

static bool is_formula(isb_string text)
{
    size_t first = strspn(text.text, " \t\r\n");
    if (!text.text[first] || !strchr("=+-@", text.text[first]))
        return false;
    size_t n_digits = strspn(text.text + first + 1, "0123456789.,");
    return text.text[first] != '-' || n_digits == 0 || first + 1 + n_digits < text.n_bytes;
}

/* `text` has a NUL after it. One inside it would pass for what a power cut leaves. */
static void write_text(row_text *row, isb_string text)
{
    row_text safe;
    begin_cell(row);
    if (!open_text(&safe, 0)) {
        row->has_failed = true;
        return;
    }
    if (is_formula(text))
        fputc('\'', safe.file);
    for (size_t at = 0; at < text.n_bytes; at += strlen(text.text + at) + 1) {
        fputs(text.text + at, safe.file);
        if (at + strlen(text.text + at) < text.n_bytes)
            fputs(SYMBOL_FOR_NUL, safe.file);
    }
    char *bytes = close_text(&safe);
    row->has_failed |= !bytes || csv_fwrite(row->file, bytes, safe.n_bytes) != 0;
    free(bytes);
}

static void write_value(row_text *row, const json_t *value, bool is_plain)
{
    isb_string text = {json_string_value(value), json_string_length(value)};
    char *written =
        text.text || !value ? NULL : isb_json_write(value, ISB_JSON_SPACED, &text.n_bytes);
    text.text = written ? written : text.text;
    row->has_failed |= value && !text.text;
    if (text.n_bytes > 0 && !is_plain && !json_is_number(value)) {
        write_text(row, text);
    } else {
        begin_cell(row);
        fputs(text.text ? text.text : "", row->file);
    }
    free(written);
}

/* Of the completion; but of the whole of a scored text that has none. NULL if one is missing. */
static json_t *sum_logprobs(const table_writer *table, const json_t *result)
{
    const json_t *logprobs = json_object_get(result, "logprobs");
    size_t first = 0;
    if (table->keys == score_keys) {
        first = (size_t)json_integer_value(json_object_get(result, "prompt_tokens"));
        first = first > 0 && first < json_array_size(logprobs) ? first : 1;
    }
    double sum = 0;
    for (size_t i = first; i < json_array_size(logprobs); i++) {
        if (!json_is_number(json_array_get(logprobs, i)))
            return json_null();
        sum += json_number_value(json_array_get(logprobs, i));
    }
    return logprobs ? json_real(sum) : json_null();
}

static void write_key(row_text *row, const table_writer *table, const json_t *result,
                      const char *key)
{
    const json_t *ids = json_object_get(result, "token_ids");
    json_t *value = NULL;
    if (strcmp(key, "tokens") == 0)
        value = ids ? json_integer((json_int_t)json_array_size(ids)) : json_null();
    else if (strcmp(key, "text") == 0 && json_object_get(result, "content"))
        value = json_incref(json_object_get(result, "content"));
    else if (strcmp(key, "logprob") == 0)
        value = sum_logprobs(table, result);
    else
        value =
            json_incref(isb_json_member(result, key) ? json_object_get(result, key) : json_null());
    row->has_failed |= !value;
    write_value(row, json_is_null(value) ? NULL : value, strcmp(key, "date") == 0);
    json_decref(value);
}

/* A table's own columns stand for its rows' ids and inputs. */
static bool has_column(const table_writer *table, const char *key)
{
    return strcmp(key, "input") == 0 ? table->has_json_input
                                     : !table->input_names || strcmp(key, "id") != 0;
}

char *write_row(const table_writer *table, const json_t *result, size_t *n_bytes)
{
    row_text row;
    if (!result || !open_text(&row, table->delimiter))
        return NULL;
    const json_t *input = json_object_get(result, "input");
    for (size_t i = 0; i < json_array_size(table->input_names); i++)
        write_value(
            &row, isb_json_member(input, json_string_value(json_array_get(table->input_names, i))),
            false);
    for (const char *const *key = table->keys; *key; key++)
        if (has_column(table, *key))
            write_key(&row, table, result, *key);
    char *bytes = close_text(&row);
    *n_bytes = row.n_bytes;
    return bytes;
}

static bool is_input_name(const table_writer *table, const json_t *name)
{
    for (size_t i = 0; i < json_array_size(table->input_names); i++)
        if (json_equal(json_array_get(table->input_names, i), name))
            return true;
    return false;
}

static json_t *name_result_column(const table_writer *table, const char *key)
{
    json_t *name = json_string(key);
    for (bool is_taken = table->input_names; name && is_taken;
         is_taken = is_input_name(table, name)) {
        json_t *longer = json_sprintf("result_%s", json_string_value(name));
        json_decref(name);
        name = longer;
    }
    return name;
}

bool start_table(table_writer *table, const job_options *flags, char delimiter, json_t *input_names,
                 isb_error *err)
{
    *table = (table_writer){
        .delimiter = delimiter,
        .keys = flags->command == GENERATE ? generation_keys
                : flags->command == SCORE  ? score_keys
                                           : token_keys,
        .input_names = json_incref(input_names),
        .has_json_input = flags->prompt_key && !input_names,
    };
    row_text row;
    if (!open_text(&row, delimiter))
        return fail_memory(err);
    fputs(BYTE_ORDER_MARK, row.file);
    for (size_t i = 0; i < json_array_size(input_names); i++)
        write_value(&row, json_array_get(input_names, i), false);
    for (const char *const *key = table->keys; *key; key++) {
        json_t *name = name_result_column(table, *key);
        row.has_failed |= !name;
        if (has_column(table, *key))
            write_value(&row, name, false);
        json_decref(name);
    }
    fputc('\n', row.file);
    table->header = close_text(&row);
    return table->header || fail_memory(err);
}

void release_table_writer(table_writer *table)
{
    json_decref(table->input_names);
    free(table->header);
}

void scan_row(const table_writer *table, row_scan *scan, isb_string line)
{
    for (size_t at = 0; at < line.n_bytes; at++) {
        if (line.text[at] != '"')
            continue;
        /* Outside a quote there is a delimiter, the row's start or end, or its twin. */
        size_t outside = scan->is_in_quotes ? at + 1 : at - 1;
        char neighbour = (char)(outside < line.n_bytes ? line.text[outside] : '\n');
        scan->is_damaged |= neighbour != table->delimiter && neighbour != '\n' && neighbour != '"';
        scan->is_in_quotes = !scan->is_in_quotes;
    }
}

isb_string plain_cell(const table_writer *table, isb_string row, const char *key)
{
    const char *const *own = table->keys;
    while (*own && strcmp(*own, key) != 0)
        own++;
    for (; *own; own++) {
        const char *last = memrchr(row.text, table->delimiter, row.n_bytes);
        if (!last)
            break;
        size_t n_before = (size_t)(last - row.text);
        if (!own[1])
            return (isb_string){n_before + 1 < row.n_bytes ? last + 1 : NULL,
                                row.n_bytes - n_before - 1};
        row.n_bytes = n_before;
    }
    return (isb_string){NULL, 0};
}
