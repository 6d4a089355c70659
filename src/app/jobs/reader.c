#include "app/jobs/reader.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    READ_BYTES = 32 << 10,
    ROOM_BYTES = 2 * READ_BYTES, /* two bytes of UTF-16 can become three */
    WAIT_MILLISECONDS = 100,     /* short, so that Ctrl-C is noticed */
    NO_UTF8 = 0xFF,
};

static const struct {
    char start[5];
    const char *advice;
} foreign_formats[] = {
    {"\xFF\xFE\0\0", "UTF-32: save it as UTF-8"},
    {"\0\0\xFE\xFF", "UTF-32: save it as UTF-8"},
    {"\x1F\x8B\x08\0", "compressed: pipe it through zcat"},
    {"\x1F\x8B\x08\x08", "compressed: pipe it through zcat"},
    {"PK\3\4", "a zip archive or a spreadsheet: save the requests as CSV or JSON Lines"},
    {"\xD0\xCF\x11\xE0", "an old Excel file: save the requests as CSV"},
    {"PAR1", ADVICE_ON_PARQUET},
};

bool open_reader(reader *in, const char *path, isb_error *err)
{
    *in = (reader){.path = path};
    in->descriptor = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    return (in->descriptor >= 0 && fstat(in->descriptor, &in->opened) == 0) ||
           fail(err, "%s: %s", path, strerror(errno));
}

void close_reader(reader *in)
{
    if (in->path && in->descriptor >= 0)
        close(in->descriptor);
    free(in->bytes);
}

bool is_readable(const reader *in, bool waits)
{
    struct pollfd watched = {.fd = in->descriptor, .events = POLLIN};
    return poll(&watched, 1, waits ? WAIT_MILLISECONDS : 0) > 0;
}

static bool make_room(reader *in, isb_error *err)
{
    if (in->start && !in->keeps_taken) {
        memmove(in->bytes, in->bytes + in->start, in->end - in->start);
        in->end -= in->start;
        in->start = 0;
    }
    if (in->capacity - in->end >= ROOM_BYTES)
        return true;
    size_t capacity = 2 * in->capacity + ROOM_BYTES;
    char *grown = realloc(in->bytes, capacity);
    if (!grown)
        return fail_memory(err);
    in->bytes = grown;
    in->capacity = capacity;
    return true;
}

/* The first character's zero can mislead, as U+4E00's does, so spaces and newlines count more. */
static encoding guess_byte_order(const uint8_t *raw, size_t n_raw)
{
    int votes_for_little = raw[0] ? 1 : -1;
    for (size_t at = 0; at + 2 <= n_raw; at += 2)
        if ((!raw[at] || !raw[at + 1]) && isspace(raw[at] | raw[at + 1]))
            votes_for_little += raw[at] ? 2 : -2;
    return votes_for_little > 0 ? UTF16_LITTLE : UTF16_BIG;
}

/* Without a byte-order mark, UTF-16 shows by the zero in its first character. */
static void choose_encoding(reader *in, const uint8_t *raw, size_t n_raw)
{
    for (size_t i = 0; n_raw >= 4 && i < COUNT(foreign_formats); i++)
        if (memcmp(raw, foreign_formats[i].start, 4) == 0)
            in->foreign_format = foreign_formats[i].advice;
    if (n_raw < 2)
        in->encoding = in->ended ? UTF8 : UNKNOWN_ENCODING;
    else if (memcmp(raw, "\xFF\xFE", 2) == 0)
        in->encoding = UTF16_LITTLE;
    else if (memcmp(raw, "\xFE\xFF", 2) == 0)
        in->encoding = UTF16_BIG;
    else if (!raw[0] != !raw[1])
        in->encoding = guess_byte_order(raw, n_raw);
    else
        in->encoding = UTF8;
}

static void append_character(reader *in, uint32_t code)
{
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    int n_more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    in->bytes[in->end++] = (char)(leads[n_more] | code >> 6 * n_more);
    while (n_more-- > 0)
        in->bytes[in->end++] = (char)(0x80 | (code >> 6 * n_more & 0x3F));
}

static uint32_t unit_at(const reader *in, const uint8_t *at)
{
    return in->encoding == UTF16_BIG ? at[0] * 256U + at[1] : at[1] * 256U + at[0];
}

/* Gives how many bytes it took. */
static size_t decode_utf16(reader *in, const uint8_t *raw, size_t n_raw)
{
    size_t at = 0;
    for (; at + 2 <= n_raw; at += 2) {
        uint32_t unit = unit_at(in, raw + at);
        bool opens_pair = (unit & 0xFC00) == 0xD800;
        if (opens_pair && at + 4 > n_raw)
            break;
        if (opens_pair && (unit_at(in, raw + at + 2) & 0xFC00) == 0xDC00) {
            at += 2;
            append_character(in,
                             0x10000 + ((unit & 0x3FF) << 10) + (unit_at(in, raw + at) & 0x3FF));
        } else if ((unit & 0xF800) == 0xD800) {
            in->bytes[in->end++] = (char)NO_UTF8;
        } else {
            append_character(in, unit);
        }
    }
    if (in->ended && at < n_raw)
        in->bytes[in->end++] = (char)NO_UTF8;
    return at;
}

/* Otherwise a file that is cut or written anew would seem to have fewer requests, or a mixture. */
static bool check_unchanged(const reader *in, isb_error *err)
{
    struct stat now;
    if (!S_ISREG(in->opened.st_mode) || fstat(in->descriptor, &now) != 0)
        return true;
    if (now.st_size != in->opened.st_size)
        return fail(err, "%s changed from %jd to %jd bytes while the job was reading it", in->path,
                    (intmax_t)in->opened.st_size, (intmax_t)now.st_size);
    return memcmp(&now.st_mtim, &in->opened.st_mtim, sizeof now.st_mtim) == 0 ||
           fail(err, "%s was written to while the job was reading it", in->path);
}

bool read_more(reader *in, isb_error *err)
{
    uint8_t raw[sizeof in->undecoded + READ_BYTES];
    if (!make_room(in, err))
        return false;
    memcpy(raw, in->undecoded, in->n_undecoded);
    ssize_t n_read = read(in->descriptor, raw + in->n_undecoded, READ_BYTES);
    if (n_read < 0)
        return errno == EINTR || errno == EAGAIN || fail(err, "%s: %s", in->path, strerror(errno));
    if (!check_unchanged(in, err))
        return false;
    in->ended = n_read == 0;
    size_t n_raw = in->n_undecoded + (size_t)n_read;
    if (in->encoding == UNKNOWN_ENCODING)
        choose_encoding(in, raw, n_raw);
    if (in->foreign_format) {
        in->ended = false;
        return fail(err, "%s is %s", in->path, in->foreign_format);
    }

    size_t n_taken = 0;
    if (in->encoding == UTF8) {
        memcpy(in->bytes + in->end, raw, n_raw);
        in->end += n_raw;
        n_taken = n_raw;
    } else if (in->encoding != UNKNOWN_ENCODING) {
        n_taken = decode_utf16(in, raw, n_raw);
    }
    in->n_undecoded = n_raw - n_taken;
    memcpy(in->undecoded, raw + n_taken, in->n_undecoded);
    return true;
}
