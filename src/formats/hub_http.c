#include "formats/hub_http.h"

#include "base/buffer.h"
#include "formats/json.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum {
    CONNECT_SECONDS = 10,
    STALL_SECONDS = 120,
    MAX_REPLY_BYTES = 32 << 20,
    MAX_PAGES = 100,
    MAX_FRUITLESS_TRIES = 3,
};

typedef struct transfer {
    isb_hub_client *client;
    const char *what;
    uint64_t n_bytes, n_wanted_bytes;
    const char *path;
    int descriptor; /* of `path`; without one, the body goes to `reply` */
    isb_buffer reply;
    isb_path next_page;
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

/* Reads `Link: <url>; rel="next"`. */
static size_t on_header(char *line, size_t unit, size_t n_bytes, void *user)
{
    (void)unit;
    static const char relation[] = ">; rel=\"next\"";
    transfer *job = user;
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

static isb_status explain(const transfer *job, const char *url, CURLcode code)
{
    long http_status = 0;
    curl_easy_getinfo(job->client->curl, CURLINFO_RESPONSE_CODE, &http_status);
    if (code != CURLE_HTTP_RETURNED_ERROR)
        return isb_fail(job->err, ISB_IO, "%s: %s", url, curl_easy_strerror(code));
    if (http_status == 404)
        return isb_fail(job->err, ISB_NOT_FOUND, "%s: not found (HTTP 404)", url);
    if (http_status != 401 && http_status != 403)
        return isb_fail(job->err, ISB_IO, "%s: HTTP %ld", url, http_status);
    return isb_fail(job->err, ISB_NOT_FOUND, "%s: absent, private or gated (HTTP %ld): %s", url,
                    http_status,
                    job->client->has_token ? "check the name, and that HF_TOKEN has access"
                                           : "check the name, or set HF_TOKEN");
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
        n_fruitless = job->n_bytes > most_bytes ? 0 : n_fruitless + 1;
        most_bytes = ISB_MAX(most_bytes, job->n_bytes);
        if (status != ISB_IO || n_fruitless == MAX_FRUITLESS_TRIES)
            return status;
        if (!starts_over)
            sleep((unsigned)n_fruitless);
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
