#include "support/test.h"

#include "base/file.h"
#include "text/stream.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    RED,
    FI,
    SH,
    ES,
    CRAB_START, /* the first two bytes of U+1F980 */
    CRAB_THIRD,
    CRAB_LAST,
    SPECIAL,
    UNKNOWN = 300,
};

static const char tokenizer_json[] =
    "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"},"
    " \"added_tokens\": [{\"id\": 7, \"content\": \"<s>\", \"special\": true}],"
    " \"model\": {\"merges\": [], \"ignore_merges\": true, \"vocab\": {\"red\": 0, \"Ġfi\": 1,"
    " \"sh\": 2, \"es\": 3, \"ðŁ\": 4, \"¦\": 5, \"Ģ\": 6}}}";

static int open_tokenizer(void **state)
{
    char folder[] = "/tmp/isobatch-text-XXXXXX";
    isb_path path;
    assert_non_null(mkdtemp(folder));
    assert_refused(isb_tokenizer_open(folder, (isb_tokenizer **)state, &err), ISB_NOT_FOUND,
                   "tokenizer.json");
    assert_ok(isb_path_format(&path, &err, "%s/tokenizer.json", folder));
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    fputs(tokenizer_json, file);
    fclose(file);
    assert_ok(isb_tokenizer_open(folder, (isb_tokenizer **)state, &err));
    return unlink(path.text) || rmdir(folder);
}

static int close_tokenizer(void **state)
{
    isb_tokenizer_destroy(*state);
    return 0;
}

static isb_text_stream *start(void **state, const char *first_stop, const char *second_stop)
{
    isb_string stop[] = {{first_stop, first_stop ? strlen(first_stop) : 0},
                         {second_stop, second_stop ? strlen(second_stop) : 0}};
    isb_text_stream *stream = NULL;
    assert_ok(isb_text_stream_create(*state, stop, !!first_stop + !!second_stop, &stream, &err));
    return stream;
}

static void push(isb_text_stream *stream, int32_t token, const char *text, bool stops)
{
    bool stopped = !stops;
    assert_ok(isb_text_stream_push(stream, token, &stopped, &err));
    assert_string_equal(isb_text_stream_text(stream).text, text);
    assert_int_equal(isb_text_stream_text(stream).n_bytes, strlen(text));
    assert_int_equal(stopped, stops);
}

static void finish(isb_text_stream *stream, const char *text)
{
    assert_ok(isb_text_stream_finish(stream, &err));
    assert_string_equal(isb_text_stream_text(stream).text, text);
    isb_text_stream_destroy(stream);
}

static void a_stop_string_across_tokens_is_never_shown(void **state)
{
    isb_text_stream *stream = start(state, "d fis", NULL);
    push(stream, RED, "re", false);
    push(stream, FI, "re", false);
    push(stream, SH, "re", true);
    finish(stream, "re");
}

static void held_text_is_released_at_the_end_or_when_it_cannot_stop(void **state)
{
    isb_text_stream *stream = start(state, "d fis", NULL);
    push(stream, RED, "re", false);
    push(stream, FI, "re", false);
    finish(stream, "red fi");

    stream = start(state, "d fis", NULL);
    push(stream, RED, "re", false);
    push(stream, ES, "redes", false);
    finish(stream, "redes");
}

static void the_stop_string_that_starts_first_wins(void **state)
{
    isb_text_stream *stream = start(state, "f", "d fi");
    push(stream, RED, "re", false);
    push(stream, FI, "re", true);
    finish(stream, "re");
}

static void a_character_in_three_tokens_comes_once_and_whole(void **state)
{
    isb_text_stream *stream = start(state, NULL, NULL);
    push(stream, CRAB_START, "", false);
    push(stream, SPECIAL, "", false);
    push(stream, CRAB_THIRD, "", false);
    push(stream, UNKNOWN, "", false);
    push(stream, CRAB_LAST, "🦀", false);
    finish(stream, "🦀");
}

static void a_broken_character_becomes_one_replacement(void **state)
{
    isb_text_stream *stream = start(state, NULL, NULL);
    push(stream, CRAB_START, "", false);
    push(stream, RED, "\uFFFDred", false);
    push(stream, CRAB_START, "\uFFFDred", false);
    finish(stream, "\uFFFDred\uFFFD");
}

static void decoding_can_skip_special_tokens(void **state)
{
    const int32_t ids[] = {SPECIAL, RED, UNKNOWN, -1, FI};
    for (uint32_t flags = 0; flags <= ISB_DECODE_SKIP_SPECIAL; flags++) {
        char *text = NULL;
        size_t n_bytes = 0;
        assert_ok(isb_tokenizer_decode(*state, ids, 5, flags, &text, &n_bytes, &err));
        assert_string_equal(text, flags ? "red fi" : "<s>red fi");
        isb_free(text);
    }
}

static void wrong_arguments_are_refused(void **state)
{
    int32_t *ids = NULL;
    size_t n_ids = 0;
    isb_text_stream *stream = NULL;
    assert_refused(isb_tokenizer_encode(*state, "red\xFF", 4, 0, &ids, &n_ids, &err), ISB_INVALID,
                   "not valid UTF-8 at byte 3");
    assert_refused(isb_tokenizer_encode(NULL, "red", 3, 0, &ids, &n_ids, &err), ISB_INVALID,
                   "no tokenizer");
    assert_refused(isb_tokenizer_encode(*state, "red", 3, 8, &ids, &n_ids, &err), ISB_INVALID,
                   "flags");
    assert_refused(isb_text_stream_create(*state, &(isb_string){"", 0}, 1, &stream, &err),
                   ISB_INVALID, "stop[0] is empty");
    assert_refused(isb_text_stream_create(*state, &(isb_string){"\xF0", 1}, 1, &stream, &err),
                   ISB_INVALID, "UTF-8");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stop_string_across_tokens_is_never_shown),
        cmocka_unit_test(held_text_is_released_at_the_end_or_when_it_cannot_stop),
        cmocka_unit_test(the_stop_string_that_starts_first_wins),
        cmocka_unit_test(a_character_in_three_tokens_comes_once_and_whole),
        cmocka_unit_test(a_broken_character_becomes_one_replacement),
        cmocka_unit_test(decoding_can_skip_special_tokens),
        cmocka_unit_test(wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
