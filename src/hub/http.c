#include "hub/http.h"

#include "base/buffer.h"
#include "formats/json.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

enum {
    CONNECT_SECONDS = 10,
    STALL_SECONDS = 120,
    MAX_REPLY_BYTES = 32 << 20,
    MAX_PAGES = 100,
    MAX_BACKOFF_SECONDS = 8,
    MAX_WAIT_SECONDS = 3600, /* a hub that asks for more is given up */
    QUIET_WAIT_SECONDS = 10,
    POLLS_PER_SECOND = 10,
};

/* What the headers of the last response say about a refusal. */
typedef struct refusal {
    char code[64], message[256];
    long retry_after, limit_resets; /* in seconds, or -1 */
} refusal;

typedef struct transfer {
    isb_hub_client *client;
    const char *what;
    uint64_t n_bytes, n_wanted_bytes;
    const char *path;
    int descriptor; /* of `path`; without one, the body goes to `reply` */
    isb_buffer reply;
    isb_path next_page;
    refusal refusal;
    isb_status local_status; /* a failure on this side */
    isb_error *err;
} transfer;

static size_t on_body(char *data, size_t unit, size_t n_bytes, void *user)
{
    (void)unit;
    transfer *job = user;
    if (job->n_bytes + n_bytes > (job->path ? job->n_wanted_bytes : MAX_REPLY_BYTES)) {
        job->local_status =
            isb_fail(job->err, ISB_DAMAGED, "%s: the hub sent too many bytes", job->what);
    } else if (!job->path) {
        isb_buffer_append(&job->reply, data, n_bytes);
        if (job->reply.failed)
            job->local_status = isb_fail_memory(job->err);
    }
    for (size_t at = 0; job->path && at < n_bytes && job->local_status == ISB_OK;) {
        ssize_t n_written = write(job->descriptor, data + at, n_bytes - at);
        if (n_written < 0)
            job->local_status = isb_fail_errno(job->err, job->path);
        at += (size_t)n_written;
    }
    job->n_bytes += n_bytes;
    return job->local_status == ISB_OK ? n_bytes : 0;
}

/* If `line` is the header `name`, copies the printable start of its value. */
static bool read_header(isb_string line, const char *name, char *value, size_t capacity)
{
    size_t at = strlen(name);
    if (line.n_bytes < at || strncasecmp(line.text, name, at) != 0)
        return false;
    while (at < line.n_bytes && line.text[at] == ' ')
        at++;
    size_t n = 0;
    for (; at < line.n_bytes && n + 1 < capacity && line.text[at] >= ' ' && line.text[at] <= '~';
         at++)
        value[n++] = line.text[at];
    value[n] = '\0';
    return true;
}

static long read_seconds(const char *text)
{
    return *text >= '0' && *text <= '9' ? strtol(text, NULL, 10) : -1;
}

static void read_refusal(refusal *out, isb_string line)
{
    char value[256];
    if (read_header(line, "HTTP/", value, sizeof value))
        *out = (refusal){"", "", -1, -1};
    (void)read_header(line, "x-error-code:", out->code, sizeof out->code);
    (void)read_header(line, "x-error-message:", out->message, sizeof out->message);
    if (read_header(line, "retry-after:", value, sizeof value))
        out->retry_after = read_seconds(value);
    /* Such as `RateLimit: "api";r=0;t=55`: no requests remain for 55 seconds. */
    if (read_header(line, "ratelimit:", value, sizeof value)) {
        const char *remaining = strstr(value, "r=");
        const char *reset = remaining ? strstr(remaining, "t=") : NULL;
        if (reset && read_seconds(remaining + 2) == 0)
            out->limit_resets = read_seconds(reset + 2);
    }
}

/* Also reads `Link: <url>; rel="next"`. */
static size_t on_header(char *line, size_t unit, size_t n_bytes, void *user)
{
    (void)unit;
    static const char relation[] = ">; rel=\"next\"";
    transfer *job = user;
    read_refusal(&job->refusal, (isb_string){line, n_bytes});
    const char *end = memmem(line, n_bytes, relation, sizeof relation - 1);
    const char *start = end ? memrchr(line, '<', (size_t)(end - line)) : NULL;
    if (start && strncasecmp(line, "link:", strlen("link:")) == 0)
        job->local_status =
            isb_path_format(&job->next_page, job->err, "%.*s", (int)(end - start - 1), start + 1);
    return n_bytes;
}

static int on_progress(void *user, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    transfer *job = user;
    isb_hub_client *client = job->client;
    if (client->progress &&
        !client->progress(client->progress_user, job->what, job->n_bytes, job->n_wanted_bytes))
        job->local_status = isb_fail(job->err, ISB_INTERRUPTED, "interrupted");
    return job->local_status != ISB_OK;
}

static CURLcode restrict_protocols(CURL *curl, bool is_secure)
{
#if LIBCURL_VERSION_NUM >= 0x075500
    return curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, is_secure ? "https" : "http,https");
#else
    return curl_easy_setopt(curl, CURLOPT_PROTOCOLS,
                            (long)(CURLPROTO_HTTPS | (is_secure ? 0 : CURLPROTO_HTTP)));
#endif
}

static bool configure(CURL *curl, bool is_secure, const char *token)
{
    const char *certificates = getenv("SSL_CERT_FILE");
    if (!certificates || !*certificates)
        certificates = getenv("CURL_CA_BUNDLE");
    if (certificates && *certificates && curl_easy_setopt(curl, CURLOPT_CAINFO, certificates))
        return false;
    if (token && (curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER) ||
                  curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token)))
        return false;
    return !(restrict_protocols(curl, is_secure) ||
             curl_easy_setopt(curl, CURLOPT_USERAGENT, "isobatch/" ISB_VERSION) ||
             curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L) ||
             curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L) ||
             curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L) ||
             curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L) ||
             curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L) ||
             curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10) ||
             curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS) ||
             curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L) ||
             curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS) ||
             curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body) ||
             curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header) ||
             curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress));
}

isb_status isb_hub_connect(isb_hub_client *client, const char *endpoint, const char *token,
                           isb_error *err)
{
    bool is_secure = strncmp(endpoint, "https://", strlen("https://")) == 0;
    if (!is_secure && strncmp(endpoint, "http://", strlen("http://")) != 0)
        return isb_fail(err, ISB_INVALID, "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(endpoint);
    while (endpoint[length - 1] == '/')
        length--;
    ISB_TRY(isb_path_format(&client->endpoint, err, "%.*s", (int)length, endpoint));
    client->has_token = token != NULL;
    client->curl = curl_easy_init();
    if (!client->curl || !configure(client->curl, is_secure, token))
        return isb_fail(err, ISB_IO, "libcurl could not be set up");
    return ISB_OK;
}

void isb_hub_disconnect(isb_hub_client *client)
{
    curl_easy_cleanup(client->curl);
}

void isb_hub_notice(const isb_hub_client *client, const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (client->notice)
        client->notice(client->progress_user, message);
}

isb_status isb_hub_escape(isb_path *out, const char *text, bool keeps_slashes, isb_error *err)
{
    if (strlen(text) >= sizeof out->text / 3)
        return isb_fail(err, ISB_INVALID, "%.200s...: the name is too long", text);
    char *end = out->text;
    for (; *text; text++) {
        unsigned char c = (unsigned char)*text;
        bool is_plain = (c >= '0' && c <= '9') || ((c | 0x20U) >= 'a' && (c | 0x20U) <= 'z') ||
                        strchr(keeps_slashes ? "-_./" : "-_.", c);
        end += snprintf(end, 4, is_plain ? "%c" : "%%%02X", c);
    }
    *end = '\0';
    return ISB_OK;
}

static long http_status_of(const transfer *job)
{
    long http_status = 0;
    curl_easy_getinfo(job->client->curl, CURLINFO_RESPONSE_CODE, &http_status);
    return http_status;
}

static isb_status explain(const transfer *job, const char *url, CURLcode code)
{
    if (code != CURLE_HTTP_RETURNED_ERROR)
        return isb_fail(job->err, ISB_IO, "%s: %s", url, curl_easy_strerror(code));
    long http_status = http_status_of(job);
    const refusal *told = &job->refusal;
    bool has_token = job->client->has_token;
    const char *cause = http_status == 404 ? "not found " : "";
    const char *remedy = "";
    job->client->lacks_revision = strcmp(told->code, "RevisionNotFound") == 0;
    if (job->client->lacks_revision) {
        cause = "no such revision ";
    } else if (strcmp(told->code, "GatedRepo") == 0) {
        cause = "the model is gated ";
        remedy = has_token ? ": ask for access on its page, with HF_TOKEN's account"
                           : ": ask for access on its page, and set HF_TOKEN";
    } else if (strcmp(told->code, "RepoNotFound") == 0 || http_status == 401 ||
               http_status == 403) {
        cause = told->code[0] ? "absent or private " : "absent, private or gated ";
        remedy = has_token ? ": check the name, and that HF_TOKEN has access"
                           : ": check the name, or set HF_TOKEN";
    }
    return isb_fail(job->err, *cause ? ISB_NOT_FOUND : ISB_IO, "%s: %s(HTTP %ld%s%s)%s", url, cause,
                    http_status, told->message[0] ? ": " : "", told->message, remedy);
}

/* Waits before retry number `n_retries`, from 0. False if there should be none. */
static bool wait_to_retry(transfer *job, CURLcode code, int n_retries)
{
    long http_status = code == CURLE_HTTP_RETURNED_ERROR ? http_status_of(job) : 0;
    long seconds = ISB_MIN(1L << n_retries, (long)MAX_BACKOFF_SECONDS);
    if (http_status == 429 && job->refusal.limit_resets >= 0)
        seconds = ISB_MIN(job->refusal.limit_resets, (long)MAX_WAIT_SECONDS) + 1;
    else if (http_status && job->refusal.retry_after >= 0)
        seconds = job->refusal.retry_after;
    bool is_final = http_status && http_status < 500 && http_status != 408 && http_status != 429;
    const isb_hub_client *client = job->client;
    if (is_final || n_retries >= client->max_retries || seconds > MAX_WAIT_SECONDS)
        return false;
    if (seconds > QUIET_WAIT_SECONDS)
        isb_hub_notice(client, "the hub asks for a wait of %ld s (HTTP %ld)", seconds, http_status);
    for (long i = 0; i < seconds * POLLS_PER_SECOND; i++) {
        if (client->progress &&
            !client->progress(client->progress_user, "waiting for the hub", 0, 0)) {
            job->local_status = isb_fail(job->err, ISB_INTERRUPTED, "interrupted");
            return false;
        }
        nanosleep(&(struct timespec){.tv_nsec = 1000000000L / POLLS_PER_SECOND}, NULL);
    }
    return true;
}

/* A machine with no way to the hub should turn to its cache at once. */
static bool reached_the_hub(CURLcode code)
{
    return code == CURLE_HTTP_RETURNED_ERROR || code == CURLE_GOT_NOTHING ||
           code == CURLE_PARTIAL_FILE;
}

static CURLcode perform(transfer *job, const char *url)
{
    CURL *curl = job->client->curl;
    if (curl_easy_setopt(curl, CURLOPT_URL, url) ||
        curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)job->n_bytes) ||
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, job) ||
        curl_easy_setopt(curl, CURLOPT_HEADERDATA, job) ||
        curl_easy_setopt(curl, CURLOPT_XFERINFODATA, job))
        return CURLE_OUT_OF_MEMORY;
    return curl_easy_perform(curl);
}

/* Leaves in `url` the next page's, or nothing. */
static isb_status get_page(isb_hub_client *client, isb_path *url, json_t **out, isb_error *err)
{
    transfer job = {.client = client, .what = "the list of files", .err = err};
    CURLcode code = perform(&job, url->text);
    for (int n = 0; !job.local_status && reached_the_hub(code) && wait_to_retry(&job, code, n);
         n++) {
        job.n_bytes = job.reply.n_bytes = 0;
        job.next_page.text[0] = '\0';
        code = perform(&job, url->text);
    }
    isb_status status = job.local_status;
    if (status == ISB_OK && code != CURLE_OK)
        status = explain(&job, url->text, code);
    /* What is no JSON did not come from a hub, but from something in the way. */
    if (status == ISB_OK && isb_json_parse(job.reply.bytes, job.reply.n_bytes, url->text, out, err))
        status = isb_fail(err, ISB_IO, "%s: the reply is not JSON", url->text);
    free(job.reply.bytes);
    *url = job.next_page;
    return status;
}

isb_status isb_hub_get_json(isb_hub_client *client, const char *url, json_t **out, isb_error *err)
{
    *out = NULL;
    isb_path next;
    ISB_TRY(isb_path_format(&next, err, "%s", url));
    isb_status status = get_page(client, &next, out, err);
    size_t length = strlen(client->endpoint.text);
    for (int n_pages = 1; status == ISB_OK && next.text[0] && json_is_array(*out); n_pages++) {
        json_t *page = NULL;
        if (n_pages == MAX_PAGES)
            status = isb_fail(err, ISB_UNSUPPORTED, "%s: more than %d pages", url, MAX_PAGES);
        else if (strncmp(next.text, client->endpoint.text, length) != 0 || next.text[length] != '/')
            status = isb_fail(err, ISB_DAMAGED, "%s: the next page is on another host", url);
        else
            status = get_page(client, &next, &page, err);
        if (status == ISB_OK && json_array_extend(*out, page) != 0)
            status = isb_fail(err, ISB_DAMAGED, "%s: a page is not a list", url);
        json_decref(page);
    }
    if (status != ISB_OK) {
        json_decref(*out);
        *out = NULL;
    }
    return status;
}

static isb_status fill_file(transfer *job, const char *url)
{
    uint64_t most_bytes = job->n_bytes;
    bool starts_over = job->n_bytes > job->n_wanted_bytes;
    for (int n_fruitless = 0; job->n_bytes != job->n_wanted_bytes;) {
        if (starts_over && ftruncate(job->descriptor, 0) != 0)
            return isb_fail_errno(job->err, job->path);
        if (starts_over)
            job->n_bytes = 0;
        CURLcode code = perform(job, url);
        ISB_TRY(job->local_status);
        if (job->n_bytes == job->n_wanted_bytes)
            break;
        isb_status status = explain(job, url, code == CURLE_OK ? CURLE_PARTIAL_FILE : code);
        starts_over = code == CURLE_RANGE_ERROR;
        bool gained = job->n_bytes > most_bytes;
        most_bytes = ISB_MAX(most_bytes, job->n_bytes);
        n_fruitless = gained ? 0 : n_fruitless + 1;
        if (status != ISB_IO || n_fruitless > job->client->max_retries)
            return status;
        if (!gained && !starts_over && !wait_to_retry(job, code, n_fruitless - 1))
            return job->local_status ? job->local_status : status;
    }
    on_progress(job, 0, 0, 0, 0);
    return job->local_status;
}

isb_status isb_hub_get_file(isb_hub_client *client, const char *url, const char *what,
                            const char *path, uint64_t n_bytes, isb_error *err)
{
    transfer job = {
        .client = client, .what = what, .n_wanted_bytes = n_bytes, .path = path, .err = err};
    job.descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (job.descriptor < 0)
        return isb_fail_errno(err, path);
    off_t end = lseek(job.descriptor, 0, SEEK_END);
    job.n_bytes = (uint64_t)end;
    isb_status status = end < 0 ? isb_fail_errno(err, path) : fill_file(&job, url);
    if (close(job.descriptor) != 0 && status == ISB_OK)
        status = isb_fail_errno(err, path);
    return status;
}
