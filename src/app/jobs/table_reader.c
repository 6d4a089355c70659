#include "app/jobs/table_reader.h"

#include "requests/values.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <utf8proc.h>

enum {
    MAX_TITLE_LINES = 50,
    MAX_HEADER_BYTES = 1 << 20,
    GROWTH_BYTES = 1 << 16, /* of a cell. libcsv's own step makes a long one slow */
};

static isb_string trimmed(isb_string text)
{
    while (text.n_bytes > 0 && is_space(*text.text))
        text = (isb_string){text.text + 1, text.n_bytes - 1};
    while (text.n_bytes > 0 && is_space(text.text[text.n_bytes - 1]))
        text.n_bytes--;
    return text;
}

/* NULL if it is no UTF-8, or memory runs out. */
static char *fold_name(const char *name)
{
    isb_string text = trimmed(isb_string_of(name));
    utf8proc_uint8_t *folded = NULL;
    (void)utf8proc_map((const utf8proc_uint8_t *)text.text, (utf8proc_ssize_t)text.n_bytes, &folded,
                       UTF8PROC_CASEFOLD | UTF8PROC_COMPOSE);
    return (char *)folded;
}

bool is_same_name(const char *given, const char *wanted)
{
    char *folded[] = {fold_name(given), fold_name(wanted)};
    bool is_same = folded[0] && folded[1] ? !strcmp(folded[0], folded[1]) : !strcmp(given, wanted);
    free(folded[0]);
    free(folded[1]);
    return is_same;
}

void release_table_reader(table_reader *table)
{
    csv_free(&table->parser);
    json_decref(table->names);
    json_decref(table->cells);
    *table = (table_reader){0};
}

static void take_cell(void *bytes, size_t n_bytes, void *user)
{
    table_reader *table = user;
    errno = 0;
    json_t *cell = json_stringn(n_bytes ? bytes : "", n_bytes);
    table->lacks_memory |= !cell && errno == ENOMEM;
    table->cells = push(table->cells, cell ? cell : json_null());
    table->lacks_memory |= !table->cells;
}

static void end_row(int terminator, void *user)
{
    (void)terminator;
    ((table_reader *)user)->is_row_whole = true;
}

static void begin_row(table_reader *table)
{
    json_decref(table->cells);
    table->cells = json_array();
    table->is_row_whole = false;
    table->n_row_bytes = 0;
}

static int is_never_space(unsigned char byte)
{
    (void)byte;
    return 0;
}

static int is_blank(unsigned char byte)
{
    return byte == ' ';
}

static void start_parser(table_reader *table, char delimiter, bool trims)
{
    csv_free(&table->parser);
    (void)csv_init(&table->parser, CSV_STRICT | CSV_STRICT_FINI);
    csv_set_delim(&table->parser, (unsigned char)delimiter);
    csv_set_space_func(&table->parser, trims ? is_blank : is_never_space);
    csv_set_blk_size(&table->parser, GROWTH_BYTES);
    begin_row(table);
}

/* A quote inside a cell that did not begin with one, as in 5" disk, can only be text. */
static bool feed(table_reader *table, isb_string text)
{
    struct csv_parser *parser = &table->parser;
    for (size_t at = 0; at < text.n_bytes;) {
        at += csv_parse(parser, text.text + at, text.n_bytes - at, take_cell, end_row, table);
        if (at == text.n_bytes)
            break;
        table->lacks_memory |= csv_error(parser) != CSV_EPARSE;
        if (parser->quoted || table->lacks_memory)
            return false;
        (void)csv_set_opts(parser, 0);
        at += csv_parse(parser, text.text + at, 1, take_cell, end_row, table);
        (void)csv_set_opts(parser, CSV_STRICT | CSV_STRICT_FINI);
    }
    return !table->lacks_memory;
}

static bool finish(table_reader *table)
{
    return csv_fini(&table->parser, take_cell, end_row, table) == 0 && !table->lacks_memory;
}

static bool names_the_prompt(const char *name, const char *prompt_key)
{
    if (prompt_key)
        return is_same_name(name, prompt_key);
    return is_same_name(name, "prompt") || is_same_name(name, "messages") ||
           is_same_name(name, "prompt_token_ids");
}

static size_t count_prompt_columns(const json_t *cells, const char *prompt_key)
{
    size_t n_found = 0;
    for (size_t i = 0; i < json_array_size(cells); i++) {
        const char *name = json_string_value(json_array_get(cells, i));
        n_found += name && names_the_prompt(name, prompt_key);
    }
    return n_found;
}

/* A column without a name, or with another's, is named after its number too. */
static json_t *name_columns(const json_t *cells)
{
    json_t *names = json_array();
    json_t *taken = json_object();
    for (size_t i = 0; names && i < json_array_size(cells); i++) {
        json_t *name = json_string(json_string_value(json_array_get(cells, i)));
        while (name &&
               (!json_string_length(name) || json_object_get(taken, json_string_value(name)))) {
            json_t *longer = json_sprintf("%s(column %zu)", json_string_value(name), i + 1);
            json_decref(name);
            name = longer;
        }
        taken = put(taken, json_string_value(name), json_true());
        names = push(names, name);
    }
    if (!taken)
        json_decref(names);
    json_decref(taken);
    return taken ? names : NULL;
}

/* Leaves its cells in the table if it is the header. */
static bool is_header(table_reader *table, isb_string row, const char *prompt_key)
{
    for (const char *delimiter = "\t;,|"; *delimiter; delimiter++) {
        /* A space after each delimiter is no part of the cells. */
        char spaced[] = {*delimiter, ' '};
        const char *first = memchr(row.text, *delimiter, row.n_bytes);
        bool trims = first && first == memmem(row.text, row.n_bytes, spaced, sizeof spaced);
        start_parser(table, *delimiter, trims);
        if (first && feed(table, row) && finish(table) &&
            count_prompt_columns(table->cells, prompt_key) > 0) {
            table->delimiter = *delimiter;
            return true;
        }
    }
    /* With one column, a spreadsheet quotes only its own delimiter, whichever that is. */
    table->delimiter = ',';
    start_parser(table, '\0', false);
    return feed(table, row) && finish(table) && count_prompt_columns(table->cells, prompt_key) > 0;
}

static input_event refuse(const reader *in, uint64_t line, const char *cause, isb_error *err)
{
    set_failure(err, "%s: line %" PRIu64 ": %s", in->path, line, cause);
    return INPUT_BROKEN;
}

static input_event run_out_of_memory(isb_error *err)
{
    (void)fail_memory(err);
    return INPUT_BROKEN;
}

static input_event take_header(table_reader *table, const reader *in, const char *prompt_key,
                               isb_error *err)
{
    for (size_t i = 0; i < json_array_size(table->cells); i++)
        if (json_is_null(json_array_get(table->cells, i)))
            return refuse(in, table->lines.n_lines, ADVICE_ON_UTF8, err);
    if (prompt_key && count_prompt_columns(table->cells, prompt_key) > 1)
        return refuse(in, table->lines.n_lines, "--prompt-key names two columns: rename one", err);
    table->names = name_columns(table->cells);
    begin_row(table);
    return table->names ? INPUT_REQUEST : run_out_of_memory(err);
}

static input_event refuse_header(const table_reader *table, const reader *in,
                                 const char *prompt_key, isb_error *err)
{
    set_failure(err, "%s has no column \"%s\": name the prompt's with --prompt-key%s", in->path,
                prompt_key ? prompt_key : "prompt", table->first_row.message);
    return INPUT_BROKEN;
}

/* A name may hold a line break, so this gives the lines up to one that closes all quotes. */
static input_event take_quoted_lines(table_reader *table, reader *in, bool waits, isb_string *row,
                                     isb_error *err)
{
    for (bool is_open = true; is_open;) {
        input_event event = scan_text_line(&table->lines, in, waits, row, err);
        if (event != INPUT_REQUEST)
            return event;
        size_t n_quotes = 0;
        for (size_t at = 0; at < row->n_bytes; at++)
            n_quotes += row->text[at] == '"';
        is_open = n_quotes % 2 && row->n_bytes < MAX_HEADER_BYTES &&
                  table->lines.n_lines < MAX_TITLE_LINES &&
                  (!in->ended || table->lines.n_scanned < in->end - in->start);
    }
    take_text_lines(&table->lines, in);
    return INPUT_REQUEST;
}

static bool says_nothing(isb_string row)
{
    size_t at = 0;
    while (at < row.n_bytes && strchr(",;|\"\t \r\n", row.text[at]))
        at++;
    return at == row.n_bytes ||
           (row.n_bytes > strlen("sep=") && !memcmp(row.text, "sep=", strlen("sep=")));
}

input_event read_header(table_reader *table, reader *in, const char *prompt_key, bool waits,
                        isb_error *err)
{
    while (!table->names) {
        isb_string row;
        input_event event = take_quoted_lines(table, in, waits, &row, err);
        if (event == INPUT_END && table->n_title_lines > 0)
            return refuse_header(table, in, prompt_key, err);
        if (event != INPUT_REQUEST)
            return event;
        if (says_nothing(row))
            continue;
        if (row.n_bytes < MAX_HEADER_BYTES && is_header(table, row, prompt_key))
            return take_header(table, in, prompt_key, err);
        if (table->lacks_memory)
            return run_out_of_memory(err);
        row = trimmed(row);
        if (table->n_title_lines++ == 0)
            set_failure(&table->first_row, ". Its first row is: %.*s",
                        (int)(row.n_bytes < 200 ? row.n_bytes : 200), row.text);
        if (table->n_title_lines == MAX_TITLE_LINES)
            return refuse_header(table, in, prompt_key, err);
    }
    return INPUT_REQUEST;
}

static bool is_filled(const json_t *cell)
{
    return json_is_null(cell) ||
           trimmed((isb_string){json_string_value(cell), json_string_length(cell)}).n_bytes > 0;
}

/* Its cells stay NULL if it is blank. */
static bool take_row(table_reader *table, table_row *out)
{
    *out = (table_row){.line = table->first_line};
    size_t n_filled = json_array_size(table->cells);
    while (n_filled > 0 && !is_filled(json_array_get(table->cells, n_filled - 1)))
        n_filled--;
    if (n_filled > json_array_size(table->names))
        out->fault =
            "the row has more cells than the header: put a cell that holds the delimiter in quotes";
    out->cells = n_filled > 0 ? json_object() : NULL;
    for (size_t i = 0; out->cells && i < json_array_size(table->names); i++) {
        json_t *cell = json_array_get(table->cells, i);
        out->fault = json_is_null(cell) ? ADVICE_ON_UTF8 : out->fault;
        out->cells = put(out->cells, json_string_value(json_array_get(table->names, i)),
                         cell ? json_incref(cell) : json_string(""));
    }
    begin_row(table);
    return out->cells || n_filled == 0;
}

/* Feeds the parser until a row is whole. */
static input_event gather_cells(table_reader *table, reader *in, bool waits, isb_error *err)
{
    while (!table->is_row_whole) {
        isb_string line;
        input_event event = scan_text_line(&table->lines, in, waits, &line, err);
        if (event == INPUT_NOT_YET || event == INPUT_BROKEN)
            return event;
        if (event == INPUT_END) {
            if (finish(table))
                return table->is_row_whole ? INPUT_REQUEST : INPUT_END;
            return table->lacks_memory
                       ? run_out_of_memory(err)
                       : refuse(in, table->first_line, "a quoted cell is not closed", err);
        }
        take_text_lines(&table->lines, in);
        if (table->n_row_bytes == 0)
            table->first_line = table->lines.n_lines;
        if (table->n_row_bytes > 0 || (*line.text != '\r' && *line.text != '\n'))
            table->n_row_bytes += line.n_bytes;
        if (table->n_row_bytes > MAX_RECORD_BYTES)
            return refuse(in, table->first_line,
                          "the row is too long, or a quoted cell is not closed", err);
        if (!feed(table, line))
            return table->lacks_memory ? run_out_of_memory(err)
                                       : refuse(in, table->first_line,
                                                "text follows a quoted cell's last quote: write a "
                                                "quote inside a cell as two",
                                                err);
    }
    return INPUT_REQUEST;
}

input_event read_row(table_reader *table, reader *in, bool waits, table_row *out, isb_error *err)
{
    for (out->cells = NULL; !out->cells;) {
        input_event event = gather_cells(table, in, waits, err);
        if (event != INPUT_REQUEST)
            return event;
        if (!take_row(table, out))
            return run_out_of_memory(err);
    }
    return INPUT_REQUEST;
}
